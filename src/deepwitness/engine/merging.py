"""Merging a worker's results into the suite. The *coordinator*, which the user started, does it.

As a rule the worker's judge has the last word, and the coordinator runs no model. It only leaves
out the tests that add nothing any more, since another worker was first. A failure's *outcome* is
the way in which it fails, such as its wrong class.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer, object_array
from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Hits
from deepwitness.core.generator import Proposal
from deepwitness.core.task import GradedTask
from deepwitness.engine.recorder import progress
from deepwitness.engine.session import Session
from deepwitness.engine.worker_log import JudgedCase, JudgedSeeds, WorkerResults, failures_among
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.suite.codec import decode_input
from deepwitness.suite.records import Case, Verdict, Witness
from deepwitness.suite.writer import Writer

Failure = tuple[int, int]
"""A seed's index, and an outcome."""


def merge_results(
    session: Session, results: WorkerResults, seeds: Array, only_failures: bool
) -> set[Failure]:
    """Store the tests and proofs that a worker found around these seeds, and return new failures.

    A worker that looked for `only_failures` has its findings about the seeds in their `SeedStates`.
    """
    assert session.worker_setup is not None
    judge, writer, failures = session.judge, session.writer, session.corpus.failures
    proposed = judge.proposed + results.proposed  # Judging the tests again must not count twice.
    if session.worker_setup.is_final:
        new_failures = _adopt_tests(session, results, seeds)
    else:
        known = set(failures)
        for batch in results.batches:
            _judge_again(session, batch, seeds, only_failures)
        new_failures = failures - known
    judge.proposed, budget = proposed, session.budget
    with writer.batch():
        for proof in results.proofs:
            cases = session.case_ids(seeds[proof.seeds])
            writer.add_proof(replace(proof, region=session.region_id, seeds=cases))
        if results.proposed:
            points = progress(session.coverages, "search", budget.elapsed, proposed.total())
            writer.add_progress(points)
            writer.update_run(budget.steps, budget.elapsed)
    for proof in results.proofs:
        if proof.criterion is not None:
            session.coverages[proof.criterion].unreachable.add(proof.requirements)
    _merge_remarks(session, results, seeds)
    if not only_failures:
        session.search.findings.update(results.findings)
    return new_failures


def adopt_seeds(session: Session, judged: JudgedSeeds, seeds: Array) -> None:
    """Store the seeds that a worker has run."""
    writer, hits = session.writer, _new_hits(session, judged.results)
    case_ids = range(writer.next_case, writer.next_case + len(seeds))
    with writer.batch():
        writer.add_rows(judged.rows)
        _add_witnesses(writer, case_ids, hits)
    _count_covered(session, hits)
    session.judge.count_stored(case_ids, torch.zeros(len(seeds), 0), seeds, judged.failures)
    session.judge.damage.most[seeds] = judged.most_damage
    _merge_remarks(session, judged.results, seeds)


def _merge_remarks(session: Session, results: WorkerResults, seeds: Array) -> None:
    session.judge.not_finite += results.not_finite
    session.judge.unconfirmed += results.unconfirmed
    session.corpus.set_aside[seeds[results.set_aside]] = True
    session.warn(*results.warnings)
    all_notes = [session.model.notes, *(each.criterion.notes for each in session.coverages)]
    for notes, worker_notes in zip(all_notes, results.notes, strict=False):
        notes += [note for note in worker_notes if note not in notes]


def _adopt_tests(session: Session, results: WorkerResults, seeds: Array) -> set[Failure]:
    """Store the tests that add coverage, do more damage, or fail anew or nearer to their seed."""
    judge, cases, hits = session.judge, results.cases, _new_hits(session, results)
    owners = seeds[[case.seed for case in cases]]
    is_kept, new_failures = np.zeros(len(cases), dtype=bool), set()
    for criterion_hits in hits.values():
        is_kept[criterion_hits.rows] = True
    for row, (case, seed) in enumerate(zip(cases, owners.tolist(), strict=True)):
        if case.verdict is not Verdict.FAILED:
            continue
        if (failure := (seed, case.outcome)) not in session.corpus.failures:
            new_failures.add(failure)
        is_kept[row] |= failure in new_failures or case.distance < judge.nearest_failure[seed]
    if cases and isinstance(session.model.task, GradedTask):
        all_rows = np.ones(len(cases), dtype=bool)
        is_kept[judge.damage.record_rows(_answers(session, cases), owners, all_rows)] = True
    if is_kept.any():
        kept, places = [cases[row] for row in np.flatnonzero(is_kept)], is_kept.cumsum() - 1
        hits = {index: Hits(places[each.rows], each.requirements) for index, each in hits.items()}
        _store_tests(session, kept, owners[is_kept], hits)
    return new_failures


def _new_hits(session: Session, results: WorkerResults) -> dict[int, Hits]:
    return {
        criterion: hits[~session.coverages[criterion].covered[hits.requirements]]
        for criterion, hits in results.first_hits.items()
    }


def _store_tests(
    session: Session, judged: list[JudgedCase], seeds: Array, hits: dict[int, Hits]
) -> None:
    """Write tests and their witnesses in one transaction, and only then count them as known."""
    assert session.worker_setup is not None
    writer, judge, setup = session.writer, session.judge, session.worker_setup
    case_ids = range(writer.next_case, writer.next_case + len(judged))
    seed_ids = [judge.case_ids[test] for test in session.corpus.seed_tests[seeds].tolist()]
    answers = map(as_answer, session.corpus.expected[seeds])
    cases = [
        Case(
            id=case_id,
            seed=seed_id,
            parent=seed_id,
            region=session.region_id,
            data_row=None,
            generator=case.generator,
            expected=expected,
            observed=case.observed,
            verdict=case.verdict,
            oracle=setup.oracle_choice.text,
            distance=case.distance,
            details=case.details,
        )
        for case, case_id, seed_id, expected in zip(
            judged, case_ids, seed_ids, answers, strict=True
        )
    ]
    with writer.batch():
        inputs = [case.encoded_input for case in judged]
        writer.add_encoded_cases(cases, inputs, outputs=[case.outputs for case in judged])
        _add_witnesses(writer, case_ids, hits)
    _count_covered(session, hits)
    points = (
        _points(session, judged, seeds) if setup.generates_tests else torch.zeros(len(seeds), 0)
    )
    judge.count_stored(case_ids, points, seeds, failures_among(judged))
    if isinstance(session.model.task, GradedTask):
        judge.damage.add(_answers(session, judged), seeds)


def _add_witnesses(writer: Writer, case_ids: range, hits: dict[int, Hits]) -> None:
    for criterion, new in hits.items():
        for row, indices in new.by_row().items():
            writer.add_witness(Witness(criterion, case_ids[row], new.requirements[indices]))


def _count_covered(session: Session, hits: dict[int, Hits]) -> None:
    for criterion, new in hits.items():
        session.coverages[criterion].covered.add(new.requirements)


def _judge_again(
    session: Session, batch: list[JudgedCase], seeds: Array, only_failures: bool
) -> None:
    """Submit a worker's tests to the coordinator's own judge.

    If the worker looked for `only_failures`, a test is kept where it is its seed's nearest failure,
    or its most damaging test.
    """
    judge, generator = session.judge, batch[0].generator
    owners = seeds[[case.seed for case in batch]]
    points = _points(session, batch, owners)
    if not only_failures:
        parents = session.corpus.seed_tests[owners]
        judge.submit(Proposal(generator, points, parents, paired=True, final=True))
        return
    failures = np.flatnonzero([case.verdict is Verdict.FAILED for case in batch])
    judge.submit(judge.as_counterexamples(generator, owners[failures], points[failures]))
    judge.confirmed(owners[failures])
    if isinstance(session.model.task, GradedTask):
        judge.submit(judge.as_most_damaging(generator, owners, points))


def _points(session: Session, cases: list[JudgedCase], seeds: Array) -> Tensor:
    """Return the tests as a search holds them: their inputs, or the parameters that made those."""
    region = session.search.region
    if isinstance(region, RenderedRegion):
        values = np.column_stack([seeds, [case.details["parameters"] for case in cases]])
    else:
        values = np.stack([decode_input(*case.encoded_input) for case in cases])
        values = values.reshape(len(cases), *region.centres.shape[1:])
    return torch.as_tensor(values, dtype=torch.float32, device=session.search.device)


def _answers(session: Session, cases: list[JudgedCase]) -> Array:
    as_array = object_array if session.corpus.expected.dtype == object else np.array
    return as_array([case.observed for case in cases])
