"""A small segmenter of generated shapes, which is trained from a fixed seed in a few seconds."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

SIDE, BATCH = 48, 16
CORNERS = (3, 4, 6, 24)
"""The classes after the background are regular polygons with these numbers of corners."""
TINTS = 0.3 * np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, -1]]) + 0.35
"""Each class has a usual colour, from which a shape's own colour strays."""


def shapes(count: int, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Return pictures of shape (N, 3, SIDE, SIDE) in 0..1, and their masks."""
    masks = np.zeros((count, SIDE, SIDE), dtype=np.int64)
    for mask in masks:
        canvas = Image.new("L", (SIDE, SIDE))
        for index in rng.integers(len(CORNERS), size=3).tolist():
            circle = (*rng.uniform(8, SIDE - 8, 2), rng.uniform(6, 13))
            turn = rng.uniform(0, 360)
            ImageDraw.Draw(canvas).regular_polygon(circle, CORNERS[index], turn, fill=index + 1)
        mask[:] = canvas
    colours = TINTS + rng.normal(0, 0.06, (count, *TINTS.shape))
    pictures = colours[np.arange(count)[:, None, None], masks].transpose(0, 3, 1, 2)
    pictures = (pictures + rng.normal(0, 0.08, pictures.shape)).clip(0, 1)
    return torch.tensor(pictures).float(), torch.tensor(masks)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = _block(3, 8)
        self.coarse = nn.Sequential(_block(8, 16, 2), _block(16, 24, 2), _block(24, 8))
        self.head = nn.Sequential(_block(16, 8), nn.Conv2d(8, len(TINTS), 1))

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        fine = self.fine(pictures)
        coarse = functional.interpolate(self.coarse(fine), scale_factor=4, mode="bilinear")
        return self.head(torch.cat([fine, coarse], dim=1))


def trained(steps: int) -> nn.Module:
    torch.manual_seed(0)
    network, rng = UNet(), np.random.default_rng(0)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(steps):
        pictures, masks = shapes(BATCH, rng)
        optimiser.zero_grad()
        functional.cross_entropy(network(pictures), masks).backward()
        optimiser.step()
    return network.eval().requires_grad_(False)
