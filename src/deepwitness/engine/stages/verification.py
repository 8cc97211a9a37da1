"""The stage that proves or falsifies each seed's robustness. Attacks come first, then proofs.

Seeds are handled in groups, called *shards*. A *certifier* proves them a step at a time, and its
`open` seeds have neither a proof nor a failure.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from deepwitness.attacks.parts.job import AttackJob
from deepwitness.core.arrays import Array
from deepwitness.core.patches import PATCH
from deepwitness.core.pixel_task import PixelTask
from deepwitness.engine.executor import ShardOutcome, map_seeds
from deepwitness.engine.session import Session
from deepwitness.engine.stages.attack import AttackPlan, judge_attacks, new_attack_job
from deepwitness.engine.stages.certification import JudgedCertifier
from deepwitness.engine.stages.pixel_proofs import (
    has_pixel_proofs,
    pixel_findings,
    with_pixel_proofs,
)

QUICK_ATTACK = "pgd:steps=12:step=0.3"
THOROUGH_ATTACK = "apgd"
PATCH_ATTACKS = "patch:places=1:steps=12", "patch:places=16"
"""The quick and the thorough attack under `--patch`."""
PIXEL_TRIES = 3
"""A pixel that no verdict depends on gets a relaxation and two rounds of branch and bound."""


def verify_seeds(session: Session) -> str:
    """Decide every correct seed that has neither a failure nor a proof."""
    # A segmenter's seed that has a verdict may still have pixels to prove.
    wanted = session.corpus.can_fail if has_pixel_proofs(session) else session.undecided()
    return map_seeds(session, _verify_shard, np.flatnonzero(wanted))


def proof_findings(session: Session) -> dict[str, Any]:
    """Return what a suite of `verify` or `radius` stores about its seeds."""
    states = session.states
    reasons = states.unknown_reasons[np.isinf(session.judge.nearest_failure)]
    estimates = {str(seed): figures for seed, figures in enumerate(states.estimates) if figures}
    return {
        "reasons": dict(Counter(filter(None, reasons))),
        "radius": estimates,
        **pixel_findings(session),
    }


def side_attack_job(session: Session, seeds: Array, seeks_damage: bool = False) -> AttackJob:
    """Return a job for an attack that helps a prover, and so ignores the limit on steps."""
    job = new_attack_job(session, seeds, AttackPlan(), seeks_damage)
    job.target.most_steps = math.inf
    return job


def _attacks(session: Session) -> tuple[str, str]:
    """Return the quick and the thorough attack."""
    return PATCH_ATTACKS if session.ball.norm == PATCH else (QUICK_ATTACK, THOROUGH_ATTACK)


def _verify_shard(session: Session, seeds: Array) -> ShardOutcome:
    if len(undecided := seeds[session.undecided()[seeds]]):
        job = side_attack_job(session, undecided)
        judge_attacks(session, job, job.launch(_attacks(session)[0]))
    certifier = JudgedCertifier(session)
    try:
        decide = _Verdicts(session, certifier).decide
        return with_pixel_proofs(session, certifier, seeds, decide, PIXEL_TRIES)
    finally:
        for seed, reason in certifier.reasons.items():
            session.states.unknown_reasons[seed] = None if certifier.proved[seed] else reason


class _Verdicts:
    """Takes a certifier's steps, and attacks the seeds that it does not prove easily."""

    def __init__(self, session: Session, certifier: JudgedCertifier) -> None:
        self._session, self._certifier = session, certifier
        self._attacked, self._damaged = np.zeros((2, len(certifier.open)), dtype=bool)
        """Which seeds have had all of the thorough attack, and of the search for most damage."""

    def decide(self) -> ShardOutcome:
        """Go on until every seed is closed, or the budget is spent. A later call goes on again."""
        session, certifier, budget = self._session, self._certifier, self._session.budget
        while certifier.open.any() and not budget.stop_reason:
            next(certifier.steps, None)
            budget.steps += 1
            if certifier.rounds:
                # The easy seeds are proved by now, so the costly attack has fewer to try.
                self._attack(certifier.open, self._attacked, _attacks(session)[1])
            session.show_progress()
        if isinstance(session.model.task, PixelTask) and not budget.stop_reason:
            # Only an attack can show that pixels which change one by one also change together.
            given_up = np.isin(np.arange(len(certifier.open)), list(certifier.reasons))
            self._attack(given_up & ~certifier.proved, self._damaged, "auto", seeks_damage=True)
        unfinished = np.flatnonzero(certifier.open)
        stop_reason = budget.stop_reason if len(unfinished) else None
        return ShardOutcome(stop_reason or "complete", unfinished)

    def _attack(self, wanted: Array, done: Array, attack: str, seeks_damage: bool = False) -> None:
        """Attack the wanted seeds that are unbroken and not `done`, and then mark them as done."""
        session = self._session
        seeds = np.flatnonzero(wanted & ~done & np.isinf(session.judge.nearest_failure))
        if len(seeds):
            job = side_attack_job(session, seeds, seeks_damage)
            judge_attacks(session, job, job.launch(attack))
            self._certifier.open &= np.isinf(session.judge.nearest_failure)
            done[seeds] = not session.budget.expired
