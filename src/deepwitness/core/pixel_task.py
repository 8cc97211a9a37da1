"""What attacks and provers ask of a task that gives a class to every pixel.

A pixel is *right* if the model gives it its label on the seed. Its *rivals* are the other classes.
"""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.task import Task


@runtime_checkable
class PixelTask(Task, Protocol):
    """A task whose tests must keep most of the pixels that are right on their seed."""

    def pixel_logits(self, scores: Tensor) -> Tensor:
        """Return differentiable logits at the size of the masks, shape (N, classes, H, W).

        A model with one channel has two classes.
        """

    def pixel_labels(self, expected: Array, device: torch.device) -> Tensor:
        """Return each pixel's label, or `IGNORED`, as int64 of shape (N, H, W).

        Without labels, these are the classes that the model gives on the seed.
        """
