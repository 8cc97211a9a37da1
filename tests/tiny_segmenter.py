"""A segmenter that gives each pixel the class of its brightest colour: red, green or blue.

Its logits are `GAIN` times the colours. So at `stride=1` a pixel can be lost within an L-infinity
radius exactly if its label's colour leads another by at most twice that radius.
"""

import warnings

import numpy as np
import torch
from PIL import Image
from torch import nn

NAMES = ["soil", "crop", "water"]
HEIGHT, WIDTH, GAIN, IGNORE = 16, 24, 20.0, 255


def network(stride=1):
    """Return logits of shape (3, height / stride, width / stride), from a hidden layer of ReLUs."""
    hidden, head = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 3, 1)
    both_signs = torch.cat([torch.eye(3), -torch.eye(3)])
    with torch.no_grad():
        hidden.weight.copy_(both_signs[..., None, None])
        hidden.bias.copy_(-0.5 * both_signs.sum(1))
        head.weight.copy_(GAIN * both_signs.T[..., None, None])
        head.bias.zero_()
    pooling = [nn.AvgPool2d(stride)] if stride > 1 else []
    return nn.Sequential(hidden, nn.ReLU(), *pooling, head).requires_grad_(False).eval()


def example(count=6, stride=1):
    """Return the network, pictures (N, 3, H, W) on the 8-bit grid in 0..1, and masks (N, H, W).

    Each picture has two rectangles on soil, and the later ones have more contrast. The top row of
    each mask is `IGNORE`, and a small block of it has a wrong label.
    """
    rng = np.random.default_rng(0)
    masks = np.zeros((count, HEIGHT, WIDTH), dtype=np.uint8)
    for mask in masks:
        for index in (1, 2):
            top, left = rng.integers(1, HEIGHT - 7), rng.integers(WIDTH - 8)
            mask[top : top + 7, left : left + 8] = index
    contrast = np.linspace(14, 70, count).reshape(-1, 1, 1, 1)
    levels = 110 + contrast * np.eye(3)[masks].transpose(0, 3, 1, 2)
    pictures = (levels + rng.uniform(-9, 9, levels.shape)).round() / 255
    masks[:, -2:, :3] = (masks[:, -2:, :3] + 1) % 3
    masks[:, 0] = IGNORE
    return network(stride), pictures.astype(np.float32), masks


def leads(pictures, masks):
    """How far each pixel's label leads the other colours, shape (N, H, W). NaN if unlabelled."""
    is_label = np.arange(3)[:, None, None] == masks[:, None]
    own = np.where(is_label, pictures, 0).sum(1)
    return np.where(masks == IGNORE, np.nan, own - np.where(is_label, -1, pictures).max(1))


def write_files(folder, count=6, stride=2):
    """Write `segmenter.onnx`, PNG files in `images` and in `masks`, and `classes.txt`."""
    model, pictures, masks = example(count, stride)
    to_onnx(model, pictures, folder / "segmenter.onnx")
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for index, (picture, mask) in enumerate(zip(pictures, masks, strict=True)):
        pixels = (picture.transpose(1, 2, 0) * 255).round().astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"field{index}.png")
        Image.fromarray(mask).save(folder / "masks" / f"field{index}.png")
    (folder / "classes.txt").write_text("\n".join(NAMES) + "\n")
    return tuple(folder / name for name in ("segmenter.onnx", "images", "masks", "classes.txt"))


def to_onnx(model, inputs, path):
    """Export a model for any number of inputs like these."""
    options = {"input_names": ["picture"], "dynamic_axes": {"picture": {0: "n"}}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(inputs[:2]),), path, **options)
    return path
