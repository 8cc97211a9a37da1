"""The inner loop of connection coverage (`ncc`).

A *unit* is one output of a layer with weights. A connection *contributes* its weight times its
source's value, and is *open* until a test covers it.
"""

import numba
import numpy as np

from deepwitness.core.arrays import Array


@numba.njit(cache=True, nogil=True)
def contributions(
    values: Array, starts: Array, sources: Array, weights: Array, is_open: Array, threshold: float
) -> Array:
    """Return a (row, connection) for each input in which an open connection contributes enough.

    `values` has shape (sources, rows). `starts`, `sources` and `weights` are a weight matrix in
    compressed sparse rows. `threshold` is on a scale from a unit's least term to its largest.
    """
    hits = [(0, 0) for _ in range(0)]  # Numba infers an empty list's type from this.
    low, high = np.empty(values.shape[1], np.float32), np.empty(values.shape[1], np.float32)
    for unit in range(len(starts) - 1):
        if not is_open[starts[unit] : starts[unit + 1]].any():
            continue
        low[:], high[:] = np.inf, -np.inf
        for connection in range(starts[unit], starts[unit + 1]):
            source, weight = values[sources[connection]], weights[connection]
            for row in range(len(low)):
                term = weight * source[row]
                low[row], high[row] = min(low[row], term), max(high[row], term)
        for connection in range(starts[unit], starts[unit + 1]):
            source, weight = values[sources[connection]], weights[connection]
            for row in range(len(low) if is_open[connection] else 0):
                if weight * source[row] - low[row] > threshold * (high[row] - low[row]):
                    hits.append((row, connection))
    result = np.empty((len(hits), 2), np.int64)
    for index, (row, connection) in enumerate(hits):
        result[index, 0], result[index, 1] = row, connection
    return result
