"""A trigger that the user gives."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.user_code import is_reference
from deepwitness.preparation import user_objects
from deepwitness.risks.parts.assessment import Assessment

CORNER = "corner"
Trigger = Callable[[Tensor], Tensor]


def given_trigger(job: Assessment) -> Trigger:
    """A function of a batch; `corner`; a picture with transparency; or a `mask` and `pattern`."""
    given, shape = job.options.trigger, job.setup.data.shape
    if callable(given) or (isinstance(given, str) and is_reference(given)):
        function = user_objects.user_function(given, "--trigger")

        def applied(inputs: Tensor) -> Tensor:
            if (made := function(inputs.numpy())).shape != inputs.shape:
                raise InputError(f"{function.name} must return its batch, with the trigger on it.")
            return job.project(torch.from_numpy(made).float())

        return applied
    try:
        mask, pattern = (_shaped(own, shape) for own in _parts(job, given))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"--trigger cannot be read ({first_line(error)}).\nGive an .npz file with a mask and a "
            f"pattern of shape {shape_text(shape)}, a PNG file with transparency, or file.py:name."
        ) from None
    low, high = job.valid.lower, job.valid.upper
    if not (mask.any() and ((mask >= 0) & (mask <= 1)).all()):
        raise InputError("the trigger's mask must lie from 0 to 1, and not be 0 everywhere.")
    if not ((mask == 0) | ((pattern >= low - 1e-6) & (pattern <= high + 1e-6))).all():
        raise InputError(
            f"the trigger's pattern leaves the inputs' range, {low.min():g} to {high.max():g}."
        )
    return lambda inputs: job.project(torch.lerp(inputs, pattern, mask))


def _parts(job: Assessment, given: object) -> tuple[Array, Array]:
    if isinstance(given, tuple):
        mask, pattern = given
        return mask, pattern
    assert isinstance(given, str | os.PathLike)
    if Path(given).suffix == ".npz":
        with np.load(given) as stored:
            pattern = stored["pattern"]
            return stored["mask"], pattern / (
                job.setup.data.divisor if pattern.dtype == np.uint8 else 1
            )
    if (layout := job.layout) is None:
        raise ValueError("the inputs are not pictures")
    if given == CORNER:
        side, opaque = (
            max(min(layout.height, layout.width) // 9, 1),
            torch.zeros(1, layout.height, layout.width),
        )
        opaque[:, -side:, -side:] = 1
        return layout.spread(opaque).numpy(), job.valid.upper.numpy()
    with Image.open(given) as image:
        if not image.has_transparency_data or image.size != (layout.width, layout.height):
            raise ValueError(f"it is not {layout.width} by {layout.height} with transparency")
        planes = np.array(image.convert("RGBA").convert("LA" if layout.channels == 1 else "RGBA"))
    maps = torch.tensor(planes).permute(2, 0, 1)[None] / 255
    colours = torch.lerp(
        job.valid.lower, job.valid.upper, layout.from_maps(maps[:, : layout.channels])
    )
    return layout.spread(maps[:, -1]).numpy(), colours.numpy()


def _shaped(values: Array, shape: tuple[int, ...]) -> Tensor:
    """A mask may lack the channels, whether they come first or last."""
    values, core = np.squeeze(values), tuple(size for size in shape if size > 1)
    values = values[..., None] if values.shape == core[:-1] != core[1:] else values
    return torch.tensor(np.broadcast_to(values, core).reshape(shape), dtype=torch.float32)
