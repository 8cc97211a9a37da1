"""What is done to an input before the user's model sees it: layout and normalisation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.images import MAX_CHANNELS

CHANNELS_TO_FRONT = (2, 0, 1)
CHANNELS_TO_BACK = (1, 2, 0)


@dataclass(frozen=True)
class Preprocessing:
    """Permute the axes by `order`, reshape to `model_shape`, then normalise."""

    data_shape: Shape
    order: tuple[int, ...]
    model_shape: Shape
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(self, inputs: Array) -> Array:
        moved = inputs.transpose(0, *(axis + 1 for axis in self.order))
        moved = moved.reshape(len(inputs), *self.model_shape)
        with np.errstate(all="ignore"):  # The model's outputs will show it, and be refused.
            normalised: Array = (moved - self.broadcast(self.mean)) / self.broadcast(self.std)
        return np.ascontiguousarray(normalised)

    def of_tensor(self, inputs: Tensor) -> Tensor:
        """The same, with gradients."""
        moved = inputs.permute(0, *(axis + 1 for axis in self.order))
        mean, std = (torch.from_numpy(self.broadcast(values)) for values in (self.mean, self.std))
        return ((moved.reshape(len(inputs), *self.model_shape) - mean) / std).contiguous()

    def broadcast(self, values: Sequence[float]) -> Array:
        """One value for all, or one per channel, shaped for the model's input."""
        shape = [1] * len(self.model_shape)
        if len(values) > 1:
            sized = [axis for axis, size in enumerate(self.model_shape) if size > 1] or [0]
            axes = [a for a in (sized[0], sized[-1]) if self.model_shape[a] == len(values)]
            if not axes:
                raise InputError(
                    f"--mean or --std has {len(values)} values, but the model's input is "
                    f"{shape_text(self.model_shape)}.\nGive one value, or one for each channel."
                )
            shape[axes[0]] = len(values)
        return np.array(values, dtype=np.float32).reshape(shape)

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        return replace(self, mean=tuple(mean), std=tuple(std))

    @property
    def normalises(self) -> bool:
        return set(self.mean) != {0} or set(self.std) != {1}

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.data_shape != self.model_shape:
            how = "reshaped" if list(self.order) == sorted(self.order) else "transposed"
            before, after = shape_text(self.data_shape), shape_text(self.model_shape)
            notes.append(f"Each input of shape {before} is {how} to {after} for the model.")
        if self.normalises:
            mean, std = (",".join(map(str, values)) for values in (self.mean, self.std))
            notes.append(f"Inputs are normalised with --mean {mean} and --std {std}.")
        return notes

    def describe(self) -> dict[str, Any]:
        return {key: list(value) for key, value in asdict(self).items()}


def readings(data: Shape) -> Iterator[Preprocessing]:
    """The ways to hand inputs of this shape to a model, the plainest first.

    Each leaves no doubt about which value goes where. So a colour image is never flattened, or
    made from a flat row: its channels could come first or last.
    """
    same = tuple(range(len(data)))
    core = tuple(size for size in data if size > 1) or (1,)
    shapes = [data, core, (1, *core), (*core, 1)]
    if len(core) == 2:
        shapes.append((math.prod(core),))
    if len(core) == 1 and (side := math.isqrt(core[0])) ** 2 == core[0]:
        shapes += [(1, side, side), (side, side), (side, side, 1)]
    for shape in dict.fromkeys(shapes):
        yield Preprocessing(data, same, shape)
    if len(data) == len(core) == 3:
        if data[2] <= MAX_CHANNELS:
            yield Preprocessing(data, CHANNELS_TO_FRONT, (data[2], data[0], data[1]))
        if data[0] <= MAX_CHANNELS:
            yield Preprocessing(data, CHANNELS_TO_BACK, (data[1], data[2], data[0]))


def fit(data: Shape, wanted: tuple[int | None, ...]) -> Preprocessing | None:
    """Return the plainest reading for a declared input shape, which has None for a free axis."""
    return next(iter(fitting(data, wanted)), None)


def fitting(data: Shape, wanted: tuple[int | None, ...]) -> list[Preprocessing]:
    """Return the plainest reading for each order of the axes that the declared shape allows.

    There are several where the shape does not show which axis holds the channels.
    """
    found: dict[tuple[int, ...], Preprocessing] = {}
    for reading in readings(data):
        shape = reading.model_shape
        if len(shape) == len(wanted) and all(
            w in (None, s) for w, s in zip(wanted, shape, strict=True)
        ):
            found.setdefault(reading.order, reading)
        elif None not in wanted and [s for s in shape if s > 1] == [w for w in wanted if w != 1]:
            reshaped = replace(reading, model_shape=tuple(w or 1 for w in wanted))
            found.setdefault(reading.order, reshaped)
    return list(found.values())
