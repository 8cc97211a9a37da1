"""The inner loop of k-multisection coverage (`kmnc`).

Each neuron's range is cut into `k` equal sections. A *hit* is a value in a section that no test has
covered yet.
"""

import numba
import numpy as np

from deepwitness.core.arrays import Array

BLOCK = 128
"""This many neurons are taken through all rows together, so that their bits stay in the cache."""


@numba.njit(cache=True, nogil=True, error_model="numpy")
def sweep(
    values: Array,
    rows: Array,
    table: tuple[Array, ...],
    k: int,
    covered: Array,
    mark: bool,
    hit_rows: Array,
    ids: Array,
    count: int,
) -> int:
    """Append each hit of an open section to `hit_rows` and `ids`, and return their new `count`.

    For each column of `values`, `table` holds its range's start and width, the `lowest` and
    `highest` value that counts, and its first section's id.
    With `mark`, a section's bit in `covered` is set at its first hit.
    """
    low, width, lowest, highest, first_ids = table
    sections, end = np.empty(BLOCK, np.uint64), np.uint64(count)
    outside = np.empty(BLOCK, np.uint8)
    for start in range(0, values.shape[1], BLOCK):
        block = slice(start, min(start + BLOCK, values.shape[1]))
        lows, widths, block_ids = low[block], width[block], first_ids[block]
        block_lowest, block_highest = lowest[block], highest[block]
        for row in rows:
            row_values = values[row, block]
            # Neither loop has a jump, which could not be predicted. The first is vectorised.
            for j in range(len(row_values)):
                inside = (row_values[j] >= block_lowest[j]) & (row_values[j] <= block_highest[j])
                section = min(max((row_values[j] - lows[j]) * k / widths[j], 0.0), k - 1.0)
                sections[j] = block_ids[j] + np.int32(section if inside else 0.0)
                outside[j] = not inside
            row_start = end
            for j in range(len(row_values)):
                id_ = sections[j]
                byte, bit = id_ >> np.uint64(3), id_ & np.uint64(7)
                new = ~(np.uint64(covered[byte]) >> bit | np.uint64(outside[j])) & np.uint64(1)
                ids[end] = id_
                end += new
            for index in range(row_start, end):
                hit_rows[index] = row
                covered[ids[index] >> 3] |= np.uint8(mark) << (ids[index] & 7)
    return int(end)
