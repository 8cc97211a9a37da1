"""CLEVER (Weng et al., 2018): an estimate of the safe radius, which bounds nothing."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.norms import NormBox
from deepwitness.verification.problem import Problem

BATCHES, SAMPLES = 20, 24
RIVALS = 3
"""The wrong outcomes that are nearest to first order."""


def clever(
    problem: Problem,
    seed: torch.Tensor,
    units: torch.Tensor,
    rng: np.random.Generator,
    budget: Budget,
) -> float | None:
    """Each lead, over the likely maximum of its gradient's dual norm in the problem's box."""
    box, order = problem.boxes(SAMPLES), 2 if isinstance(problem.box, NormBox) else 1
    cost = problem.graph.cost([problem.graph.output])

    def norms(points: torch.Tensor, clauses: list[int]) -> torch.Tensor:
        with torch.enable_grad():
            slacks = problem.slacks(points := points.clone().requires_grad_())
            slopes = [
                torch.autograd.grad(slacks[:, c].sum(), points, retain_graph=True)[0]
                for c in clauses
            ]
        budget.spend((1 + len(clauses)) * cost.of(len(points)))
        weighted = torch.stack(slopes) * units * (box.width[:1] > 0)
        return torch.as_tensor(weighted.flatten(2).norm(p=order, dim=2))

    leads = -problem.slacks(seed)[0]
    near = leads.argsort()[: 3 * RIVALS]
    near = near[(leads[near] / norms(seed, near.tolist())[:, 0]).argsort()[:RIVALS]]
    maxima = []
    for _ in range(BATCHES):
        if budget.expired:
            return None
        points = box.uniform(rng)
        if isinstance(box, NormBox):
            noise = torch.from_numpy(rng.standard_normal(points.shape, dtype=np.float32))
            noise *= box.width > 0
            lengths = torch.from_numpy(
                rng.random(SAMPLES) ** (1 / max(int((box.width[0] > 0).sum()), 1))
            )
            scales = box.radius * lengths / noise.flatten(1).norm(dim=1).clamp(min=1e-30)
            points = box.clamp(
                seed + (noise.movedim(0, -1) * scales).movedim(-1, 0).float() * units
            )
        maxima.append(norms(points, near.tolist()).amax(1).numpy())
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = leads[near].numpy() / [right_end(own) for own in np.transpose(maxima)]
    return max(float(estimates.min()), 0.0) if np.isfinite(estimates.min()) else None


def right_end(maxima: Array) -> float:
    """Of the likeliest reverse Weibull distribution, up to twice their spread above them."""
    top, spread = float(maxima.max()), float(np.ptp(maxima))
    if not spread > 1e-6 * top:
        return top
    shapes = np.geomspace(1, 50, 60)[:, None]

    def surprise(beyond: float) -> float:
        gaps = (top - maxima.astype(np.float64)) / spread + beyond
        likelihoods = np.log(shapes[:, 0]) - np.log((gaps**shapes).mean(1))
        return -float((likelihoods + (shapes[:, 0] - 1) * np.log(gaps).mean()).max())

    return top + spread * float(minimize_scalar(surprise, bounds=(1e-6, 2), method="bounded").x)
