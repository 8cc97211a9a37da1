"""The user's own function from a detector's outputs to its boxes and scores."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.errors import InputError, first_line
from deepwitness.core.given_functions import given_function, missing_function
from deepwitness.core.registry import short_name
from deepwitness.tasks.boxes.formats import MOST_LISTED, BoxFormat, Outputs, described

RESULT = (
    "Return (boxes, scores): boxes of shape (N, K, 4), as x1, y1, x2, y2 in fractions of the "
    "picture, and scores of shape (N, K, classes)."
)


def function_format(name: str) -> BoxFormat:
    """Return the format of the function that `core.given_functions` knows by this name."""
    return BoxFormat(
        name=short_name(name),
        table=BoxFunction(name),
        class_scores=torch.positive,
        nms=0.45,
        may_be_pixels=False,
    )


class BoxFunction:
    """Calls the function with the outputs in order, in the way that it is written for.

    One with several parameters gets an output for each. One with a single parameter gets the list
    of outputs, or the first output if it fails on that list. The list is tried first, since it
    fails loudly on any operation for tensors, whereas a tensor can be indexed like a list.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._function = given_function(name)
        """It is held here, so that it travels to a worker with the task."""
        self._takes_list: bool | None = None

    def __call__(self, outputs: Outputs) -> Tensor:
        function = self._function = self._function or given_function(self._name)
        if function is None:
            raise missing_function(self._name, "boxes")
        count = _positional_count(function, len(outputs))
        if count is not None:
            return self._table(outputs, lambda tensors: function(*tensors[:count]))
        errors = []
        for takes_list in (True, False) if self._takes_list is None else (self._takes_list,):
            part = slice(None) if takes_list else 0
            try:
                table = self._table(outputs, lambda tensors: function(tensors[part]))  # noqa: B023
            except InputError as error:
                errors.append(error)
            else:
                self._takes_list = takes_list
                return table
        # A function of one tensor fails on the list before it gets to its real fault.
        raise errors[-1] if "list" in str(errors[0].__cause__) else errors[0]

    def _table(self, outputs: Outputs, call: Callable[[list[Tensor]], Any]) -> Tensor:
        name, first = short_name(self._name), next(iter(outputs.values()))
        try:
            result = call([_guarded_copy(values) for values in outputs.values()])
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            raise InputError(
                f"--boxes {name} raised {type(error).__name__} ({first_line(error)}).\nIt gets "
                f"PyTorch tensors with a batch axis in front: {described(outputs)}."
            ) from error
        try:
            boxes, scores = (torch.as_tensor(part, device=first.device).float() for part in result)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"--boxes {name} does not return two tensors.\n{RESULT}") from None
        fits = scores.dim() == 3 and boxes.shape == (len(first), scores.shape[1], 4)
        if not fits or not scores.shape[2]:
            raise InputError(
                f"for a batch of {len(first)}, --boxes {name} returns the shapes "
                f"{tuple(boxes.shape)} and {tuple(scores.shape)}.\n{RESULT}"
            )
        # Boxes that score 0 give a list of varying length one size.
        padding = max(MOST_LISTED - boxes.shape[1], 0)
        return functional.pad(torch.cat([boxes, scores], dim=2), (0, 0, 0, padding))


def _positional_count(function: Callable[..., Any], outputs: int) -> int | None:
    """Return how many outputs a function takes one by one, or None if it has one parameter."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return outputs
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = sum(p.kind in positional and p.default is p.empty for p in parameters)
    return required if required > 1 else None


def _guarded_copy(values: Tensor) -> Tensor:
    """Return a copy that may be changed in place, and that passes on only finite gradients.

    A power such as `score ** 0.4` has an infinite slope at 0. One NaN from that would spread to
    every pixel's gradient.
    """
    copy = values.clone()
    if copy.requires_grad:
        copy.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))  # type: ignore[no-untyped-call]
    return copy
