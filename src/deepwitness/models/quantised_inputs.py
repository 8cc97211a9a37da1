"""The real numbers that a model's quantised input can hold, and the data that suits them.

A quantised input stands for `step * (integer - zero_point)`. The converter chose those two from
sample data, so the range shows on which scale the model was trained.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array

WHITE = 255
PIXEL_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0), (-0.5, 0.5), (-128.0, 127.0))
"""The ranges to which models commonly have their 8-bit pixels scaled."""
MOST_CLIPPED = 0.1
"""Data of which a larger share lies outside the range is on another scale."""
FEWEST_STEPS = 4
"""Data that spans fewer steps, and has finer detail, is on another scale."""


@dataclass(frozen=True)
class QuantisedRange:
    """The real numbers from `low` to `high`, `step` apart, that a quantised input can hold."""

    step: float
    zero_point: int
    dtype: np.dtype[Any]
    may_be_symmetric: bool = False
    """Whether the converter may have centred the range on zero, whatever the data's was."""
    takes_integers: bool = False
    """Whether the file's input holds the integers themselves, and not floats that it quantises."""

    @property
    def low(self) -> float:
        return self.step * (np.iinfo(self.dtype).min - self.zero_point)

    @property
    def high(self) -> float:
        return self.step * (np.iinfo(self.dtype).max - self.zero_point)

    def __str__(self) -> str:
        return f"values from {self.low:.4g} to {self.high:.4g}, quantised to {self.dtype.name}"

    def pixel_range(self) -> tuple[float, float] | None:
        """Return the values for a black and a white pixel, or None if the range leaves it open."""
        if self.may_be_symmetric and abs(self.low + self.high) < 1.5 * self.step:
            # Only the largest magnitude shows, so pixels are taken to start at 0, as for floats.
            whites = [white for white in (1.0, WHITE) if 0.6 < self.high / white < 1.02]
            return (0.0, whites[0]) if whites else None
        for black, white in PIXEL_RANGES:
            span = white - black
            is_near = max(abs(self.low - black), abs(self.high - white)) < span / 100
            if is_near and np.isclose(span / self.step, (255, 256), rtol=2e-6).any():
                return self.low, self.high  # The model has one integer for each pixel value.
            # The sample data may have had no white pixel, but a range always includes zero.
            if is_near or (black == self.low == 0 and white / 2 < self.high < white):
                return black, white
        return None

    def misfit(self, values: Array) -> str | None:
        """Return why these values are on another scale than the model's, or None."""
        slack = self.step + 0.02 * (self.high - self.low)
        clipped = np.mean((values < self.low - slack) | (values > self.high + slack))
        given = f"it would be given values from {values.min():.4g} to {values.max():.4g}"
        if clipped > MOST_CLIPPED:
            return f"{given}, of which {clipped:.0%} lie outside that"
        steps = values / self.step
        if 0 < np.ptp(steps) < FEWEST_STEPS and np.abs(steps - steps.round()).max() > 0.01:
            return f"{given}, which it would round to {len(np.unique(steps.round()))} levels"
        return None


def pixel_normalisation(ends: tuple[float, float], brightest: float) -> tuple[float, float]:
    """Return the mean and the std that map 0..`brightest` to `ends`, the black and white."""
    black, white = ends
    std = brightest / (white - black)
    return 0.0 - black * std, std  # A plain minus sign would give a mean of -0.0.
