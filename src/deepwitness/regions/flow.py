"""Spatial flow, which moves each pixel of a picture on its own (Xiao et al., 2018).

`Flow` makes tests from seeds and *amounts*, which here are the moves. It needs no latent `codes`,
and has no `switches`, or amounts that are only on or off.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.images import ImageLayout

KIND = "flow"


@dataclass(frozen=True)
class Flow:
    """Resamples pictures by a field of shape (2, height, width), of up to `radius` pixels.

    The field says from how far to the right, and from how far below, each pixel takes its value.
    """

    layout: ImageLayout
    radius: float
    switches = ()
    differentiable = may_be_clipped = True

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        upper = torch.full((2 * self.layout.height * self.layout.width,), self.radius)
        return -upper, upper

    def __call__(self, seeds: Tensor, codes: Tensor, amounts: Tensor) -> Tensor:
        height, width = self.layout.height, self.layout.width
        positions = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
        sources = torch.stack(positions).to(amounts) + amounts.view(-1, 2, height, width)
        grid = (2 * sources.permute(0, 2, 3, 1) + 1) / amounts.new_tensor([width, height]) - 1
        maps = self.layout.to_maps(seeds)
        moved = functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
        return self.layout.from_maps(moved)

    def words(self, amounts: Tensor) -> str:
        return f"pixels moved by up to {amounts.abs().max().item():.3g}"

    def describe(self) -> dict[str, Any]:
        return {"kind": KIND, "radius": self.radius}
