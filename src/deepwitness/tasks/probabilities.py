"""Telling whether outputs that are judged one by one are logits, or a sigmoid's probabilities."""

from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.task_fitting import ModelFacts

LOGITS, PROBABILITIES = "logits", "probabilities"
SLACK = 1e-3
"""Rounding may take a probability this far outside 0..1."""
FEWEST_VALUES = 30
"""Fewer logits than this could all lie in 0..1 by chance."""
SIGMOID_ERROR = 2e-6
"""Runtimes compute a sigmoid to this absolute accuracy, with room to spare."""


def are_probabilities(model: ModelFacts, task: str, stated: str | None) -> bool:
    """Return whether the outputs are probabilities, and ask if nothing shows which they are.

    `stated` is what the user has said that they are, as the parameter `outputs` of the `task`.
    """
    if model.link == "log_softmax":
        raise InputError(
            f"{model.name} ends in a log-softmax, so its outputs are no separate scores.\n"
            "If it gives one label for each input, pass --task classification."
        )
    in_range = _in_unit_range(model.sample_scores)
    if stated == PROBABILITIES and not in_range:
        raise InputError(
            f"{task}:outputs says probabilities, but {model.name} gives values outside 0..1.\n"
            "Leave that parameter out."
        )
    if stated == LOGITS and model.link is not None and in_range:
        raise InputError(
            f"{task}:outputs says logits, but {model.name} ends in a {model.link}.\n"
            "Leave that parameter out."
        )
    if stated is not None:
        return stated == PROBABILITIES
    if not in_range or model.link is not None:
        return in_range
    # Small logits may lie in 0..1 by chance. Far from the data, only probabilities stay there.
    far = model.far_scores()
    if far is not None and not _in_unit_range(far):
        return False
    if far is not None and _spans_threshold(np.concatenate([model.sample_scores, far])):
        return True
    values = model.all_scores()
    if not _in_unit_range(values):
        return False
    if (far is not None or values.size >= FEWEST_VALUES) and _spans_threshold(values):
        return True
    raise InputError(
        f"the outputs of {model.name} lie from {values.min():.3g} to {values.max():.3g}, "
        "so they could be probabilities or logits.\n"
        f"Pass --task {task}:outputs=probabilities or --task {task}:outputs=logits."
    )


def read_thresholds(threshold: Any) -> tuple[float, ...]:
    """Return the probabilities of `--threshold`, which are 0.5 by default."""
    if isinstance(threshold, str):
        threshold = threshold.split(",")
    try:
        values = np.array(0.5 if threshold is None else threshold, dtype=np.float64).ravel()
    except ValueError:
        values = np.zeros(0)
    if not values.size or not ((values > 0) & (values < 1)).all():
        raise InputError(
            f"--threshold is {threshold}, but it takes probabilities above 0 and below 1.\n"
            "For a threshold on logits, give its sigmoid: a logit of 0 is 0.5."
        )
    return tuple(values.tolist())


def logit(probabilities: Array | tuple[float, ...]) -> Array:
    values = np.asarray(probabilities, dtype=np.float64)
    return np.asarray(np.log(values) - np.log(1 - values))


def sigmoid_rounding(thresholds: tuple[float, ...]) -> Array:
    """Return how far a logit must be from each threshold's, for any runtime's sigmoid to agree."""
    nearer_end = np.minimum(thresholds, 1 - np.array(thresholds))
    return np.asarray(logit(nearer_end) - logit(np.maximum(nearer_end - SIGMOID_ERROR, 1e-45)))


def _spans_threshold(values: Array) -> bool:
    return bool((values < 0.5).any() and (values >= 0.5).any())


def _in_unit_range(values: Array) -> bool:
    return not ((values < -SLACK) | (values > 1 + SLACK)).any()
