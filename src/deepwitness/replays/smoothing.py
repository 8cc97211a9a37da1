"""Checking, and going on from, the votes that a suite of randomised smoothing has counted."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.results.suites import ReplayResult
from deepwitness.core.source_rows import source_row
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.proofs import SMOOTHING
from deepwitness.preparation.setup import Setup
from deepwitness.replays.copies import BATCH
from deepwitness.replays.resume_check import check_same_job, same_batch, same_labels
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case
from deepwitness.verification.smoothing.ballots import ballot_for
from deepwitness.verification.smoothing.certify import (
    CERTIFIED,
    WRONG,
    Certify,
    Votes,
    stored_votes,
)
from deepwitness.verification.smoothing.radii import dissent_bound

ROUNDED_SHARE = 0.01
"""Another machine may round a few ties the other way: up to this share of the rarer votes."""
FALSE_ALARM = 1e-9
"""The two counts of a random model fail to agree by chance about this seldom."""


def votes_to_resume(
    suite: Suite, certify: Certify, setup: Setup, expected: Array
) -> tuple[dict[int, Votes], Array]:
    """Return a suite's counts and the expected answers that they are for, if the job is the same.

    Only `--eps` may differ. A number of draws that was chosen after a look at the counts would not
    keep the confidence.
    """
    is_smoothing = suite.claim is not None and suite.claim["mode"] == SMOOTHING
    check_same_job(suite, "verify", {}, setup.model, {"--mode": is_smoothing})
    assert suite.claim is not None
    if suite.absent:
        suite.supply(setup.data.inputs())
    has_all = len(suite.seeds) == len(expected) and not suite.absent
    same_inputs = has_all and all(
        same_batch(batch, setup.data.model_rows(np.array([suite.row(case) for case in cases])))
        for cases, batch in suite.batches(BATCH)
    )
    has_labels = setup.labels is not None
    same = {
        "--sigma, --draws, --alpha, --random-seed or kind of feature": (
            suite.claim["question"] == certify.describe()
        ),
        "set of inputs": same_inputs,
        "set of labels": suite.data["held_to_labels"] == has_labels
        and (not has_labels or same_labels(suite, expected)),
    }
    check_same_job(suite, "verify", {}, setup.model, same)
    return stored_votes(suite.claim), np.array([seed.expected for seed in suite.seeds])


def finished_counts(suite: Suite) -> dict[int, Votes]:
    """Return by row each count that has had all its draws, and whose input is not left out."""
    assert suite.claim is not None
    draws = Certify.from_description(suite.claim["question"]).draws
    left_out = suite.referred - suite.cases.keys()
    counts = stored_votes(suite.claim).items()
    return {row: votes for row, votes in counts if votes.drawn == draws and row + 1 not in left_out}


def replay_smoothing(suite: Suite, model: LoadedModel, same: bool) -> ReplayResult:
    """Make the same draws again, for every input whose count was finished.

    The `same` model must repeat each count. On another model, an input fails if the smoothed answer
    is wrong, or if it has lost its certificate.
    """
    assert suite.claim is not None
    certify, eps = Certify.from_description(suite.claim["question"]), suite.claim["eps"]
    if not model.task.has_classes and model.outputs != suite.data["outputs"]:
        raise InputError(
            f"{model.source.name} has {model.outputs} outputs, and the suite's model had "
            f"{suite.data['outputs']}.\nPass a model for the same task."
        )
    problems, failed_before, failing = [], set(), set()
    finished = finished_counts(suite)
    for row, votes in finished.items():
        seed = suite.cases[row + 1]
        again = _count_again(certify, suite, model, seed, votes if same else None)
        before, now = (certify.outcome(count, eps)[0] for count in (votes, again))
        if same:
            where = f"row {source_row(suite.data, row)}"
            problems += [f"{where} {fault}" for fault in _faults(votes, again, model.noise > 0)]
            now = before
        if before == WRONG:
            failed_before.add(row)
        if now == WRONG or (before == CERTIFIED and now != CERTIFIED):
            failing.add(row)
    return ReplayResult(
        passed=not problems if same else not failing,
        same_model=same,
        tests=len(finished),
        failures=len(failing),
        fixed=len(failed_before - failing),
        newly_failing=len(failing - failed_before),
        still_failing=len(failing & failed_before),
        problems=problems,
    )


def _count_again(
    certify: Certify, suite: Suite, model: LoadedModel, seed: Case, stored: Votes | None
) -> Votes:
    """Count the vote that was `stored`, or without one, select it anew."""
    expected, start = np.array(seed.expected), None
    if stored is not None:
        start = Votes(stored.selected, stored.selected == ballot_for(model, expected).right, [0])
    row, batch = suite.row(seed), suite.batch([seed.id])
    return deque(certify.count(model, row, batch, expected, Budget(), start), maxlen=1)[0]


def _faults(stored: Votes, again: Votes, is_random: bool) -> Iterator[str]:
    if stored.is_right != again.is_right:
        yield f"is recorded as {'right' if stored.is_right else 'wrong'}, which its vote is not"
    before, now, draws = min(stored.counts), min(again.counts), again.drawn
    if not 0 <= before <= draws:
        agrees = False
    elif is_random:
        # The model's own random numbers cannot be repeated, so the two intervals need only overlap.
        fewer, more = sorted([before, now])
        at_most = dissent_bound(draws - fewer, draws, FALSE_ALARM)
        agrees = 1 - dissent_bound(more, draws, FALSE_ALARM) <= at_most
    else:
        agrees = abs(before - now) <= math.ceil(ROUNDED_SHARE * min(now, draws - now))
    if not agrees:
        yield f"is recorded with {before:,} of {draws:,} votes, and now has {now:,}"
