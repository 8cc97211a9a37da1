"""Fitting data to a model whose input has an integer type, such as uint8 pixels."""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.dataset import Dataset
from deepwitness.models.source import Source

SLACK = 1e-3
"""How far from a whole number an input may be, after it has been scaled and scaled back."""


def on_integer_grid(source: Source, data: Dataset) -> Dataset:
    """Return the data, marked to change only by whole numbers if the model takes integers."""
    if source.integer_type is None or data.levels is not None:
        return data
    for start in range(0, len(data), 1024):
        _require_whole(source, data.batch(start, start + 1024).numpy(), f"{data.name} holds")
    note = f"The model takes {source.integer_type.name}, so inputs change by whole numbers."
    return replace(data, levels=1, notes=[*data.notes, note])


def check_inputs(source: Source, inputs: Array) -> None:
    """Refuse preprocessed inputs that the model's integer type cannot hold."""
    if source.integer_type is None:
        return
    _require_whole(source, inputs, "it would be given")
    limits = np.iinfo(source.integer_type)
    if inputs.min() < limits.min - SLACK or inputs.max() > limits.max + SLACK:
        raise InputError(
            f"{source.name} takes {source.integer_type.name}, from {limits.min} to {limits.max}, "
            f"but it would be given values from {inputs.min():g} to {inputs.max():g}.\n"
            "Give data in the model's own units. If it takes 8-bit pixels shifted by 128, pass "
            "--range 0 255 --mean 128."
        )


def _require_whole(source: Source, values: Array, subject: str) -> None:
    assert source.integer_type is not None
    fractions = values[np.abs(values - values.round()) > SLACK]
    if len(fractions):
        raise InputError(
            f"{source.name} takes {source.integer_type.name}, but {subject} fractions such as "
            f"{fractions[0]:g}.\nGive whole numbers in the model's own units, without --std."
        )
