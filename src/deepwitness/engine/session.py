"""The state of one run around seeds, which every stage works on.

The *region* holds the inputs that are allowed around each seed, and the *corpus* the stored tests.
The *first round* gives each seed the minimum of attack, without which it counts as not attacked. A
seed is *set aside*, as unknown, if an input near it could neither pass nor be stored as a failure.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.criterion import CoverageState
from deepwitness.core.frontier import Frontier
from deepwitness.core.generator import Search, Setting
from deepwitness.core.memory import TooLittleMemoryError, lacks_memory
from deepwitness.core.model import Prediction
from deepwitness.core.progress import Count, tracked
from deepwitness.core.region import Ball
from deepwitness.engine.judge import Judge
from deepwitness.engine.recorder import Recorder, record_missing
from deepwitness.engine.seed_states import SeedStates
from deepwitness.engine.valid_tests import ValidTests
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.suite.records import Proof
from deepwitness.suite.writer import Writer
from deepwitness.validity.base import Filter
from deepwitness.verification.certificates.writing import Certified
from deepwitness.verification.seed_graphs import SeedGraphs

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool
    from deepwitness.engine.shards import WorkerSetup
    from deepwitness.engine.stages.certification import JudgedCertifier

ProgressBar = Callable[[Budget, list[CoverageState], int | None], None]
"""Shows the budget, the coverage and the number of failures. It is called after each step."""
MISCLASSIFIED_KEPT = 12
"""A suite that refers to its seeds holds this many misclassified ones, for the report to show."""
SAVE_SECONDS = 2.0
"""The state that a resumed run needs is saved this often."""


@dataclass(frozen=True)
class Stage:
    """One of several parts of a run that share a time limit."""

    name: str
    work: Callable[["Session"], str]
    """Does the stage's work, and returns its stop reason."""
    weight: float = 1
    """The time that is left is divided among the remaining stages in proportion to this."""


class Session:
    """Holds the model, region, judge, suite and budget of a run.

    Seeds are numbered from 0 in the order of the data. On a worker, they are those of its shard.
    """

    def __init__(
        self,
        *,
        model: LoadedModel,
        setting: Setting,
        prediction: Prediction,
        writer: Writer,
        budget: Budget,
        rng: np.random.Generator,
        oracle_name: str,
        validity_filter: Filter | None,
        generates_tests: bool,
    ) -> None:
        """`prediction` holds the original model's answer and outputs for each seed.

        A session that `generates_tests` keeps their points, to derive further tests from them.
        """
        self.model, self.writer, self.budget = model, writer, budget
        budget.halvings = model.device.halvings
        self.predictions, self._seed_outputs = prediction.answers, prediction.outputs
        self.coverages = [criterion.new_coverage() for criterion in setting.criteria]
        expected = setting.oracle.context.expected
        misclassified = model.task.differs(self.predictions, expected) & setting.oracle.keeps_labels
        first_seeds = np.arange(min(len(expected), model.batch_size))
        first_batch = setting.batch(setting.region.centres[first_seeds], first_seeds)
        layers = setting.model.run(first_batch).pre_activations if model.layers else []
        centres = setting.region.centres if generates_tests else None
        self.corpus = Corpus(expected, ~misclassified, centres)
        self.search = Search(
            **vars(setting),
            corpus=self.corpus,
            frontier=Frontier(
                self.coverages if generates_tests else [], len(model.layers), setting.device
            ),
            budget=budget,
            rng=rng,
            magnitudes=np.array([_usual_magnitude(values) for values in layers]),
        )
        self.states = SeedStates.initial(len(expected))
        self.region_id = writer.add_region(setting.region.describe())
        valid_tests = None
        if validity_filter is not None:
            valid_tests = ValidTests(validity_filter, self.coverages, writer)
        self.judge = Judge(
            model,
            self.search,
            Recorder(self.coverages, writer),
            self.states,
            region_id=self.region_id,
            oracle_name=oracle_name,
            valid_tests=valid_tests,
        )
        self.warnings: list[str] = []
        self.stop_reason = "complete"
        self.certifiers: list[JudgedCertifier] = []
        """The unfinished robustness proofs, which a later stage may continue."""
        self.graphs = SeedGraphs(model, setting.oracle.context.seed_context)
        """The graph on which each seed's robustness is proved, if the model allows that."""
        self.pool: WorkerPool | None = None
        self.worker_setup: WorkerSetup | None = None
        self.store_seeds_elsewhere: Callable[[Session], None] = lambda _: None
        """Lets workers run the missing seeds, if that is worthwhile."""
        self.progress_bar: ProgressBar = lambda *_: None
        self.finished_seeds: tuple[str, Callable[[], Array]] | None = None
        """For the progress bar: what the stage does to each seed, and which seeds have had it."""
        self.command_findings: Callable[[Session], dict[str, Any]] = lambda _: {}
        """Returns what the command stores about the seeds, beside the cases and proofs."""
        self._total_budget: Budget | None = None
        self._stage_share = 1.0
        self._stage_start = 0.0
        self._first_round_seeds: Array | None = None
        self._last_save = time.perf_counter()

    @property
    def ball(self) -> Ball:
        """Return the region, for a stage that works only in norm balls."""
        assert isinstance(self.search.region, Ball)
        return self.search.region

    def run(self, stage: Callable[["Session"], str]) -> None:
        """Store the seeds, and then give the whole budget to one stage."""
        self.store_seeds()
        self.start_clock()
        self.stop_reason = stage(self)

    def run_in_turn(self, stages: Sequence[Stage], total: Budget) -> dict[str, str]:
        """Store the seeds, and run stages within the `total` budget, whose clock is running.

        Each stage has its own entry among the suite's runs. Return the stop reason of each.
        """
        self._total_budget, reasons = total, {}
        self.store_seeds()
        total.limit.begin_stage()
        for position, stage in enumerate(stages):
            with self.writer.batch():
                seconds = total.elapsed - self._stage_start
                self.writer.update_run(self.budget.steps, seconds, self.stop_reason)
                self.writer.begin_run(stage=stage.name)
            self.save(now=True)
            self._stage_start, self.finished_seeds = total.elapsed, None
            self._stage_share = stage.weight / sum(later.weight for later in stages[position:])
            self.budget.renew(self._stage_share * total.remaining)
            self.stop_reason = reasons[stage.name] = stage.work(self)
        return reasons

    @contextmanager
    def halving_on_lack_of_memory(self) -> Iterator[None]:
        """If memory runs out, halve all batches and leave the block, for the caller to repeat.

        The block must go on from what the session holds, as a resumed run does.
        """
        try:
            yield
        except Exception as error:
            device = self.model.device
            # Half of a batch may be stored in memory, though none of it is in the suite.
            if self.judge.is_storing and lacks_memory(error):
                raise TooLittleMemoryError(device.place.type) from error
            device.halve_batches(error)
            self.budget.halvings = device.halvings
            self.certifiers = []  # The error may have ended their steps.

    def start_clock(self) -> None:
        """Start the stage's own clock, unless several stages share one."""
        if self._total_budget is None:
            self.budget.restart()

    @contextmanager
    def first_round(self) -> Iterator[Array]:
        """Yield the seeds that lack the minimum of attack, and allow the time to give it to them.

        The first round may take the time of all stages. A default time limit begins only after it.
        """
        budget, total = self.budget, self._total_budget
        seeds = self._first_round_seeds = self.unattacked_seeds()
        try:
            with (total or budget).first_round():
                if total is not None:
                    budget.seconds = budget.elapsed + total.remaining
                self.show_progress()
                yield seeds
        finally:
            self._first_round_seeds = None
        if total is not None:
            budget.seconds = budget.elapsed + self._stage_share * total.remaining
        self.save(now=True)

    def store_seeds(self, may_give_up: bool = False) -> bool:
        """Store the seeds that the suite does not hold yet, and return whether it has all now.

        If it `may_give_up`, it stops when the budget has expired.
        """
        self.store_seeds_elsewhere(self)
        while len(missing := np.flatnonzero(self.corpus.seed_tests < 0)):
            if may_give_up and self.budget.expired:
                return False
            with self.halving_on_lack_of_memory():
                self._admit(missing, may_give_up)
        with self.writer.batch():
            wrong = np.flatnonzero(~self.corpus.can_fail)[:MISCLASSIFIED_KEPT]
            self.writer.keep_inputs(self.case_ids(wrong))
        return True

    def _admit(self, missing: Array, may_give_up: bool) -> None:
        for start in tracked(range(0, len(missing), self.model.batch_size), "storing", "seeds"):
            if may_give_up and self.budget.expired:
                return
            seeds = missing[start : start + self.model.batch_size]
            outputs = {name: values[seeds] for name, values in self._seed_outputs.items()}
            with self.writer.batch():
                self.judge.admit_seeds(seeds, Prediction(self.predictions[seeds], outputs))

    def on_target(self) -> Array:
        """Return for each seed whether it is correct, and its label is the attack's target."""
        if self.states.targets[0] < 0:
            return np.zeros(len(self.predictions), dtype=bool)
        return np.asarray(self.corpus.can_fail & (self.states.targets == self.corpus.expected))

    def undecided(self) -> Array:
        """Return for each seed whether it could fail, and has neither a failure nor a proof."""
        unproved = self.states.proved_radius < self.search.region.describe()["radius"]
        unbroken = self.corpus.can_fail & ~self.corpus.broken()
        return np.asarray(unbroken & unproved & ~self.on_target())

    def unattacked_seeds(self) -> Array:
        """Return the undecided seeds that have not had the minimum of attack."""
        return np.flatnonzero(self.undecided() & ~self.states.attacked)

    def case_ids(self, seeds: Array) -> Array:
        """Return the ids under which the suite stores these seeds, in ascending order."""
        tests = self.corpus.seed_tests[seeds]
        return np.sort([self.judge.case_ids[test] for test in tests.tolist()])

    def record_robust(
        self, seeds: Array, method: str, certified: Certified, **details: Any
    ) -> None:
        """Store a proof that these seeds are robust, within the region or a smaller `radius`."""
        np.maximum.at(self.states.proved_radius, seeds, details.get("radius", self.ball.radius))
        cases = self.case_ids(seeds)
        if certified.certificate is None:
            details["no_certificate"] = certified.reason
        proof = Proof(
            None, method, self.region_id, cases, cases[:0], details, certified.certificate
        )
        with self.writer.batch():
            self.writer.add_proof(proof)

    def warn(self, *warnings: str) -> None:
        """Add warnings for the report. Each completes "Warning: ..."."""
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

    def show_progress(self) -> None:
        budget, seeds = self._total_budget or self.budget, self._first_round_seeds
        if seeds is not None:
            waiting = int(np.count_nonzero((self.undecided() & ~self.states.attacked)[seeds]))
            budget.count = Count("first round", len(seeds) - waiting, len(seeds), "seeds")
        elif self.finished_seeds is not None:
            activity, are_finished = self.finished_seeds
            budget.count = Count(
                activity, int(are_finished().sum()), len(self.predictions), "seeds"
            )
        else:
            budget.count = Count("judged", self.judge.proposed.total(), None, "inputs")
        self.progress_bar(budget, self.coverages, self.judge.failures)

    def save(self, now: bool = False) -> None:
        """Store what a resumed run needs beside the cases and proofs, at most every few seconds."""
        if not now and time.perf_counter() <= self._last_save + SAVE_SECONDS:
            return
        unbroken = self.corpus.can_fail & ~self.corpus.broken()
        self.search.findings.update(
            unattacked=np.flatnonzero(unbroken & ~self.states.attacked).tolist(),
            set_aside=np.flatnonzero(unbroken & self.corpus.set_aside).tolist(),
            **self.command_findings(self),
        )
        with self.writer.batch():
            self.writer.describe(findings=self.search.findings)
        self._last_save = time.perf_counter()

    def finish(self, stop_reason: str) -> None:
        """Store the warnings, the open requirements and the reason for which the run ended."""
        self._forget_unstored_failures()
        # A seed that is set aside counts as unknown, however little it was attacked.
        if unattacked := int((~self.corpus.set_aside[self.unattacked_seeds()]).sum()):
            self.warn(
                f"this run did not search enough for failures near {unattacked:,} of "
                f"{self.corpus.can_fail.sum():,} seeds, which count as not attacked."
            )
        if self.judge.not_finite:
            self.warn(
                f"the outputs were NaN or infinite for {self.judge.not_finite:,} of the inputs "
                "that were tried. Their seeds count as unknown unless they have a failure; "
                "--oracle nan stores such inputs."
            )
        self.save(now=True)
        with self.writer.batch():
            # After an interruption or an error, the coverage in memory may be ahead of the suite.
            if stop_reason not in ("interrupted", "error"):
                record_missing(self.coverages, self.writer)
            warnings = [f"Warning: {warning}" for warning in self.warnings]
            self.writer.add_notes([*self.model.notes, *warnings])
            self.writer.update_run(self.budget.steps, self.budget.elapsed, stop_reason)

    def _forget_unstored_failures(self) -> None:
        """Count a seed as not attacked if Ctrl-C or an error undid the storing of its failure."""
        stored_tests = bisect_right(self.judge.case_ids, self.writer.last_case())
        is_lost = self.corpus.first_failures >= stored_tests
        self.corpus.first_failures[is_lost] = -1
        self.states.attacked[is_lost], self.states.unfinished[is_lost] = False, True


def _usual_magnitude(values: Tensor) -> float:
    """Return a layer's mean absolute value for the median input, which outliers do not move."""
    return float(values.nan_to_num().abs().flatten(1).mean(1).median()) or 1.0
