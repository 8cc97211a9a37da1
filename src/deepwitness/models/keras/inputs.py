"""Describes the inputs of a Keras model, whether it is read from a file or loaded by Keras."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepwitness.models.inputs import ModelInput


def keras_input(name: str, dtype: Any, shape: Sequence[int | None] | None) -> ModelInput:
    """Return an input of a type that Keras names, such as `int32`. The shape has no batch axis."""
    text = str(getattr(dtype, "name", dtype))
    is_whole = text.startswith(("int", "uint", "bool"))
    held_as = np.dtype(text if is_whole else "float32")
    return ModelInput(name, held_as, None if shape is None else tuple(shape))
