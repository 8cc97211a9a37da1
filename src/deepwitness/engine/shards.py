"""Moving a *shard*, which is some of a run's seeds, to a worker, and the worker's results back.

The worker opens a session of its own for them. Only the *coordinator*, which is the process that
the user started, writes the suite.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Context, context_rows
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import Criterion
from deepwitness.core.generator import Proposal
from deepwitness.core.model import Prediction
from deepwitness.core.oracle import Oracle, OracleContext
from deepwitness.core.region import Ball, Region
from deepwitness.core.registry import Choice
from deepwitness.core.task import GradedTask
from deepwitness.engine.job import Job
from deepwitness.engine.seed_states import SeedStates
from deepwitness.engine.session import Session
from deepwitness.engine.worker_log import WorkerLog, WorkerResults
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.regions import setting_for
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.validity.base import Filter


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Some seeds of a session, with what is known about each. Its tensors are on the CPU."""

    region: Region
    context: Context
    """The model's other inputs for each seed, which no search changes."""
    predictions: Array
    expected: Array
    nearest_failure: Array
    most_damage: Array
    states: SeedStates
    rng: np.random.Generator

    @classmethod
    def of(cls, session: Session, seeds: Array) -> Self:
        return cls(
            region=_restricted(session.search.region, seeds).to(torch.device("cpu")),
            context=context_rows(session.search.oracle.context.seed_context, seeds),
            predictions=session.predictions[seeds],
            expected=session.corpus.expected[seeds],
            nearest_failure=session.judge.nearest_failure[seeds],
            most_damage=session.judge.damage.most[seeds],
            states=session.states[seeds],
            rng=session.search.rng.spawn(1)[0],
        )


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

    @classmethod
    def of(cls, job: Job) -> Self:
        oracle = job.oracle.oracle
        without_seeds: dict[str, Any] = {"expected": None, "seeds": None, "seed_context": {}}
        return cls(
            model=job.criteria_set.model,
            criteria=job.criteria_set.criteria,
            oracle_choice=job.oracle.choice,
            oracle_context=replace(oracle.context, **without_seeds),
            first_scores=oracle.ties.first_scores.cpu(),
            validity_filter=job.validity_filter,
            generates_tests=job.generates_tests,
        )

    def open_session(self, shard: Shard, budget: Budget) -> Session:
        """Return a session like the coordinator's, for the seeds of one shard."""
        region = shard.region.to(self.model.device.home)
        inputs = (region.valid if isinstance(region, RenderedRegion) else region).centres
        context = replace(
            self.oracle_context,
            expected=shard.expected,
            seeds=inputs.__getitem__,
            seed_context=shard.context,
        )
        oracle = self.oracle_choice.build(context)
        oracle.ties.first_scores = self.first_scores.to(inputs.device)
        session = Session(
            model=self.model,
            setting=setting_for(self.model, region, oracle, self.criteria),
            prediction=Prediction(shard.predictions, {}),
            writer=WorkerLog(),
            budget=budget,
            rng=shard.rng,
            oracle_name=self.oracle_choice.text,
            validity_filter=self.validity_filter,
            generates_tests=self.generates_tests,
        )
        session.store_seeds()
        session.states[np.arange(len(shard.expected))] = shard.states
        session.judge.nearest_failure[:] = shard.nearest_failure
        session.judge.damage.most[:] = shard.most_damage
        return session


def take_results(session: Session) -> WorkerResults:
    """Return what a worker's session has found since the last call."""
    assert isinstance(session.writer, WorkerLog)
    results, judge = session.writer.take(), session.judge
    results.proposed, judge.proposed = judge.proposed, Counter()
    results.not_finite, judge.not_finite = judge.not_finite, 0
    results.warnings, results.findings = session.warnings, session.search.findings
    results.model_notes = session.model.notes
    results.set_aside = np.flatnonzero(session.corpus.set_aside).tolist()
    return results


def merge_results(
    session: Session, results: WorkerResults, seeds: Array, only_failures: bool
) -> None:
    """Judge the tests that a worker found around these seeds, and store its proofs.

    If the worker looked for `only_failures`, a test is kept where it is its seed's nearest failure,
    or its most damaging test.
    """
    judge, corpus = session.judge, session.corpus
    proposed = judge.proposed + results.proposed  # Judging the tests again must not count twice.
    for generator, shard_seeds, values, failed in results.tests:
        owners = seeds[shard_seeds]
        if isinstance(session.search.region, RenderedRegion):
            values[:, 0] = owners  # Such a point starts with its seed's index, which was local.
        points = torch.as_tensor(values, device=session.search.device)
        if only_failures:
            failures = np.flatnonzero(failed)
            judge.submit(judge.as_counterexamples(generator, owners[failures], points[failures]))
            judge.confirmed(owners[failures])
            if isinstance(session.model.task, GradedTask):
                judge.submit(judge.as_most_damaging(generator, owners, points))
        else:
            parents = corpus.seed_tests[owners]
            judge.submit(Proposal(generator, points, parents, paired=True, final=True))
    for proof in results.proofs:
        cases = session.case_ids(seeds[proof.seeds])
        with session.writer.batch():
            session.writer.add_proof(replace(proof, region=session.region_id, seeds=cases))
        if proof.criterion is not None:
            session.coverages[proof.criterion].unreachable.add(proof.requirements)
    judge.proposed = proposed
    judge.not_finite += results.not_finite
    corpus.set_aside[seeds[results.set_aside]] = True
    session.warn(*results.warnings)
    notes = session.model.notes
    notes.extend(note for note in results.model_notes if note not in notes)
    if not only_failures:  # The findings about single seeds come back in their `SeedStates`.
        session.search.findings.update(results.findings)


def _restricted(region: Region, seeds: Array) -> Region:
    """Return the same region around only these seeds."""
    if isinstance(region, RenderedRegion):
        valid = replace(region.valid, centres=region.valid.centres[seeds])
        return replace(region, valid=valid, codes=region.codes[seeds])
    assert isinstance(region, Ball)
    return region.around(seeds)
