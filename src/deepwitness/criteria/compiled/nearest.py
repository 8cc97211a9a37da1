"""The inner loop of distance-based surprise, which is an exact search for nearest neighbours.

A *trace* is a training input's activations in one layer, and a *point* is the same for a test.
"""

import numba
import numpy as np

from deepwitness.core.arrays import Array


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def nearest(points: Array, traces: Array, blocks: Array, bounds: Array) -> tuple[Array, Array]:
    """Return the index of each point's nearest trace, and the Euclidean distance to it.

    Each row of `blocks` holds indices of traces. `bounds` has a lower bound on the squared
    distance, shape (points, blocks), which is infinite for an excluded block. The block with the
    lowest bound is visited first, so that most others can be skipped.
    """
    indices, squares = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    for row in range(len(points)):
        point, closest_block = points[row], bounds[row].argmin()
        for visit in range(-1, len(blocks)):
            block = closest_block if visit < 0 else visit
            if bounds[row, block] >= squares[row]:
                continue
            for index in blocks[block]:
                square, trace = 0.0, traces[index]
                for neuron in range(len(point)):
                    square += (np.float64(point[neuron]) - trace[neuron]) ** 2
                if square < squares[row] or (square == squares[row] and index < indices[row]):
                    indices[row], squares[row] = index, square
    return indices, np.sqrt(squares)
