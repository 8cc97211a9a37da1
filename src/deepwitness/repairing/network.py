"""An ONNX model in PyTorch, whose stored weights are arguments of each run.

So a gradient belongs to a tensor of the file itself, however the graph shares or transposes it.
`Values` are named tensors that each have a row per input. A *tail* is the part of the network that
depends on some of the weights. It starts from values that need to be computed only once.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.task_link import task_link
from deepwitness.models.onnx.file import OnnxFile
from deepwitness.models.onnx.outputs import logits_behind
from deepwitness.models.onnx.stored_weights import float_tensors
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.flattening import flatten
from deepwitness.models.onnx.twin.graph import Graph, Node
from deepwitness.models.onnx.twin.program import Program, Run
from deepwitness.models.onnx.twin.simplifying import simplify
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.repairing.layers import Weights, find_layers

Values: TypeAlias = dict[str, Tensor]

MOST_WEIGHTS = 2**24
"""Only the last layers can be changed, up to this many weights."""
_ADDED = "added to "
"""Among a run's values, this prefix marks one that is added to a node's result."""
_BATCHED, _VECTORISED, _LOOPED = range(3)
"""The ways to run many inputs. The last two suit a graph that fixes the size of its batch."""


def rows_of(values: Values, rows: Tensor | slice) -> Values:
    return {name: tensor[rows] for name, tensor in values.items()}


def joined(pieces: Sequence[Values]) -> Values:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


@dataclass(frozen=True)
class Tail:
    start: Callable[[Batch], Values]
    """Returns the values from which the tail starts."""
    scores: Callable[[Values, Weights], Tensor]
    """Returns the task's scores for such values, with these weights in place of the original's."""
    size: int
    """The number of values from which it starts, for each input."""


class EditableNetwork:
    """Runs a model on the CPU. `probes` are a few inputs, on which its shortcuts are checked."""

    def __init__(self, model: LoadedModel, probes: Batch) -> None:
        assert isinstance(model.source, OnnxFile)
        self.model, self._source = model, model.source
        self._output = self._source.output_name
        if model.task.has_classes or task_link(model.task):
            self._output = logits_behind(self._source.graph, self._output)
        self._probes = probes[torch.arange(7) % len(probes)]
        try:
            self._read_graph()
            self._mode = _LOOPED
            self._expected = self.scores(self._probes)
        except TwinError as error:
            raise InputError(
                f"repair needs gradients, and {self._source.name} {error.finding}.\n"
                "Export the model without that operator."
            ) from None
        for mode in (_BATCHED, _VECTORISED, _LOOPED):
            self._mode = mode
            if self._agrees(lambda: self.scores(self._probes[:5])):
                break

    def _read_graph(self) -> None:
        graph = self._graph = flatten(self._source.model, [self._output])
        names = float_tensors(self._source.model).keys() & graph.constants.keys()
        layers = find_layers(graph, {name: graph.constants[name] for name in names}, MOST_WEIGHTS)
        self.weights = {name: graph.constants[name] for layer in layers for name in layer.tensors}
        """The original's tensors that a repair may change."""
        graph.constants = {k: v for k, v in graph.constants.items() if k not in self.weights}
        self._inputs = list(graph.inputs)
        graph.inputs += self.weights
        simplify(graph)
        self.layers = find_layers(graph, self.weights, MOST_WEIGHTS)
        if not self.layers:
            raise InputError(
                f"{self._source.name} has no dense or convolutional layer with floating-point "
                "weights.\nGive a neural network. Repair a quantised one in its float form, and "
                "quantise that again."
            )
        self._whole = self._program(graph.nodes, self._inputs, [self._output])

    def scores(self, batch: Batch) -> Tensor:
        """Return the original's scores, shape (N, scores), without gradients."""
        with torch.no_grad():
            return self._scores(self._run_in_pieces(self._whole, batch))

    def inspect(self, batch: Batch, names: Collection[str]) -> tuple[Tensor, Values, Values]:
        """Return the scores, the values with these names, and a tensor of zeros for each layer.

        The zeros are added to the layer's result, so a gradient by them is one by that result.
        """
        feed, results = self._feed(batch), [layer.node.outputs[0] for layer in self.layers]
        wanted = list(dict.fromkeys([*names, *results]))
        with torch.no_grad():
            values = self._run(self._program(self._graph.nodes, self._inputs, wanted), feed, {})
        zeros = {name: torch.zeros_like(values[name], requires_grad=True) for name in results}
        added = {_ADDED + name: tensor for name, tensor in zeros.items()}
        return self._scores(self._run(self._whole, feed | added, {})), values, zeros

    def tail(self, tensors: Collection[str], most_values: int) -> Tail:
        """Return the tail for changes to these tensors.

        It is the whole network if it would start from more than this many values for each input,
        or from any that has no row for each.
        """
        changing, from_inputs = set(tensors), set(self._inputs)
        head, rest = list[Node](), list[Node]()
        for node in self._graph.nodes:
            if changing.intersection(node.reads):
                changing.update(node.outputs)
                rest.append(node)
            elif from_inputs.intersection(node.reads):
                from_inputs.update(node.outputs)
                head.append(node)
            else:  # It computes only with weights, and either part may need its result.
                head.append(node)
                rest.append(node)
        starts = sorted(from_inputs & {name for node in rest for name in node.reads})
        first = self._program(head, self._inputs, starts)
        second = self._program(rest, starts, [self._output])

        def first_scores() -> Tensor:
            values = rows_of(self._run_in_pieces(first, self._probes), slice(5))
            return self._scores(self._run(second, values, {}))

        if self._agrees(first_scores) and (tail := self._tail(first, second)).size <= most_values:
            return tail
        return self._tail(self._program([], self._inputs, self._inputs), self._whole)

    def _tail(self, head: Program, rest: Program) -> Tail:
        start = partial(self._run_in_pieces, head)
        size = sum(tensor.numel() for tensor in start(self._probes).values()) // len(self._probes)
        return Tail(
            start, lambda values, weights: self._scores(self._run(rest, values, weights)), size
        )

    @torch.no_grad()
    def _run_in_pieces(self, program: Program, batch: Batch) -> Values:
        size = self.model.batch_size
        pieces = (batch[start : start + size] for start in range(0, len(batch), size))
        return joined([self._run(program, self._feed(piece), {}) for piece in pieces])

    def _agrees(self, first_scores: Callable[[], Tensor]) -> bool:
        """Return whether a shortcut gives the scores that the first probes get one by one."""
        # A graph that does not suit the shortcut can fail in any way.
        with suppress(Exception), warnings.catch_warnings(action="error"):
            scores, expected = first_scores().nan_to_num(), self._expected[:5].nan_to_num()
            allowed = 1e-3 * float(expected.abs().median()) + 1e-6
            return scores.shape == expected.shape and scores.allclose(expected, 1e-3, allowed)
        return False

    def _program(self, nodes: list[Node], inputs: list[str], outputs: list[str]) -> Program:
        graph = Graph(nodes, [*inputs, *self.weights], outputs, self._graph.constants)
        graph.prune()
        return Program(graph)

    def _feed(self, batch: Batch) -> Values:
        """Return the graph's inputs. Unless it takes any batch, each row holds a whole call's."""
        batch = batch.with_inputs(self.model.preprocessing.of_tensor(batch.inputs))
        if self._mode == _BATCHED:
            return self._source.twin_feed(batch)

        def feed_of_one(row: Values) -> Values:
            size = self._source.batch or 1
            filled = {name: tensor.expand(size, *tensor.shape) for name, tensor in row.items()}
            return self._source.twin_feed(Batch(filled.pop(""), filled))

        return self._for_each(feed_of_one, {"": batch.inputs, **batch.context})

    def _run(self, program: Program, values: Values, weights: Weights) -> Values:
        def call(given: Values) -> Values:
            def add(name: str, result: Tensor) -> Tensor:
                return result + given[_ADDED + name] if _ADDED + name in given else result

            known = self.weights | weights | given
            results = program(Run(adjust=add), {}, *(known[name] for name in program.inputs))
            return dict(zip(program.outputs, results, strict=True))

        return call(values) if self._mode == _BATCHED else self._for_each(call, values)

    def _for_each(self, function: Callable[[Values], Values], values: Values) -> Values:
        """Apply a function to each row, and stack its results."""
        if self._mode == _VECTORISED:
            return dict(torch.vmap(function)(values))
        rows = zip(*(tensor.unbind() for tensor in values.values()), strict=True)
        results = [function(dict(zip(values, row, strict=True))) for row in rows]
        return {name: torch.stack([each[name] for each in results]) for name in results[0]}

    def _scores(self, results: Values) -> Tensor:
        outputs = results[self._output]
        outputs = outputs.reshape(len(outputs), -1, self.model.outputs)[:, 0]
        if self._output == self._source.output_name:
            return self.model.scores_from_outputs(outputs)
        is_binary = self.model.task.has_classes and self.model.outputs == 1
        return torch.cat([torch.zeros_like(outputs), outputs], 1) if is_binary else outputs
