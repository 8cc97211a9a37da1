"""Proves as many of a segmenter's single pixels as it can, also in seeds that have a verdict.

Their share is the certified pixel accuracy. A *certifier* proves whole seeds, and holds how far it
has come with their pixels. A pixel's first *try* is a linear relaxation, and each later one is a
round of branch and bound.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.patches import PATCH
from deepwitness.core.pixel_task import PixelTask
from deepwitness.engine.executor import ShardOutcome
from deepwitness.engine.session import Session
from deepwitness.verification.certifier import Certifier
from deepwitness.verification.pixels.attempt import PixelAttempt
from deepwitness.verification.pixels.progress import FINDING

VERDICT_SHARE = 0.75
"""The verdicts of a segmenter's seeds leave the rest of the time to its single pixels."""


def has_pixel_proofs(session: Session) -> bool:
    """Return whether single pixels are proved. A patch can cover any one, so under it none is."""
    return isinstance(session.model.task, PixelTask) and session.ball.norm != PATCH


def pixel_findings(session: Session) -> dict[str, Any]:
    """Return what a suite stores about proved pixels, if anything."""
    records = session.states.proved_pixels
    by_row = {str(seed): record for seed, record in enumerate(records) if record}
    return {FINDING: by_row} if by_row else {}


def with_pixel_proofs(
    session: Session,
    certifier: Certifier,
    seeds: Array,
    decide: Callable[[], ShardOutcome],
    most_tries: int,
) -> ShardOutcome:
    """Work on the seeds' verdicts with `decide`, and then give each open pixel its tries.

    Interval bounds are so cheap that all pixels get them first.
    """
    budget = session.budget
    try:
        for seed in seeds.tolist():
            if not budget.expired:
                _try_each(session, certifier, seed, tries=0)
        with budget.share(VERDICT_SHARE):
            decide()
        for tries, seed in product(range(1, most_tries + 1), seeds.tolist()):
            if not budget.stop_reason and certifier.has_open_pixels(seed, tries):
                _try_each(session, certifier, seed, tries)
        outcome = decide()
    finally:
        _store(session, certifier, seeds)
    left = seeds[[certifier.has_open_pixels(seed, most_tries) for seed in seeds.tolist()]]
    if len(left) and budget.stop_reason:
        return ShardOutcome(budget.stop_reason, np.union1d(outcome.unfinished, left))
    return outcome


def _store(session: Session, certifier: Certifier, seeds: Array) -> None:
    for seed in seeds.tolist():
        if record := certifier.pixel_record(seed):
            session.states.proved_pixels[seed] = record


def _try_each(session: Session, certifier: Certifier, seed: int, tries: int) -> None:
    """Work on one seed's pixels until each is decided, or has had this many tries."""
    budget, judge, prover = session.budget, session.judge, certifier.pixel_prover(seed)
    if prover is None:
        return
    attempt = PixelAttempt(prover, tries_for_each=tries)
    while attempt.goes_on and not (tries and budget.stop_reason):
        for candidates in attempt.advance(budget):
            if np.isinf(judge.nearest_failure[seed]):
                owners = np.full(len(candidates.points), seed)
                judge.submit(judge.as_counterexamples("prover", owners, candidates.points))
            candidates.confirmed[:] = True
        budget.steps += bool(tries)
        session.show_progress()
    if np.isfinite(judge.nearest_failure[seed]):
        certifier.open[seed] = False
    elif attempt.proved.all() and not certifier.proved[seed]:
        certifier.settle(np.array([seed]), attempt.method, attempt.work)
    _store(session, certifier, np.array([seed]))
    session.save()
