"""Translates a TorchScript graph into steps, since TorchScript hides the calls that it makes.

A *step* is one call that deepwitness's interpreter makes from Python, where its neurons can be
read. A *block* is a list of steps. The *original* is the module as TorchScript itself runs it.
"""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line, untrusted
from deepwitness.models.formats.model_file import reading
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.inputs import ModelInput
from deepwitness.models.pytorch import script_operators as builtins
from deepwitness.models.pytorch.archive import check_archive
from deepwitness.models.pytorch.aten_calls import AtenTranslator, arguments_by_name
from deepwitness.models.pytorch.interpreter import (
    Block,
    InterpretedModule,
    ScriptCall,
    Step,
    Variable,
)
from deepwitness.models.pytorch.nested import leaves, map_leaves

_UNPACKING = ("prim::ListUnpack", "prim::TupleUnpack")
_OBJECTS = (torch._C.ScriptModule, torch._C.ScriptObject)


class _OpaqueError(Exception):
    """The graph has a node, named by the message, that only TorchScript can run."""


def read_script(path: Path, trust: bool) -> StoredNetwork:
    with reading(path):
        check_archive(path, "script")
        if not trust:
            raise untrusted(path, "is TorchScript", "Save the model with torch.export.save")
        try:
            with path.open("rb") as file:
                module = torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise InputError(
                f"PyTorch {torch.__version__} cannot load {path} ({first_line(error)}).\n"
                "Save it again with this version, and without custom operators."
            ) from error
        return _network(path, module)


def from_script(module: ScriptModule) -> StoredNetwork:
    """Translate a TorchScript module without changing it."""
    with warnings.catch_warnings(action="ignore"):
        return _network("the TorchScript module", module)


def _network(name: object, module: Any) -> StoredNetwork:
    arguments = _arguments(name, module)
    tensors = [argument for argument in arguments if _is_input(argument)]
    inputs = tuple(
        ModelInput(argument.name, required=not argument.has_default_value()) for argument in tensors
    )
    training = any(getattr(submodule, "training", False) for submodule in module.modules())
    notes = ["The module is in training mode; it is tested in eval mode."] if training else []
    with torch.no_grad():
        original = ScriptCall(copy.deepcopy(module), [entry.name for entry in inputs]).eval()
    graph = module.inlined_graph
    translator = _Translator(name)
    parameters = {entry.name: Variable() for entry in inputs}
    given = [parameters.get(argument.name) or argument.default_value for argument in arguments]
    translator.bind(graph.inputs(), [module._c, *given])
    try:
        steps, (result,) = translator.steps(graph)
    except _OpaqueError as node:
        note = f"Only TorchScript can run the model's {node}, so its neurons cannot be seen."
        return StoredNetwork(original, None, notes=[*notes, note], inputs=inputs)
    block = Block(list(parameters.values()), steps, result)
    interpreted = InterpretedModule(block, translator.weights)
    # A JIT trace that was recorded in training mode stays in it, so it cannot confirm a failure.
    reference = None if translator.aten.notes else original
    return StoredNetwork(
        interpreted, None, notes=translator.aten.notes or notes, original=reference, inputs=inputs
    )


def _arguments(name: object, module: Any) -> list[Any]:
    """Return the arguments of `forward`, and refuse any that is neither a tensor nor optional."""
    if not module._c._has_method("forward"):
        raise InputError(f"{name} has no forward method.\nSave a module that has one.")
    arguments = module._c._get_method("forward").schema.arguments[1:]
    fillable = all(_is_input(argument) or argument.has_default_value() for argument in arguments)
    if not fillable or not any(map(_is_input, arguments)):
        taken = ", ".join(f"{argument.name}: {argument.type}" for argument in arguments)
        raise InputError(
            f"{name} takes ({taken}), and deepwitness gives a model only tensors.\n"
            "Wrap it in a module that fixes the others."
        )
    return list(arguments)


def _is_input(argument: Any) -> bool:
    """Return whether an argument takes a tensor, and has no default other than None."""
    return torch._C.TensorType.get().isSubtypeOf(argument.type) and argument.default_value is None


class _Translator:
    """Turns the nodes of a TorchScript graph into steps, and collects the weights they read."""

    def __init__(self, name: object) -> None:
        self.aten = AtenTranslator(name)
        self.weights: dict[Variable, Tensor] = {}
        self._resolved: dict[int, Any] = {}
        """Maps the id of each value in the graph to its variable, or to its constant."""
        self._weight_variables: dict[int, Variable] = {}
        self._node_count = 0

    def bind(self, values: Any, replacements: list[Any]) -> None:
        for value, replacement in zip(values, replacements, strict=True):
            self._resolved[value.unique()] = map_leaves(self._register_weight, replacement)

    def steps(self, block: Any) -> tuple[list[Step], list[Any]]:
        steps = [step for node in block.nodes() for step in self._translate(node)]
        return steps, [self._resolved[value.unique()] for value in block.outputs()]

    def _register_weight(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        var = self._weight_variables.setdefault(id(leaf), Variable())
        self.weights[var] = leaf
        return var

    def _define(self, values: Any) -> list[Variable]:
        values = list(values)
        variables = [Variable() for _ in values]
        self.bind(values, variables)
        return variables

    def _translate(self, node: Any) -> list[Step]:
        self._node_count += 1
        limits.check_nodes(self.aten.name, self._node_count)
        kind = node.kind()
        args = [self._resolved[value.unique()] for value in node.inputs()]
        if kind == "prim::Constant" and node.output().type().kind() == "FunctionType":
            self.bind(node.outputs(), [None])  # Left over from inlining.
            return []
        if kind == "prim::Constant":
            return self._constant(node, node.output().toIValue())
        if kind == "prim::GetAttr" and isinstance(args[0], torch._C.ScriptModule):
            name = node.s("name")
            return self._constant(node, False if name == "training" else getattr(args[0], name))
        if any(isinstance(leaf, _OBJECTS) for leaf in leaves(args)):
            raise _OpaqueError(kind)
        if kind == "prim::If" and isinstance(args[0], bool):
            # The other branch, such as that for training, may hold anything.
            then, otherwise = node.blocks()
            steps, results = self.steps(then if args[0] else otherwise)
            self.bind(node.outputs(), results)
            return steps
        blocks = [
            Block(self._define(block.inputs()), *self.steps(block)) for block in node.blocks()
        ]
        return [self._step(node, (*args, *blocks), self._define(node.outputs()))]

    def _constant(self, node: Any, value: Any) -> list[Step]:
        if not isinstance(value, list | dict):
            self.bind(node.outputs(), [value])
            return []
        # A container is built once in each run, so that all its readers see the changes to it.
        (var,) = self._define(node.outputs())
        return [Step(builtins.identity, (map_leaves(self._register_weight, value),), var)]

    def _step(self, node: Any, args: tuple[Any, ...], variables: list[Variable]) -> Step:
        kind = node.kind()
        if kind in ("prim::If", "prim::Loop"):
            return Step(builtins.branch if kind == "prim::If" else builtins.loop, args, variables)
        if kind in _UNPACKING:
            return Step(builtins.identity, args, variables)
        if kind == "prim::ConstantChunk":
            args = (*args, node.i("chunks"), node.i("dim"))
            return Step(torch.ops.aten.chunk.default, args, variables)
        results = variables[0] if len(variables) == 1 else variables or None
        first_type = next((value.type().kind() for value in node.inputs()), None)
        if function := builtins.find(kind, first_type):
            return Step(function, args, results)
        op = _operator(node)
        return self.aten.step(op, arguments_by_name(op, args), results)


def _operator(node: Any) -> Any:
    """Return the `torch.ops` operator for a node, unless calling it from Python would differ."""
    namespace, name = node.kind().split("::")
    if node.schema() == "(no schema)" or namespace not in ("aten", "prim"):
        raise _OpaqueError(node.kind())
    schema = torch._C.parse_schema(node.schema())
    mutated = (a for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if (
        len(schema.arguments) != node.inputsSize()
        or len(schema.returns) != node.outputsSize()
        or any(argument.type.kind() != "TensorType" for argument in mutated)
        or any(_is_generic(argument.type) for argument in schema.arguments)
    ):
        raise _OpaqueError(node.kind())
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
        return getattr(packet, schema.overload_name or "default")
    except AttributeError:
        raise _OpaqueError(node.kind()) from None


def _is_generic(kind: Any) -> bool:
    """Return whether a type has a type variable. `torch.ops` cannot pass a value of such a type."""
    return kind.kind() == "VarType" or any(map(_is_generic, kind.containedTypes()))
