"""Makes up inputs, so that `inspect` can run a model without any data.

The *context* is the model's other inputs, such as a mask, which no search varies.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.model_errors import ModelError

if TYPE_CHECKING:
    from deepwitness.models.source import Source


def made_up_samples(source: Source, preprocessing: Preprocessing) -> Batch:
    """Return four random inputs, the same on every call, with a context on which the model runs."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand((4, *preprocessing.data_shape), generator=generator, dtype=torch.float32)
    if source.integer_type is not None:
        inputs = (inputs * 127).round()  # Every integer type holds these.
    return Batch(inputs, made_up_context(source, preprocessing(inputs.numpy())))


def made_up_context(source: Source, inputs: Array) -> Context:
    """Return a context of zeros and ones on which the model runs without giving NaN.

    Whether a mask hides a position with 1 or with 0 differs between models, so both are tried.
    """
    entries = [entry for entry in source.inputs if entry.name in source.context_names]
    for entry in entries:
        if entry.dtype is None or entry.shape is None or None in entry.shape:
            raise InputError(
                f"{source.name} does not declare the type and size of its input {entry.name}.\n"
                "Give data as well."
            )
    if not entries:
        return {}
    # Beyond four inputs the fills repeat, which limits this to 16 runs.
    for fills in product((1, 0), repeat=min(len(entries), 4)):
        context = {
            entry.name: np.full((len(inputs), *entry.shape), fills[index % 4], entry.dtype)  # type: ignore[misc]
            for index, entry in enumerate(entries)
        }
        with suppress(InputError):
            outputs = source.run(inputs, context)
            if outputs.dtype.kind != "f" or not np.isnan(outputs).any():
                return {name: torch.from_numpy(values) for name, values in context.items()}
    raise ModelError(
        f"{source.name} does not run on made-up values of {', '.join(source.context_names)}.",
        "Give data as well.",
    )
