"""What an attack moves: a flat change of each seed, in units in which the range is about 1 wide."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.features import Features
from deepwitness.core.norms import NormBox
from deepwitness.core.region import Ball, Region
from deepwitness.regions.rendered import Rendered, Renderer


@dataclass(frozen=True)
class Space:
    centres: Tensor
    """The seeds, as points of the region."""
    allowed: Box
    """The region's own geometry, with its grid."""
    unit: Tensor
    box: Box
    """The changes within the radius and the range. It has no grid."""
    domain: Box
    """Those within the range."""
    norm: str
    radius: float

    @classmethod
    def of(cls, region: Ball, seeds: Array) -> "Space":
        centres, allowed = region.centres[seeds], region.box(seeds)
        spans = np.broadcast_to(region.high - region.low, centres.shape[1:]).ravel()
        usual = float(np.median(spans[spans > 0])) if spans.any() else 1.0
        unit = torch.tensor(np.where(spans > 0, spans, 1) if region.relative else usual).float()
        radius = region.effective_radius / (1 if region.relative or region.norm == "l0" else usual)
        if region.of_signal:
            unit, radius = region.signals(seeds).float(), region.radius

        def changes(box: Box) -> Box:
            lower, upper = ((side - centres).flatten(1) / unit for side in (box.lower, box.upper))
            return Box(lower, upper)

        box = changes(allowed)
        if isinstance(allowed, NormBox):
            own: dict[str, Any] = {"centres": 0 * box.lower, "units": torch.ones(()).double()}
            box = replace(allowed, **vars(box), **own, radius=radius)
        whole = replace(region, radius=math.inf, norm="linf", relative=False).box(seeds)
        return cls(centres, allowed, unit, box, changes(whole), region.norm, radius)

    def __getitem__(self, rows: Any) -> Self:
        boxes = {key: getattr(self, key)[rows] for key in ("centres", "allowed", "box", "domain")}
        return replace(self, **boxes, unit=self.unit[rows] if self.unit.dim() > 1 else self.unit)

    @property
    def features(self) -> Features:
        return self.allowed.features

    def points(self, changes: Tensor) -> Tensor:
        return self.centres + (changes * self.unit).view(self.centres.shape)

    def size(self, changes: Tensor) -> Tensor:
        """In the norm."""
        if self.norm == "l0":
            assert isinstance(self.box, NormBox)
            return self.box.size(changes).float()
        size: Tensor = changes.norm(
            p=math.inf if self.norm == "linf" else int(self.norm[1]), dim=-1
        )
        return size


@dataclass(frozen=True)
class Amounts(Space):
    """A change is the amounts of a transformation. In a ball, the result is cut to the ball."""

    renderer: Renderer | None
    """None if the region itself renders."""

    @classmethod
    def through(cls, renderer: Renderer, region: Region, seeds: Array) -> Self:
        lower, upper = (side.repeat(len(seeds), 1) for side in renderer.limits)
        box = Box(lower, upper)
        own = None if isinstance(region, Rendered) else renderer
        parts = region.centres[seeds], region.box(seeds), torch.ones(()), box, box
        return cls(*parts, "linf", float(renderer.limits[1].max()), own)

    @property
    def features(self) -> Features:
        return Features()

    def points(self, changes: Tensor) -> Tensor:
        if self.renderer is None:
            return torch.cat([self.centres[:, : -changes.shape[1]], changes], dim=1)
        made = self.renderer(self.centres, torch.zeros(0), changes)
        return Box.clamp(self.allowed, made)
