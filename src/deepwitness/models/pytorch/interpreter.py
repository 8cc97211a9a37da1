"""Runs a stored graph as a list of ordinary PyTorch calls, so that its neurons can be read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from deepwitness.models.pytorch.nested import leaves, map_leaves, tensors_in


class Variable:
    """Stands for a value that is known only while the graph runs."""


_DEVICE = Variable()
"""Holds the device of the inputs during a run."""
Values = dict[Variable, Any]


@dataclass(frozen=True, eq=False)
class Step:
    """One call. Its arguments are constants, variables and blocks, nested in any containers."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    results: Any
    """A variable for the result, None to drop it, or a list of these to unpack it."""
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Return the ATen operator's name without its overload, or "" for any other function."""
        return self.function._opname if isinstance(self.function, OpOverload) else ""

    @property
    def reads(self) -> list[Variable]:
        return variables_in((self.args, self.kwargs))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)


Caller = Callable[[Step, tuple[Any, ...], dict[str, Any]], Any]
"""Makes a step's call on the given arguments. A custom one can check or measure each call."""


@dataclass(frozen=True, eq=False)
class Block:
    """A sequence of steps. As an argument, it becomes a function that sees the outer variables."""

    parameters: list[Variable]
    steps: list[Step]
    result: Any

    def run(self, values: Values, *arguments: Any, caller: Caller = Step.call) -> Any:
        values.update(zip(self.parameters, arguments, strict=True))
        for step in self.steps:
            result = caller(step, _substitute(step.args, values), _substitute(step.kwargs, values))
            _store(step.results, result, values)
            for var in self._expiring.get(step, ()):
                del values[var]
        return _substitute(self.result, values)

    @cached_property
    def _expiring(self) -> dict[Step, list[Variable]]:
        """Return the variables that each step is the last to use, so that they can be freed."""
        last_use: dict[Variable, Step] = {}
        for step in self.steps:
            last_use.update((var, step) for var in step.reads if var in last_use)
            last_use.update((var, step) for var in variables_in(step.results))
        returned = set(variables_in(self.result))
        expiring: dict[Step, list[Variable]] = {}
        for var, step in last_use.items():
            if var not in returned:
                expiring.setdefault(step, []).append(var)
        return expiring


class InterpretedModule(nn.Module):
    """Runs a block on a tensor, or on a list of them. It changes neither those nor its weights."""

    def __init__(self, block: Block, weights: dict[Variable, Tensor]) -> None:
        super().__init__()
        self.block = block
        self.names = {var: f"weight_{index}" for index, var in enumerate(weights)}
        for var, name in self.names.items():
            self.register_buffer(name, weights[var].detach())
        self.mutated = _mutated(block, {var: {var} for var in (*block.parameters, *weights)})
        self.eval()

    def forward(self, inputs: Any) -> Any:
        tensors = leaves(inputs)
        return self.run(tensors + [None] * (len(self.block.parameters) - len(tensors)))

    def run(self, inputs: list[Any], caller: Caller = Step.call) -> Any:
        values: Values = {var: getattr(self, name) for var, name in self.names.items()}
        values |= dict(zip(self.block.parameters, inputs, strict=True))
        values[_DEVICE] = tensors_in(inputs)[0].device
        values |= {var: values[var].clone() for var in self.mutated if values[var] is not None}
        return self.block.run(values, *map(values.get, self.block.parameters), caller=caller)


class ScriptCall(nn.Module):
    """Runs a TorchScript module in TorchScript, on the same argument as its interpreted form."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, inputs: Any) -> Any:
        return self.module(**dict(zip(self.names, leaves(inputs), strict=True)))


def variables_in(item: Any) -> list[Variable]:
    variables = []
    for leaf in leaves(item):
        if isinstance(leaf, Variable):
            variables.append(leaf)
        elif isinstance(leaf, Block):
            variables += variables_in([[step.reads for step in leaf.steps], leaf.result])
    return variables


def _substitute(item: Any, values: Values) -> Any:
    def substitute(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return values[_DEVICE]  # A graph names the device that it was recorded on.
        if isinstance(leaf, Block):
            return partial(leaf.run, values)
        return values[leaf] if isinstance(leaf, Variable) else leaf

    return map_leaves(substitute, item)


def _store(target: Any, result: Any, values: Values) -> None:
    if isinstance(target, Variable):
        values[target] = result
    elif target is not None:
        for element, value in zip(target, result, strict=True):
            _store(element, value, values)


def _mutated(block: Block, roots: dict[Variable, set[Variable]]) -> set[Variable]:
    """Return the inputs and weights that a block may change in place.

    `roots` maps each variable to the inputs and weights of which it may be a view.
    """

    def viewed(item: Any) -> set[Variable]:
        return {root for var in variables_in(item) for root in roots.get(var, ())}

    mutated: set[Variable] = set()
    for step in block.steps:
        shared: Any = step.args
        # In eval form, dropout returns the operand itself, which its schema does not say.
        if isinstance(step.function, OpOverload) and "dropout" not in step.name:
            schema = step.function._schema.arguments
            arguments = dict(zip((a.name for a in schema), step.args, strict=False)) | step.kwargs
            aliases = [(a.alias_info, arguments.get(a.name)) for a in schema if a.alias_info]
            shared = [value for _, value in aliases]
            mutated |= viewed([value for alias, value in aliases if alias.is_write])
        for inner in (arg for arg in step.args if isinstance(arg, Block)):
            operands = viewed([arg for arg in step.args if not isinstance(arg, Block)])
            roots.update(dict.fromkeys(inner.parameters, operands))
            mutated |= _mutated(inner, roots)
        results = [arg.result if isinstance(arg, Block) else arg for arg in shared]
        roots.update(dict.fromkeys(variables_in(step.results), viewed(results)))
    return mutated
