"""Merging a worker's results into the suite. The *coordinator*, which the user started, does it.

As a rule the worker's judge has the last word, and the coordinator runs no model. It only leaves
out the tests that add nothing any more, since another worker was first. A failure's *outcome* is
the way in which it fails, such as its wrong class.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer, object_array
from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.corpus import Failures
from deepwitness.core.criterion import Hits
from deepwitness.core.generator import Proposal
from deepwitness.core.task import GradedTask
from deepwitness.engine.recorder import progress
from deepwitness.engine.session import Session
from deepwitness.engine.worker_log import JudgedCase, WorkerResults
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.suite.codec import decode_input
from deepwitness.suite.records import Case, Verdict, Witness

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


def adopt_seeds(
    session: Session, results: WorkerResults, seeds: Array, outputs: Sequence[NamedArrays]
) -> None:
    """Store the seeds that a worker has run. `outputs` has the original model's, or is empty."""
    cases = results.cases
    if outputs:
        pairs = zip(cases, outputs, strict=True)
        outputs = [case.outputs or named for case, named in pairs]
    outputs = outputs or [case.outputs for case in cases]
    _store(session, cases, seeds, _new_hits(session, results), outputs, are_seeds=True)
    _merge_remarks(session, results, seeds)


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
        if (failure := (seed, _outcome(case))) not in session.corpus.failures:
            new_failures.add(failure)
        is_kept[row] |= failure in new_failures or case.distance < judge.nearest_failure[seed]
    if cases and isinstance(session.model.task, GradedTask):
        all_rows = np.ones(len(cases), dtype=bool)
        is_kept[judge.damage.record_rows(_answers(session, cases), owners, all_rows)] = True
    if is_kept.any():
        kept, places = [cases[row] for row in np.flatnonzero(is_kept)], is_kept.cumsum() - 1
        hits = {index: Hits(places[each.rows], each.requirements) for index, each in hits.items()}
        _store(session, kept, owners[is_kept], hits, [case.outputs for case in kept])
    return new_failures


def _new_hits(session: Session, results: WorkerResults) -> dict[int, Hits]:
    return {
        criterion: hits[~session.coverages[criterion].covered[hits.requirements]]
        for criterion, hits in results.first_hits.items()
    }


def _store(
    session: Session,
    judged: list[JudgedCase],
    seeds: Array,
    hits: dict[int, Hits],
    outputs: Sequence[NamedArrays],
    are_seeds: bool = False,
) -> None:
    """Write cases and their witnesses in one transaction, and only then count them as known."""
    assert session.worker_setup is not None
    writer, corpus, oracle = session.writer, session.corpus, session.worker_setup.oracle_choice.text
    first_id, cases = writer.next_case, []
    seed_tests, expected = corpus.seed_tests[seeds].tolist(), corpus.expected[seeds]
    are_labels = expected.ndim == 1 and expected.dtype.kind in "iu"
    answers = expected.tolist() if are_labels else [as_answer(each) for each in expected]
    columns = zip(count(first_id), judged, seeds.tolist(), seed_tests, answers)
    for case_id, case, seed, test, answer in columns:
        seed_id = case_id if are_seeds else session.judge.case_ids[test]
        cases.append(
            Case(
                id=case_id,
                seed=seed_id,
                parent=None if are_seeds else seed_id,
                region=session.region_id,
                data_row=seed if are_seeds else None,
                generator=case.generator,
                expected=answer,
                observed=case.observed,
                verdict=case.verdict,
                oracle=oracle,
                distance=case.distance,
                details=case.details,
            )
        )
    context = session.search.oracle.context.seed_context if are_seeds else {}
    context_rows = {name: to_numpy(values[seeds]) for name, values in context.items()}
    with writer.batch():
        inputs = [case.encoded_input for case in judged]
        writer.add_encoded_cases(cases, inputs, context_rows, outputs)
        for criterion, new in hits.items():
            for row, indices in new.by_row().items():
                writer.add_witness(Witness(criterion, first_id + row, new.requirements[indices]))
    for criterion, new in hits.items():
        session.coverages[criterion].covered.add(new.requirements)
    needs_points = session.worker_setup.generates_tests and not are_seeds
    points = _points(session, judged, seeds) if needs_points else torch.zeros(len(seeds), 0)
    case_ids = range(first_id, first_id + len(cases))
    session.judge.count_stored(case_ids, points, seeds, _failures_among(judged))
    if isinstance(session.model.task, GradedTask):
        session.judge.damage.add(_answers(session, judged), seeds)


def _failures_among(cases: list[JudgedCase]) -> Failures:
    rows = [row for row, case in enumerate(cases) if case.verdict is Verdict.FAILED]
    outcomes = np.array([_outcome(cases[row]) for row in rows], dtype=np.int64)
    distances = np.array([cases[row].distance for row in rows])
    return Failures(np.array(rows, dtype=np.int64), outcomes, distances)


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


def _outcome(case: JudgedCase) -> int:
    outcome: int = case.details.get("outcome", case.observed)
    return outcome


def _answers(session: Session, cases: list[JudgedCase]) -> Array:
    as_array = object_array if session.corpus.expected.dtype == object else np.array
    return as_array([case.observed for case in cases])
