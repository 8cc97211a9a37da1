"""Running an ONNX graph in PyTorch: its nodes become steps, with their constants made beforehand.

Constants and shapes are on the *host*, which is the CPU. A step runs on a GPU only if one of its
tensors is there, so shape arithmetic never makes the host wait. A *body* is a graph inside a
node, such as a branch of an `If`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.core.errors import InputError, first_line
from deepwitness.models.onnx.twin.errors import TwinError, UnsupportedFormError, cannot_run
from deepwitness.models.onnx.twin.gradients import is_stepped
from deepwitness.models.onnx.twin.graph import Graph, Node
from deepwitness.models.onnx.twin.registry import OPERATORS, Conversion

HOST = torch.device("cpu")
Adjustment = Callable[[str, Tensor], Tensor]
"""A function that gets the name and the value of each node's first result, and returns the value
that the run goes on with."""
Observer = Callable[[Node, bool], None]
"""A function that is shown each node that runs, and whether that node stops a gradient."""


@dataclass(frozen=True)
class Run:
    """What holds for one run of a model."""

    device: torch.device = HOST
    rounds: bool = True
    """Whether quantised values are rounded."""
    path: list[str] = field(default_factory=lambda: [""])
    """Each step writes its node's name into the last entry, so that a caller can name layers."""
    adjust: Adjustment | None = None
    observe: Observer | None = None


class Step:
    """One node, bound to its function and to its constant operands."""

    def __init__(self, node: Node, constants: dict[str, Tensor]) -> None:
        self.node = node
        rule = OPERATORS[node.operator]
        self._bodies = {key: Program(body, constants) for key, body in node.bodies.items()}
        supplied = {"opset": node.opset, "outputs": len(node.outputs)}
        supplied = {key: value for key, value in supplied.items() if key in rule.parameters}
        self._function = partial(rule.function, **node.attributes, **supplied)
        self._asks_rounding = "rounds" in rule.parameters
        self._variables: list[tuple[int, str, Conversion | None]] = []
        """The position, name and conversion of each operand that is computed."""
        on_host: list[Any] = []
        for position, name in enumerate(node.inputs):
            constant = constants.get(name)
            convert = rule.conversion(position, constant)
            on_host.append(convert(constant) if convert and constant is not None else constant)
            if name and constant is None:
                self._variables.append((position, name, convert))
        self._without_gradient = [
            name
            for position, name, convert in self._variables
            if convert or (position == 0 and is_stepped(node))
        ]
        """The computed operands that get no gradient, such as those that become Python numbers."""
        self._constants = {HOST: on_host}
        """The operands on each device that the step has run on, with None for computed ones."""

    def __call__(self, values: dict[str, Any], run: Run) -> None:
        """Add the node's results to `values`."""
        run.path[-1] = self.node.name
        if run.observe:
            run.observe(
                self.node, any(values[name].requires_grad for name in self._without_gradient)
            )
        try:
            options: dict[str, Any] = {"rounds": run.rounds} if self._asks_rounding else {}
            for key, body in self._bodies.items():
                options[key] = partial(body, run, values)
            results = self._function(*self._operands(values, run.device), **options)
            if not isinstance(results, tuple):
                results = (results,)
            if any(self.node.outputs[len(results) :]):
                raise UnsupportedFormError(f"with {len(self.node.outputs)} outputs")
        except InputError:
            raise
        except UnsupportedFormError as error:
            raise cannot_run([f"{self.node.operator} {error}"]) from None
        except Exception as error:  # An odd node can make PyTorch fail in any way.
            where = f"its {self.node.operator} node {self.node.name}"
            raise TwinError(f"fails in PyTorch at {where} ({first_line(error)})") from error
        values.update(zip(self.node.outputs, results, strict=False))
        if run.adjust:
            values[self.node.outputs[0]] = run.adjust(self.node.outputs[0], results[0])

    def _operands(self, values: dict[str, Any], device: torch.device) -> list[Any]:
        place = HOST
        if device != HOST:
            tensors = (values[name] for _, name, convert in self._variables if not convert)
            place = device if any(map(_is_on_device, tensors)) else HOST
        if place not in self._constants:
            self._constants[place] = moved(self._constants[HOST], place)
        operands = self._constants[place].copy()
        for position, name, convert in self._variables:
            value = values[name]
            if convert:
                value = convert(value)
            elif place is not HOST:
                value = moved(value, place)
            operands[position] = value
        return operands


class Program:
    """A graph that is ready to run. It forgets each value after the last step that reads it."""

    def __init__(self, graph: Graph, outer_constants: dict[str, Tensor] | None = None) -> None:
        constants = (outer_constants or {}) | graph.constants
        constants = {name: value for name, value in constants.items() if name not in graph.inputs}
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._captured = [name for name in graph.captured if name not in constants]
        self._constant_outputs = {key: constants[key] for key in self.outputs if key in constants}
        self._steps: list[tuple[Step, list[str]]] = []
        """Each step, with the names of the values that are not needed after it."""
        read_later = set(graph.outputs)
        for node in reversed(graph.nodes):
            finished = {*node.reads, *node.outputs} - read_later
            read_later.update(node.reads)
            to_forget = [name for name in finished if name not in constants]
            self._steps.append((Step(node, constants), to_forget))
        self._steps.reverse()

    def __call__(self, run: Run, outer: dict[str, Any], *inputs: Any) -> list[Any]:
        """Return the outputs. `outer` holds the values of the graph that this one is a body in."""
        values = {name: outer[name] for name in self._captured} | self._constant_outputs
        values.update(zip(self.inputs, inputs, strict=True))
        for step, finished in self._steps:
            step(values, run)
            for name in finished:
                values.pop(name, None)
        return [values[name] for name in self.outputs]


def moved(value: Any, device: torch.device) -> Any:
    """Return a tensor, or a sequence of them, on a device. Anything else is returned as it is."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _is_on_device(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_on_device, value))
    return isinstance(value, Tensor) and not value.is_cpu
