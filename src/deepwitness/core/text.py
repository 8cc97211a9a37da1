"""How a text is held as an input: the code points of its characters, and then zeros.

So suites, criteria and the judge need no second kind of input. Float32 holds every code point
exactly.
"""

from collections.abc import Sequence

import numpy as np

from deepwitness.core.arrays import Array

TEXT, AUDIO = "text", "audio"
LAST_CHARACTER = 0x10FFFF


def encode(texts: Sequence[str], width: int) -> Array:
    """Return texts as rows of `width` code points."""
    return np.array(texts, dtype=f"U{width}").view(np.uint32).reshape(-1, width).astype(np.float32)


def decode(inputs: Array) -> list[str]:
    """Return the text that each row holds."""
    codes = np.ascontiguousarray(inputs.clip(0, LAST_CHARACTER), dtype=np.uint32)
    texts: list[str] = codes.view(f"U{codes.shape[1]}")[:, 0].tolist()
    return texts
