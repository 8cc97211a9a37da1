"""Judging proposals. Nothing that a generator believes counts until it has been through here."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.campaign.recorder import Recorder, greedy_cover, pairs_among
from deepwitness.campaign.shrinking import shrink
from deepwitness.campaign.valid_account import ValidAccount
from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Hits
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.model import Model
from deepwitness.core.trace import Trace
from deepwitness.suite.records import Case, Verdict


@dataclass(frozen=True)
class _Batch:
    """Points that have been run. Confirming a row may change its entries."""

    points: Tensor
    inputs: Tensor
    seeds: Array
    trace: Trace
    answers: Array
    failing: Array
    eligible: Array
    valid: Array
    details: list[dict[str, Any]]


class Judge:
    """Keeps a test if it covers something new, or is a seed's first failure with its outcome.

    With a validity filter, the same holds once more among the valid tests alone.
    """

    def __init__(
        self,
        model: Model,
        search: Search,
        recorder: Recorder,
        labels: tuple[int, str],
        account: ValidAccount | None,
    ) -> None:
        """`model` takes inputs. `labels` are the id of the region and the name of the oracle."""
        self._model, self._search, self._recorder, self._account = model, search, recorder, account
        self._region, self._oracle = labels
        self.case_ids: list[int] = []
        """The id of each test of the corpus."""
        self.failures = 0
        self.nearest = np.full(len(search.corpus.expected), np.inf)
        """For each seed, the distance of its nearest stored failure."""
        self.not_finite = 0
        """How many proposals had outputs that were NaN or infinite, and could not be judged."""

    def admit_seeds(self, seeds: Array, answers: Array) -> None:
        """Seeds are stored whatever they cover, since regions and proofs refer to them."""
        corpus, oracle = self._search.corpus, self._search.oracle
        batch = self._run(self._search.region.centres[seeds], seeds, are_seeds=True)
        batch = replace(batch, answers=answers.copy(), failing=np.zeros(len(seeds), dtype=bool))
        judged, rows = np.flatnonzero(corpus.judged[seeds]), np.arange(len(seeds))
        if len(judged) and (oracle.overrules or not oracle.keeps_labels):
            self._confirm(batch, judged, overrule=True)
        self._store(batch, rows, self._hits(batch), "seed", None)

    def admit_stored(self, points: Tensor, inputs: Tensor, seeds: Array, cases: list[Case]) -> None:
        """Take up cases that the suite holds from an earlier run."""
        batch = _Batch(
            points,
            inputs,
            seeds,
            self._model.run(inputs),
            answers=np.array([case.observed for case in cases]),
            failing=np.array([case.verdict is Verdict.FAILED for case in cases]),
            eligible=np.ones(len(cases), dtype=bool),
            valid=np.array([case.details.get("valid", True) for case in cases]),
            details=[],
        )
        rows, ids = np.arange(len(cases)), [case.id for case in cases]
        for ledger in self._recorder.ledgers:
            if ledger.remembers:
                ledger.claim(batch.trace, rows, np.array(ids))
        self._enter(batch, rows, ids)

    def judge(self, proposal: Proposal) -> Array:
        """For each point its index in the corpus, or -1 if it was not kept."""
        search, name, parents = self._search, proposal.generator, proposal.parents
        batch = self._run(proposal.points, search.corpus.seed_of[parents])
        search.budget.spend(1.5 * search.model.cost().of(len(parents)))
        # A new failure is stored as near to its seed as it can be brought.
        if len(new := np.array([] if proposal.final else self._new_failures(batch), dtype=int)):
            nearer = shrink(search, batch.points[new], batch.seeds[new], self._outcomes(batch)[new])
            new = new[moved := (nearer != batch.points[new]).flatten(1).any(1).numpy()]
            if len(new):
                self._keep(self._run(nearer[moved], batch.seeds[new]), name, parents[new], False)
        return self._keep(batch, name, parents, proposal.paired)

    def _run(self, points: Tensor, seeds: Array, are_seeds: bool = False) -> _Batch:
        search, oracle = self._search, self._search.oracle
        inputs = search.region.render(points)
        trace = self._model.run(inputs)
        assert trace.scores is not None
        if are_seeds:
            oracle.ties.record(seeds, trace.scores)
        answers = self._model.task.answers(trace.scores.numpy())
        judgeable = self._model.task.usable(trace.scores.numpy()) | oracle.judges_nan
        self.not_finite += int((~judgeable).sum())
        margins, allowed = (
            oracle.margin(trace, seeds).numpy(),
            search.region.contains(points, seeds),
        )
        failing = (margins > oracle.tie_margins(seeds)) & search.corpus.judged[seeds]
        near_tie = oracle.may_fail(margins, answers, seeds) & ~failing
        self._set_aside(seeds[allowed & (near_tie | ~judgeable)])
        eligible = allowed & judgeable
        valid = np.ones(len(seeds), dtype=bool)
        if self._account:
            valid = self._account.check(inputs)
            eligible &= valid | (not self._account.only)
        details: list[dict[str, Any]] = [{} for _ in seeds]
        return _Batch(points, inputs, seeds, trace, answers, failing, eligible, valid, details)

    def _set_aside(self, seeds: Array) -> None:
        self._search.corpus.set_aside[seeds] = True

    def _keep(self, batch: _Batch, generator: str, parents: Array, paired: bool) -> Array:
        hits, tests = self._hits(batch), np.full(len(parents), -1)
        if len(rows := self._select(batch, hits, paired)):
            tests[rows] = self._store(batch, rows, hits, generator, parents)
        return tests

    def _hits(self, batch: _Batch) -> list[Hits]:
        """For each criterion, and then for each among the valid tests."""
        among_valid = self._account.hits(batch.trace, batch.valid) if self._account else []
        return self._recorder.fresh(batch.trace) + among_valid

    def _outcomes(self, batch: _Batch) -> Array:
        return self._search.oracle.outcomes(batch.answers, batch.seeds)

    def _new_failures(self, batch: _Batch) -> list[int]:
        """The first row of each kind that the suite lacks."""
        firsts: dict[tuple[int, int], int] = {}
        rows, outcomes = np.flatnonzero(batch.failing & batch.eligible), self._outcomes(batch)
        for row in rows[np.argsort(~batch.valid[rows], kind="stable")].tolist():
            known = self._search.corpus.failures
            if self._account and batch.valid[row]:
                known = self._account.failures
            if (kind := (int(batch.seeds[row]), int(outcomes[row]))) not in known:
                firsts.setdefault(kind, row)
        return list(firsts.values())

    def _select(self, batch: _Batch, hits: list[Hits], paired: bool) -> Array:
        """The rows to store, each confirmed."""
        unconfirmed = np.ones(len(batch.seeds), dtype=bool)
        while True:
            taken = self._new_failures(batch)
            if paired:
                taken += pairs_among(self._recorder.ledgers, batch.trace, batch.eligible)
            rows = greedy_cover(hits, batch.eligible, list(dict.fromkeys(taken)))
            if not len(asked := rows[unconfirmed[rows]]):
                return rows
            unconfirmed[asked] = False
            if self._confirm(batch, asked, self._search.oracle.overrules):
                return rows

    def _confirm(self, batch: _Batch, rows: Array, overrule: bool) -> bool:
        """Ask the user's original model, whose answers stand. True if it sees all rows as we do.

        Unless it is to `overrule`, a row is dropped if it fails by less than the tie margin, or if
        the original sees it otherwise: its verdict might not replay.
        """
        search, seeds = self._search, batch.seeds[rows]
        verdicts, ours = search.oracle.confirm(batch.inputs[rows], seeds), self._outcomes(batch)
        search.budget.spend(search.model.cost().of(search.oracle.runs * len(rows)))
        batch.answers[rows], failed = (
            verdicts.answers,
            verdicts.failed & search.corpus.judged[seeds],
        )
        agrees = (self._outcomes(batch) == ours)[rows] & (failed == batch.failing[rows])
        for row, details in zip(rows.tolist(), verdicts.details or (), strict=False):
            batch.details[row] = details
        if overrule:
            batch.failing[rows] = failed
        else:
            batch.eligible[rows] = agrees
            self._set_aside(seeds[~agrees & (failed | batch.failing[rows])])
        return bool(agrees.all())

    def _store(
        self, batch: _Batch, rows: Array, hits: list[Hits], generator: str, parents: Array | None
    ) -> Array:
        """Without `parents`, the rows are seeds."""
        corpus, region = self._search.corpus, self._search.region
        distances = region.distance(batch.points, batch.seeds)

        def case(id_: int, row: int) -> Case:
            seed, apart = int(batch.seeds[row]), Verdict.MISCLASSIFIED
            origin, parent, details = id_, None, batch.details[row]
            if parents is not None:
                origin, parent = self.case_ids[corpus.seed_tests[seed]], self.case_ids[parents[row]]
                apart, details = Verdict.UNJUDGED, details | region.details(batch.points[row])
            verdict = Verdict.FAILED if batch.failing[row] else Verdict.PASSED
            return Case(
                id=id_,
                seed=origin,
                parent=parent,
                region=self._region,
                data_row=seed if parents is None else None,
                generator=generator,
                expected=as_answer(corpus.expected[seed]),
                observed=as_answer(batch.answers[row]),
                verdict=verdict if corpus.judged[seed] else apart,
                oracle=self._oracle,
                distance=float(distances[row]),
                details=details | ({"valid": bool(batch.valid[row])} if self._account else {}),
            )

        own = hits[: len(self._recorder.ledgers)]
        return self._enter(
            batch, rows, self._recorder.store(batch.inputs, batch.trace, rows, own, case)
        )

    def _enter(self, batch: _Batch, rows: Array, ids: list[int]) -> Array:
        search, outcomes = self._search, self._outcomes(batch)
        if len(failing := rows[batch.failing[rows]]):
            seeds = batch.seeds[failing]
            np.minimum.at(self.nearest, seeds, search.region.distance(batch.points[failing], seeds))
        for row in failing.tolist():
            search.corpus.failures.add(kind := (int(batch.seeds[row]), int(outcomes[row])))
            self.failures += 1
            if self._account and batch.valid[row]:
                self._account.failures.add(kind)
        if self._account:
            valid = batch.valid[rows]
            self._account.enter(batch.trace, rows[valid], np.array(ids)[valid])
        self.case_ids += ids
        tests = search.corpus.add(batch.points[torch.from_numpy(rows)], batch.seeds[rows])
        search.frontier.refresh()
        search.frontier.rank(batch.trace, rows, tests)
        return tests
