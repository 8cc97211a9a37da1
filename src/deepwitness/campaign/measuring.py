"""Measuring an existing test set in one pass. The suite keeps the inputs that add something."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from deepwitness.campaign import measuring_afar
from deepwitness.campaign.base import Watcher
from deepwitness.campaign.recorder import progress, record_missing
from deepwitness.campaign.setup import Setup
from deepwitness.campaign.streaming import answers_of, streaming
from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import Ledger
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict
from deepwitness.suite.writer import Writer

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew

SAVE_SECONDS = 5.0
"""The state is megabytes for some criteria, so it is stored this often and not with every batch."""


class Measuring:
    """A step is one input, so an interrupted run's record says how far it came."""

    def __init__(self, setup: Setup, ledgers: list[Ledger], writer: Writer) -> None:
        self._setup, self._ledgers, self._writer = setup, ledgers, writer
        self._budget, self._answers = Budget(max_steps=len(setup.data)), list[Array]()
        self._saved, self._checksum = (0, 0.0), [0, 0]

    def restore(self, suite: Suite) -> None:
        so_far = suite.findings
        # The first release kept no checksum of the data, so its measurement is made again.
        self._budget.steps = suite.runs[-1].steps if "checksum" in so_far else 0
        self._answers = [np.array(so_far["answers"])] if so_far.get("answers") else []
        self._saved, self._checksum = (self._budget.steps, 0.0), so_far.get("checksum", [0, 0])
        for cases, inputs in suite.batches(self._setup.model.batch_size):
            if remembering := [ledger for ledger in self._ledgers if ledger.remembers]:
                trace, rows = self._setup.model.run(inputs), np.array([c.data_row for c in cases])
                for ledger in remembering:
                    ledger.claim(trace, np.arange(len(cases)), rows)
        for ledger, criterion in zip(self._ledgers, suite.criteria, strict=True):
            ledger.covered |= suite.covered(criterion)
        self._writer.update_run(*self._saved)

    def run(self, crew: "Crew | None", watch: Watcher) -> None:
        setup, budget, between_batches = self._setup, self._budget, False
        arguments = setup, self._ledgers, budget.steps
        parts = _here(*arguments) if crew is None else measuring_afar.parts(crew, *arguments)
        budget.restart()
        try:
            with closing(parts):
                for answers, rows, inputs in parts:
                    self._store(answers, rows, inputs)
                    if budget.elapsed > self._saved[1] + SAVE_SECONDS:
                        self._save()
                    between_batches = True
                    watch(budget, self._ledgers, None)
                    between_batches = False
        except KeyboardInterrupt:
            if between_batches:
                self._save("interrupted")
                raise
            # The ledgers may hold half a batch, so the suite goes back to its last state.
            self._writer.roll_back()
            with self._writer.batch():
                self._writer.update_run(*self._saved, "interrupted")
            raise
        if self._answers:  # A suite that was complete has none.
            self._writer.describe(**setup.describe(np.concatenate(self._answers)))
            self._answers = []
        self._save("complete")

    def _store(self, answers: Array, rows: Array, inputs: Array) -> None:
        """The next inputs' answers; and the rows among them that are kept, with their values."""
        start, cases = self._budget.steps, []
        expected = self._setup.expected(answers, start)
        for id_, row in enumerate(rows.tolist(), start=self._writer.next_case):
            own = as_answer(expected[row]), as_answer(answers[row])
            verdict = Verdict.PASSED if own[0] == own[1] else Verdict.MISCLASSIFIED
            cases.append(Case(id_, id_, None, None, start + row, "seed", *own, verdict, None, 0.0))
        self._writer.add_cases(cases, inputs)
        self._answers.append(answers)
        self._budget.steps += len(answers)

    def _save(self, reason: str | None = None) -> None:
        budget, writer = self._budget, self._writer
        self._checksum = checksum(self._setup, self._saved[0], budget.steps, self._checksum)
        answers = [answer for part in self._answers for answer in part.tolist()]
        with writer.batch():
            writer.describe(findings={"checksum": self._checksum, "answers": answers})
            writer.set_coverage([ledger.covered for ledger in self._ledgers])
            writer.add_progress(progress(self._ledgers, "search", budget.elapsed, budget.steps))
            if reason is not None:
                record_missing(self._ledgers, writer)
            writer.update_run(budget.steps, budget.elapsed, reason)
        self._saved = budget.steps, budget.elapsed


def checksum(setup: Setup, start: int, stop: int, before: Sequence[int] = (0, 0)) -> list[int]:
    """Of these inputs as they were given, and of their labels, after those `before` them."""
    inputs, labels = before
    for first in range(start, stop, size := setup.model.batch_size):
        inputs = zlib.crc32(setup.data.raw[first : min(first + size, stop)].tobytes(), inputs)
    return [
        inputs,
        0 if setup.labels is None else zlib.crc32(setup.labels[start:stop].tobytes(), labels),
    ]


def _here(setup: Setup, ledgers: list[Ledger], first: int) -> measuring_afar.Parts:
    with streaming(setup.model, setup.data, first) as batches:
        for start, trace in batches:
            assert trace.inputs is not None
            assert trace.scores is not None
            setup.require_finite(trace.scores.isfinite().all(1).numpy(), start)
            every = np.arange(len(trace))
            kept = [ledger.claim(trace, every, start + every).kept for ledger in ledgers]
            rows = np.unique(np.concatenate(kept))
            yield answers_of(setup.model, trace), rows, trace.inputs.numpy()[rows]
