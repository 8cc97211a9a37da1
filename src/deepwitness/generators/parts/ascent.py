"""Gradient ascent within a box, towards coverage goals.

With its activation pattern fixed, a ReLU network is affine, and a backward pass gives a goal's
coefficients. Their signs point at the box's best corner. Each step goes part of the way there, and
runs the network again to learn the new pattern. A *goal* is a requirement stated as inequalities on
neurons. The *grid* is the set of values that the data can take.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.annealed_pgd import annealed_step
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget, Cost, round_size
from deepwitness.core.generator import Search
from deepwitness.core.trace import Trace

Objective = Callable[[Tensor, Array], tuple[Tensor, Tensor]]
"""It takes points and their rows in the batch, and returns their scores and which are done."""

GRADIENT_COST = 2.5
"""The cost of a forward and a backward pass, in forward passes."""
RESIZING_COST = 6
"""A batch of a new size costs as much as this many calls, since PyTorch compiles kernels for it.
Rows that are done leave the batch only if that saves more."""


def ascend(
    objective: Objective, start: Tensor, box: Box, steps: int, cost: Cost, budget: Budget
) -> tuple[Tensor, Tensor]:
    """Return the best point on the grid that each row reached, and its score."""
    points = box.clamp(start)
    best, best_score = box.snap(points).clone(), start.new_full((len(start),), -torch.inf)
    rows = np.arange(len(start))
    velocity = torch.zeros_like(points)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            current = box.snap(points).detach().requires_grad_()
            score, done = objective(current, rows)
            total = score.sum()
        better = to_numpy(score > best_score[rows])
        best[rows[better]] = current.detach()[better]
        best_score[rows[better]] = score.detach()[better].float()
        if step == steps or done.all() or budget.expired:
            budget.spend(cost.of(len(rows)))
            break
        budget.spend(GRADIENT_COST * cost.of(len(rows)))
        if not total.requires_grad:  # The model has cut these neurons off from its input.
            break
        (gradient,) = torch.autograd.grad(total, current, materialize_grads=True)
        points = annealed_step(box, points, velocity, gradient.nan_to_num(), step / steps)
        keep = still_running(to_numpy(done))
        saved = GRADIENT_COST * cost.per_input * (len(rows) - len(keep)) * (steps - step)
        if saved > RESIZING_COST * cost.per_call:
            rows, points, velocity, box = rows[keep], points[keep], velocity[keep], box[keep]
    return best, best_score


def gradient_of(gain: Tensor, points: Tensor) -> Tensor:
    """Return the gain's gradient, which is zero if the model has cut it off from its input."""
    if not gain.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(gain.sum(), points, materialize_grads=True)[0].nan_to_num()


def gradient_step(box: Box, points: Tensor, gradient: Tensor, step: float) -> Tensor:
    """Move along the gradient itself, so that a feature moves by about a `step` of its width."""
    scaled = (gradient * box.width).double().flatten(1)
    rms = (scaled.square().sum(1) / (scaled != 0).sum(1)).sqrt()
    move = (scaled / rms[:, None]).nan_to_num().float().view(points.shape)
    return box.clamp(points + step * box.width * move)


def trajectories(
    search: Search, parents: Array, gain: Callable[[Trace], Tensor], step: float, steps: int
) -> tuple[Tensor, Array]:
    """Take gradient steps from stored tests, and return every point visited with its parent."""
    seeds, points, visited = search.corpus.seed_of[parents], search.corpus.points(parents), []
    box = search.region.box(seeds)
    for _ in range(steps):
        current = points.clone().requires_grad_()
        with torch.enable_grad():
            gradient = gradient_of(gain(search.run_for_gradients(current, seeds)), current)
        search.budget.spend(GRADIENT_COST * search.model.cost().of(len(parents)))
        points = gradient_step(box, points, gradient, step)
        visited.append(box.snap(points))
        if search.budget.expired:
            break
    return torch.cat(visited), np.tile(parents, len(visited))


def still_running(done: Array) -> Array:
    """Return the rows that are not done, padded with others to a batch size that runs fast."""
    return np.argsort(done, kind="stable")[: round_size(int((~done).sum()))]
