"""Work on each seed apart, in parts: one after another, or on workers.

A part gets the share of the remaining time that it has of the remaining seeds. If time is left at
the end, the seeds that ran out of it get another turn.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from deepwitness.campaign.base import Campaign, Watcher
from deepwitness.campaign.journal import Yield
from deepwitness.campaign.kit import Brief, Kit
from deepwitness.campaign.seed_states import SeedStates
from deepwitness.core import heap
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget

Outcome = tuple[str, Array]
"""Why it stopped, and the seeds that more time could help."""
Stage = Callable[[Any, Array, Watcher], Outcome]
"""It takes a campaign and some of its seeds, and can be pickled."""

ENDS = "budget", "max-steps", "queries", "complete"
FEWEST_PARTS, MOST_PARTS, AMPLE = 4, 16, 128
"""For each worker. While parts have ample seeds, more of them shorten the wait for the last."""
WORTH_A_TURN = 0.05
"""Of the time."""


class SharingCampaign(Campaign):
    def _first_round(self, stage: Stage, most: int | None, watch: Watcher) -> None:
        """Give every seed the minimum of attack before anything else is done."""
        budget, seeds = self._search.budget, self._unattacked_seeds()

        def watch_seeds(*state: Any) -> None:
            left = len(np.intersect1d(seeds, self._unattacked_seeds()))
            budget.seeds_attacked = len(seeds) - left, len(seeds)
            watch(*state)

        try:
            with self._time_for_first_round():
                watch_seeds(budget, self._ledgers, self._judge.failures)
                self._in_parts(stage, seeds, most, watch_seeds, share_time=False)
        finally:
            budget.seeds_attacked = None
        self._save(now=True)

    def _time_for_first_round(self) -> AbstractContextManager[None]:
        return self._search.budget.first_round()

    def _in_parts(
        self, stage: Stage, seeds: Array, most: int | None, watch: Watcher, share_time: bool = True
    ) -> str:
        """Run a stage on parts of at `most` so many seeds, and return why it stopped.

        Unless they are to `share_time`, each part may take all of the time that is left.
        """
        budget, reasons = self._search.budget, {"complete"}
        while len(seeds):
            count = math.ceil(len(seeds) / (most or len(seeds)))
            if self.crew is None:
                parts = deque(np.array_split(seeds, count))
                outcomes = self._one_by_one(stage, parts, watch, share_time)
            else:
                each = np.clip(len(seeds) // (AMPLE * self.crew.size), FEWEST_PARTS, MOST_PARTS)
                count = min(max(count, int(each) * self.crew.size), len(seeds))
                parts = deque(np.array_split(seeds, count))
                outcomes = self._on_workers(stage, parts, watch, share_time)
            reasons = {*reasons - {"budget"}, *(reason for reason, _ in outcomes)}
            seeds = np.concatenate([seeds[:0], *(own for why, own in outcomes if why == "budget")])
            if count == 1 or budget.remaining <= WORTH_A_TURN * budget.seconds:
                break
        return min(reasons, key=ENDS.index)

    def _one_by_one(
        self, stage: Stage, parts: deque[Array], watch: Watcher, share_time: bool
    ) -> list[Outcome]:
        budget, seconds, outcomes = self._search.budget, self._search.budget.seconds, []
        while parts:
            if share_time and len(parts) > 1:
                budget.seconds = budget.elapsed + budget.remaining / len(parts)
            try:
                outcomes.append(stage(self, parts.popleft(), watch))
            finally:
                budget.seconds = seconds
            self._save()
            heap.trim()
        return outcomes

    def _on_workers(
        self, stage: Stage, parts: deque[Array], watch: Watcher, share_time: bool
    ) -> list[Outcome]:
        assert self.crew is not None
        crew, budget, outcomes = self.crew, self._search.budget, list[Outcome]()
        steps, running = budget.max_steps, dict[object, Array]()

        def hand_out() -> None:
            size = crew.size
            while parts and crew.busy < size and not budget.expired:
                turns = math.ceil((len(parts) + crew.busy) / size) if share_time else 1
                running[tag := object()] = seeds = parts.popleft()
                order = type(self), stage, self._brief(seeds), budget.remaining / turns, steps
                crew.submit(tag, _work, *order)

        hand_out()
        while crew.busy:
            tag, (found, states, spent, (reason, left)) = crew.collect()
            hand_out()
            seeds = running.pop(tag)
            self._absorb(found, seeds, nearer=True)
            self._states[seeds] = states
            budget.steps = max(budget.steps, spent)
            outcomes.append((reason, seeds[left]))
            self._save()
            watch(budget, self._ledgers, self._judge.failures)
        return outcomes + [("budget", seeds) for seeds in parts]

    @classmethod
    def _part(
        cls, kit: Kit, stage: Stage, brief: Brief, budget: Budget
    ) -> tuple[Yield, SeedStates, int, Outcome]:
        campaign = cls._on_worker(replace(kit, criteria=()), brief, budget)
        outcome = stage(campaign, np.arange(len(brief.expected)), lambda *_: None)
        return campaign._yield(), campaign._states, budget.steps, outcome


def _work(
    kit: Kit, _: Any, kind: type[SharingCampaign], stage: Stage, brief: Brief, *limits: Any
) -> Any:
    return kind._part(kit, stage, brief, Budget(*limits))
