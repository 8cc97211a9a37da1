"""Packs windows, the receptive fields of neurons, into few inputs so that they do not overlap."""

from bisect import bisect_left

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.graph.fields import Field


def pack(
    field: Field, positions: Array, groups: Array, trim: float = 0.0, costs: Array | None = None
) -> Array:
    """Return an input's index for each window, by first fit. Inputs are numbered as first used.

    Only windows of one group share an input. A share `trim` of each side of a window may overlap.
    The `costs` of an input's windows add up to at most 1.
    """
    _, height, width = field.canvas
    window = field.window
    border = (window.size * trim).astype(int)
    starts = positions * window.stride + window.offset
    corners = np.hstack([starts + border, starts + window.size - border])
    corners = corners.clip(0, [height, width, height, width])

    footprints: dict[tuple[int, ...], int] = {}
    inputs_of: dict[int, list[int]] = {}
    last_fit: dict[tuple[int, int], int] = {}  # A footprint does not fit into any earlier input.
    occupied: list[int] = []  # For each input, a bit per pixel.
    spent: list[float] = []
    input_of = []
    shares = np.zeros(len(groups)) if costs is None else costs
    for group, corner, cost in zip(
        groups.tolist(), map(tuple, corners.tolist()), shares.tolist(), strict=True
    ):
        if corner not in footprints:
            top, left, bottom, right = corner
            line = (1 << right) - (1 << left)
            footprints[corner] = sum(line << row * width for row in range(top, bottom))
        footprint = footprints[corner]
        inputs = inputs_of.setdefault(group, [])
        later = inputs[bisect_left(inputs, last_fit.get((group, footprint), 0)) :]
        free = (i for i in later if not occupied[i] & footprint and spent[i] + cost <= 1)
        index = last_fit[group, footprint] = next(free, len(occupied))
        if index == len(occupied):
            inputs.append(index)
            occupied.append(0)
            spent.append(0.0)
        spent[index] += cost
        occupied[index] |= footprint
        input_of.append(index)
    return np.array(input_of, dtype=np.int64)
