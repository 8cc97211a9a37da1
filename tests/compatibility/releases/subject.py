"""The models and functions that the stored suites were made with. Never change them."""

import torch
from torch import nn


def _with_fixed_weights(module: nn.Module) -> nn.Module:
    """Set the weights from whole numbers, so that they are the same on every machine."""
    for place, parameter in enumerate(module.parameters(), start=1):
        numbers = (torch.arange(parameter.numel()) ** 2 * 7 + 11 * place) % 31 - 15
        parameter.data = (numbers / 16).reshape(parameter.shape)
    return module.eval()


def classifier() -> nn.Module:
    layers = nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 6), nn.ReLU()
    return _with_fixed_weights(nn.Sequential(*layers, nn.Linear(6, 3)))


def one_output() -> nn.Module:
    return _with_fixed_weights(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 1)))


def is_small(inputs, outputs):
    return outputs[:, 0] < -1.2


def share(part: int, whole: int) -> float:
    if part < 0:
        return 0.0
    return part / whole
