"""Applying one condition to a batch of inputs, at each severity in turn.

It gives exactly what `Conditions.apply` gives. That prepares each input anew, which for a small
picture takes several times as long as an ImageNet-C corruption itself. Here a batch is prepared
once.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.conditions.camera import eight_bits
from deepwitness.conditions.chosen import Conditions
from deepwitness.conditions.condition import SEVERITIES
from deepwitness.conditions.corruptions import CORRUPTIONS
from deepwitness.conditions.imagenet_c import SHORTEST_SIDE, corrupt_all
from deepwitness.conditions.input_form import WHITE, InputForm
from deepwitness.conditions.signals import on_grid
from deepwitness.core.arrays import Array


def sweep(
    conditions: Conditions, name: str, inputs: Tensor, codes: Array | None
) -> Iterator[tuple[Array, Tensor]]:
    """Yield the severities and the changed inputs, for a batch on the host."""
    directions = conditions.severities(name, 1, inputs)
    if name in CORRUPTIONS and codes is None and _is_plain(conditions.form):
        changed = _corrupted(conditions, name, inputs)
    else:
        changed = (conditions.apply(inputs, level * directions, codes) for level in SEVERITIES)
    return zip((level * directions for level in SEVERITIES), changed, strict=True)


def _is_plain(form: InputForm) -> bool:
    """Return whether the library takes these pictures as they are, and all values share a range."""
    layout = form.layout
    is_large_enough = min(layout.height, layout.width) >= SHORTEST_SIDE
    return layout.channels in (1, 3) and is_large_enough and not form.low.ndim + form.high.ndim


def _corrupted(conditions: Conditions, name: str, inputs: Tensor) -> Iterator[Tensor]:
    form = conditions.form
    assert form.black_and_white is not None
    black, white = form.black_and_white
    gain, channels = WHITE / (white - black), form.layout.channels
    pictures = eight_bits((_as_pictures(form, inputs.numpy()) - black) * gain)
    checksums = (zlib.crc32(picture.tobytes()) for picture in pictures)
    seeds = [conditions.seed_for(name, checksum) for checksum in checksums]
    pictures = pictures.repeat(3 // channels, axis=3)
    levels = np.arange(WHITE + 1, dtype=np.float32) / gain + black
    value_of_level = on_grid(levels, form.low, form.high, form.levels).astype(np.float32)
    for corrupted in corrupt_all(name, pictures, seeds):
        pixels = np.empty(inputs.shape, np.uint8)
        _as_pictures(form, pixels)[...] = corrupted[..., :channels]
        yield torch.from_numpy(value_of_level.take(pixels))


def _as_pictures(form: InputForm, inputs: Array) -> Array:
    """Return a view of shape (inputs, height, width, channels), with the colours in RGB order."""
    layout = form.layout
    if layout.channels_last:
        pictures = inputs.reshape(-1, layout.height, layout.width, layout.channels)
    else:
        pictures = inputs.reshape(-1, layout.channels, layout.height, layout.width)
        pictures = pictures.transpose(0, 2, 3, 1)
    return pictures[..., ::-1] if form.bgr else pictures
