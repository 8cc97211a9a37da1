"""The main job: prove, generate, judge and store, until nothing is open or the budget ends."""

from collections.abc import Callable

import numpy as np
import torch

from deepwitness.bounds import intervals
from deepwitness.campaign.baseline import Baseline
from deepwitness.campaign.judge import Judge
from deepwitness.campaign.recorder import Recorder, progress
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.criterion import Ledger
from deepwitness.core.frontier import Frontier
from deepwitness.core.generator import Generator, Proposal, Search
from deepwitness.core.goals import MARGIN
from deepwitness.core.oracle import Oracle
from deepwitness.core.region import Ball
from deepwitness.core.registry import Choice
from deepwitness.models.graph_model import GraphModel
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Proof
from deepwitness.suite.writer import Writer

Watcher = Callable[[Budget, list[Ledger], int | None], None]
"""Called after each step, with the number of failures so far if any are looked for."""


class Campaign:
    def __init__(
        self,
        model: GraphModel,
        region: Ball,
        oracle: Choice[Oracle],
        labels: tuple[Array, Array],
        ledgers: list[Ledger],
        writer: Writer,
        budget: Budget,
        rng: np.random.Generator,
    ) -> None:
        """`labels` are what is expected of each seed, and what the original model says of it."""
        self._model, self._region, self._ledgers, self._writer = model, region, ledgers, writer
        expected, self._predictions = labels
        judge_of_labels = oracle.build()
        corpus = Corpus(expected, ~judge_of_labels.fails(self._predictions, expected))
        scores = model.run(region.centres[: model.batch_size]).scores
        assert scores is not None
        doubt = MARGIN * max(float(scores.abs().amax(1).mean()), 0.01)
        frontier = Frontier(ledgers, len(model.layers))
        self._search = Search(model, region, judge_of_labels, corpus, frontier, budget, rng, doubt)
        self._region_id = writer.add_region(region.describe())
        self._judge = Judge(self._search, Recorder(ledgers, writer), self._region_id, oracle.text)
        self._judged = 0

    def restore(self, suite: Suite) -> None:
        """Take up the cases of a suite whose seeds are the first of ours."""
        for ledger, criterion in zip(self._ledgers, suite.criteria, strict=True):
            ledger.covered |= suite.covered(criterion)
        cases, size = list(suite.cases.values()), self._model.batch_size
        for start in range(0, len(cases), size):
            batch = cases[start : start + size]
            seeds = np.array([suite.cases[case.seed].data_row for case in batch])
            inputs = torch.from_numpy(suite.inputs(case.id for case in batch))
            self._judge.admit_stored(inputs, seeds, batch)

    def run(self, generator: Generator, watch: Watcher) -> None:
        """The stop reason goes into the suite, also on Ctrl-C."""
        try:
            self._admit_seeds()
            self._search.budget.restart()
            reason = self._explore(generator, watch)
        except KeyboardInterrupt:
            self._finish("interrupted")
            raise
        self._finish(reason)

    def _admit_seeds(self) -> None:
        missing = np.flatnonzero(self._search.corpus.seed_tests < 0)
        for start in range(0, len(missing), self._model.batch_size):
            seeds = missing[start : start + self._model.batch_size]
            with self._writer.batch():
                self._judge.admit_seeds(
                    self._region.centres[seeds], seeds, self._predictions[seeds]
                )

    def _explore(self, generator: Generator, watch: Watcher) -> str:
        search, budget = self._search, self._search.budget
        baseline = Baseline(self._ledgers, search.rng.spawn(1)[0])
        with self._writer.batch():
            for series in ("search", "random"):
                self._writer.add_progress(progress(self._ledgers, series, 0.0, 0))
            self._prove()
        while not (limit := budget.stop_reason) and (proposal := generator.propose(search)):
            budget.steps += 1
            self._judge_all(proposal)
            with self._writer.batch():
                self._writer.add_progress(baseline.keep_up(search))
            watch(budget, self._ledgers, self._judge.failures)
        if not any(ledger.open.any() for ledger in self._ledgers):
            return "complete"
        return limit or "exhausted"

    def _prove(self) -> None:
        search = self._search
        seeds = np.arange(len(search.corpus.expected))
        cases = np.sort(np.array(self._judge.case_ids)[search.corpus.seed_tests])
        for criterion, ledger in enumerate(self._ledgers):
            goals = ledger.criterion.goals()
            goals = goals[ledger.open[goals.requirement]]
            proved = intervals.unreachable(self._model, self._region, seeds, goals, search.budget)
            if proved.any():
                ids = goals.requirement[proved]
                self._writer.add_proof(
                    Proof(criterion, intervals.METHOD, self._region_id, cases, ids)
                )
                ledger.unreachable[ids] = True
        search.frontier.refresh()

    def _judge_all(self, proposal: Proposal) -> None:
        budget, size = self._search.budget, self._model.batch_size
        for start in range(0, len(proposal.parents), size):
            if start and budget.expired:
                break
            part = slice(start, start + size)
            with self._writer.batch():
                self._judge.judge(proposal.generator, proposal.inputs[part], proposal.parents[part])
                self._judged += len(proposal.parents[part])
                points = progress(self._ledgers, "search", budget.elapsed, self._judged)
                self._writer.add_progress(points)
                self._writer.update_run(budget.steps, budget.elapsed)

    def _finish(self, reason: str) -> None:
        budget = self._search.budget
        with self._writer.batch():
            self._writer.update_run(budget.steps, budget.elapsed, reason)
