"""A model's image processor, split into resizing and normalising.

A picture is resized and cropped once, when the data is read. It is normalised on every call of the
model, so tests are 8-bit pictures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, fromarray, new
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.pictures.image_processor import ImageProcessor


@dataclass(frozen=True)
class Processor:
    """After `resize`, the model gets `pixels[order] * gain + shift` for RGB pixels in 0..1."""

    resize: Callable[[Image], Array]
    """It takes an RGB picture, and returns uint8 values in the shape (height, width, 3)."""
    order: list[int]
    gain: Tensor
    shift: Tensor
    """Both have the shape (channels, 1, 1)."""

    @property
    def size(self) -> tuple[int, int]:
        """Return the height and the width of a resized picture."""
        height, width, _ = self.resize(_noise()).shape
        return height, width

    @property
    def has_one_size(self) -> bool:
        """Return whether pictures of any aspect ratio come out at the same size."""
        return self.resize(_noise(64, 48)).shape[:2] == self.size

    def describe(self) -> ImageProcessor:
        """Return these steps as plain numbers, which can be stored."""
        return ImageProcessor(
            channels=self.order,
            mean=_without_rounding_errors(-self.shift / self.gain),
            std=_without_rounding_errors(1 / self.gain),
            size=list(self.size),
            border=self._border() if self.has_one_size else None,
        )

    def _border(self) -> list[int] | None:
        """Return the border with which a picture passes the processor's crop unchanged, if any."""
        picture = np.asarray(_noise(*self.size))
        for extra_pixels in range(max(picture.shape) // 4 + 1):  # Crops keep 80 % or more.
            half, rest = extra_pixels // 2, extra_pixels - extra_pixels // 2
            for before, after in dict.fromkeys([(half, rest), (rest, half)]):
                framed = np.pad(picture, [(before, after), (before, after), (0, 0)], mode="edge")
                if np.array_equal(self.resize(fromarray(framed)), picture):
                    return [before, after, before, after]
        return None


def split_processor(name: str, processor: Any) -> Processor:
    """Split an image processor of Transformers, or refuse one that does more than those steps."""
    # Processors scale and shift in many ways. What they make of plain colours shows how.
    colours = (new("RGB", (64, 48), colour) for colour in ("black", "red", "lime", "blue"))
    black, *primaries = (_process(processor, colour).flatten(1).median(1)[0] for colour in colours)
    gains, brightest = (torch.stack(primaries) - black).max(0)
    order, gain, shift = brightest.tolist(), gains[:, None, None], black[:, None, None]
    pixels_of = partial(_pixels, processor, order, gain, shift)
    # Undoing the gain and the shift must give pixels in 0..255 again, up to rounding.
    if order not in ([0, 1, 2], [2, 1, 0]) or not (pixels_of(_noise()) - 127.5).abs().max() < 129:
        raise InputError(
            f"the image processor of {name} does more than resize, scale and normalise.\n"
            "Wrap the model and those steps in a PyTorch module, and give file.py:factory."
        )
    return Processor(partial(_eight_bit, pixels_of), order, gain, shift)


def _process(processor: Any, picture: Image) -> Tensor:
    pixels: Tensor = processor(picture, return_tensors="pt").pixel_values[0].float()
    return pixels


def _pixels(processor: Any, order: list[int], gain: Tensor, shift: Tensor, image: Image) -> Tensor:
    """Return the processor's result as RGB in 0..255, in the shape (height, width, 3)."""
    pixels = 255 * (_process(processor, image) - shift) / gain
    return pixels[np.argsort(order).tolist()].permute(1, 2, 0)


def _eight_bit(pixels_of: Callable[[Image], Tensor], picture: Image) -> Array:
    return pixels_of(picture).round().clamp(0, 255).byte().numpy()


def _without_rounding_errors(values: Tensor) -> list[float]:
    """Return float32 values with six digits, so that 0.485 stands as in the configuration."""
    # Adding 0 turns -0.0 into 0.0.
    return [float(f"{value:.6g}") + 0.0 for value in values.flatten().tolist()]


def _noise(height: int = 48, width: int = 64) -> Image:
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return fromarray(noise)
