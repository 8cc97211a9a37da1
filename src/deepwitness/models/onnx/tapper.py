"""Reading the neurons of an ONNX model that only ONNX Runtime can run.

The values that enter each activation function, called *taps*, become further outputs of the model.
That gives no gradients. So it serves only where the model cannot be copied to PyTorch, and for the
suites that were stored with these neurons. A value's `Flow` records the taps and layers that it has
passed through, and a *feed* has the model's inputs by name.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.models.onnx.importer import (
    attributes,
    has_constant_first,
    nodes_needed_for,
    operator_name,
)
from deepwitness.models.onnx.operators import ACTIVATIONS, MOVES
from deepwitness.models.onnx.session import Session
from deepwitness.models.source import ViewError
from deepwitness.models.views.taps import Flow, Survey, Visitor

_SOFTMAXES = {"Softmax", "LogSoftmax"}
_ARRANGING = {
    *MOVES,
    *_SOFTMAXES,
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Identity", "Dropout"),
    *("Cast", "Add", "Sub", "Mul", "Div", "Neg", "Log"),
}
"""The operators that only move or scale values, and so count as no layer after an activation."""
_OPAQUE = {
    *("LSTM", "GRU", "RNN", "Loop", "Scan", "If", "ThresholdedRelu", "Shrink", "Swish"),
    "QuantizeLinear",
}
"""The operators that hide or absorb activations, so that a count of neurons would be wrong."""


class Tapper:
    def __init__(self, name: str, model: onnx.ModelProto, input: str, output: str) -> None:
        self._output = output
        self._weights = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        """The nodes that depend on the input."""
        self._operands: dict[str, list[str]] = {}
        """For each tapped node's result, the names of what enters it and then of its constants."""
        nodes = nodes_needed_for(model.graph, output)
        # A dot marks an operator from outside the standard domain.
        if opaque := [kind for kind in map(operator_name, nodes) if "." in kind or kind in _OPAQUE]:
            names = ", ".join(dict.fromkeys(opaque))
            raise ViewError(f"hides its neurons in {names} (its PyTorch or Keras form need not)")
        computed = {input}
        for node in nodes:
            if node.op_type == "Shape" or not computed.intersection(node.input):
                continue
            operands = list(node.input)
            if has_constant_first(node, operands[0] in computed):
                operands.reverse()
            if node.op_type in {*ACTIVATIONS, *_SOFTMAXES} and computed.isdisjoint(operands[1:]):
                self._operands[node.output[0]] = operands
            computed.update(filter(None, node.output))
            self._nodes.append(node)
        self._names = list(dict.fromkeys([output, *filter(None, chain(*self._operands.values()))]))
        self._session = Session.exposing(name, model, self._names)

    def tap(self, feed: dict[str, Array], visit: Visitor) -> Array:
        """Run a batch, show each tap's values to `visit`, and return the model's output."""
        values = self._run(feed)
        for key, (entering, *_) in self._operands.items():
            if values[entering].dtype.kind == "f":
                visit(key, torch.from_numpy(values[entering]))
        return np.asarray(values[self._output])

    def survey(self, feed: dict[str, Array], as_rows: Callable[[Array], Tensor]) -> Survey:
        """Run a batch, and list its taps with what their values have passed through."""
        values = self._run(feed)
        survey = Survey()
        flows = dict.fromkeys(feed, Flow())
        for node in self._nodes:
            flow = Flow.joined(flows[key] for key in node.input if key in flows)
            keys = self._operands.get(node.output[0], [""])
            entering, *constants = (values.get(key) for key in keys)
            weight = self._weights.get(node.input[1], ()) if len(node.input) > 1 else ()
            if entering is not None and entering.dtype.kind == "f":
                make_activation = ACTIVATIONS.get(node.op_type)  # A softmax has none.
                op = make_activation and make_activation(attributes(node), *constants)
                source = node.name or node.output[0]
                flow = survey.add_tap(node.output[0], source, op, torch.from_numpy(entering), flow)
                # Only taps have known sizes, so the cost of a run is estimated as 4 values for each
                # tapped one, which includes the untapped nodes before it.
                survey.add_call(4 * entering.size, max(flow.channels[0], 1))
            elif node.op_type in ("Conv", "ConvTranspose"):
                flow = flow.computed((weight[0] if weight else 1, False))
            elif node.op_type in ("Gemm", "MatMul", "Einsum"):
                units = weight[-1] if node.op_type == "MatMul" and weight else 1
                flow = flow.computed((units, True))
            elif node.op_type == "Transpose":
                flow = flow.permuted()
            elif node.op_type not in _ARRANGING:
                flow = flow.computed()
            flows |= dict.fromkeys(node.output, flow)
        survey.flow = flows.get(self._output, Flow())
        survey.outputs = as_rows(values[self._output])
        return survey

    def _run(self, feed: dict[str, Array]) -> dict[str, Any]:
        return self._session.named(self._names, feed)
