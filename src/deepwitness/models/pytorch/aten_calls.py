"""Turns a stored graph's calls of ATen, PyTorch's operator library, into steps in eval mode.

A *step* is one function call with its arguments, which deepwitness's interpreter makes later.
"""

from typing import Any

import torch
from torch._ops import OpOverload

from deepwitness.core.errors import InputError
from deepwitness.models.pytorch.interpreter import Step, Variable

_IN_EVAL = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


class AtenTranslator:
    """Makes the steps of one graph, and remembers which were recorded in training mode."""

    def __init__(self, name: object) -> None:
        self.name = name
        self._in_training_mode: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        if not self._in_training_mode:
            return []
        return [
            "The model was recorded in training mode; it is tested with "
            f"{', '.join(self._in_training_mode)} in eval form. Any other choice that it made by "
            "its mode is fixed in its graph: call .eval() before saving it."
        ]

    def step(self, op: OpOverload, arguments: dict[str, Any], results: Any) -> Step:
        """Return the step for a call whose arguments are named as in the operator's schema."""
        if "batch_norm_with_update" in op._opname:
            raise InputError(
                f"{self.name} was recorded in training mode, and {op._opname} has no eval form.\n"
                "Call .eval() on the module before saving it."
            )
        arguments = arguments | self._eval_arguments(op, arguments)
        schema = op._schema.arguments
        positional = [argument for argument in schema if not argument.kwarg_only]
        while positional and positional[-1].name not in arguments:
            positional.pop()
        # They are passed by position, since the schema says `self` where the functions say `input`.
        defaults = {a.name: a.default_value for a in positional if a.has_default_value()}
        arguments = defaults | arguments
        args = tuple(arguments.pop(argument.name) for argument in positional)
        if op is torch.ops.aten._convolution.default:  # Arguments after the ninth tune cuDNN.
            return Step(torch.ops.aten.convolution.default, args[:9], results)
        return Step(op, args, results, arguments)

    def _eval_arguments(self, op: OpOverload, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that must change to put a call in eval mode."""
        if "norm" in op._opname and arguments.get("running_mean") is None:
            return {}  # Without running statistics, eval mode uses those of the input too.
        changes = {
            name: value
            for name, value in _IN_EVAL.items()
            if name in arguments
            and not isinstance(arguments[name], Variable)
            and arguments[name] != value
        }
        if changes:
            self._in_training_mode[op._opname.strip("_")] = None
        return changes


def arguments_by_name(op: OpOverload, args: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
