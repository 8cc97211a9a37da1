"""`Twin`: an ONNX model as a PyTorch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from torch import Tensor, nn

from deepwitness.core.errors import InputError
from deepwitness.models.onnx.twin import operators  # noqa: F401  It fills the registry.
from deepwitness.models.onnx.twin.flattening import flatten
from deepwitness.models.onnx.twin.program import HOST, Adjustment, Observer, Program, Run, moved
from deepwitness.models.onnx.twin.simplifying import simplify


class Twin(nn.Module):
    """Computes the `outputs` of an ONNX model, by default all, with gradients to its inputs.

    It runs on the device of its inputs, and copies its weights there on the first run. Quantised
    values are whole numbers in float32, and their gradient passes straight through the rounding.
    A model with an operator that cannot run raises `TwinError`.
    """

    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
        super().__init__()
        graph = flatten(model, outputs or [value.name for value in model.graph.output])
        read = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        graph.inputs = [name for name in graph.inputs if name in read]
        simplify(graph)
        self.operators = frozenset(node.operator for node in graph.all_nodes())
        """The operators that a run calls, after fusion."""
        self._program = Program(graph)
        self.eval()

    @property
    def input_names(self) -> list[str]:
        """Return the names of the inputs that the outputs depend on."""
        return self._program.inputs

    def forward(
        self,
        inputs: Mapping[str, Any],
        *,
        rounds: bool = True,
        adjust: Adjustment | None = None,
        observe: Observer | None = None,
        path: list[str] | None = None,
    ) -> dict[str, Any]:
        """Return the outputs by name.

        Without `rounds`, quantised values are not rounded. `adjust` may replace any node's result,
        and `observe` sees each node. The last entry of `path` is kept set to the name of the
        running node, so that a caller can name layers.
        """
        if missing := [name for name in self.input_names if name not in inputs]:
            raise InputError(f"the model also takes {', '.join(missing)}.\nGive all its inputs.")
        given = [inputs[name] for name in self.input_names]
        devices = (value.device for value in inputs.values() if isinstance(value, Tensor))
        device = next((device for device in devices if device != HOST), HOST)
        results = self._program(Run(device, rounds, path or [""], adjust, observe), {}, *given)
        return dict(zip(self._program.outputs, moved(results, device), strict=True))
