"""Links: the softmax, log-softmax or sigmoid that a model may end in.

A link is undone, so that every search works on logits, whose gradients do not saturate.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array

LABELS = "labels"
"""Stands in place of a link for a model that gives labels and no scores."""

LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda logits: logits,
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "sigmoid": torch.sigmoid,
}

_TINY = float(np.finfo(np.float32).tiny)


def guess_link(outputs: Array) -> str | None:
    """Guess the link from outputs of shape (N, outputs), where the last call cannot be seen."""
    if outputs.dtype.kind != "f":
        return LABELS if outputs.shape[1] == 1 else None
    probabilities = outputs.min() >= 0 and outputs.max() <= 1
    if outputs.shape[1] == 1:
        whole = outputs.min() >= 0 and (outputs == outputs.round()).all()
        if probabilities:
            return "sigmoid"
        return LABELS if whole else None
    if probabilities and np.allclose(outputs.sum(1), 1, atol=1e-3):
        return "softmax"
    logarithms = outputs.max() <= 0 and np.allclose(np.exp(outputs).sum(1), 1, atol=1e-3)
    return "log_softmax" if logarithms else None


def undo_link(outputs: Tensor, link: str | None) -> Tensor:
    """Return the logits, as far as the outputs still hold them. A probability of 0 stays finite."""
    if link == "log_softmax":
        return outputs.clamp(min=np.log(_TINY))
    if link not in ("softmax", "sigmoid"):
        return outputs
    logarithm = outputs.clamp(min=_TINY).log()
    return logarithm if link == "softmax" else logarithm - (1 - outputs).clamp(min=_TINY).log()
