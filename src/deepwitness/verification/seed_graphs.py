"""The graph, which is the model in deepwitness's own operators, on which each seed is proved.

A model of one input has one graph. A model of several has a graph for each *context*, which is a
choice of values for the inputs that no search varies. They are constants of that graph. A model
whose view is not the graph may still fit the larger one that only proofs use.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from deepwitness.core.arrays import Array, Shape, to_numpy
from deepwitness.core.batch import Batch, Context, context_rows
from deepwitness.core.errors import InputError, first_line
from deepwitness.graph.builder import Builder
from deepwitness.graph.proof_builder import ProofBuilder
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.loader import graph_view
from deepwitness.models.source import NO_ARRAYS, MissingOperatorsError, ViewError
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.links import LABELS

NewBuilder: TypeAlias = Callable[[Shape], Builder]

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
        self._reasons: dict[bytes, str] = {}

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
            except (ViewError, UnsupportedError) as error:
                graph, room = None, MOST_KEPT
                self._reasons[key] = reason_for(error)
            if len(self._graphs) > room:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = graph
        return self._graphs[key]

    def reason(self, seed: int) -> str:
        """Return why a seed for which `get` has given None has no graph."""
        reason = self._reasons[self._key(seed)]
        return f"with that seed's other inputs, {reason}" if self._context else reason

    def groups(self, seeds: Array) -> list[Array]:
        """Split seeds into the groups that share a graph."""
        by_context: dict[bytes, list[int]] = {}
        for seed in seeds.tolist():
            by_context.setdefault(self._key(seed), []).append(seed)
        return list(map(np.array, by_context.values()))

    def _key(self, seed: int) -> bytes:
        return b"".join(to_numpy(values[seed]).tobytes() for values in self._context.values())


def reason_for(error: Exception) -> str:
    """Return a clause that says why nothing is proved, for an error of `graph_in_context`."""
    if isinstance(error, MissingOperatorsError):
        return f"there are no bounds for {', '.join(error.operators)}"
    subject = "the model" if isinstance(error, ViewError) else "the model has an operator"
    return f"{subject} {error}"


def has_ordinary_graph(model: LoadedModel) -> bool:
    """Return whether the model fits the graph without the operators that only proofs have."""
    if isinstance(model, GraphModel) or not model.source.context_names or model.probes is None:
        return isinstance(model, GraphModel)
    try:
        graph_in_context(model, model.probes[:1].context, Builder)
    except (ViewError, UnsupportedError):
        return False
    return True


def graph_in_context(
    model: LoadedModel, context: Context = NO_ARRAYS, new_builder: NewBuilder = ProofBuilder
) -> GraphModel:
    """Return the model's graph for one row of a context, once it agrees with the original there.

    Raise `ViewError` or `UnsupportedError` if there is none.
    """
    if model.probes is None:
        raise ViewError("takes inputs of any size")
    inputs = model.probes.inputs[np.arange(PROBES) % len(model.probes)]
    probes = Batch(inputs, context_rows(context, [0] * PROBES)).to(inputs.device)
    graph = checked_graph(model, probes, new_builder)
    if model.link == LABELS:
        raise ViewError("gives only a label")
    if graph.outputs == 1 and graph.link != model.link:
        raise ViewError("leaves it unclear whether its output is a probability")
    return graph


def checked_graph(model: LoadedModel, probes: Batch, new_builder: NewBuilder) -> GraphModel:
    """Return the graph that a builder makes, once it agrees with the original on the probes."""
    source = model.source
    if source.variable_length or source.variable_size:
        raise ViewError("takes inputs of any size")
    try:
        graph = graph_view(
            source, model.preprocessing, model.task, probes, probes[:1].context, new_builder
        )
    except InputError as error:  # The model runs, so this is no reason to refuse it.
        raise ViewError(f"cannot be imported ({first_line(error)})") from None
    if model.noise:
        raise ViewError("gives random outputs")
    return replace(graph, device=model.device)
