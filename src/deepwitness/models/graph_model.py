"""A model that runs as our graph, with the user's original beside it as the judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Cost
from deepwitness.core.errors import unknown_name
from deepwitness.core.model import NO_LABEL, Access, Layer, Trace
from deepwitness.core.tolerances import close, neuron_margin
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Interval
from deepwitness.models.source import Source

BATCH_VALUES = 2**23
"""Values that one batch may hold. Beyond about this many, a CPU's caches stop helping."""

MAX_POSITIONS = 1_000_000
"""A model with more counts channels by default. Fixed, so results do not depend on the machine."""


@dataclass(frozen=True)
class Site:
    """Where a layer's neurons lie in the graph."""

    layer: Layer
    node: int
    """What enters the activation; or, where channels count, what leaves it."""
    channel_axis: int | None = None

    def read(self, results: dict[int, Tensor]) -> Tensor:
        values = results[self.node]
        if self.channel_axis is None:
            return values
        channels = values.movedim(self.channel_axis + 1, 1)
        return channels.mean(tuple(range(2, values.dim()))) if values.dim() > 2 else channels


@dataclass(frozen=True)
class GraphModel:
    source: Source
    preprocessing: Preprocessing
    graph: Graph
    link: str | None
    """The softmax, log-softmax or sigmoid that the original ends in, and the graph leaves out."""
    sites: tuple[Site, ...] = ()
    neurons: str = "position"

    access = Access.LABELS | Access.SCORES | Access.GRADIENTS | Access.ACTIVATIONS | Access.GRAPH

    def counting(self, layers: Sequence[str] = (), neurons: str | None = None) -> Self:
        """The same model with the chosen layers (default: all) and kind of neuron."""
        nodes, hidden = self.graph.nodes, self.graph.hidden_activations
        if neurons is None:
            neurons = (
                "channel" if sum(nodes[i].size for i in hidden) > MAX_POSITIONS else "position"
            )
        sites = []
        for number, index in enumerate(hidden, start=1):
            node = nodes[index]
            assert isinstance(node.op, Activation)
            layer = Layer(f"{node.op.name}{number}", node.source, node.shape)
            if neurons == "position":
                sites.append(Site(layer, node.operands[0]))
            else:
                axis = self.graph.channel_axis(index)
                sites.append(Site(replace(layer, shape=(node.shape[axis],)), index, axis))
        return replace(self, sites=_choose(sites, layers), neurons=neurons)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(site.layer for site in self.sites)

    @property
    def outputs(self) -> int:
        return self.graph.nodes[self.graph.output].size

    @property
    def classes(self) -> int:
        return max(self.outputs, 2)

    @cached_property
    def batch_size(self) -> int:
        fits = BATCH_VALUES // sum(node.size for node in self.graph.nodes)
        return int(np.clip(1 << fits.bit_length() >> 1, 1, 512))

    def run(self, inputs: Tensor, upto: int | None = None) -> Trace:
        return self._trace(inputs, upto, leak=False)

    def run_for_gradients(self, inputs: Tensor, upto: int | None = None) -> Trace:
        return self._trace(inputs, upto, leak=True)

    def nudged(self, inputs: Tensor, sign: int) -> Trace:
        """The trace if each pre-activation were off by its margin, as in another runtime."""
        nodes = self.graph.nodes
        entering = [
            site.node if site.channel_axis is None else nodes[site.node].operands[0]
            for site in self.sites
        ]
        results, layers = self.graph.run(inputs, entering), []
        for site, node in zip(self.sites, entering, strict=True):
            values = results[node] + sign * neuron_margin(float(results[node].abs().mean()))
            layers.append(
                site.read({site.node: values if node == site.node else nodes[site.node].op(values)})
            )
        return Trace(layers)

    def intervals(self, box: Interval, upto: int) -> list[Interval]:
        """Float64 bounds, (boxes, neurons) for each layer, on a batch of boxes."""
        results = self.graph.intervals((box[0].double(), box[1].double()), self._targets(upto))
        lower, upper = ({node: pair[side] for node, pair in results.items()} for side in (0, 1))
        sites = self.sites[: upto + 1]
        return [(site.read(lower).flatten(1), site.read(upper).flatten(1)) for site in sites]

    def cost(self, upto: int | None = None) -> Cost:
        return self.graph.cost(self._targets(upto))

    def original_outputs(self, inputs: Tensor) -> Array:
        return self.source.run(self.preprocessing(inputs.numpy()))

    def original_labels(self, inputs: Tensor) -> Array:
        outputs = self.original_outputs(inputs)
        threshold = 0.5 if self.link == "sigmoid" else 0.0
        labels = outputs.argmax(1) if self.outputs > 1 else outputs[:, 0] > threshold
        return np.where(np.isfinite(outputs.max(1)), labels, NO_LABEL)

    def describe(self) -> dict[str, Any]:
        """What a suite keeps, to find the model again and set it up in the same way."""
        return {
            "kind": self.source.kind,
            "name": self.source.name,
            "location": self.source.location,
            "fingerprint": self.source.fingerprint,
            "probe": self._probe().tolist(),
            "runtime": self.source.runtime,
            "preprocessing": self.preprocessing.describe(),
            "neurons": self.neurons,
            "layers": [layer.name for layer in self.layers],
        }

    def matches(self, description: dict[str, Any]) -> bool:
        """Whether this is the model that a suite describes.

        A module's fingerprint covers its weights but not its code, so its scores must agree too.
        """
        same_weights = self.source.fingerprint == description["fingerprint"]
        return same_weights and close(self._probe(), np.array(description["probe"]), 1e-4)

    def _probe(self) -> Array:
        """The logits of two fixed inputs. Stored suites depend on these inputs staying the same."""
        shape = (2, *self.preprocessing.data_shape)
        inputs = np.arange(np.prod(shape)).reshape(shape) * 157 % 256 / 255
        results = self.graph.run(torch.from_numpy(inputs).float(), [self.graph.output])
        return results[self.graph.output].nan_to_num().double().numpy()

    def _targets(self, upto: int | None) -> list[int]:
        if upto is None:
            return [*(site.node for site in self.sites), self.graph.output]
        return [site.node for site in self.sites[: upto + 1]]

    def _trace(self, inputs: Tensor, upto: int | None, leak: bool) -> Trace:
        results = self.graph.run(inputs, self._targets(upto), leak)
        if upto is not None:
            return Trace([site.read(results) for site in self.sites[: upto + 1]])
        scores = results[self.graph.output]
        if self.outputs == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        return Trace([site.read(results) for site in self.sites], scores)


def _choose(sites: list[Site], names: Sequence[str]) -> tuple[Site, ...]:
    """The sites with these names, in execution order; all of them if there are no names."""
    known = [site.layer.name for site in sites]
    for name in names:
        if name not in known:
            raise unknown_name("layer", name, known)
    return tuple(site for site in sites if not names or site.layer.name in names)
