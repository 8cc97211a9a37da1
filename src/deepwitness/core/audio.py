"""How a recording is held as an input: its samples, and then zeros up to the longest one's length.

Silence is zeros too. So for a model that takes recordings of any length, `END_MARK` follows the
last sample and keeps the recording's length. Regions never change the mark or what lies behind it.
"""

import numpy as np

from deepwitness.core.arrays import Array

END_MARK = 2.0**-100
"""This value is exact in float32, and so small that it adds nothing to a recording's energy."""
SHORTEST_UNMARKED = 0.1
"""A recording without a mark is padded to this many seconds. Stored suites depend on this."""


def recording(row: Array) -> Array:
    """Return the samples before the end mark, or without one, those before the final zeros."""
    marks = np.flatnonzero(row == END_MARK)
    return row[: marks[0]] if len(marks) else np.trim_zeros(row, "b")
