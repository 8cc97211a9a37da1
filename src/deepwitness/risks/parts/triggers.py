"""Reading the backdoor trigger that the user gives as `--trigger`.

That is a function of a batch, or a *pattern* that is blended into each input through a *mask*. The
two come from a tuple, an .npz file or a picture with transparency. `corner` is a white square.
"""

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
    """Return the function that puts the trigger on a batch of inputs."""
    trigger, shape = job.options.trigger, job.setup.data.shape
    if callable(trigger) or (isinstance(trigger, str) and is_reference(trigger)):
        function = user_objects.user_function(trigger, "--trigger")

        def applied(inputs: Tensor) -> Tensor:
            triggered = function(inputs.numpy())
            if triggered.shape != inputs.shape:
                raise InputError(f"{function.name} must return its batch, with the trigger on it.")
            return job.project(torch.from_numpy(triggered).float())

        return applied
    try:
        mask, pattern = (_broadcast(array, shape) for array in _mask_and_pattern(job, trigger))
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


def _mask_and_pattern(job: Assessment, trigger: object) -> tuple[Array, Array]:
    """Read the two arrays from a tuple, an .npz file, `corner` or a picture."""
    if isinstance(trigger, tuple):
        mask, pattern = trigger
        return mask, pattern
    assert isinstance(trigger, str | os.PathLike)
    if Path(trigger).suffix == ".npz":
        with np.load(trigger) as stored:
            pattern = stored["pattern"]
            divisor = job.setup.data.divisor if pattern.dtype == np.uint8 else 1
            return stored["mask"], pattern / divisor
    if (layout := job.layout) is None:
        raise ValueError("the inputs are not pictures")
    if trigger == CORNER:
        side = max(min(layout.height, layout.width) // 9, 1)
        square = torch.zeros(1, layout.height, layout.width)
        square[:, -side:, -side:] = 1
        return layout.spread(square).numpy(), job.valid.upper.numpy()
    with Image.open(trigger) as image:
        if not image.has_transparency_data or image.size != (layout.width, layout.height):
            raise ValueError(f"it is not {layout.width} by {layout.height} with transparency")
        planes = np.array(image.convert("RGBA").convert("LA" if layout.channels == 1 else "RGBA"))
    maps = torch.tensor(planes).permute(2, 0, 1)[None] / 255
    colours = layout.from_maps(maps[:, : layout.channels])
    pattern = torch.lerp(job.valid.lower, job.valid.upper, colours)
    return layout.spread(maps[:, -1]).numpy(), pattern.numpy()


def _broadcast(values: Array, shape: tuple[int, ...]) -> Tensor:
    """Give a mask or pattern an input's shape. It may lack a first or last axis of channels."""
    values, squeezed = np.squeeze(values), tuple(size for size in shape if size > 1)
    values = values[..., None] if values.shape == squeezed[:-1] != squeezed[1:] else values
    return torch.tensor(np.broadcast_to(values, squeezed).reshape(shape), dtype=torch.float32)
