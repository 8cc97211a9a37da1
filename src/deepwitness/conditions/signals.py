"""Taking from one input the values that conditions change, and writing the result back.

The *signal* is a picture without its padding, in RGB order from 0 to 255 and of shape (height,
width, channels); a series of shape (steps, channels); a recording's samples; or a row.
"""

import zlib
from functools import cached_property

import numpy as np
from numpy.random import RandomState

from deepwitness.conditions.camera import eight_bits
from deepwitness.conditions.condition import Change
from deepwitness.conditions.input_form import PICTURES, WHITE, InputForm
from deepwitness.core.arrays import Array
from deepwitness.core.audio import recording
from deepwitness.core.text import AUDIO


class Signal:
    """The signal of a series, a recording, a text, or one or more rows of a table."""

    def __init__(self, form: InputForm, one_input: Array) -> None:
        """`write` changes `one_input` in place."""
        self._form, self._input = form, one_input
        self._view = self._arranged(one_input)
        self.values = self._view.astype(np.float64)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(portable(self.values).tobytes())

    def changed(self, values: Array, change: Change, strength: float, rng: RandomState) -> Array:
        return change(values, strength, rng)

    def write(self, values: Array) -> None:
        """Put changed values into the input, and make it valid."""
        form = self._form
        flat = self._input.reshape(-1, len(form.may_change))
        before = flat.copy()
        self._view[...] = values
        valid = on_grid(flat, *form.flat_range, form.levels)
        if form.features.integer:
            columns, low, high = form.integer_ranges
            valid[:, columns] = flat[:, columns].round().clip(low, high)
        # An end mark lies off the grid, and a seed may lie just outside the range.
        flat[...] = np.where((flat != before) & form.may_change, valid, before)
        if form.kind == AUDIO and len(recording(flat[0])) < len(self._view):
            # Without an end mark, silence at the end would make the recording shorter.
            self._view[-1] = before[0, len(self._view) - 1]

    def _arranged(self, one_input: Array) -> Array:
        if self._form.kind == AUDIO:
            return recording(one_input)
        return one_input.T if self._form.channel_axis == 0 else one_input


class PictureSignal(Signal):
    """The signal of a picture. One whose black and white are not known keeps its scale."""

    def __init__(self, form: InputForm, one_input: Array, frame: Array | None) -> None:
        layout, self._form = form.layout, form
        if layout.channels_last:
            pixels = one_input.reshape(layout.height, layout.width, layout.channels)
        else:
            pixels = one_input.reshape(layout.channels, layout.height, layout.width)
            pixels = pixels.transpose(1, 2, 0)
        if frame is not None:
            left, top, right, bottom = frame.tolist()
            pixels = pixels[top:bottom, left:right]
        self._view = pixels
        self._black, white = form.black_and_white or (0.0, WHITE)
        self._gain = WHITE / (white - self._black)
        self.values = (self._swapped(pixels) - self._black) * self._gain

    @cached_property
    def checksum(self) -> int:
        """Return a checksum of the 8-bit picture, so that its layout and scale do not matter."""
        is_scaled = self._form.black_and_white is not None
        pixels = eight_bits(self.values) if is_scaled else self.values + 0
        return zlib.crc32(pixels.tobytes())

    def changed(self, values: Array, change: Change, strength: float, rng: RandomState) -> Array:
        """Apply a change to the colours, and leave a fourth channel as it is."""
        colours = change(values[..., :3], strength, rng).astype(np.float32).clip(0, WHITE)
        return np.dstack([colours, values[..., 3:]]) if values.shape[2] > 3 else colours

    def write(self, values: Array) -> None:
        form, values = self._form, values / self._gain + self._black
        self._view[...] = self._swapped(on_grid(values, form.low, form.high, form.levels))

    def _swapped(self, pixels: Array) -> Array:
        if not self._form.bgr or pixels.shape[2] < 3:
            return pixels
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def signal_of(form: InputForm, one_input: Array, frame: Array | None = None) -> Signal:
    """Return the signal of one contiguous float32 input."""
    if form.kind == PICTURES:
        return PictureSignal(form, one_input, frame)
    return Signal(form, one_input)


def portable(values: Array) -> Array:
    """Return values whose bytes are the same on every machine, and after a suite has held them."""
    return np.ascontiguousarray(values + 0, dtype="<f4")  # Adding 0 turns -0 into 0.


def on_grid(values: Array, low: Array, high: Array, levels: int | None) -> Array:
    if levels is None:
        return values.clip(low.astype(np.float32), high.astype(np.float32))
    lowest, highest = np.ceil(low * levels - 1e-3), np.floor(high * levels + 1e-3)
    steps = (values * levels).round().clip(lowest.astype(np.float32), highest.astype(np.float32))
    return np.asarray(steps / np.float32(levels))
