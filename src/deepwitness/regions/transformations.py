"""DeepTest's nine transformations (Tian et al., 2018), which have gradients, and a mirror.

Pictures have shape (inputs, channels, height, width), and values from 0 to 1. Amounts have shape
(inputs, parameters), in the transformation's own unit. Stored suites depend on these functions
staying as they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.conditions.geometry import rotations, scalings, shears, translations
from deepwitness.core.box import per_row


@dataclass(frozen=True)
class Transformation:
    """A change to pictures, which either recolours pixels (`paint`) or moves them (`matrix`)."""

    limit: float
    """The default for the largest amount."""
    most: float
    """The largest limit that has a meaning."""
    signed: bool = True
    parameters: int = 1
    paint: Callable[[Tensor, Tensor], Tensor] | None = None
    matrix: Callable[[Tensor], Tensor] | None = None
    """Returns the affine maps, in coordinates in which the longer side runs from -1 to 1."""


def _blur(pictures: Tensor, shares: Tensor) -> Tensor:
    """Apply a Gaussian blur, whose standard deviation is a share of the longer side."""
    deviations = (shares * max(pictures.shape[2:])).clamp(min=1e-2)

    def weights(size: int) -> Tensor:
        positions = torch.arange(size, device=pictures.device)
        gaps = positions[:, None] - positions
        return (-((gaps / deviations[:, :, None]).square() / 2).clamp(max=40)).softmax(2)[:, None]

    return weights(pictures.shape[2]) @ pictures @ weights(pictures.shape[3]).transpose(2, 3)


def _fog(pictures: Tensor, shares: Tensor) -> Tensor:
    """Add an uneven white veil, which is thickest at the top."""
    rows, columns = (torch.linspace(0, 1, size) for size in pictures.shape[2:])
    billows = (7 * columns + 3 * (5 * rows[:, None]).sin()).sin()
    density = 0.85 - 0.3 * rows[:, None] + 0.15 * billows
    return pictures + (1 - pictures) * density.to(pictures.device) * per_row(shares, pictures)


def _rain(pictures: Tensor, shares: Tensor) -> Tensor:
    """Add slanted bright streaks to a twelfth of the picture, chosen by a fixed hash."""
    height, width = pictures.shape[2:]
    rows, length = torch.arange(height)[:, None], max(height // 8, 2)
    lanes = torch.arange(width) + rows // 3
    cells = lanes * 7919 + (rows + lanes * lanes) // length * 104729
    streaks = (cells * cells % 65521 * 31 + cells) % 65521 % 12 == 0
    return pictures + (1 - pictures) * streaks.to(pictures.device) * per_row(shares, pictures)


def _contrast(pictures: Tensor, shares: Tensor) -> Tensor:
    mean = pictures.mean((1, 2, 3), keepdim=True)
    return mean + (pictures - mean) * (1 + per_row(shares, pictures))


def _mirror(pictures: Tensor, on: Tensor) -> Tensor:
    return torch.where(per_row(on, pictures) > 0, pictures.flip(3), pictures)


MIRROR = "mirror"
TRANSFORMATIONS = {
    "scale": Transformation(0.1, 0.9, matrix=scalings),
    "shear": Transformation(0.15, math.inf, matrix=shears),
    "rotation": Transformation(15, 180, matrix=rotations),
    "translation": Transformation(0.07, 1, parameters=2, matrix=translations),
    MIRROR: Transformation(1, 1, signed=False, paint=_mirror),
    "blur": Transformation(0.025, 1, signed=False, paint=_blur),
    "contrast": Transformation(0.3, 1, paint=_contrast),
    "brightness": Transformation(0.1, 1, paint=lambda x, a: x + per_row(a, x)),
    "fog": Transformation(0.25, 1, signed=False, paint=_fog),
    "rain": Transformation(0.4, 1, signed=False, paint=_rain),
}
"""The transformations, in the order in which they are applied."""
DEEPTEST = [name for name in TRANSFORMATIONS if name != MIRROR]
