"""Giving inputs the layout and the normalisation that the user's model takes.

A *reading* is one way to transpose or reshape the data's inputs for a model.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.images import MAX_CHANNELS, image_layout

CHANNELS_TO_FRONT = (2, 0, 1)
CHANNELS_TO_BACK = (1, 2, 0)
RGB, BGR = "rgb", "bgr"

Normalisation = tuple[list[float], list[float]]
"""A mean and a standard deviation, for all channels or for each."""


@dataclass(frozen=True)
class Colours:
    """The order of a picture's colour channels."""

    order: str = RGB
    """The order in the data, and so in every test."""
    reversed: bool = False
    """Whether the channels are reversed on their way to the model."""

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> Self:
        """Return the colours in a suite's description of a preprocessing."""
        return cls(preprocessing.get("channels", RGB), preprocessing.get("reversed", False))


@dataclass(frozen=True)
class Preprocessing:
    """Permute the axes by `order`, reshape to `model_shape`, normalise, and reverse the colours."""

    data_shape: Shape
    order: tuple[int, ...]
    model_shape: Shape
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Both follow the data's order of colours."""
    colours: Colours = Colours()

    def __call__(self, inputs: Array) -> Array:
        moved = inputs.transpose(0, *(axis + 1 for axis in self.order))
        # NumPy is slow to broadcast over colours that still lie side by side in memory.
        moved = np.ascontiguousarray(moved.reshape(len(inputs), *self.model_shape))
        with np.errstate(all="ignore"):  # The model's outputs will show it, and be refused.
            normalised: Array = (moved - self.broadcast(self.mean)) / self.broadcast(self.std)
        return np.ascontiguousarray(np.flip(normalised, self.reversed_axes))

    def of_tensor(self, inputs: Tensor) -> Tensor:
        """Apply the same preprocessing to a tensor, so that gradients flow through it."""
        moved = inputs.permute(0, *(axis + 1 for axis in self.order))
        moved = moved.reshape(len(inputs), *self.model_shape)
        if self.normalises:
            both = np.stack(
                np.broadcast_arrays(self.broadcast(self.mean), self.broadcast(self.std))
            )
            mean, std = torch.from_numpy(both).to(inputs.device)
            moved = (moved - mean) / std
        return (moved.flip(self.reversed_axes) if self.colours.reversed else moved).contiguous()

    @property
    def reversed_axes(self) -> tuple[int, ...]:
        """Return the axis to flip in a batch for the model: that of its colours, or none."""
        if not self.colours.reversed:
            return ()
        layout = image_layout(self.model_shape)
        axes = [axis for axis, size in enumerate(self.model_shape, start=1) if size > 1]
        return (axes[-1] if layout and layout.channels_last else axes[0],)

    def broadcast(self, values: Sequence[float]) -> Array:
        """Return one value for all channels, or one for each, shaped for the model's input."""
        shape = [1] * len(self.model_shape)
        if len(values) > 1:
            sized = [axis for axis, size in enumerate(self.model_shape) if size > 1] or [0]
            axes = [axis for axis in (sized[0], sized[-1]) if self.model_shape[axis] == len(values)]
            if not axes:
                raise InputError(
                    f"--mean or --std has {len(values)} values, but the model's input is "
                    f"{shape_text(self.model_shape)}.\nGive one value, or one for each channel."
                )
            shape[axes[0]] = len(values)
        return np.array(values, dtype=np.float32).reshape(shape)

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        """Return the same preprocessing with this mean and standard deviation."""
        return replace(self, mean=tuple(mean), std=tuple(std))

    @property
    def replaces_processor(self) -> bool:
        """Return whether this takes the place of the normalisation of a model's image processor.

        A mean of 0 and a deviation of 1 do so only if they are written out for each channel.
        """
        return (self.mean, self.std) != ((0,), (1,))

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
        """Return what a suite stores. The usual colours are left out, as in older suites."""
        described: dict[str, Any] = {
            "data_shape": list(self.data_shape),
            "order": list(self.order),
            "model_shape": list(self.model_shape),
            "mean": list(self.mean),
            "std": list(self.std),
        }
        if self.colours != Colours():
            described |= {"channels": self.colours.order, "reversed": self.colours.reversed}
        return described


def same_preprocessing(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two stored descriptions agree. One value may stand for all channels."""

    def shortened(described: Mapping[str, Any]) -> dict[str, Any]:
        repeated = [key for key in ("mean", "std") if len(set(described[key])) == 1]
        return {**described, **{key: described[key][:1] for key in repeated}}

    return shortened(first) == shortened(second)


def readings(data: Shape) -> Iterator[Preprocessing]:
    """Yield the ways to hand inputs of this shape to a model, the plainest first.

    Each leaves no doubt about which value goes where. So a colour image is never flattened, or made
    from a flat row: its channels could come first or last.
    """
    same_order = tuple(range(len(data)))
    squeezed = tuple(size for size in data if size > 1) or (1,)
    shapes = [data, squeezed, (1, *squeezed), (*squeezed, 1)]
    if len(squeezed) == 2:
        shapes.append((math.prod(squeezed),))
    if len(squeezed) == 1 and (side := math.isqrt(squeezed[0])) ** 2 == squeezed[0]:
        shapes += [(1, side, side), (side, side), (side, side, 1)]
    for shape in dict.fromkeys(shapes):
        yield Preprocessing(data, same_order, shape)
    if len(data) == len(squeezed) == 3:
        if data[2] <= MAX_CHANNELS:
            yield Preprocessing(data, CHANNELS_TO_FRONT, (data[2], data[0], data[1]))
        if data[0] <= MAX_CHANNELS:
            yield Preprocessing(data, CHANNELS_TO_BACK, (data[1], data[2], data[0]))


def fitting(data: Shape, declared_shape: tuple[int | None, ...]) -> list[Preprocessing]:
    """Return the plainest preprocessing for each order of the axes that a declared shape allows.

    A free axis is None. There are several results if the shape does not show the channels' axis.
    """
    by_order: dict[tuple[int, ...], Preprocessing] = {}
    for reading in readings(data):
        shape = reading.model_shape
        sizes = zip(declared_shape, shape, strict=False)
        if len(shape) == len(declared_shape) and all(
            declared in (None, size) for declared, size in sizes
        ):
            by_order.setdefault(reading.order, reading)
        elif None not in declared_shape and _squeezed(shape) == _squeezed(declared_shape):
            reshaped = replace(reading, model_shape=tuple(size or 1 for size in declared_shape))
            by_order.setdefault(reading.order, reshaped)
    return list(by_order.values())


def _squeezed(shape: Sequence[int | None]) -> list[int | None]:
    return [size for size in shape if size != 1]
