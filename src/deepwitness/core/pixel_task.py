"""What attacks and provers ask of a task that gives a class to every pixel.

A pixel is *right* if the model gives it its label on the seed.
"""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.pixel_claims import PixelClaims
from deepwitness.core.task import Task


@runtime_checkable
class PixelTask(Task, Protocol):
    """A task whose tests must keep most of the pixels that are right on their seed."""

    @property
    def has_logits(self) -> bool:
        """Return whether the model gives scores, as the logits and the claims need."""

    def pixel_logits(self, scores: Tensor) -> Tensor:
        """Return differentiable logits at the size of the masks, shape (N, classes, H, W).

        A model with one channel has two classes.
        """

    def pixel_labels(self, expected: Array, device: torch.device) -> Tensor:
        """Return each pixel's label, or `IGNORED`, as int64 of shape (N, H, W).

        Without labels, these are the classes that the model gives on the seed.
        """

    def pixel_claims(self, expected: Any, link: str | None) -> PixelClaims:
        """Return what a proof must show of one seed.

        `link` is the sigmoid that the model ends in, if the graph of its proofs stops before that.
        """
