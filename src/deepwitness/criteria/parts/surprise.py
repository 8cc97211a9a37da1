"""The base of the two kinds of surprise coverage (Kim, Feldt and Yoo, 2019).

*Surprise* measures how unlike the training data an input is. It compares the paper's *traces*,
which are the activations of one layer, by default the last that counts.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Criterion, Hits, Learned
from deepwitness.core.errors import unknown_name
from deepwitness.core.model import Access, Model, require
from deepwitness.core.registry import require_parameter
from deepwitness.core.task import Task
from deepwitness.core.trace import Trace

MOST_DISTANCES = 2**22
"""The most distances between traces that are held at one time."""


class Surprise(Criterion):
    """Sets a requirement for each of `n` equal buckets of surprise from `lowest` to `bound`.

    Buckets are half-open, and the last is closed. The first also takes what lies below it.
    """

    lowest: float
    bound: float

    def __init__(self, model: Model, name: str, n: int, layer: str | None) -> None:
        super().__init__()
        require(model, Access.ACTIVATIONS, name)
        require_parameter(n >= 1, f"{name}:n", "at least 1", n)
        names = [counted.name for counted in model.layers]
        if layer not in (None, *names):
            raise unknown_name("layer that counts", str(layer), names)
        self.name, self.layer, self._task = name, layer or names[-1], model.task
        self._layer_index, self._n = names.index(self.layer), n
        self.groups = {self.layer: n}
        self.needs = f"traces/{self.layer}", "classes"

    def fit(self, learned: Learned) -> None:
        traces, classes = (learned[key] for key in self.needs)
        if np.isnan(traces.max()):
            usable = ~np.isnan(traces).any(1)
            traces, classes = traces[usable], classes[usable]
        self.fit_traces(torch.from_numpy(traces), classes, learned)

    def fit_traces(self, traces: Tensor, classes: Array, learned: Learned) -> None:
        """Learn from the training traces, shape (inputs, neurons), and their predicted classes."""
        raise NotImplementedError

    def of_traces(self, traces: Tensor, classes: Array) -> Array:
        """Return the surprise of each trace, given its predicted class."""
        raise NotImplementedError

    def surprise(self, trace: Trace) -> Array:
        """Return the surprise of each input of a batch. This `Trace` holds all layers' values."""
        assert trace.scores is not None
        traces = trace.layer(self._layer_index, activated=True).flatten(1).cpu()
        return self.of_traces(traces, predicted_classes(self._task, trace.scores))

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        surprise = self.surprise(trace)
        rows = np.flatnonzero(surprise <= self.bound)
        if len(rows) < len(surprise):
            self.note(
                f"Some inputs lie beyond the last bucket of {self.name}, which ends at "
                f"{self.bound:.4g}, and cover none."
            )
        buckets = (surprise[rows] - self.lowest) * self._n / (self.bound - self.lowest)
        hits = Hits(rows, buckets.clip(0, self._n - 1).astype(np.int64))
        return hits[~covered[hits.requirements]]

    def describe(self, requirement: int) -> str:
        width = (self.bound - self.lowest) / self._n
        low = self.lowest + width * requirement
        return f"a surprise from {low:.5g} to {low + width:.5g}"


def predicted_classes(task: Task, scores: Tensor) -> Array:
    """Return each input's class. Unless the task gives each input one, all share a class."""
    return np.zeros(len(scores), np.int64) if not task.has_classes else to_numpy(scores.argmax(1))


def in_chunks(points: Tensor, other_count: int) -> tuple[Tensor, ...]:
    """Split points into chunks whose distances to this many others fit in memory."""
    return torch.split(points, max(MOST_DISTANCES // other_count, 1))
