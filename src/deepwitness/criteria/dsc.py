"""Distance-based surprise coverage (Kim, Feldt and Yoo, 2019)."""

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
"""Training traces are searched in blocks of one class."""
AXES_FROM = 256
EXPLAINED = 0.99
"""Most blocks are ruled out along the main axes of so many traces. That only saves time."""
ROUNDING = 1e-5
"""Of a squared distance in float32, as a share of the two squared lengths."""
TILE = 2**18
"""Values of one product, so that they are still in the cache when they are read."""


@CRITERIA.register("dsc")
class DistanceSurprise(Surprise):
    """Each of `n` buckets up to `bound` holds some test's distance surprise (DSA).

    That is `a / b`: `a` from its trace to the nearest training trace of its predicted class, and
    `b` from that one to the nearest of any other class.
    """

    def __init__(
        self, model: Model, *, n: int = 1000, bound: float = 2.0, layer: str | None = None
    ) -> None:
        super().__init__(model, "dsc", n, layer)
        require_parameter(bound > 0, "dsc:bound", "above 0", bound)
        if not model.task.has_classes:
            raise InputError("dsc compares classes, and a regression has none.\nUse lsc.")
        self.lowest, self.bound = 0.0, bound

    def fit_traces(self, traces: Tensor, classes: Array, learned: Learned) -> None:
        members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        if len(members) < 2:
            raise InputError(
                "dsc compares classes, but the model gives all of --train the same one.\n"
                "Give training data of several classes."
            )
        filled = [np.pad(own, (0, -len(own) % BLOCK), "edge") for own in members]
        self._traces, self._classes = traces.contiguous(), classes
        self._blocks = np.concatenate(filled).reshape(-1, BLOCK)
        self._block_classes = classes[self._blocks[:, 0]]
        # Centred, so that the squares in a distance lose no more digits than they must.
        self._centre = traces.mean(0)
        self._axes = _main_axes(traces[:: -(-len(traces) // AXES_FROM)] - self._centre)
        parts = in_chunks(traces, 16 * traces.shape[1])
        projected = torch.cat([(part - self._centre) @ self._axes for part in parts])
        self._projected = projected[self._blocks.ravel()]
        self._squares = (1 - ROUNDING) * self._projected.square().sum(1, keepdim=True)
        self._gaps = np.full(len(classes), np.nan)
        """Each training trace's `b`, once it has been needed."""

    def of_traces(self, traces: Tensor, classes: Array) -> Array:
        nearest, distances = np.zeros(len(traces), dtype=np.int64), np.zeros(len(traces))
        every = np.ones(len(self._blocks), dtype=bool)
        for label in np.unique(classes):
            rows, own = np.flatnonzero(classes == label), self._block_classes == label
            if not own.any():
                self.note(
                    f"No training input is given class {label}, so its inputs' distance surprise "
                    "starts from the nearest trace of any class."
                )
            nearest[rows], distances[rows] = self._nearest(
                traces[rows], own if own.any() else every
            )
        unknown = np.unique(nearest[np.isnan(self._gaps[nearest])])
        if len(unknown):
            found = self._nearest(self._traces[unknown], every, barred=self._classes[unknown])
            self._gaps[unknown] = found[1]
        gaps = self._gaps[nearest]
        if not gaps.all():
            self.note("Training traces of two classes are equal; there, b is taken to be 1e-6.")
        return np.asarray(distances / np.where(gaps > 0, gaps, 1e-6))

    def _nearest(
        self, points: Tensor, among: Array, barred: Array | None = None
    ) -> tuple[Array, Array]:
        """The index and distance of each point's nearest trace, in a run of blocks and outside the
        class that is `barred` for it."""
        from deepwitness.criteria.compiled.nearest import nearest

        first, last = np.flatnonzero(among)[[0, -1]].tolist()
        blocks, found, done = self._blocks[first : last + 1], [], 0
        for part in in_chunks(points, len(blocks)):
            bounds = self._lower_bounds(part, first, last + 1)
            if barred is not None:
                bounds[barred[done : done + len(part), None] == self._block_classes] = np.inf
            done += len(part)
            found.append(nearest(part.contiguous().numpy(), self._traces.numpy(), blocks, bounds))
        indices, distances = map(np.concatenate, zip(*found, strict=True))
        return indices, distances

    def _lower_bounds(self, points: Tensor, first: int, stop: int) -> Array:
        """On the squared distance of each point to each block: that along the main axes alone."""
        centred = points - self._centre
        projected, step = centred @ self._axes, max(TILE // (BLOCK * len(points)), 1)
        factors, parts = -2 * projected.T.contiguous(), []
        for start in range(first, stop, step):
            rows = slice(start * BLOCK, min(start + step, stop) * BLOCK)
            rough = torch.addmm(self._squares[rows], self._projected[rows], factors)
            parts.append(rough.view(-1, BLOCK, len(points)).amin(1))
        own = projected.square().sum(1) - ROUNDING * centred.square().sum(1)
        return torch.cat(parts).add_(own).T.contiguous().numpy()


def _main_axes(centred: Tensor) -> Tensor:
    """(neurons, axes), orthonormal: those along which these traces have nearly all their spread."""
    _, spreads, axes = map(Tensor.numpy, torch.linalg.svd(centred.double(), full_matrices=False))
    count = np.searchsorted(np.cumsum(spreads**2), EXPLAINED * np.sum(spreads**2)) + 1
    return torch.from_numpy(axes[:count].T).float().contiguous()
