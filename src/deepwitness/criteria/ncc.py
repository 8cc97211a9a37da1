"""Neuron connection coverage, or contribution coverage (Zhou et al., DeepCon, 2021).

A *unit* is one output of a dense layer or convolution, and has a *connection* from each value that
it reads. A connection's *contribution* is its weight times that value. A `Trace` holds the layers'
values for a batch, and a *hit* is a row of it that meets an open requirement. A *goal* states a
requirement as inequalities, for a search to aim at.
"""

from dataclasses import dataclass

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Criterion, Hits
from deepwitness.core.errors import InputError
from deepwitness.core.goals import Goal, NodeValues
from deepwitness.core.model import Access, Model, require
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts import sampling
from deepwitness.criteria.parts.neurons import scaled_goal
from deepwitness.graph.connections import Connections
from deepwitness.graph.ops.linear import Convolution, Dense
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.sites import OUTPUT

MOST_CONNECTIONS = 2**20
"""In a model with more connections, only those of a sample of the units count."""


@dataclass(frozen=True)
class _WeightMatrix:
    """The connections into some units of one node of the graph, as compressed sparse rows."""

    layer: str
    shape: tuple[int, ...]
    units: Array
    operand: int
    """The node that the units read."""
    starts: Array
    """The index of each unit's first connection, followed by the total."""
    sources: Array
    """Each connection's flat index into the operand."""
    weights: Array


@CRITERIA.register("ncc")
class ConnectionCoverage(Criterion):
    """Each connection's weight times its input exceeds `threshold` in some test, on a scale from
    the lowest (0) to the highest (1) among the connections into the same neuron.

    Connections from the raw input do not count. Behind a pooling, the input is the pooled value.
    """

    has_conjunctions = True

    def __init__(
        self, model: Model, *, threshold: float = 0.75, neurons: int | None = None
    ) -> None:
        super().__init__()
        require(model, Access.GRAPH, "ncc")
        assert isinstance(model, GraphModel)
        require_parameter(0 <= threshold < 1, "ncc:threshold", "from 0 to below 1", threshold)
        require_parameter(neurons is None or neurons > 0, "ncc:neurons", "above 0", neurons)
        layer_names = _weighted_nodes(model)
        nodes = [model.graph.nodes[index] for index in layer_names]
        sizes = [node.size for node in nodes]
        if neurons is None and sum(node.size * node.op.fan_in for node in nodes) > MOST_CONNECTIONS:
            neurons = sampling.DEFAULT_SIZE
        self._matrices = [
            _weight_matrix(model, index, layer_names[index], units)
            for index, units in zip(layer_names, sampling.draw(sizes, neurons), strict=True)
            if len(units)
        ]
        self._threshold = threshold
        self._first_ids = np.cumsum([0, *(len(matrix.sources) for matrix in self._matrices)])
        self.groups = {}
        for matrix in self._matrices:
            self.groups[matrix.layer] = self.groups.get(matrix.layer, 0) + len(matrix.sources)
        self.nodes = tuple(matrix.operand for matrix in self._matrices)
        counts = np.concatenate([np.diff(matrix.starts) for matrix in self._matrices])
        self.sample = sampling.describe_sample(counts, sum(sizes))

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        from deepwitness.criteria.compiled.contributions import contributions

        hits = []
        for matrix, first_id in zip(self._matrices, self._first_ids, strict=False):
            values = np.ascontiguousarray(to_numpy(trace.nodes[matrix.operand].flatten(1)).T)
            is_open = ~covered.mask(first_id, first_id + len(matrix.sources))
            rows, connections = contributions(
                values, matrix.starts, matrix.sources, matrix.weights, is_open, self._threshold
            ).T
            hits.append(Hits(rows, first_id + connections))
        return Hits.join(hits)

    def goal(self, requirement: int, start: Trace) -> Goal:
        matrix, unit, connection = self._connection(requirement)
        span = slice(*matrix.starts[unit : unit + 2])
        sources, weights = matrix.sources[span], matrix.weights[span].astype(np.float64)
        terms = to_numpy(start.nodes[matrix.operand].reshape(-1)[sources]) * weights
        reader = NodeValues(matrix.operand)
        return (scaled_goal(reader, sources, weights, terms, connection, self._threshold),)

    def describe(self, requirement: int) -> str:
        matrix, unit, connection = self._connection(requirement)
        index = ",".join(map(str, np.unravel_index(matrix.units[unit], matrix.shape)))
        return f"connection {connection} into unit [{index}] of the weights before {matrix.layer}"

    def _connection(self, requirement: int) -> tuple[_WeightMatrix, int, int]:
        """Return a requirement's matrix, its row in that, and its connection within the row."""
        index = int(np.searchsorted(self._first_ids, requirement, side="right")) - 1
        matrix, offset = self._matrices[index], requirement - self._first_ids[index]
        unit = int(np.searchsorted(matrix.starts, offset, side="right")) - 1
        return matrix, unit, int(offset - matrix.starts[unit])


def _weighted_nodes(model: GraphModel) -> dict[int, str]:
    """Map the last nodes with weights before each counted layer to that layer's name.

    Nodes that read the raw input are left out.
    """
    graph, activations = model.graph, set(model.graph.hidden_activations)
    layer_names: dict[int, str] = {}
    for site in model.sites:
        waiting, weighted = {site.entering}, []
        while waiting := waiting - activations:
            index = max(waiting)
            waiting.remove(index)
            if not isinstance(graph.nodes[index].op, Dense | Convolution):
                waiting.update(graph.nodes[index].operands)
            elif activations.intersection(graph.ancestors([index])):
                weighted.append(index)
        for index in sorted(weighted):
            layer_names.setdefault(index, site.layer.name)
    if not layer_names:
        raise InputError(
            "ncc needs weights between two layers, but those that count have none before them.\n"
            f"Name a later layer with --layers; `{OUTPUT}` counts the connections into the outputs."
        )
    return layer_names


def _weight_matrix(model: GraphModel, index: int, layer: str, units: Array) -> _WeightMatrix:
    node = model.graph.nodes[index]
    assert isinstance(node.op, Dense | Convolution)
    (sources,) = Connections(model.graph).reads(index, units)
    filters = np.unravel_index(units, node.shape)[-1 if isinstance(node.op, Dense) else 0]
    is_real = sources >= 0  # A convolution's padding is no connection.
    weights = node.op.weight.flatten(1).numpy()[filters][is_real]
    starts, operand = np.cumsum([0, *is_real.sum(1)]), node.operands[0]
    return _WeightMatrix(layer, node.shape, units, operand, starts, sources[is_real], weights)
