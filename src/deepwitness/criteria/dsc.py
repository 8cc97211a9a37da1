"""Distance-based surprise coverage (Kim, Feldt and Yoo, 2019).

An input's *trace* is its activations in one layer. Its surprise is `a / b`, where `a` is the
distance to the nearest training trace of its predicted class, and `b` is the distance from that
training trace to the nearest one of any other class.

The search for the nearest trace is exact. It skips most blocks of training traces, because their
distance along the principal axes alone is already too large.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Learned
from deepwitness.core.errors import InputError
from deepwitness.core.model import Model
from deepwitness.core.registry import require_parameter
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.surprise import Surprise, in_chunks

BLOCK = 16
"""The number of training traces in a block. All are of one class."""
AXIS_SAMPLES, EXPLAINED_VARIANCE = 256, 0.99
"""The principal axes explain this share of the variance of this many training traces."""
ROUNDING = 1e-5
"""The float32 error of a squared distance is at most this share of the two squared lengths."""
TILE = 2**18
"""The most values of one matrix product, so that they are still in the cache when they are read."""


@CRITERIA.register("dsc")
class DistanceSurprise(Surprise):
    """Tests fall into each of `n` buckets of distance-based surprise (DSA), which grows as an input
    lies farther from the training inputs of its class."""

    def __init__(
        self, model: Model, *, n: int = 1000, bound: float = 2.0, layer: str | None = None
    ) -> None:
        super().__init__(model, "dsc", n, layer)
        require_parameter(bound > 0, "dsc:bound", "above 0", bound)
        if not model.task.has_classes:
            raise InputError(
                "dsc compares inputs by their one class, and this task gives none.\nUse lsc."
            )
        self.lowest, self.bound = 0.0, bound

    def fit_traces(self, traces: Tensor, classes: Array, learned: Learned) -> None:
        rows_by_class = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        if len(rows_by_class) < 2:
            raise InputError(
                "dsc compares classes, but the model gives all of --train the same one.\n"
                "Give training data of several classes."
            )
        padded = [np.pad(rows, (0, -len(rows) % BLOCK), "edge") for rows in rows_by_class]
        self._traces, self._classes = traces.contiguous(), classes
        self._blocks = np.concatenate(padded).reshape(-1, BLOCK)
        self._block_classes = classes[self._blocks[:, 0]]
        # Centring keeps the squares in a distance small, so that they lose few digits.
        self._centre = traces.mean(0)
        self._axes = _principal_axes(traces[:: -(-len(traces) // AXIS_SAMPLES)] - self._centre)
        chunks = in_chunks(traces, 16 * traces.shape[1])
        projected = torch.cat([(chunk - self._centre) @ self._axes for chunk in chunks])
        self._projected = projected[self._blocks.ravel()]
        self._squares = (1 - ROUNDING) * self._projected.square().sum(1, keepdim=True)
        self._class_gaps = np.full(len(classes), np.nan)
        """Each training trace's distance `b` to another class, or NaN until it is needed."""

    def of_traces(self, traces: Tensor, classes: Array) -> Array:
        nearest, distances = np.zeros(len(traces), dtype=np.int64), np.zeros(len(traces))
        all_blocks = np.ones(len(self._blocks), dtype=bool)
        for label in np.unique(classes):
            rows, blocks = np.flatnonzero(classes == label), self._block_classes == label
            if not blocks.any():
                blocks = all_blocks
                self.note(
                    f"No training input is given class {label}, so its inputs' distance surprise "
                    "starts from the nearest trace of any class."
                )
            nearest[rows], distances[rows] = self._nearest(traces[rows], blocks)
        new = np.unique(nearest[np.isnan(self._class_gaps[nearest])])
        if len(new):
            _, gaps = self._nearest(self._traces[new], all_blocks, self._classes[new])
            self._class_gaps[new] = gaps
        gaps = self._class_gaps[nearest]
        if not gaps.all():
            self.note("Training traces of two classes are equal, so their distance counts as 1e-6.")
        return np.asarray(distances / np.where(gaps > 0, gaps, 1e-6))

    def _nearest(
        self, points: Tensor, block_mask: Array, excluded_classes: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the index of each point's nearest training trace, and the distance to it.

        `block_mask` selects consecutive blocks. One class per point may be excluded, but only when
        all blocks are selected.
        """
        from deepwitness.criteria.compiled.nearest import nearest

        first, last = np.flatnonzero(block_mask)[[0, -1]].tolist()
        blocks, results, start = self._blocks[first : last + 1], [], 0
        for chunk in in_chunks(points, len(blocks)):
            bounds = self._lower_bounds(chunk, first, last + 1)
            if excluded_classes is not None:
                excluded = excluded_classes[start : start + len(chunk), None]
                bounds[excluded == self._block_classes] = np.inf
            start += len(chunk)
            queries = chunk.contiguous().numpy()
            results.append(nearest(queries, self._traces.numpy(), blocks, bounds))
        indices, distances = map(np.concatenate, zip(*results, strict=True))
        return indices, distances

    def _lower_bounds(self, points: Tensor, first: int, stop: int) -> Array:
        """Return the squared distances along the principal axes, shape (points, blocks)."""
        centred = points - self._centre
        projected = centred @ self._axes
        blocks_per_tile = max(TILE // (BLOCK * len(points)), 1)
        factors, tiles = -2 * projected.T.contiguous(), []
        for start in range(first, stop, blocks_per_tile):
            rows = slice(start * BLOCK, min(start + blocks_per_tile, stop) * BLOCK)
            partial_squares = torch.addmm(self._squares[rows], self._projected[rows], factors)
            tiles.append(partial_squares.view(-1, BLOCK, len(points)).amin(1))
        point_squares = projected.square().sum(1) - ROUNDING * centred.square().sum(1)
        return torch.cat(tiles).add_(point_squares).T.contiguous().numpy()


def _principal_axes(centred: Tensor) -> Tensor:
    """Return orthonormal axes that explain nearly all of the variance, shape (neurons, axes)."""
    _, spreads, axes = map(Tensor.numpy, torch.linalg.svd(centred.double(), full_matrices=False))
    count = np.searchsorted(np.cumsum(spreads**2), EXPLAINED_VARIANCE * np.sum(spreads**2)) + 1
    return torch.from_numpy(axes[:count].T).float().contiguous()
