"""`Condition`: one natural change of an input, with its strength at each severity."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.random import RandomState
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError

MOST_SEVERE = 5
SEVERITIES = tuple(range(1, MOST_SEVERE + 1))

EITHER_WAY = (("", "reversed"),)
"""The directions of a condition that draws its own, which a negative severity reverses."""

Change = Callable[[Array, float, RandomState], Array]
"""Takes one input, a strength and random numbers, and returns the changed input.

NumPy promises that a `RandomState` gives the same numbers in every release, and makes no such
promise for a `Generator`. Stored tests depend on those numbers.
"""


class UnsuitedError(InputError):
    """A condition cannot change these inputs. The message completes "NAME ..."."""


class Stage(IntEnum):
    """Where a condition arises. Combined conditions are applied in this order."""

    POSE = 0
    SCENE = 1
    LENS = 2
    SENSOR = 3
    STORAGE = 4


@dataclass(frozen=True)
class Condition:
    """A change that either alters an input's values (`change`) or moves a picture (`matrix`)."""

    stage: Stage
    strengths: tuple[float, ...]
    """The strength at each severity from 0 to 5. Between those it runs linearly."""
    words: Callable[[float], str]
    """Puts a strength into words, with its unit."""
    change: Change | None = None
    matrix: Callable[[Tensor], Tensor] | None = None
    """Takes signed strengths, shape (N, axes), and returns the affine maps that `warp` takes."""
    directions: tuple[tuple[str, str], ...] = ()
    """If it can go either way, the words for a positive and a negative strength along each axis."""
    check_installed: Callable[[], object] = lambda: None
    """Raises `UnsuitedError` if `change` lacks a library. Nothing else about it needs one."""

    @property
    def axes(self) -> int:
        """Return how many severities it takes. Only a translation takes two."""
        return max(len(self.directions), 1)

    def strength(self, severity: float) -> float:
        """Return the strength at a severity. It has the sign of the severity."""
        size = float(np.interp(abs(severity), (0, *SEVERITIES), self.strengths))
        return -size if severity < 0 else size

    def strength_text(self, severity: float) -> str:
        """Return the strength at a severity in words, without a direction."""
        return self.words(self.strength(abs(severity))) if severity else "unchanged"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
