"""Bounds a tile of a segmenter's pixels by linear relaxation.

A *pair* is a pixel with one rival class, and its *excess* is by how much that rival leads the
label, with the slack for rounding added. The lead is a blend of those at up to four positions of
the map, its *corners*. Upsampled pixels share their corners, so the network ends in those.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds import crown_ibp, lowering
from deepwitness.bounds.affine_walk import MEMORY, FreeInputs, GaveUpError
from deepwitness.bounds.alpha_beta import optimised_bounds
from deepwitness.bounds.crown import Relaxation, maximise_linear
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import Budget
from deepwitness.core.pixel_claims import PixelClaims
from deepwitness.verification.pixels.windows import Window
from deepwitness.verification.problem import Problem

CHUNK_VALUES = 2**20
"""Limits the memory of the pairs that are bounded at one time."""


@dataclass(frozen=True)
class Pairs:
    """Pairs as blends of their corners."""

    pixels: Array
    """The right pixel of each pair."""
    corners: Array
    weights: Array
    """Both have the shape (pairs, terms). The first holds indices into `outputs`."""
    outputs: Array
    """The rival's and the label's flat output at each distinct corner, shape (corners, 2)."""

    @classmethod
    def of(cls, claims: PixelClaims, pixels: Array, rivals: Array) -> Self:
        positions, weights = claims.blend(claims.pixels[pixels])
        sides = [
            claims.output_index(c[:, None], positions) for c in (rivals, claims.labels[pixels])
        ]
        outputs, corners = np.unique(np.stack(sides, 2).reshape(-1, 2), axis=0, return_inverse=True)
        return cls(pixels, corners.reshape(positions.shape), weights, outputs)

    def corner_rows(self) -> tuple[Array, Array]:
        """Return the lead at each corner, as flat outputs and their weights."""
        return self.outputs, np.tile([1.0, -1.0], (len(self.outputs), 1))

    def rows(self) -> tuple[Array, Array]:
        """Return the lead of each pair in the same form."""
        weights = self.weights[..., None] * [1.0, -1.0]
        return self.outputs[self.corners].reshape(len(weights), -1), weights.reshape(
            len(weights), -1
        )

    def blended(self, at_corners: Array, chosen: Array | slice = slice(None)) -> Array:
        """Return the pairs' values, from values at the corners along the last axis."""
        return np.asarray((at_corners[..., self.corners[chosen]] * self.weights[chosen]).sum(-1))


class TileBounds(NamedTuple):
    excesses: Array
    """An upper bound for each pair."""
    loses: Array
    """Marks the pairs whose rival was seen to win at some input."""
    worst_point: Tensor | None
    """The input of the window at which a rival won by most, as a batch of one."""


def bound_tile(window: Window, pairs: Pairs, slack: float, budget: Budget) -> TileBounds:
    """Bound the pairs by CROWN and then by alpha-CROWN. The window's rows are their corners.

    In between, each pair is tried at the input that maximises its linear bound. Most of those that
    CROWN leaves open lose there, and so are not worth any more work.
    """
    problem, loses = window.problem, np.zeros(len(pairs.pixels), dtype=bool)
    try:
        flat, free_inputs = lowering.lower(problem.graph, problem.box, problem.rows, budget)
    except GaveUpError as error:
        if error.args[0] != MEMORY:
            raise
        count = len(pairs.outputs)
        bounds = crown_ibp.upper_bounds(problem.graph, problem.box, problem.rows, count, budget)
        return TileBounds(pairs.blended(_finite(bounds)) + slack, loses, None)
    relaxation = Relaxation(flat, flat.lower[None], flat.upper[None])
    linear = relaxation.linear_bound(flat.outputs.rows)
    budget.spend(2 * flat.cost.of(len(pairs.outputs)))
    errors = pairs.blended(_finite(relaxation.error_bound(flat.outputs).flatten())) + slack
    excesses = pairs.blended(_finite(relaxation.maximum_of(linear)[0])) + errors
    worst_point, worst_lead = None, 0.0
    size = max(CHUNK_VALUES // max(len(flat.lower), *(n.size for n in problem.graph.nodes)), 1)
    for start in range(0, len(left := np.flatnonzero(excesses >= 0)), size):
        chosen = left[start : start + size]
        blend = _blend_matrix(pairs, chosen, problem.box.device)
        _, offsets = maximise_linear(blend @ linear.slope[0], *relaxation.box, flat.radius)
        points, leads = _leads_at(problem, free_inputs, offsets[0], budget)
        leads = pairs.blended(leads, chosen)
        loses[chosen] = (leads > 0).any(0)
        if leads.max() > worst_lead:
            worst_point, worst_lead = points[[int(leads.max(1).argmax())]], leads.max()
        if len(chosen := chosen[~loses[chosen]]) and not budget.expired:
            blend = _blend_matrix(pairs, chosen, problem.box.device)
            rows = flat.outputs.rows.map(blend.matmul)
            bounds = relaxation.maximum_of(relaxation.linear_bound(rows))
            if flat.layers:
                bounds = bounds.minimum(optimised_bounds(relaxation, rows, lowering.SLOPE_STEPS))
            budget.spend((4 + 3 * lowering.SLOPE_STEPS) * flat.cost.of(len(chosen)))
            excesses[chosen] = np.minimum(excesses[chosen], _finite(bounds[0]) + errors[chosen])
    return TileBounds(excesses, loses, worst_point)


def _blend_matrix(pairs: Pairs, chosen: Array, device: torch.device) -> Tensor:
    """Return the matrix that turns values at the corners into those of the chosen pairs."""
    matrix = np.zeros((len(chosen), len(pairs.outputs)))
    np.add.at(
        matrix, (np.arange(len(chosen))[:, None], pairs.corners[chosen]), pairs.weights[chosen]
    )
    return torch.as_tensor(matrix, device=device)


def _leads_at(
    problem: Problem, free_inputs: FreeInputs, offsets: Tensor, budget: Budget
) -> tuple[Tensor, Array]:
    """Return the allowed inputs nearest to these offsets, and the lead at each corner there."""
    points = problem.boxes(len(offsets)).project(free_inputs.points(offsets.nan_to_num()).float())
    budget.spend(problem.graph.cost([problem.graph.output]).of(len(points)))
    return points, to_numpy(problem.slacks(points).clamp(min=-1e300))


def _finite(bounds: Tensor) -> Array:
    """Return bounds on the host, in which a huge number stands for none, since 0 times it is 0."""
    return to_numpy(bounds.nan_to_num(1e300, 1e300, 1e300))
