"""Reading a Python function's inputs from its parameters, and calling it with them by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Self

from deepwitness.models.inputs import ModelInput


@dataclass(frozen=True)
class Signature:
    """The named parameters of a function, or of a module's `forward`."""

    parameters: tuple[Parameter, ...] = ()
    """It is empty for a function that takes `*args`, or that does not show its parameters."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            return cls()
        if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
            return cls()
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        # An annotation may be anything, and could keep the model from being sent to a worker.
        named = (entry for entry in parameters if entry.kind not in variadic)
        return cls(tuple(entry.replace(annotation=Parameter.empty) for entry in named))

    @property
    def inputs(self) -> tuple[ModelInput, ...]:
        return tuple(
            ModelInput(entry.name, required=entry.default is Parameter.empty)
            for entry in self.parameters
        )

    def call(self, function: Callable[..., Any], tensors: Mapping[Any, Any]) -> Any:
        """Call the function with these inputs: by position until one is left out, then by
        keyword."""
        if not self.parameters:
            return function(*tensors.values())
        keywords, positional = dict(tensors), []
        for entry in self.parameters:
            if entry.kind is Parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(entry.name, entry.default))
            elif entry.kind is Parameter.POSITIONAL_OR_KEYWORD and entry.name in keywords:
                positional.append(keywords.pop(entry.name))
            else:
                break
        return function(*positional, **keywords)
