"""A model's answer for one input: a class index, or a row of values."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

NO_LABEL = -1
"""The answer, and the outcome, of an input whose scores are NaN or infinite."""

Answer: TypeAlias = int | tuple[float, ...]


def as_answer(value: Any) -> Answer:
    """Convert one input's answer to the plain Python value that a suite stores."""
    return tuple(map(float, value)) if np.ndim(value) else int(value)


def answer_text(value: Answer, classes: Sequence[str]) -> str:
    """Return an answer as a person reads it: a class's name, or the first few values."""
    if isinstance(value, tuple):
        first_values = ", ".join(f"{number:.6g}" for number in value[:4])
        return f"{first_values}, ..." if len(value) > 4 else first_values
    if value == NO_LABEL:
        return "NaN or infinite"
    return classes[value].split(", ")[0] if 0 <= value < len(classes) else str(value)
