"""A model's inputs by name, and the choice of the one that a search varies.

The other inputs are the context. They come from the data, and stay with their seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.errors import InputError, unknown_name

GIVE_ARRAYS = "Give an .npz file or a mapping with one array per input, under the model's names."


@dataclass(frozen=True)
class ModelInput:
    """What a model declares about one of its inputs."""

    name: str
    dtype: np.dtype[Any] | None = None
    """None if the model does not say."""
    shape: tuple[int | None, ...] | None = None
    """The shape for one input, with None for a free axis; None if the model does not say."""
    required: bool = True
    """False if the model has a default for it."""

    def conform(self, model: str, values: Array) -> Array:
        """Return a batch of this input in the declared shape and type, or refuse it."""
        values = values.reshape(len(values), *self._fitted_shape(model, values.shape[1:]))
        if self.dtype is None or self.dtype == values.dtype:
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
        if self.dtype.kind != "f" and (cast != values).any():
            raise InputError(
                f"the input {self.name} of {model} takes {self.dtype.name}, which cannot hold the "
                f"data's value {values[cast != values][0]}.\nGive {self.name} as {self.dtype.name}."
            )
        return cast

    def conform_tensor(self, model: str, values: Tensor) -> Tensor:
        """Return a batch in the declared shape and type, on its device. No value is checked."""
        values = values.reshape(len(values), *self._fitted_shape(model, tuple(values.shape[1:])))
        return values if self.dtype is None else values.to(getattr(torch, self.dtype.name))

    def _fitted_shape(self, model: str, given: Shape) -> Shape:
        """Return the shape in which the model takes an input. Only axes of size 1 may differ."""
        shape = given if self.shape is None else self.shape
        sizes = zip(shape, given, strict=False)
        if len(shape) == len(given) and all(declared in (None, size) for declared, size in sizes):
            return given
        if [size for size in shape if size != 1] == [size for size in given if size != 1]:
            return tuple(size or 1 for size in shape)
        raise InputError(
            f"the input {self.name} of {model} has shape {shape_text(shape)}, but in the data it "
            f"has shape {shape_text(given)}.\n"
            f"Give {self.name} in the model's shape, with a first axis that counts the inputs."
        )


def split_inputs(
    model: str,
    inputs: Sequence[ModelInput],
    wanted: str | None,
    arrays: Mapping[str, np.dtype[Any]],
) -> tuple[str, tuple[str, ...]]:
    """Return the name of the input to vary, and the names of the context.

    `arrays` has the type of each named array in the data. An input that has a default is used only
    if the data holds it.
    """
    names = [entry.name for entry in inputs]
    if wanted is not None and wanted not in names:
        raise unknown_name(f"input of {model}", wanted, names)
    used = [
        entry for entry in inputs if entry.required or entry.name in arrays or entry.name == wanted
    ]
    used = used or [inputs[0]]
    varied = wanted or _default_input(model, used, arrays)
    return varied, tuple(entry.name for entry in used if entry.name != varied)


def _default_input(
    model: str, inputs: Sequence[ModelInput], arrays: Mapping[str, np.dtype[Any]]
) -> str:
    """Return the only input, or else the only floating-point one."""
    if len(inputs) == 1:
        return inputs[0].name
    types = {
        entry.name: arrays.get(entry.name) if entry.dtype is None else entry.dtype
        for entry in inputs
    }
    if unknown := [name for name, dtype in types.items() if dtype is None]:
        raise missing_inputs(model, list(types), unknown)
    floats = [name for name, dtype in types.items() if dtype is not None and dtype.kind == "f"]
    if len(floats) == 1:
        return floats[0]
    which = f"{', '.join(floats)} are" if floats else "none is"
    remedy = "Name the one to vary with --input. The others stay as they are in the data."
    if "input_ids" in types and not floats:
        remedy = (
            "To test it on texts, give the folder of the model and its tokenizer, which "
            "tokenizer.save_pretrained(folder) writes."
        )
    raise InputError(
        f"{model} takes the inputs {', '.join(types)}, of which {which} floating-point.\n{remedy}"
    )


def context_text(context: Mapping[str, Array | Tensor]) -> str:
    """Describe a context for an error message, such as ` with mask (int64, shape 12)`."""
    parts = [
        f"{name} ({str(values.dtype).removeprefix('torch.')}, shape "
        f"{shape_text(tuple(values.shape[1:]))})"
        for name, values in context.items()
    ]
    return f" with {', '.join(parts)}" if parts else ""


def missing_inputs(model: str, names: Sequence[str], missing: Sequence[str]) -> InputError:
    """Return the error for data that lacks some of a model's inputs."""
    return InputError(
        f"{model} takes the inputs {', '.join(names)}, and the data has no "
        f"{' or '.join(missing)}.\n{GIVE_ARRAYS}"
    )
