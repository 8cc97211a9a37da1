"""Matching the named arrays of an `.npz` file, a mapping or a loader's item to a model's inputs.

A search varies one of those inputs. The others are the *context*, which stays with each seed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.errors import InputError, first_line

ArrayTypes: TypeAlias = Mapping[str, np.dtype[Any]]
LABEL_KEYS = ("y", "label", "labels", "target", "targets")
"""The usual names of the labels in a loader's items."""


class InputNames(NamedTuple):
    """The names of a model's inputs. A model of one input need not have a name for it."""

    varied: str | None = None
    context: tuple[str, ...] = ()


NameInputs: TypeAlias = Callable[[ArrayTypes], InputNames]
"""Returns the inputs that a model takes, given the arrays that the data offers. A PyTorch module
only knows them then, since its arguments have no types and may be optional."""


def single_input(offered: ArrayTypes) -> InputNames:
    """Return the names for a model that takes one input."""
    return InputNames()


class Keys(NamedTuple):
    """Where the data holds the varied input, the context and the labels."""

    varied: str | None
    context: tuple[str, ...]
    labels: str | None


def choose_keys(
    offered: ArrayTypes,
    name_inputs: NameInputs,
    owner: str,
    usual_inputs: Sequence[str] = ("x",),
    usual_labels: Sequence[str] = ("y", "case_y"),
) -> Keys:
    """Return which of the offered arrays hold the varied input, the context and the labels.

    The varied input may also have one of the usual names. An input of the model is never taken for
    the labels, even if it is named `y`. An export for such a model has its labels in `case_y`.
    `owner` names the data in messages.
    """
    varied, context = name_inputs(offered)
    candidates = [varied, *usual_inputs] if context else [*usual_inputs, varied]
    key = next((name for name in candidates if name in offered and name not in context), None)
    missing = [name for name in context if name not in offered]
    if context and (missing or key is None):
        lacking = missing if key else [str(varied), *missing]
        raise InputError(
            f"the model takes the inputs {', '.join([str(varied), *context])}, but {owner} has no "
            f"array named {' or '.join(lacking)}.\n"
            "Give an .npz file or a mapping with one array under the name of each input."
        )
    unused = (name for name in usual_labels if name in offered and name not in (key, *context))
    return Keys(key, context, next(unused, None))


def types_in(mapping: Mapping[Any, Any]) -> ArrayTypes:
    """Return the type of each entry. One that is no array, such as a path, counts as an object."""
    types = {}
    for name, values in mapping.items():
        try:
            types[str(name)] = exact_array(values).dtype
        except (ValueError, TypeError, RuntimeError):
            types[str(name)] = np.dtype(object)
    return types


def context_array(values: Any, name: str, owner: str) -> Array:
    """Return one of the context's inputs as an array with the same values and type."""
    remedy = "Give it as one array or tensor of numbers or booleans."
    # A DataLoader turns lists into a tensor per element, which would stack transposed.
    if isinstance(values, tuple | list) and any(isinstance(entry, Tensor) for entry in values):
        raise InputError(f"{name} in {owner} is a list of tensors.\n{remedy}")
    try:
        array = exact_array(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} in {owner} is not an array ({first_line(error)}).\n{remedy}"
        ) from None
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        raise InputError(f"{name} in {owner} holds values of type {array.dtype}.\n{remedy}")
    return array.astype(array.dtype.newbyteorder("="), order="C")


def require_row_for_each(context: NamedArrays, inputs: int, owner: str) -> None:
    """Refuse a context that does not have one row for each of this many inputs."""
    for name, values in context.items():
        if values.shape[:1] != (inputs,):
            raise InputError(
                f"{name} in {owner} has shape {values.shape}, but there are {inputs:,} inputs.\n"
                "Give every array one row for each input. Repeat a value that they all share."
            )


def exact_array(values: Any) -> Array:
    """Return a tensor, or anything that NumPy converts, as an array with the same values."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    # NumPy has no bfloat16, and float32 holds each of its values.
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
