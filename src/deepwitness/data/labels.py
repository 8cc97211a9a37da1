"""Labels as class indices, from the forms in which people store them."""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError


def class_indices(labels: Array, inputs: int, name: str) -> Array:
    """Read integers, whole floats, digits as strings, a single column, or one-hot rows."""
    labels = np.atleast_1d(labels)
    if len(labels) != inputs:
        raise InputError(
            f"there are {inputs:,} inputs, but {name} has {len(labels):,} labels.\n"
            "Give one label for each input; the first axis counts the inputs."
        )
    try:
        if labels.dtype.kind not in "fiubUSO":
            raise TypeError(labels.dtype)
        rows = labels.astype(np.float64).reshape(inputs, -1)
    except (ValueError, TypeError):
        raise InputError(
            f"the labels of {name} are not numbers, so their order among the model's outputs is "
            "not known.\nGive each label as the index of its class."
        ) from None
    if rows.shape[1] == 1:
        indices = rows[:, 0]
        valid = (indices >= 0) & (indices < 2**31) & (indices == indices.round())
    else:
        indices = rows @ np.arange(rows.shape[1])
        valid = np.isin(rows, (0, 1)).all(1) & (rows.sum(1) == 1)
    if not valid.all():
        row = int(valid.argmin())
        raise InputError(
            f"the label in row {row} of {name} is {np.array2string(labels[row], threshold=12)}, "
            "which is neither a class index nor one-hot.\nNumber the classes from 0."
        )
    return indices.astype(np.int64)
