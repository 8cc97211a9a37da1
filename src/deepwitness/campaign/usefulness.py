"""Whether another model is of any use on a suite's seeds.

A model that always gives one answer cannot be moved by any change of its input. So the mere absence
of failures does not show that a model has been fixed.
"""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.suite.reader import Suite


def useless_on_seeds(suite: Suite, answers: Array) -> str | None:
    """Return why a model with these `answers`, one for each seed, is useless; or None if it is not.

    It is useless if it is worse than the suite's own model, and no better than a constant.
    """
    expected = np.array([seed.expected for seed in suite.seeds])
    original = np.array([seed.observed for seed in suite.seeds])
    tolerance = suite.task.tolerance
    if tolerance is None:
        return _useless_classifier(answers, original, expected)
    if not np.isfinite(answers).all():
        return "the model gives NaN or infinite outputs for some of the seeds"
    if suite.data["correct"] is None:
        return _constant_regression(answers, original, tolerance)
    # An earlier release stored no labels. Its own model's outputs, in `expected`, come closest.
    return _useless_regression(answers, original, expected, tolerance)


def _useless_classifier(answers: Array, original: Array, labels: Array) -> str | None:
    correct, before = int((answers == labels).sum()), int((original == labels).sum())
    by_constant = np.unique(labels, return_counts=True)[1].max()
    if correct == 0:
        return "the model gets none of the seeds right"
    if correct <= by_constant and correct < before:
        return (
            f"the model gets {correct:,} of the {len(labels):,} seeds right, where the suite's own "
            f"got {before:,}. Always giving one label would do as well"
        )
    return None


def _useless_regression(
    answers: Array, original: Array, labels: Array, tolerance: float
) -> str | None:
    """Compare mean absolute errors, output by output. The best constant is the labels' median."""
    error, before, by_constant = (
        np.abs(outputs - labels).mean(axis=0)
        for outputs in (answers, original, np.median(labels, axis=0))
    )
    is_constant = np.ptp(answers, axis=0) <= tolerance
    useless = (is_constant | (error >= by_constant)) & (error > before + tolerance)
    if not useless.any():
        return None
    output = useless.argmax()
    return (
        f"the model's mean absolute error on the seeds is {error[output]:.4g}, where that of the "
        f"suite's own was {before[output]:.4g}. A constant would do as well"
    )


def _constant_regression(answers: Array, original: Array, tolerance: float) -> str | None:
    """Without labels a model may be right on another scale, but not if it ignores its input."""
    is_constant = np.ptp(answers, axis=0) <= tolerance
    has_moved = np.abs(answers - original).max(axis=0) > tolerance
    if (is_constant & has_moved).any():
        return "the model gives every seed about the same output, and not that of the suite's own"
    return None
