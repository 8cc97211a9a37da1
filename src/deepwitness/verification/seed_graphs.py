"""The graph, which is the model in deepwitness's own operators, on which each seed is proved.

A model of one input has one graph. A model of several has a graph for each *context*, which is a
choice of values for the inputs that no search varies. They are constants of that graph.
"""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch, Context, context_rows
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.loader import graph_view
from deepwitness.models.source import NO_ARRAYS, ViewError
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel

KEPT_WEIGHTS = 2**24
"""The graphs that are kept have about this many weights in all. The others are built again."""
MOST_KEPT = 1024
"""About this many graphs are kept at most, however small they are."""
PROBES = 4
"""Each graph is compared with the original model on this many inputs, and shuffled copies."""


class SeedGraphs:
    """Gives each seed the graph of its context. Seeds with equal contexts share one."""

    def __init__(self, model: LoadedModel, context: Context = NO_ARRAYS) -> None:
        """`context` has a row for each seed."""
        self.model, self._context = model, context
        self._graphs: dict[bytes, GraphModel | None] = {}

    def __getitem__(self, seed: int) -> GraphModel:
        graph = self.get(seed)
        assert graph is not None
        return graph

    def get(self, seed: int) -> GraphModel | None:
        """Return the seed's graph, or None if the model does not fit one in its context."""
        if isinstance(self.model, GraphModel):
            return self.model
        if (key := self._key(seed)) not in self._graphs:
            try:
                graph = graph_in_context(self.model, context_rows(self._context, [seed]))
                room = min(KEPT_WEIGHTS // max(graph.graph.constant_count, 1), MOST_KEPT)
            except (ViewError, UnsupportedError):
                graph, room = None, MOST_KEPT
            if len(self._graphs) > room:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = graph
        return self._graphs[key]

    def groups(self, seeds: Array) -> list[Array]:
        """Split seeds into the groups that share a graph."""
        by_context: dict[bytes, list[int]] = {}
        for seed in seeds.tolist():
            by_context.setdefault(self._key(seed), []).append(seed)
        return list(map(np.array, by_context.values()))

    def _key(self, seed: int) -> bytes:
        return b"".join(to_numpy(values[seed]).tobytes() for values in self._context.values())


def graph_in_context(model: LoadedModel, context: Context) -> GraphModel:
    """Return the model's graph for one row of a context, once it agrees with the original there.

    Raise `ViewError` or `UnsupportedError` if there is none.
    """
    assert model.probes is not None
    inputs = model.probes.inputs[np.arange(PROBES) % len(model.probes)]
    probes = Batch(inputs, context_rows(context, [0] * PROBES)).to(inputs.device)
    graph = graph_view(model.source, model.preprocessing, model.task, probes, probes[:1].context)
    if graph.outputs == 1 and graph.link != model.link:
        raise ViewError("leaves it unclear whether its output is a probability")
    return replace(graph, device=model.device)
