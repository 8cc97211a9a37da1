"""The commonest losses and their gradients in NumPy, for scores that are on a CPU.

A batch has few scores, so PyTorch spends its time on calling the twenty operators of such a loss
and of its gradient. On a small network that takes as long as the network itself.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array

MOST_SCORES = 2**13
"""For more scores than this, PyTorch is as fast."""


def suit(scores: Tensor) -> bool:
    """Return whether these scores are better handled here than by PyTorch."""
    return scores.is_cpu and 0 < scores.numel() <= MOST_SCORES and scores.is_floating_point()


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def lead_of_others(scores: Tensor, chosen: Tensor, soft: bool, sign: int) -> Tensor:
    """Return `sign` times the lead of the other columns over each row's `chosen` one, shape (N,).

    The others count by the first of their highest, or if `soft` by their log-sum-exp.
    """
    others, rows = scores.detach().numpy().copy(), np.arange(len(scores))
    own_places = rows, chosen.numpy()
    own, others[own_places] = others[own_places], -np.inf
    best_places = rows, others.argmax(1)
    best = others[best_places]
    if not (soft or scores.requires_grad):
        return torch.from_numpy(sign * (best - own))
    if soft:
        slopes = np.exp(others - np.where(np.isinf(best), 0, best)[:, None])
        totals = slopes.sum(1)
        best = best + np.log(totals)
        slopes /= totals[:, None]
    else:
        slopes = np.zeros_like(others)
        slopes[best_places] = 1
    slopes[own_places] = -1
    return _with_slopes(scores, sign * (best - own), sign * slopes)


@np.errstate(invalid="ignore", over="ignore")
def gap(scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return by how much each row's `first` column leads its `second`, shape (N,)."""
    values, rows = scores.detach().numpy(), np.arange(len(scores))
    ahead, behind = (rows, first.numpy()), (rows, second.numpy())
    slopes = np.zeros_like(values)
    slopes[ahead] = 1
    slopes[behind] -= 1
    return _with_slopes(scores, values[ahead] - values[behind], slopes)


def _with_slopes(scores: Tensor, losses: Array, slopes: Array) -> Tensor:
    """Return the losses as a tensor, whose gradient with respect to the scores is `slopes`."""
    if not scores.requires_grad:
        return torch.from_numpy(losses)
    result: Tensor = _KnownSlopes.apply(scores, losses, slopes)  # type: ignore[no-untyped-call]
    return result


class _KnownSlopes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, losses: Array, slopes: Array) -> Tensor:
        context.slopes = torch.from_numpy(slopes)
        return torch.from_numpy(losses)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.slopes * gradients[0].unsqueeze(1), None, None
