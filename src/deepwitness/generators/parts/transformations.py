"""Draws and composes image transformations, and applies them to seeds in any kind of region.

A composed transformation is a row of *amounts*, each a share of one parameter's limit.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Search, Setting
from deepwitness.core.region import Ball
from deepwitness.generators.parts.sweep import relations_of
from deepwitness.regions.relations import Relations
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.regions.transformations import DEEPTEST, TRANSFORMATIONS


class TransformationSampler:
    """Draws the transformations of `--relations`, or in a ball DeepTest's nine, cut to the ball."""

    def __init__(self, setting: Setting) -> None:
        region = setting.region
        if relations := relations_of(setting):
            self.relations = relations
        else:
            setting.require(setting.pictures, "--relations, or pictures and --eps")
            assert isinstance(region, Ball)
            limits = {name: TRANSFORMATIONS[name].limit for name in DEEPTEST}
            self.relations = Relations(limits, (), setting.pictures, (region.low, region.high))
        self.limits = tuple(map(setting.tensor, self.relations.limits))
        sizes = [span.stop - span.start for span in self.relations.spans.values()]
        self.count = len(sizes)
        self._kind_of_amount = np.arange(len(sizes)).repeat(sizes)

    def draw(self, search: Search, kinds: Array) -> Tensor:
        """Return random amounts for each row's `kinds` of transformation, and 0 for the others."""
        lower, upper = self.limits
        amounts = torch.lerp(lower, upper, search.random(len(kinds), len(lower)))
        amounts[:, list(self.relations.switches)] = 1
        return amounts * search.tensor((kinds[:, :, None] == self._kind_of_amount).any(1))

    def compose(self, first: Tensor, second: Tensor) -> Tensor:
        return (first + second).clamp(*self.limits)

    def points(self, search: Search, seeds: Array, amounts: Tensor) -> Tensor:
        """Return the region's points that stand for these seeds, transformed by these amounts."""
        region, centres = search.region, search.region.centres[seeds]
        if isinstance(region, RenderedRegion):
            return torch.cat([centres[:, : region.fixed], amounts], dim=1)
        return region.project(self.relations(centres, torch.zeros(0), amounts), seeds)
