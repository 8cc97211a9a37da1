"""The graph view: a model that runs as deepwitness's own operators, which allows proofs.

The user's original model stays beside it, and confirms every failure. The link is the softmax or
sigmoid that the original ends in. A site says where a layer's neurons are in the graph. A trace
holds the neuron values and scores of one batch. `upto` is the index of the last layer to compute,
and with `leak`, some gradient passes inactive neurons.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.batch import Batch, Context
from deepwitness.core.box_task import BoxTask
from deepwitness.core.budget import Cost
from deepwitness.core.model import Access, Layer
from deepwitness.core.task import Task
from deepwitness.core.tolerances import neuron_margin
from deepwitness.core.trace import Trace
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.builder import Builder
from deepwitness.graph.half_precision import in_bfloat16
from deepwitness.graph.network import INPUT, Graph, run_leaky
from deepwitness.graph.ops.activations import Clip
from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.curves import SIGMOID, Curve
from deepwitness.graph.ops.linear import Convolution, Dense, Scale
from deepwitness.graph.ops.rounding import LARGEST, magnitude
from deepwitness.graph.ops.shaping import Move
from deepwitness.graph.speedups import (
    ReluInPlace,
    flattening_channels_last,
    quickened,
    with_relus_in_place,
    with_scales_folded,
)
from deepwitness.models.source import NO_ARRAYS, Source, ViewError
from deepwitness.models.views.black_box import (
    LoadedModel,
    batch_size_for,
    choose_sites,
    default_neurons,
)
from deepwitness.models.views.links import LINKS
from deepwitness.models.views.sites import Site, find_sites


@dataclass(frozen=True, kw_only=True)
class GraphModel(LoadedModel):
    view: ClassVar[str] = "graph"

    graph: Graph
    """The network without its link, unless `keeps_link` is set."""
    keeps_link: bool = False
    """Whether the graph ends in a probability that no single last operator makes."""
    low_precision: str | None = None
    """A type such as float16 that the original computes in. Nothing is proved about it then."""
    sites: tuple[Site, ...] = ()
    """The sites of the layers that count for coverage."""
    all_sites: tuple[Site, ...] = ()
    """The sites of all hidden layers, followed by that of the outputs."""
    watched: tuple[int, ...] = ()
    """Further nodes whose values each trace holds."""

    @classmethod
    def of(
        cls,
        source: Source,
        preprocessing: Preprocessing,
        task: Task,
        context: Context = NO_ARRAYS,
        new_builder: Callable[[Shape], Builder] = Builder,
    ) -> Self:
        """Import a model. The data's layout and normalisation become the graph's first nodes.

        A model of several inputs needs one row of a `context`. The result holds only for that.
        """
        if source.context_names and not context:
            raise ViewError(f"takes further inputs ({', '.join(source.context_names)})")
        if isinstance(source.reader, BoxTask):
            raise ViewError("is a detector")
        if source.reader is not None:
            raise ViewError("has a task that reads several outputs")
        builder = new_builder(preprocessing.data_shape)
        value = builder.transpose(builder.input, [0, *(axis + 1 for axis in preprocessing.order)])
        weight = 1 / preprocessing.broadcast(preprocessing.std).astype(np.float64)
        value = value.reshaped((1, *preprocessing.model_shape))
        value = builder.scale(value, weight, -preprocessing.broadcast(preprocessing.mean) * weight)
        if preprocessing.colours.reversed:
            value = builder.select(value, np.flip(value.numbered, preprocessing.reversed_axes))
        graph, link = builder.finish(source.build(builder, value, context))
        outputs = graph.nodes[graph.output].size
        keeps_link = link is None and outputs == 1 and _ends_in_probability(graph)
        return cls(
            source=source,
            preprocessing=preprocessing,
            task=task,
            link="sigmoid" if keeps_link else link,
            outputs=outputs,
            graph=graph,
            keeps_link=keeps_link,
            low_precision=builder.low_precision,
        )

    @property
    def access(self) -> Access:
        return ~Access(0)  # Every kind.

    @property
    def input_gain(self) -> float:
        ops = (self.graph.nodes[index].op for index in self.graph.ancestors([self.graph.output]))
        leading = takewhile(lambda op: isinstance(op, Move | Scale), ops)
        return math.prod(float(op.weight.abs().max()) for op in leading if isinstance(op, Scale))

    def counting(self, layers: Sequence[str] = (), neurons: str | None = None) -> Self:
        nodes = self.graph.nodes
        hidden = self.graph.hidden_activations
        if self.keeps_link:  # Activations after the last weights belong to the output.
            weighted = [
                i for i, node in enumerate(nodes) if isinstance(node.op, Dense | Convolution)
            ]
            hidden = sorted(set(hidden).intersection(self.graph.ancestors([INPUT, *weighted])))
        neurons = neurons or default_neurons(nodes[index].size for index in hidden)
        all_sites = find_sites(self.graph, hidden, neurons, self.source.neuron_rules > 1)
        sites = choose_sites(all_sites, layers) if layers else tuple(all_sites[:-1])
        return replace(self, sites=sites, all_sites=tuple(all_sites), neurons=neurons)

    def watching(self, nodes: Iterable[int], activations: bool = False) -> Self:
        outputs = [site.activation for site in self.sites] if activations else []
        return replace(self, watched=tuple(dict.fromkeys([*nodes, *outputs])))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(site.layer for site in self.sites)

    @cached_property
    def usual_batch_size(self) -> int:
        nodes = (self._rectifying_graph if self.only_measures else self.graph).nodes
        values = sum(node.size for node in nodes if not isinstance(node.op, ReluInPlace))
        return batch_size_for(values, self.device)

    def run(self, batch: Batch | Tensor, upto: int | None = None) -> Trace:
        graph = self._rectifying_graph if self.only_measures else self._device_graph
        return self._trace(graph, Batch.of(batch).inputs, upto, leak=False)

    def run_for_gradients(
        self, batch: Batch | Tensor, upto: int | None = None, leak: bool = True
    ) -> Trace:
        return self._trace(self._device_graph, Batch.of(batch).inputs, upto, leak)

    def scores(self, batch: Batch | Tensor, leak: bool = False) -> Tensor:
        inputs = Batch.of(batch).inputs
        graph = self._device_graph if leak else self._scoring_graph
        return self.scores_from_graph_output(
            self._run_on_device(graph, inputs, [graph.output], leak)[graph.output]
        )

    @cached_property
    def _device_graph(self) -> Graph:
        return self.graph if self.device.place.type == "cpu" else self.graph.on(self.device.place)

    @cached_property
    def _rectifying_graph(self) -> Graph:
        activations = (site.activation for site in self.sites)
        return with_relus_in_place(self._device_graph, kept=[*activations, *self.watched])

    @cached_property
    def _scoring_graph(self) -> Graph:
        """Return a faster graph that gives the same outputs, but not the neurons."""
        return flattening_channels_last(quickened(with_scales_folded(self._device_graph)))

    def rough_scores(self, inputs: Tensor) -> Tensor:
        """Return scores that are computed in bfloat16. They may guide a search, and no more."""
        graph = self._rough_graph
        outputs = self._run_on_device(graph, inputs, [graph.output], leak=False)[graph.output]
        return self.scores_from_graph_output(outputs.float())

    @cached_property
    def _rough_graph(self) -> Graph:
        return in_bfloat16(self._scoring_graph)

    def _run_on_device(
        self, graph: Graph, inputs: Tensor, targets: list[int], leak: bool
    ) -> dict[int, Tensor]:
        """Run a graph on the device, and return the targets' values on the inputs' device."""

        def run(piece: Tensor) -> dict[int, Tensor]:
            results = graph.run(piece.to(self.device.place), targets, leak)
            return {node: values.to(inputs.device) for node, values in results.items()}

        pieces = self.device.in_pieces(run, inputs)
        if len(pieces) == 1:
            return pieces[0]
        return {node: torch.cat([piece[node] for piece in pieces]) for node in pieces[0]}

    @cached_property
    def graph_to_outputs(self) -> Graph | None:
        """Return the graph with its link, or None if the graph has no operator for that."""
        if self.link is None or self.keeps_link:
            return self.graph
        return self.graph.then(SIGMOID) if self.link == "sigmoid" else None

    def view_outputs(self, batch: Batch) -> Tensor:
        """Return the graph's outputs with the link applied, to compare with the original's."""
        return LINKS[None if self.keeps_link else self.link](self._graph_output(batch.inputs))

    def scores_from_graph_output(self, last: Tensor) -> Tensor:
        """Return the task's scores, given the values of the graph's output node."""
        return self.scores_from_outputs(last) if self.keeps_link else self._scores(last)

    def _graph_output(self, inputs: Tensor) -> Tensor:
        return self.graph.run(inputs, [self.graph.output])[self.graph.output]

    def nudged(self, batch: Batch | Tensor, sign: int) -> Trace:
        inputs = Batch.of(batch).inputs
        results = self.graph.run(
            inputs, [self.graph.output, *(site.entering for site in self.sites)]
        )
        layers = []
        for site in self.sites:
            values = results[site.entering]
            values = values + sign * neuron_margin(float(values.abs().mean()))
            if site.op is not None and site.channel_axis is not None:
                values = site.op(values)
            layers.append(site.laid_out(values))
        return Trace(layers)

    def intervals(self, box: Interval, upto: int) -> list[Interval]:
        """Bound the layers up to `upto` on a batch of boxes, in float64, each (boxes, neurons)."""
        sides = box[0].double(), box[1].double()
        graph = self.graph.on(sides[0].device)
        results = graph.walk(sides, _interval_without_overflow, self._targets(upto))
        lower, upper = ({node: pair[side] for node, pair in results.items()} for side in (0, 1))
        sites = self.sites[: upto + 1]
        return [(site.read(lower).flatten(1), site.read(upper).flatten(1)) for site in sites]

    def cost(self, upto: int | None = None) -> Cost:
        if upto not in self._costs:
            self._costs[upto] = self.graph.cost(self._targets(upto))
        return self._costs[upto]

    @cached_property
    def _costs(self) -> dict[int | None, Cost]:
        return {}

    def _probe(self) -> Array:
        return self._graph_output(self._fixed_batch().inputs).nan_to_num().double().numpy()

    def _targets(self, upto: int | None) -> list[int]:
        """Return the nodes to compute for a run to the end, or as far as the layer `upto`."""
        if upto is None:
            return [*(site.node for site in self.sites), *self.watched, self.graph.output]
        nodes = [site.node for site in self.sites[: upto + 1]]
        return [*nodes, *(node for node in self.watched if node < max(nodes))]

    def _trace(self, graph: Graph, inputs: Tensor, upto: int | None, leak: bool) -> Trace:
        results = self._run_on_device(graph, inputs, self._targets(upto), leak)
        if upto is not None:
            return Trace([site.read(results) for site in self.sites[: upto + 1]], nodes=results)
        scores = self.scores_from_graph_output(results[self.graph.output])

        def activate(layer: int) -> Tensor:
            site = self.sites[layer]
            if site.op is None or site.activation in results:
                return site.laid_out(results[site.activation])
            op, entering = site.op, results[site.entering]
            return site.laid_out(run_leaky(op, entering) if leak else op(entering))

        layers = [site.read(results) for site in self.sites]
        by_position = self.neurons == "position"
        return Trace(
            layers,
            scores,
            activate if by_position else None,
            results,
            inputs,
            holds_activations=all(site.activation in results for site in self.sites),
        )


def _interval_without_overflow(op: Op, *operands: Interval) -> Interval:
    """Bound an operator. Where float32 may overflow, the bounds are NaN and so prove nothing."""
    lower, upper = op.interval(*operands)
    if lower.min() > -LARGEST and upper.max() < LARGEST:
        return lower, upper
    safe = magnitude((lower, upper)) < LARGEST
    return lower.where(safe, math.nan), upper.where(safe, math.nan)


def _ends_in_probability(graph: Graph) -> bool:
    """Return whether the output stays within 0..1 for huge inputs, which no logit would."""
    if not any(isinstance(node.op, Curve | Clip) for node in graph.nodes):
        return False
    far = torch.full((1, *graph.nodes[INPUT].shape), 1e4, dtype=torch.float64)
    lower, upper = graph.intervals((-far, far), [graph.output])[graph.output]
    return bool(lower >= -1e-3 and upper <= 1 + 1e-3 and lower < 0.5 < upper)
