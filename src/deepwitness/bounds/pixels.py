"""Interval bounds on whether a segmenter's pixels keep their classes.

A pixel's *excess* for a rival class is by how much that rival's score exceeds its label's, with the
slack for rounding added. The pixel keeps its class if every excess is below zero.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.pixel_claims import PixelClaims
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.rounding import LARGEST, magnitude
from deepwitness.models.views.graph_model import GraphModel

CHUNK_VALUES = 2**20
"""Limits the memory of the pixels that are bounded at one time."""


def graph_for(model: GraphModel, claims: PixelClaims) -> Graph:
    """Return the graph whose outputs the claims are about."""
    graph = model.graph_to_outputs if claims.needs_link else model.graph
    assert graph is not None  # A softmax over all pixels has been refused before.
    return graph


@dataclass(frozen=True)
class PixelIntervals:
    """Bounds on the flat outputs within one box, followed by the claims' constant."""

    claims: PixelClaims
    lower: Array
    upper: Array
    slack: float
    """It is infinite if some value may overflow float32, and then nothing is proved."""

    @classmethod
    def of(cls, graph: Graph, box: Box, claims: PixelClaims) -> Self:
        sizes = []

        def step(op: Op, *operands: Interval) -> Interval:
            bounds = op.interval(*operands)
            sizes.append(magnitude(bounds).max())
            return bounds

        start = box.lower.double(), box.upper.double()
        bounds = graph.on(box.device).walk(start, step, [graph.output])[graph.output]
        largest = magnitude(bounds).max()
        fits = bool(torch.stack([largest, *sizes]).max() < LARGEST)
        lower, upper = (
            np.append(np.nan_to_num(to_numpy(side).ravel()) * fits, claims.constant or 0)
            for side in bounds
        )
        return cls(claims, lower, upper, claims.slack(float(largest)) if fits else math.inf)

    def excesses(self, chosen: Array) -> Array:
        """Return upper bounds of shape (pixels, classes). The label's is minus infinity."""
        claims = self.claims
        (positions, weights), labels = claims.blend(claims.pixels[chosen]), claims.labels[chosen]
        own = (self.lower[claims.output_index(labels[:, None], positions)] * weights).sum(1)
        every = claims.output_index(np.arange(claims.classes)[:, None], positions[:, None])
        excesses = (self.upper[every] * weights[:, None]).sum(2) - own[:, None] + self.slack
        excesses[np.arange(len(chosen)), labels] = -math.inf
        return np.asarray(excesses)

    def worst_excesses(self) -> Array:
        """Return each right pixel's largest bound."""
        count, size = len(self.claims.pixels), max(CHUNK_VALUES // (4 * self.claims.classes), 1)
        chunks = np.array_split(np.arange(count), count // size + 1)
        return np.concatenate([self.excesses(chunk).max(1) for chunk in chunks])
