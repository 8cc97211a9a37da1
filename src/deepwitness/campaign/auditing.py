"""An audit: attacks, proofs and the search in turn, on one budget and in one suite."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from deepwitness.campaign.attacking import AttackCampaign, Plan
from deepwitness.campaign.base import Watcher
from deepwitness.campaign.sharing import Outcome
from deepwitness.campaign.testing import SearchCampaign
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.region import Ball
from deepwitness.verification.certifying import Certifier

FIRST_STAGE = "seeds"
WEIGHTS = {"attack": 2, "proofs": 1, "search": 1}
"""Each stage may take its part of the time that is left."""
WHOLE_RADIUS = 4
"""Proofs at the whole radius get so many times the work of those at each smaller one."""


class AuditCampaign(SearchCampaign, AttackCampaign):
    _certifiers: Sequence[Certifier] = ()
    """They go on in a second turn."""
    _whole: Budget
    _share = 1.0
    """The running stage's share of the time that was left."""

    def audit(self, plan: Plan, proves: bool, whole: Budget, watch: Watcher) -> None:
        """The `whole` budget's clock is running. The search's own is renewed for each stage."""

        self._whole = whole

        def overall(stage: Budget, *state: Any) -> None:
            whole.seeds_attacked = stage.seeds_attacked
            watch(whole, *state)

        stages = {
            "attack": partial(self._attack, plan, overall),
            "proofs": partial(self._prove_all, overall),
            "search": partial(self._explore, "auto", overall, None, persist=False),
        }
        if not proves:
            del stages["proofs"]
        self._conduct(partial(self._in_turn, stages, whole))

    def _start_clock(self) -> None:
        """A stage's own preparations count too."""

    @contextmanager
    def _time_for_first_round(self) -> Iterator[None]:
        """The first round may take all of the audit's time. Its stage gets a share of the rest."""
        budget, whole = self._search.budget, self._whole
        with whole.first_round():
            budget.seconds = budget.elapsed + whole.remaining
            yield
        budget.seconds = budget.elapsed + self._share * whole.remaining

    def _findings(self) -> dict[str, Any]:
        counts = {"proposed": dict(self._proposed), "not_finite": self._judge.not_finite}
        return super()._findings() | counts

    def _in_turn(self, stages: Mapping[str, Callable[[], str]], whole: Budget) -> str:
        budget, reason, began, ends = self._search.budget, "complete", 0.0, {}
        waiting = [*stages]
        while waiting:
            weights, name = sum(WEIGHTS[own] for own in waiting), waiting.pop(0)
            with self._writer.batch():
                self._writer.update_run(budget.steps, whole.elapsed - began, reason)
                self._writer.begin_run(stage=name)
            self._save(now=True)
            began = whole.elapsed
            self._share = WEIGHTS[name] / weights
            budget.renew(self._share * whole.remaining)
            reason = ends[name] = stages[name]()
            if name == "search" and ends.get("proofs") == "budget" != reason:
                waiting.append("proofs")
        return reason

    def _prove_all(self, watch: Watcher) -> str:
        region, states = self._search.region, self._states
        assert isinstance(region, Ball)
        seeds = np.flatnonzero(self._search.corpus.judged & (states.reach < region.radius))
        return self._in_parts(AuditCampaign._prove_radii, seeds, None, watch)

    def _prove_radii(self, seeds: Array, watch: Watcher) -> Outcome:
        """At each radius of the curve. A proof at one holds at all smaller ones."""
        region, budget = self._search.region, self._search.budget
        assert isinstance(region, Ball)
        radii = region.smaller_radii()[:0:-1] or [0.0]
        self._certifiers = self._certifiers or [
            self._certifying(),
            *map(self._certifying, radii[1:]),
        ]
        certifiers, work = self._certifiers, np.zeros(len(radii))
        while going := [place for place, own in enumerate(certifiers) if own.open.any()]:
            if budget.stop_reason:
                left = np.any([own.open for own in certifiers], axis=0)
                return budget.stop_reason, np.flatnonzero(left)
            place, before = min(going, key=work.__getitem__), budget.work
            next(certifiers[place].steps, None)
            work[place] += (budget.work - before) / (1 if place else WHOLE_RADIUS)
            budget.steps += 1
            proved = np.logical_or.accumulate([own.proved for own in certifiers])
            for own, radius, known in zip(certifiers, radii, proved, strict=True):
                own.open &= ~known & (self._judge.nearest > radius * (1 + 1e-5))
            watch(budget, self._ledgers, self._judge.failures)
        return "complete", seeds[:0]
