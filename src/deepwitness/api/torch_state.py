"""Shielding a job from the PyTorch modes that its caller is in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def plain_torch() -> Iterator[None]:
    """Inference mode would deny the search its gradients, and autocast would change the values."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield
