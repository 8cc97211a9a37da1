"""Conditions that move a picture, and the affine maps that `--relations` shares with them.

Pictures have shape (inputs, channels, height, width), and amounts have shape (inputs, axes). A map
has shape (3, 3), in coordinates in which the picture's longer side runs from -1 to 1. Stored suites
depend on these functions staying as they are.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.condition import Condition, Stage, percent
from deepwitness.conditions.input_form import PICTURES, InputForm


def warp(pictures: Tensor, matrices: Tensor) -> Tensor:
    """Apply affine maps with bilinear sampling. The border's pixels fill what comes into view."""
    height, width = pictures.shape[2:]
    units = matrices.new_tensor([width, height, max(height, width)]) / max(height, width)
    backwards = torch.linalg.inv(matrices) * units / units[:, None]
    grid = functional.affine_grid(backwards[:, :2], list(pictures.shape), align_corners=False)
    return functional.grid_sample(pictures, grid, padding_mode="border", align_corners=False)


def in_fractions(matrices: Tensor, height: int, width: int) -> Tensor:
    """Return affine maps in coordinates in which each side of the picture runs from 0 to 1."""
    across, down = width / max(height, width), height / max(height, width)
    centred = matrices.new_tensor([[2 * across, 0, -across], [0, 2 * down, -down], [0, 0, 1]])
    converted: Tensor = torch.linalg.inv(centred) @ matrices @ centred
    return converted


def rotations(degrees: Tensor) -> Tensor:
    cos, sin = degrees[:, 0].deg2rad().cos(), degrees[:, 0].deg2rad().sin()
    return _matrices(xx=cos, xy=sin, yx=-sin, yy=cos)


def translations(shares: Tensor) -> Tensor:
    return _matrices(x1=2 * shares[:, 0], y1=2 * shares[:, 1])


def scalings(shares: Tensor) -> Tensor:
    return _matrices(xx=1 + shares[:, 0], yy=1 + shares[:, 0])


def shears(slopes: Tensor) -> Tensor:
    return _matrices(xy=slopes[:, 0])


def _matrices(**entries: Tensor) -> Tensor:
    """Return 3x3 identities but for the entries named by row and column, such as `xy` or `x1`."""
    like = next(iter(entries.values()))
    cells = [
        entries.get(row + column, torch.full_like(like, float(row == column)))
        for row in "xy1"
        for column in "xy1"
    ]
    return torch.stack(cells, dim=1).view(-1, 3, 3)


def _movement(
    form: InputForm,
    matrix: Callable[[Tensor], Tensor],
    strengths: tuple[float, ...],
    words: Callable[[float], str],
    *directions: tuple[str, str],
) -> Condition:
    form.require(PICTURES)
    return Condition(Stage.POSE, strengths, words, matrix=matrix, directions=directions)


@CONDITIONS.register("rotation")
def rotation(form: InputForm) -> Condition:
    """Turns a picture about its centre."""
    angles, words = (0, 5, 10, 15, 20, 30), "{:.3g} degrees".format
    return _movement(form, rotations, angles, words, ("anticlockwise", "clockwise"))


@CONDITIONS.register("translation")
def translation(form: InputForm) -> Condition:
    """Shifts a picture sideways, up or down, by a share of its longer side."""
    shares = 0, 0.02, 0.04, 0.07, 0.1, 0.15
    return _movement(form, translations, shares, percent, ("right", "left"), ("down", "up"))


@CONDITIONS.register("scale")
def scale(form: InputForm) -> Condition:
    """Enlarges or shrinks a picture about its centre."""
    shares = 0, 0.05, 0.1, 0.15, 0.2, 0.3
    return _movement(form, scalings, shares, percent, ("larger", "smaller"))


@CONDITIONS.register("shear")
def shear(form: InputForm) -> Condition:
    """Slants a picture sideways."""
    slopes, words = (0, 0.05, 0.1, 0.15, 0.2, 0.3), "slope {:.3g}".format
    return _movement(form, shears, slopes, words, ("leaning left", "leaning right"))
