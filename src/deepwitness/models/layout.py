"""Finding how the data's axes must be arranged for a model.

A *reading* is one way to arrange them, such as channels first or last. The `source` is the user's
model, and the *context* is its inputs that no search varies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing, fitting, readings
from deepwitness.models.made_up_inputs import made_up_context
from deepwitness.models.model_errors import ModelError, ShapeError

if TYPE_CHECKING:
    from deepwitness.models.source import Source

PROBE_BATCH = 7
"""The size of a trial batch. It is an unlikely number of channels, so that a layer cannot take the
batch for one unbatched input."""


def find_reading(source: Source, data_shape: Shape | None, samples: Batch | None) -> Preprocessing:
    """Return the only reading that fits the declared shape, or else one on which the model runs."""
    if data_shape and (source.takes_text or source.variable_length):
        return Preprocessing(data_shape, tuple(range(len(data_shape))), data_shape)
    if source.shape is None:
        if data_shape is None:
            raise InputError(f"{source.name} does not declare its input.\nGive data as well.")
        return _try_readings(source, list(readings(data_shape)), samples)
    wanted = shape_text(source.shape)
    if data_shape is None:
        if None in source.shape:
            raise InputError(f"{source.name} takes inputs of shape {wanted}.\nGive data as well.")
        data_shape = tuple(size or 1 for size in source.shape)
    if candidates := fitting(data_shape, source.shape):
        return _try_readings(source, candidates, samples) if len(candidates) > 1 else candidates[0]
    raise ShapeError(
        f"{source.name} takes inputs of shape {wanted}, "
        f"but each input in the data has shape {shape_text(data_shape)}."
    )


def _try_readings(
    source: Source, candidates: list[Preprocessing], samples: Batch | None
) -> Preprocessing:
    """Return the first reading on which the model runs, in batches or else input by input."""
    zeros = Batch(torch.zeros((1, *candidates[0].data_shape), dtype=torch.float32))
    example = (samples or zeros)[[0] * PROBE_BATCH]
    errors: list[InputError] = []
    preferred_first = sorted(candidates, key=lambda reading: reading.order != source.axis_order)
    declared = source.batch
    for batch in dict.fromkeys([declared, declared or 1]):
        for reading in preferred_first:
            source.batch = batch
            inputs = reading(example.inputs.numpy())
            try:
                context = example.context if samples else made_up_context(source, inputs)
                outputs = source.run(inputs, context)
            except InputError as error:
                # A runtime that was promised free axes has no separate error for a wrong shape.
                if source.shape is None and not isinstance(error, ModelError):
                    raise
                errors.append(error)
                continue
            same_axes = inputs.ndim == example.inputs.dim()
            if same_axes or not _outputs_grow_with_input(source, inputs, context, outputs):
                return reading
    source.batch = declared
    # A reading that got past every check of shapes shows what is really wrong.
    raise next((error for error in errors if not isinstance(error, ShapeError)), errors[0])


def _outputs_grow_with_input(
    source: Source, inputs: Array, context: Context, outputs: Array
) -> bool:
    """Return whether a longer input has more outputs.

    An axis of size 1 has then been broadcast, as in `x - mean`, and the model has taken each
    feature for an input of its own.
    """
    axis = int(np.argmax(inputs.shape[1:])) + 1
    try:
        return source.run(inputs.repeat(2, axis), context).shape != outputs.shape
    except ModelError:
        return False
