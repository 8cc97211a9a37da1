"""The judge, which is the only place where a test is accepted.

Generators, attacks and provers only propose. The judge runs each proposal, has the user's original
model confirm it, and stores it if it covers something new or shows a new failure. Where a task
grades its failures by their *damage*, it also stores an attack's test that does more than any
before.

A *point* is what a search varies: an input, or parameters such as an angle from which the input is
made. The *corpus* holds the stored tests in memory. An *outcome* is the way in which a test fails,
such as its wrong class. A *near tie* fails by so little that rounding could undo it. A seed with
such a doubtful result is *set aside*, and counts as unknown. A *trace* holds a batch's neuron
values and scores, and the *oracle* decides whether a test fails.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

import numpy as np
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.corpus import Failures
from deepwitness.core.criterion import Hits
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.model import Prediction
from deepwitness.core.region import Ball
from deepwitness.engine.candidates import Candidates
from deepwitness.engine.damage import StoredDamage
from deepwitness.engine.recorder import Recorder, greedy_cover, pairs_among, progress
from deepwitness.engine.seed_states import SeedStates
from deepwitness.engine.shrinking import Shrinker
from deepwitness.engine.valid_tests import ValidTests
from deepwitness.generators.parts.text_edits import earns_effort
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.regions.conditions import ConditionRegion
from deepwitness.suite.outputs import output_rows
from deepwitness.suite.records import Case, Verdict

JUDGING_COST = 1.5
"""The work of judging a batch, in forward passes."""


class Judge:
    """Keeps a test if it covers something new, or is its seed's first failure with its outcome.

    With a validity filter, it also keeps a test that is new among the valid tests alone.
    """

    def __init__(
        self,
        model: LoadedModel,
        search: Search,
        recorder: Recorder,
        states: SeedStates,
        *,
        region_id: int,
        oracle_name: str,
        valid_tests: ValidTests | None,
    ) -> None:
        """`model` takes inputs, whereas `search.model` takes the region's points."""
        self._model, self._search, self._recorder, self._states = model, search, recorder, states
        self._region_id, self._oracle_name, self._valid_tests = region_id, oracle_name, valid_tests
        self._known_classes = len(model.class_names)
        self.case_ids: list[int] = []
        """The suite's id for each test of the corpus."""
        self._shrinker = Shrinker(search)
        self.failures = 0
        self._only_near_ties: set[tuple[int, int]] = set()
        """The (seed, outcome) pairs whose stored failure is a near tie between two models."""
        self.nearest_failure = search.corpus.nearest_failure
        """For each seed, the distance of its nearest stored failure."""
        self.damage = StoredDamage(model.task, search.corpus.expected)
        self.proposed: Counter[str] = Counter()
        """How many inputs of each generator have been judged."""
        self.not_finite = 0
        """How many proposed inputs had outputs that were NaN or infinite."""
        self.unconfirmed = 0
        """How many counterexamples did not fail in the model's own runtime."""
        self.is_storing = False
        """Whether a batch is being stored. It stays so after an error there."""

    def submit(self, proposal: Proposal) -> None:
        """Judge a proposal of any size. Each batch of it is one transaction of the suite."""
        budget, corpus, writer = self._search.budget, self._search.corpus, self._recorder.writer
        seeds = corpus.seed_of[proposal.parents]
        efforts = np.broadcast_to(proposal.effort, len(seeds))
        size = max(self._model.batch_size, 2)  # A pair of tests must stay together.
        for start in range(0, len(seeds), size):
            # An attack, which reports its effort, may have found a failure in any of its rows.
            if start and budget.expired and not proposal.final and not efforts.any():
                break
            rows = slice(start, start + size)
            with writer.batch():
                proposal.kept[rows] = self.judge(proposal[rows])
                earns = earns_effort(self._search.region, proposal[rows], seeds[rows])
                self._states.add_effort(seeds[rows], efforts[rows] * earns)
                if len(self._model.class_names) > self._known_classes:
                    # A model that answers with names has given one that it had not before.
                    self._known_classes = len(self._model.class_names)
                    writer.describe(model=self._model.describe())
                self.proposed[proposal.generator] += len(seeds[rows])
                coverages, judged = self._recorder.coverages, self.proposed.total()
                writer.add_progress(progress(coverages, "search", budget.elapsed, judged))
                writer.update_run(budget.steps, budget.elapsed)

    def as_counterexamples(self, method: str, seeds: Array, points: Tensor) -> Proposal:
        """Return a proposal of the points that are nearer than their seeds' stored failures."""
        distances = self._search.region.distance(points, seeds)
        nearer = np.flatnonzero(distances < self.nearest_failure[seeds])
        parents = self._search.corpus.seed_tests[seeds[nearer]]
        return Proposal(method, points[nearer], parents, final=True, are_nearest=True)

    def as_most_damaging(self, method: str, seeds: Array, points: Tensor) -> Proposal:
        """Return a proposal of points that are to be stored as they are, if they do more damage."""
        parents = self._search.corpus.seed_tests[seeds]
        return Proposal(method, points, parents, final=True, seeks_damage=True)

    def confirmed(self, seeds: Array) -> Array:
        """Return which seeds have a stored failure, after a counterexample of each was submitted.

        The others are set aside, since one runtime saw a failure there.
        """
        confirmed = np.isfinite(self.nearest_failure[seeds])
        self.unconfirmed += int((~confirmed).sum())
        self._search.corpus.set_aside[seeds[~confirmed]] = True
        return np.asarray(confirmed)

    def judge(self, proposal: Proposal) -> Array:
        """Judge one batch. Return each point's index in the corpus, or -1 if it was not kept."""
        search, generator, parents = self._search, proposal.generator, proposal.parents
        batch = self._run(proposal.points.to(search.device), search.corpus.seed_of[parents])
        batch = replace(batch, are_nearest=proposal.are_nearest, seeks_damage=proposal.seeks_damage)
        search.budget.spend(JUDGING_COST * search.model.cost().of(len(parents)))
        rows = np.array([] if proposal.final else self._new_failures(batch), dtype=int)
        if len(rows := rows[: self._shrinker.room(len(rows))]):
            # A new failure is stored as near to its seed as it can be brought.
            points, seeds = batch.points[rows], batch.seeds[rows]
            shrunk = self._shrinker.shrink(points, seeds, batch.outcomes(rows))
            moved = to_numpy((shrunk != points).flatten(1).any(1))
            if moved.any():
                nearer = self._run(shrunk[moved], seeds[moved])
                self._keep(nearer, generator, parents[rows[moved]], paired=False)
        return self._keep(batch, generator, parents, proposal.paired)

    def admit_seeds(self, seeds: Array, prediction: Prediction) -> None:
        """Store seeds whatever they cover, since regions and proofs refer to them."""
        corpus, oracle = self._search.corpus, self._search.oracle
        batch = self._run(self._search.region.centres[seeds], seeds, are_seeds=True)
        batch = replace(batch, answers=prediction.answers.copy())
        batch.failing[:] = False
        batch.outputs.update(enumerate(output_rows(prediction.outputs)))
        can_fail = np.flatnonzero(corpus.can_fail[seeds])
        if len(can_fail) and (oracle.confirm_overrides or not oracle.keeps_labels):
            batch.confirm(self._search, can_fail, override=True)
        self._store(batch, np.arange(len(seeds)), self._new_coverage(batch), "seed", None)

    def admit_stored(self, points: Tensor, inputs: Tensor, seeds: Array, cases: list[Case]) -> None:
        """Add cases to the corpus that the suite holds from an earlier run."""
        points, inputs = points.to(self._search.device), inputs.to(self._search.device)
        batch = Candidates.stored(self._model, self._search, points, inputs, seeds, cases)
        rows, case_ids = np.arange(len(cases)), [case.id for case in cases]
        for coverage in self._recorder.coverages:
            if coverage.depends_on_order:
                coverage.add_tests(batch.trace, rows, np.array(case_ids))
        self._add_to_corpus(batch, rows, case_ids)
        # A test of another region says nothing about the damage that can be done in this one.
        here = np.array([case.parent is None or case.region == self._region_id for case in cases])
        self.damage.add(batch.answers[here], seeds[here])

    def count_stored(
        self, case_ids: Iterable[int], points: Tensor, seeds: Array, failures: Failures
    ) -> Array:
        """Add cases that the suite holds to the corpus, and return their indices there."""
        self.case_ids += case_ids
        self.failures += len(failures.rows)
        tests = self._search.corpus.add(points, seeds)
        self._search.corpus.add_failures(tests, failures)
        return tests

    def _run(self, points: Tensor, seeds: Array, are_seeds: bool = False) -> Candidates:
        batch = Candidates.run(self._model, self._search, points, seeds, are_seeds)
        self.not_finite += batch.not_finite
        if self._valid_tests:
            batch.valid[:] = self._valid_tests.are_valid(batch.inputs)
            batch.eligible[:] &= batch.valid | (not self._valid_tests.drops_invalid)
        return batch

    def _keep(self, batch: Candidates, generator: str, parents: Array, paired: bool) -> Array:
        """Store the rows that are worth it, and return each row's index in the corpus, or -1."""
        hits, tests = self._new_coverage(batch), np.full(len(parents), -1)
        rows = self._select(batch, hits, paired)
        if len(rows):
            tests[rows] = self._store(batch, rows, hits, generator, parents)
        return tests

    def _new_coverage(self, batch: Candidates) -> list[Hits]:
        """Return what the batch would newly cover: per criterion, and again among valid tests."""
        hits = [coverage.hits(batch.trace) for coverage in self._recorder.coverages]
        if self._valid_tests:
            hits += self._valid_tests.new_coverage(batch.trace, batch.valid)
        return hits

    def _new_failures(self, batch: Candidates) -> list[int]:
        """Return one failing row, if possible a valid one, for each new (seed, outcome) pair.

        Under conditions, a failure is also new if it is milder than its seed's stored ones.
        """
        first_rows: dict[tuple[int, int], int] = {}
        rows = np.flatnonzero(batch.failing & batch.eligible)
        region, distances = self._search.region, np.full(len(batch.seeds), np.inf)
        if isinstance(region, ConditionRegion):
            distances = region.distance(batch.points, batch.seeds)
        is_milder = distances < self.nearest_failure[batch.seeds]
        order = np.lexsort((distances[rows], ~batch.clear[rows], ~batch.valid[rows]))
        for row, outcome in zip(rows[order].tolist(), batch.outcomes(rows[order]), strict=True):
            known = self._search.corpus.failures
            if self._valid_tests and batch.valid[row]:
                known = self._valid_tests.failures
            failure = int(batch.seeds[row]), int(outcome)
            outdoes_tie = batch.clear[row] and failure in self._only_near_ties
            if batch.are_nearest or is_milder[row] or outdoes_tie or failure not in known:
                first_rows.setdefault(failure, row)
        return list(first_rows.values())

    def _select(self, batch: Candidates, hits: list[Hits], paired: bool) -> Array:
        """Return the rows to store. If the original model rejects one, the choice is made again."""
        unconfirmed = np.ones(len(batch.seeds), dtype=bool)
        while True:
            required = self._new_failures(batch)
            if batch.seeks_damage:
                required += self.damage.record_rows(batch.answers, batch.seeds, batch.eligible)
            if paired:
                required += pairs_among(self._recorder.coverages, batch.trace, batch.eligible)
            rows = greedy_cover(hits, batch.eligible, list(dict.fromkeys(required)))
            to_confirm = rows[unconfirmed[rows]]
            if not len(to_confirm):
                return rows
            unconfirmed[to_confirm] = False
            agrees = batch.confirm(self._search, to_confirm, self._search.oracle.confirm_overrides)
            # The damage that counts is that of the original model's answers, which are now known.
            if agrees and not batch.seeks_damage:
                return rows

    def _store(
        self,
        batch: Candidates,
        rows: Array,
        hits: list[Hits],
        generator: str,
        parents: Array | None,
    ) -> Array:
        """Write rows to the suite and return their indices in the corpus. Seeds have no parents."""
        corpus, region = self._search.corpus, self._search.region
        distances = [0.0] * len(rows)
        if parents is not None:
            distances = region.distance(batch.points[rows], batch.seeds[rows]).tolist()
        failing, cases = rows[batch.failing[rows]], []
        outcomes = dict(zip(failing.tolist(), batch.outcomes(failing), strict=True))
        for case_id, row, distance in zip(
            count(self._recorder.writer.next_case), rows.tolist(), distances
        ):
            seed, details = int(batch.seeds[row]), batch.details[row]
            verdict = Verdict.FAILED if batch.failing[row] else Verdict.PASSED
            if not corpus.can_fail[seed]:
                verdict = Verdict.MISCLASSIFIED if parents is None else Verdict.UNJUDGED
            if parents is not None:
                details = details | region.details(batch.points[row])
                wanted = batch.oracle.context.expected[batch.keys[row]]
                if self._search.moves_labels and wanted is not corpus.expected[seed]:
                    details = details | {"expected": as_answer(wanted)}
            elif isinstance(region, Ball):
                details = details | region.seed_details(seed)
            observed = as_answer(batch.answers[row])
            if verdict is Verdict.FAILED and int(outcomes[row]) != observed:
                # With this, a report can count distinct failures without the task's code.
                details = details | {"outcome": int(outcomes[row])}
            if self._valid_tests:
                details = details | {"valid": bool(batch.valid[row])}
            cases.append(
                Case(
                    id=case_id,
                    seed=case_id if parents is None else self.case_ids[corpus.seed_tests[seed]],
                    parent=None if parents is None else self.case_ids[parents[row]],
                    region=self._region_id,
                    data_row=seed if parents is None else None,
                    generator=generator,
                    expected=as_answer(corpus.expected[seed]),
                    observed=observed,
                    verdict=verdict,
                    oracle=self._oracle_name,
                    distance=float(distance),
                    details=details,
                )
            )
        self.is_storing = True
        among_all_tests = hits[: len(self._recorder.coverages)]
        context = self._search.oracle.context.seed_context if parents is None else {}
        self._recorder.writer.add_cases(
            cases,
            to_numpy(batch.inputs[rows]),
            {name: to_numpy(values[batch.seeds[rows]]) for name, values in context.items()},
            [batch.outputs.get(row, {}) for row in rows.tolist()],
        )
        self._recorder.add_witnesses(cases, batch.trace, rows, among_all_tests)
        self.damage.add(batch.answers[rows], batch.seeds[rows])
        tests = self._add_to_corpus(batch, rows, [case.id for case in cases])
        self.is_storing = False
        return tests

    def _add_to_corpus(self, batch: Candidates, rows: Array, case_ids: list[int]) -> Array:
        search, places = self._search, np.flatnonzero(batch.failing[rows])
        failing, distances = rows[places], np.zeros(0)
        if len(failing):
            distances = search.region.distance(batch.points[failing], batch.seeds[failing])
        outcomes, in_batch = batch.outcomes(failing).astype(np.int64), set()
        for row, outcome in zip(failing.tolist(), outcomes.tolist(), strict=True):
            failure = int(batch.seeds[row]), outcome
            if failure in search.corpus.failures or failure in in_batch:
                self._only_near_ties.discard(failure)
            elif batch.details[row].get("near_tie"):
                self._only_near_ties.add(failure)
            in_batch.add(failure)
            if self._valid_tests and batch.valid[row]:
                self._valid_tests.failures.add(failure)
        if self._valid_tests:
            valid = batch.valid[rows]
            self._valid_tests.add(batch.trace, rows[valid], np.array(case_ids)[valid])
        failures = Failures(places, outcomes, distances)
        tests = self.count_stored(case_ids, batch.points[rows], batch.seeds[rows], failures)
        search.frontier.refresh()
        search.frontier.rank(batch.trace, rows, tests)
        return tests
