"""Moving a *shard*, which is some of a run's seeds, to a worker, and taking the worker's results.

The worker opens a session of its own for them, with a judge of its own. Only the *coordinator*,
which is the process that the user started, writes the suite.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.cluster.arguments import AllRows, DataRows
from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.batch import Context, context_rows
from deepwitness.core.bits import Bits
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import Criterion
from deepwitness.core.lazy_inputs import LazyInputs
from deepwitness.core.model import Prediction
from deepwitness.core.oracle import Oracle, OracleContext
from deepwitness.core.region import Ball, Region
from deepwitness.core.registry import Choice
from deepwitness.data.dataset import Dataset
from deepwitness.data.rows import Rows, take
from deepwitness.engine.job import Job
from deepwitness.engine.seed_states import SeedStates
from deepwitness.engine.session import Session
from deepwitness.engine.worker_log import WorkerLog, WorkerResults
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.preparation.regions import setting_for
from deepwitness.preparation.worker_data import without_rows
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.validity.base import Filter

COMPARED_AT_ONCE = 2**16
"""So many values stay in the processor's cache."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Some seeds of a session, with what is known about each. Its tensors are on the CPU."""

    region: Region
    """Its seeds' inputs are left out if they are rows of the data, which travel apart."""
    context: Context
    """The model's other inputs for each seed, which no search changes."""
    predictions: Array
    expected: Array
    can_fail: Array
    nearest_failure: Array
    most_damage: Array
    states: SeedStates
    covered: list[Bits]
    rng: np.random.Generator


def shard_of(session: Session, seeds: Array) -> tuple[Shard, DataRows | AllRows | None]:
    """Return the shard of these ascending seeds, and the argument that brings their inputs."""
    setup, region, rows = session.worker_setup, session.search.region, None
    assert setup is not None
    if setup.data is not None:
        count = len(session.predictions)
        region = _with_inputs(region, torch.zeros(count, 0))
        is_all = np.array_equal(seeds, np.arange(count)) if len(seeds) == count else False
        rows = AllRows(count) if is_all else DataRows(partial(take, indices=seeds))
    shard = Shard(
        region=_restricted(region, seeds).to(torch.device("cpu")),
        context=context_rows(session.search.oracle.context.seed_context, seeds),
        predictions=session.predictions[seeds],
        expected=session.corpus.expected[seeds],
        can_fail=session.corpus.can_fail[seeds],
        nearest_failure=session.judge.nearest_failure[seeds],
        most_damage=session.judge.damage.most[seeds],
        states=session.states[seeds],
        covered=[coverage.covered for coverage in session.coverages if setup.is_final],
        rng=session.search.rng.spawn(1)[0],
    )
    return shard, rows


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """Everything that a worker needs except the seeds. It is sent only once."""

    model: LoadedModel
    criteria: Sequence[Criterion]
    oracle_choice: Choice[Oracle]
    oracle_context: OracleContext
    first_scores: Tensor
    """The first seeds' scores, whose size says what counts as a near tie in every shard."""
    validity_filter: Filter | None
    generates_tests: bool
    data: Dataset | None
    """If the seeds are the data's rows, this is the data without any, which says how to scale
    them."""
    is_final: bool
    """Whether the workers' judges have the last word. Otherwise the coordinator's judge runs their
    tests again."""
    searches_here: bool
    """Whether a search stays in the coordinator, since the seeds are too many to send to all."""

    @classmethod
    def of(cls, job: Job, searches_here: bool) -> Self:
        """A coordinator that `searches_here` must see every test's neurons, to start from them."""
        oracle, data = job.oracle.oracle, job.setup.data
        without_seeds: dict[str, Any] = {"expected": None, "seeds": None, "seed_context": {}}
        return cls(
            model=job.criteria_set.model,
            criteria=job.criteria_set.criteria,
            oracle_choice=job.oracle.choice,
            oracle_context=replace(oracle.context, **without_seeds),
            first_scores=oracle.ties.first_scores.cpu(),
            validity_filter=job.validity_filter,
            generates_tests=job.generates_tests,
            data=without_rows(data) if _are_rows_of(data, seed_inputs(job.region)) else None,
            searches_here=searches_here,
            is_final=not searches_here and not _needs_one_judge(job),
        )

    def open_session(self, shard: Shard, rows: Rows | None, budget: Budget) -> Session | None:
        """Return a session like the coordinator's, for seeds that the suite holds already.

        It has to run them again. Return None if the budget expires before that is done.
        """
        log = WorkerLog()
        log.first_referred_row = 0  # A digest is the cheapest encoding.
        session = self.new_session(shard, rows, budget, log, outputs={})
        if not session.store_seeds(may_give_up=True):
            return None
        take_results(session)
        # Rounding may let a seed cover more here than the suite says, which no test would report.
        for coverage, covered in zip(session.coverages, shard.covered, strict=False):
            coverage.covered = Bits() | covered
        session.states[np.arange(len(shard.expected))] = shard.states
        session.judge.nearest_failure[:] = shard.nearest_failure
        session.judge.damage.most[:] = shard.most_damage
        return session

    def new_session(
        self, shard: Shard, rows: Rows | None, budget: Budget, log: WorkerLog, outputs: NamedArrays
    ) -> Session:
        """Return a session that has yet to store its seeds, with the original model's `outputs`."""
        region = shard.region
        if self.data is not None and rows is not None:
            data = replace(self.data, raw=rows, count=len(shard.expected))
            region = _with_inputs(region, data.inputs())
        region = region.to(self.model.device.home)
        inputs = seed_inputs(region)
        context = replace(
            self.oracle_context,
            expected=shard.expected,
            seeds=inputs.__getitem__,
            seed_context=shard.context,
        )
        oracle = self.oracle_choice.build(context)
        oracle.ties.first_scores = self.first_scores.to(inputs.device)
        log.keeps_witnesses = self.is_final
        session = Session(
            model=self.model,
            setting=setting_for(self.model, region, oracle, self.criteria),
            prediction=Prediction(shard.predictions, outputs),
            writer=log,
            budget=budget,
            rng=shard.rng,
            oracle_name=self.oracle_choice.text,
            validity_filter=self.validity_filter,
            generates_tests=self.generates_tests,
        )
        session.corpus.can_fail[:] = shard.can_fail
        for coverage, covered in zip(session.coverages, shard.covered, strict=False):
            coverage.covered |= covered
        return session


def take_results(session: Session) -> WorkerResults:
    """Return what a worker's session has found since the last call."""
    assert isinstance(session.writer, WorkerLog)
    results, judge = session.writer.take(), session.judge
    results.proposed, judge.proposed = judge.proposed, Counter()
    results.not_finite, judge.not_finite = judge.not_finite, 0
    results.unconfirmed, judge.unconfirmed = judge.unconfirmed, 0
    results.warnings, results.findings = session.warnings, session.search.findings
    results.notes = [session.model.notes, *(each.criterion.notes for each in session.coverages)]
    results.set_aside = np.flatnonzero(session.corpus.set_aside).tolist()
    return results


def seed_inputs(region: Region) -> Tensor:
    return (region.valid if isinstance(region, RenderedRegion) else region).centres


def _needs_one_judge(job: Job) -> bool:
    """Return whether a test's worth depends on more than the coverage and failures so far."""
    coverages = job.criteria_set.new_coverages()
    return (
        any(each.depends_on_order or each.criterion.total is None for each in coverages)
        or job.validity_filter is not None
        # A clear disagreement between models replaces a stored near tie.
        or bool(job.oracle.oracle.against)
        # Each process numbers the names of such a model's classes as it meets them.
        or job.criteria_set.model.link == LABELS
    )


def _are_rows_of(data: Dataset, inputs: Tensor) -> bool:
    if isinstance(inputs, LazyInputs):
        return bool(inputs.read == data.rows)
    size = max(COMPARED_AT_ONCE // inputs.shape[1:].numel(), 1)
    return inputs.shape == (len(data), *data.shape) and all(
        np.array_equal(to_numpy(inputs[start : start + size]), data.batch(start, start + size))
        for start in range(0, len(data), size)
    )


def _with_inputs(region: Region, inputs: Tensor) -> Region:
    if isinstance(region, RenderedRegion):
        return replace(region, valid=replace(region.valid, centres=inputs))
    assert isinstance(region, Ball)
    return replace(region, centres=inputs)


def _restricted(region: Region, seeds: Array) -> Region:
    """Return the same region around only these seeds."""
    if isinstance(region, RenderedRegion):
        valid = replace(region.valid, centres=region.valid.centres[seeds])
        return replace(region, valid=valid, codes=region.codes[seeds])
    assert isinstance(region, Ball)
    return region.around(seeds)
