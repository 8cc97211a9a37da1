"""Local robustness, and the safe radius, as campaigns. Attacks come first, and proofs after."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.campaign.attacking import AttackCampaign, Plan
from deepwitness.campaign.base import Campaign, Watcher
from deepwitness.campaign.sharing import Outcome, Stage
from deepwitness.core.arrays import Array
from deepwitness.core.region import Ball
from deepwitness.models.graph_model import GraphModel
from deepwitness.verification import attempt, global_search
from deepwitness.verification.bracketing import Bracketing, Surroundings
from deepwitness.verification.clever import clever
from deepwitness.verification.manipulations import ladders

QUICK = "pgd:steps=12:step=0.3"
THOROUGH = "apgd"
MINIMAL = {"linf": ["deepfool", "fab:steps=25"], "l2": ["deepfool", "ddn:steps=100"]}
SIDE_SHARE = 0.25
"""Of the time, for the minimal attacks; and again for CLEVER."""
RADIUS_METHODS = ("auto", "lipschitz", "layers")


class VerifyCampaign(AttackCampaign):
    def verify(self, watch: Watcher) -> None:
        region, reach = self._search.region, self._states.reach
        assert isinstance(region, Ball)
        undecided = np.isinf(self._judge.nearest) & (reach < region.radius)
        self._conduct(partial(self._over, undecided, VerifyCampaign._verify, watch))

    def bracket(self, method: str, features: Sequence[int] | None, watch: Watcher) -> None:
        stage = partial(VerifyCampaign._bracket, method=method, features=features)
        self._conduct(partial(self._over, np.True_, stage, watch))

    def _over(self, wanted: Any, stage: Stage, watch: Watcher) -> str:
        self._start_clock()
        return self._in_parts(
            stage, np.flatnonzero(wanted & self._search.corpus.judged), None, watch
        )

    def _findings(self) -> dict[str, Any]:
        reasons = self._states.reasons[np.isinf(self._judge.nearest)]
        estimates = {str(seed): own for seed, own in enumerate(self._states.estimates) if own}
        own = {"reasons": dict(Counter(filter(None, reasons))), "radius": estimates}
        return Campaign._findings(self) | own

    def _launch(self, texts: Sequence[str], seeds: Array, watch: Watcher) -> None:
        for text in texts:
            job = self._job(Plan([], None, None, None), seeds, watch)
            job.target.most_steps = math.inf
            job.launch(text)

    def _verify(self, seeds: Array, watch: Watcher) -> Outcome:
        budget = self._search.budget
        self._launch([QUICK], seeds, watch)
        certifier, thorough = self._certifying(), False
        try:
            while certifier.open.any() and not budget.stop_reason:
                next(certifier.steps, None)
                budget.steps += 1
                if certifier.rounds and not thorough:
                    self._launch([THOROUGH], np.flatnonzero(certifier.open), watch)
                    certifier.open &= np.isinf(self._judge.nearest)
                    thorough = True
                watch(budget, self._ledgers, self._judge.failures)
        finally:
            self._states.reasons[[*certifier.reasons]] = [*certifier.reasons.values()]
        left = np.flatnonzero(certifier.open)
        return (budget.stop_reason if len(left) else None) or "complete", left

    def _bracket(
        self, seeds: Array, watch: Watcher, method: str, features: Sequence[int] | None
    ) -> Outcome:
        search, budget, states = self._search, self._search.budget, self._states
        assert isinstance(search.model, GraphModel)
        assert isinstance(search.region, Ball)
        around = Surroundings(search.model, search.region, search.corpus.expected, features)
        seconds = budget.seconds
        if method == "layers":
            return self._by_layers(around, seeds.tolist()), seeds[:0]

        def confirm(seed: int, points: Tensor) -> float:
            self._offer(np.full(len(points), seed), points, nearer=True)
            return float(self._judge.nearest[seed])

        def record(seed: int, radius: float, method: str, work: float) -> None:
            own = {} if features is None else {"features": list(features)}
            self._record_robust(np.array([seed]), method, radius=radius, work=work, **own)

        prover = attempt.METHOD if method == "auto" else global_search.METHOD
        limits = search.region.radius * search.corpus.judged
        brackets = Bracketing(around, limits, confirm, record, prover)
        if features is None and method == "auto":
            budget.seconds = SIDE_SHARE * seconds
            self._launch(
                MINIMAL[search.region.norm], seeds[np.isinf(self._judge.nearest[seeds])], watch
            )
        brackets.lower[:], brackets.upper[:] = states.reach.clip(min=0), self._judge.nearest
        budget.seconds = seconds
        if method == "auto":
            brackets.by_intervals(budget)
        budget.seconds = min(budget.elapsed + SIDE_SHARE * seconds, seconds)
        for seed in (seed for seed in seeds.tolist() if not states.estimates[seed]):
            self._describe(around, seed, brackets.upper[seed], ranges=method == "lipschitz")
        budget.seconds = seconds
        self._save(now=True)
        brackets.run(budget, lambda: watch(budget, self._ledgers, self._judge.failures))
        self._warnings += [
            f"some bracket cannot be narrowed, because {attempt.REASONS[reason]}."
            for reason in sorted(brackets.reasons - {attempt.ROUNDING})
        ]
        return budget.stop_reason or "complete", seeds

    def _describe(self, around: Surroundings, seed: int, upper: float, ranges: bool) -> None:
        """CLEVER, in a ball that reaches the nearest failure; and the range of the seed's score."""
        search, region, own = self._search, around.region, {}
        if search.budget.expired:
            return
        problem = around.problem(seed, min(upper, region.radius))
        units = torch.tensor(region.high - region.low if region.relative else 1).float()
        estimate = clever(problem, region.centres[[seed]], units, search.rng, search.budget)
        if ranges:
            single = around.model.outputs == 1 or around.model.task.tolerance is not None
            output = 0 if single else int(around.expected[seed])
            whole, work = around.problem(seed, region.radius), attempt.FIRST_WORK
            ends = global_search.output_range(whole, output, search.budget, work)
            own["output_range"] = ends if np.isfinite(ends).all() else None
        self._states.estimates[seed] = {"clever": estimate, **own}

    def _by_layers(self, around: Surroundings, seeds: list[int]) -> str:
        search, budget, region = self._search, self._search.budget, around.region
        for seed in seeds:
            box, exhausted = around.box(np.array([seed]), region.radius), list[dict[str, object]]()
            self._states.estimates[seed] = {"exhausted": exhausted}
            for ladder in ladders(search.model, region.centres[[seed]], box):
                if budget.stop_reason:
                    return budget.stop_reason
                own = np.full(len(ladder.points), seed)
                wrong = search.failure_margins(ladder.points, own) > search.oracle.tie_margins(own)
                failing = ladder.points[np.flatnonzero(wrong)]
                if len(failing):
                    nearest = failing[np.argsort(region.distance(failing, own[: len(failing)]))[:4]]
                    self._offer(own[: len(nearest)], nearest, "layers", nearer=True)
                counts = {
                    "combinations": len(own),
                    "reached": ladder.reached,
                    "failing": len(failing),
                }
                exhausted.append({"layer": ladder.layer, "neurons": ladder.neurons, **counts})
                budget.steps += 1
        return "complete"
