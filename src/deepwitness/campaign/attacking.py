"""Attacks as a campaign: their failures go through the same judge, into the same kind of suite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.attacks import ATTACKS, TRAITS
from deepwitness.attacks.auto import first_round
from deepwitness.attacks.parts.contest import scale_of
from deepwitness.attacks.parts.job import AttackJob
from deepwitness.attacks.parts.target import Target
from deepwitness.bounds import intervals
from deepwitness.bounds.robustness import keep_answers
from deepwitness.campaign.base import Watcher
from deepwitness.campaign.journal import Yield
from deepwitness.campaign.sharing import ENDS, Outcome, SharingCampaign
from deepwitness.core.arrays import Array
from deepwitness.core.images import ImageLayout
from deepwitness.models.graph_model import GraphModel

FIRST_PROOFS = 8
"""If none of so many can be proved, the bounds are too loose for this model."""
PART_BATCHES, LEAST_PART, MOST_PART = 16, 64, 1024
"""The seeds that go through all attacks together. A kill loses the work on one such part."""


@dataclass(frozen=True)
class Plan:
    attacks: Sequence[str]
    pictures: ImageLayout | None
    queries: int | None
    train: Callable[[int], Tensor] | None

    @property
    def joint(self) -> list[str]:
        """The attacks that need all seeds at once."""
        return [text for text in self.attacks if TRAITS[ATTACKS.choose(text).name].joint]


class AttackCampaign(SharingCampaign):
    _denied = 0

    def attack(self, plan: Plan, aims: Array | None, watch: Watcher) -> None:
        self._states.aims[:] = -1 if aims is None else aims
        self._conduct(partial(self._attack, plan, watch))

    def _job(self, plan: Plan, seeds: Array, watch: Watcher) -> AttackJob:
        search, corpus, budget = self._search, self._search.corpus, self._search.budget
        first, aims = search.oracle.ties.first_scores, self._states.aims
        labels = np.resize(corpus.expected, (len(first), *corpus.expected.shape[1:]))
        scale = scale_of(search.model.task.contest(first, labels)[0])
        target = Target(
            *(search.model, search.region, plan.pictures, corpus.expected),
            aims if aims[0] >= 0 else None,
            *(scale, scale * search.oracle.tie_margins(np.arange(len(aims))), budget, search.rng),
            most_queries=math.inf if plan.queries is None else plan.queries,
            most_steps=math.inf if budget.max_steps is None else budget.max_steps,
        )
        (wanted := np.zeros(len(aims), dtype=bool))[seeds] = corpus.judged[seeds]
        states = self._states
        target.queries[:], target.effort[:] = states.queries, states.effort

        def after_batch() -> None:
            states.add_effort(seeds, (target.effort - states.effort)[seeds])
            corpus.set_aside[seeds] |= target.set_aside[seeds]
            watch(budget, self._ledgers, self._judge.failures)

        submit = partial(self._submit, watch)
        return AttackJob(target, wanted, submit, self._prove, plan.train, after_batch=after_batch)

    def _attack(self, plan: Plan, watch: Watcher) -> str:
        search, states = self._search, self._states
        wanted = search.corpus.judged.copy()
        if (on_target := self._on_target()).any():
            wanted &= ~on_target
            self._warnings.append(
                f"the target is already the label of {on_target.sum():,} of the inputs. They count "
                "as robust, and as not attacked."
            )
        settled = np.isfinite(self._judge.nearest) | (
            states.reach >= search.region.describe()["radius"]
        )
        states.unfinished[:] &= wanted & ~settled
        self._warnings += search.findings.get("warnings", [])
        self._start_clock()
        before, reason = len(self._warnings), "interrupted"
        size = int(np.clip(PART_BATCHES * self._model.batch_size, LEAST_PART, MOST_PART))
        stage = partial(AttackCampaign._attack_part, plan=replace(plan, train=None))
        try:
            # Limits on steps and queries are for each seed, so only time can run out unevenly.
            if plan.attacks == ["auto"] and search.budget.seconds < math.inf:
                self._first_round(partial(stage, only_first_round=True), size, watch)
            seeds = np.flatnonzero(states.unfinished)
            if plan.joint:
                reason = self._attack_part(seeds, watch, plan)[0] if len(seeds) else "complete"
            else:
                reason = self._in_parts(stage, seeds, size, watch)
        finally:
            kept = [*search.findings.get("warnings", []), *self._warnings[before:]]
            search.findings["warnings"] = [*dict.fromkeys(kept)]
            self._warnings += self._shortcomings(reason)
        return reason

    def _on_target(self) -> Array:
        """Return for each seed whether it is correct, and its label is the attack's target."""
        corpus, aims = self._search.corpus, self._states.aims
        if aims[0] < 0:
            return np.zeros(len(aims), dtype=bool)
        return np.asarray(corpus.judged & (aims == corpus.expected))

    def _undecided(self) -> Array:
        return np.asarray(super()._undecided() & ~self._on_target())

    def _attack_part(
        self, seeds: Array, watch: Watcher, plan: Plan, only_first_round: bool = False
    ) -> Outcome:
        states, budget, job = self._states, self._search.budget, self._job(plan, seeds, watch)
        target, ran_through = job.target, False
        target.steps[:] = states.steps
        try:
            if only_first_round:
                first_round(job)
            else:
                for text in plan.attacks:
                    job.launch(text)
                ran_through = "budget" not in target.limits_met
        finally:
            blind = job.open & target.flat & ~target.sloped & ~target.searched
            asked = target.queries > states.queries
            states.attacked[seeds] |= (ran_through & asked & ~target.cut_short & ~blind)[seeds]
            states.blind[seeds] = ((blind | states.blind) & ~states.attacked)[seeds]
            ended = ran_through and "max-steps" not in target.limits_met
            states.unfinished[seeds] = job.open[seeds] & (not ended)
            states.queries[:], states.steps[:] = target.queries, target.steps
            budget.steps = max(budget.steps, int(target.steps.max()))
            for name, own in job.tried.items():
                for seed in own:
                    states.tried[seed] += (name,) * (name not in states.tried[seed])
            self._search.findings.update(job.findings)
            self._warnings += [own for own in job.warnings if own not in self._warnings]
            job.after_batch()
        reason = min({*target.limits_met, "complete"}, key=ENDS.index)
        left = states.unfinished & ~states.attacked if only_first_round else states.unfinished
        return reason, seeds[left[seeds]]

    def _findings(self) -> dict[str, Any]:
        on_target = {"on_target": np.flatnonzero(self._on_target()).tolist()}
        return super()._findings() | self._states.of_attacks() | on_target

    def _absorb(self, found: Yield, seeds: Array, nearer: bool) -> None:
        super()._absorb(found, seeds, nearer)
        broken = {int(seed) for _, own, _ in found.tests for seed in seeds[own]} if nearer else ()
        denied = [seed for seed in broken if np.isinf(self._judge.nearest[seed])]
        self._denied += len(denied)
        self._search.corpus.set_aside[denied] = True

    def _shortcomings(self, reason: str) -> list[str]:
        blind = int(self._states.blind.sum())
        cut = self._states.unfinished.any() and reason in ("budget", "max-steps")
        doubts = {
            f"the gradient was zero for {blind:,} of the inputs, so they count as not attacked. "
            "--attack auto goes on without gradients.": blind,
            f"{self._denied:,} failures did not stand in the model's own runtime. Their seeds "
            "count as unknown unless they have another.": self._denied,
            "a limit cut the attack short, and more of it may break further inputs.": cut,
        }
        return [words for words, holds in doubts.items() if holds]

    def _submit(self, watch: Watcher, name: str, seeds: Array, points: Tensor) -> Array:
        self._offer(seeds, points, name, nearer=True)
        watch(self._search.budget, self._ledgers, self._judge.failures)
        standing = np.isfinite(self._judge.nearest[seeds])
        self._denied += int((~standing).sum())
        self._search.corpus.set_aside[seeds[~standing]] = True
        return np.asarray(standing)

    def _prove(self, seeds: Array) -> Array:
        """In their order, for as long as that pays."""
        search, model, proved = self._search, self._search.model, np.zeros(len(seeds), dtype=bool)
        start, size = 0, FIRST_PROOFS
        while isinstance(model, GraphModel) and start < len(seeds) and not search.budget.expired:
            own = seeds[(rows := slice(start, start + size))]
            proved[rows] = keep_answers(model, search.region.box(own), search.corpus.expected[own])
            if not proved[rows].any():
                break
            start, size = start + size, min(2 * size, max(model.batch_size // 4, 1))
        if proved.any():
            self._record_robust(seeds[proved], intervals.METHOD)
        return proved
