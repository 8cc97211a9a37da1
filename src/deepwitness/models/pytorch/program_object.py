"""Reads an `ExportedProgram` object. It is the user's own, so it may call anything."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from deepwitness.core import limits
from deepwitness.models.pytorch.aten_calls import AtenTranslator, arguments_by_name
from deepwitness.models.pytorch.interpreter import Block, Step, Variable
from deepwitness.models.pytorch.nested import map_leaves
from deepwitness.models.pytorch.program_graph import (
    METADATA_CHECK,
    Axis,
    Program,
    ProgramInput,
    check_inputs,
    input_names,
    output_container,
)


def _cond(condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    return (then if condition else otherwise)(*operands)


def _with_grad(enabled: bool, body: Any, *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return body(*operands)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, cache: Any, body: Any, *rest: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return body(*rest)


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "wrap_with_set_grad_enabled": _with_grad,
    "wrap_with_autocast": _with_autocast,
}
"""These replace PyTorch's own versions, which would hide the calls in their bodies."""


def translate_program(name: object, exported: ExportedProgram) -> Program:
    """Return the program as a list of steps, one per call. `name` names it in errors."""
    limits.check_nodes(name, len(exported.graph.nodes))
    signature = exported.graph_signature
    stored = {**exported.constants, **exported.state_dict}
    resolved: dict[fx.Node, Any] = {}
    weights: dict[Variable, Tensor] = {}
    inputs = []
    for node, spec in zip(_placeholders(exported.graph), signature.input_specs, strict=True):
        resolved[node] = Variable()
        if isinstance(spec.arg, ConstantArgument):
            resolved[node] = spec.arg.value
        elif spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.target is None:  # A token, which only orders side effects.
            resolved[node] = torch.zeros(0)
        elif isinstance(stored[spec.target], Tensor):
            weights[resolved[node]] = stored[spec.target]
        else:
            resolved[node] = stored[spec.target]
    check_inputs(name, inputs, sum(isinstance(node.meta["val"], Tensor) for node in inputs))
    aten = AtenTranslator(name)
    steps, results = _steps(exported.graph_module, resolved, aten)
    specs = zip(signature.output_specs, results, strict=True)
    outputs = (result for spec, result in specs if spec.kind == OutputKind.USER_OUTPUT)
    result = _result(exported.call_spec.out_spec, outputs)
    block = Block([resolved[node] for node in inputs], steps, result)
    return Program(block, weights, _inputs(exported, inputs), aten.notes)


def _inputs(exported: ExportedProgram, nodes: list[fx.Node]) -> list[ProgramInput]:
    placeholders = [
        None if isinstance(spec.arg, ConstantArgument) else spec.arg.name
        for spec in exported.graph_signature.input_specs
        if spec.kind == InputKind.USER_INPUT
    ]
    arguments = getattr(exported.module_call_graph[0].signature, "forward_arg_names", None)
    inputs = []
    for name, node in zip(input_names(placeholders, arguments), nodes, strict=True):
        example = node.meta["val"]
        axes = [_axis(size, exported.range_constraints) for size in example.shape]
        inputs.append(ProgramInput(name, axes, example.dtype))
    return inputs


def _placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _steps(
    module: fx.GraphModule, resolved: dict[fx.Node, Any], aten: AtenTranslator
) -> tuple[list[Step], Any]:
    """Return a graph's steps and its result. `resolved` maps nodes to variables or constants."""

    def translate(item: Any) -> Any:
        return map_leaves(lambda leaf: resolved[leaf] if isinstance(leaf, fx.Node) else leaf, item)

    def inline(body: fx.GraphModule) -> Block:
        parameters = {node: Variable() for node in _placeholders(body.graph)}
        return Block(list(parameters.values()), *_steps(body, dict(parameters), aten))

    steps = []
    for node in module.graph.nodes:
        if node.op == "get_attr":
            resolved[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function":
            function, args, kwargs = node.target, translate(node.args), translate(node.kwargs)
            resolved[node] = var = Variable()
            if isinstance(function, OpOverload):
                steps.append(aten.step(function, arguments_by_name(function, args) | kwargs, var))
            elif function.__name__ in _HIGHER_ORDER:
                args = tuple(inline(a) if isinstance(a, fx.GraphModule) else a for a in args)
                steps.append(Step(_HIGHER_ORDER[function.__name__], args, var, kwargs))
            else:
                steps.append(Step(function, args, var, kwargs))
    result = translate(next(iter(reversed(module.graph.nodes))).args[0])
    return [step for step in steps if step.name != METADATA_CHECK], result


def _result(tree: Any, outputs: Iterator[Any]) -> Any:
    if tree.is_leaf():
        return next(outputs)
    children = tree.children() if hasattr(tree, "children") else tree.children_specs
    return output_container(tree.context, [_result(child, outputs) for child in children])


def _axis(size: Any, ranges: dict[Any, Any]) -> Axis:
    if isinstance(size, int) or size.node.expr.is_number:
        return Axis(int(size))
    bounds = ranges.get(size.node.expr)
    least, most = (float(bounds.lower), float(bounds.upper)) if bounds else (0, float("inf"))
    return Axis(int(size.node.hint or max(least, 2)), True, least, most)
