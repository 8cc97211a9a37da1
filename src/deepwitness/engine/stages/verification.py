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
from deepwitness.engine.executor import ShardOutcome, map_seeds
from deepwitness.engine.session import Session
from deepwitness.engine.stages.attack import AttackPlan, judge_attacks, new_attack_job
from deepwitness.engine.stages.certification import JudgedCertifier

QUICK_ATTACK = "pgd:steps=12:step=0.3"
THOROUGH_ATTACK = "apgd"
PATCH_ATTACKS = "patch:places=1:steps=12", "patch:places=16"
"""The quick and the thorough attack under `--patch`."""


def verify_seeds(session: Session) -> str:
    """Decide every correct seed that has neither a failure nor a proof."""
    return map_seeds(session, _verify_shard, np.flatnonzero(session.undecided()))


def proof_findings(session: Session) -> dict[str, Any]:
    """Return what a suite of `verify` or `radius` stores about its seeds."""
    states = session.states
    reasons = states.unknown_reasons[np.isinf(session.judge.nearest_failure)]
    estimates = {str(seed): figures for seed, figures in enumerate(states.estimates) if figures}
    return {"reasons": dict(Counter(filter(None, reasons))), "radius": estimates}


def side_attack_job(session: Session, seeds: Array) -> AttackJob:
    """Return a job for an attack that helps a prover, and so ignores the limit on steps."""
    job = new_attack_job(session, seeds, AttackPlan())
    job.target.most_steps = math.inf
    return job


def _verify_shard(session: Session, seeds: Array) -> ShardOutcome:
    budget, job = session.budget, side_attack_job(session, seeds)
    is_patch = session.ball.norm == PATCH
    quick, thorough = PATCH_ATTACKS if is_patch else (QUICK_ATTACK, THOROUGH_ATTACK)
    judge_attacks(session, job, job.launch(quick))
    certifier, attacked_thoroughly = JudgedCertifier(session), False
    try:
        while certifier.open.any() and not budget.stop_reason:
            next(certifier.steps, None)
            budget.steps += 1
            if certifier.rounds and not attacked_thoroughly:
                # The easy seeds are proved by now, so the costly attack has fewer to try.
                job = side_attack_job(session, np.flatnonzero(certifier.open))
                judge_attacks(session, job, job.launch(thorough))
                certifier.open &= np.isinf(session.judge.nearest_failure)
                attacked_thoroughly = True
            session.show_progress()
    finally:
        for seed, reason in certifier.reasons.items():
            session.states.unknown_reasons[seed] = reason
    unfinished = np.flatnonzero(certifier.open)
    stop_reason = budget.stop_reason if len(unfinished) else None
    return ShardOutcome(stop_reason or "complete", unfinished)
