"""Random parts of an input, for the searches that change one part at a time."""

import numpy as np

from deepwitness.core.arrays import Array, Shape


def blocks(shape: Shape, shares: Array | float, rng: np.random.Generator) -> Array:
    """Return a random mask that selects about the given share of each input.

    In an input of several axes it is one block, and in a flat input any set of features.
    """
    count, *sizes = shape
    column = np.reshape(shares, (-1, 1))
    if len(sizes) == 1:
        draws = rng.random(shape)
        return np.asarray((draws < column) | (draws == draws.min(1, keepdims=True)))
    mask = np.ones(shape, dtype=bool)
    for axis, size in enumerate(sizes, start=1):
        lengths = np.rint(size * column**0.5).clip(1, size).astype(np.int64)
        offsets = np.arange(size) - rng.integers(size - lengths + 1, size=(count, 1))
        inside = (offsets >= 0) & (offsets < lengths)
        mask &= inside.reshape([count] + [size if i == axis else 1 for i in range(1, len(shape))])
    return mask
