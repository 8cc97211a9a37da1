"""The robustness oracle."""

import math

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.oracles import ORACLES


@ORACLES.register("robustness")
class Robustness:
    """A test within the radius keeps its seed's label."""

    def margin(self, scores: Tensor, expected: Array, targets: Array | None = None) -> Tensor:
        """By how much the best other class, or the target, leads."""
        if targets is None:
            own = torch.from_numpy(expected)[:, None]
            return scores.scatter(1, own, -math.inf).amax(1) - scores.gather(1, own)[:, 0]
        target = torch.from_numpy(targets)[:, None]
        return scores.gather(1, target)[:, 0] - scores.scatter(1, target, -math.inf).amax(1)

    def fails(self, labels: Array, expected: Array) -> Array:
        wrong: Array = labels != expected
        return wrong
