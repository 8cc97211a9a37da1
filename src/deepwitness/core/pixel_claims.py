"""The claim that each right pixel of one seed keeps its class, as inequalities in the outputs.

A pixel is *right* if the model gives it its label on the seed, and its *rivals* are the other
classes. The model's map may be smaller than the mask, so a pixel's score is a *blend* of the
outputs at up to four of the map's *positions*. A right pixel is named by its index in `pixels`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deepwitness.core.arrays import Array

CONSTANT = -1
"""The index of the `constant`, once that is appended to the flat outputs."""


@dataclass(frozen=True, kw_only=True)
class PixelClaims:
    """A pixel keeps its class if its label's blend leads every rival's by more than the slack."""

    pixels: Array
    """The right pixels, numbered row by row in the mask."""
    labels: Array
    allowed: int
    """The seed is robust if at most this many of them can change."""
    mask_size: tuple[int, int]
    classes: int
    class_step: int
    position_step: int
    """The distance in the flat outputs from one class to the next, and from one position."""
    constant: float | None
    """The score of class 0, if the model has one channel, which is that of class 1."""
    blend: Callable[[Array], tuple[Array, Array]]
    """Returns the positions and weights for pixels of the mask, both of shape (pixels, terms)."""
    relative_error: float
    absolute_error: float
    """How far float32 can move a lead after the model: a share of the largest output, and this."""
    needs_link: bool
    """Whether the outputs are those after the sigmoid that the model ends in, if it has one."""

    def output_index(self, classes: Array, positions: Array) -> Array:
        """Return where the flat outputs hold the scores of these classes at these positions."""
        if self.constant is None:
            return np.asarray(classes * self.class_step + positions * self.position_step)
        return np.where(classes == 0, CONSTANT, positions)

    def slack(self, largest_output: float) -> float:
        largest = max(largest_output, abs(self.constant or 0))
        return self.relative_error * largest + self.absolute_error
