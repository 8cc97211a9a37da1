"""timm's plain ResNets, ResNeXts and Wide ResNets, for machines on which timm does not import.

The layers have timm's names and take their sizes from the weights. The stride of a bottleneck block
is in its 3x3 convolution.
"""

import re
from collections import OrderedDict
from collections.abc import Mapping

from torch import Tensor, nn

ARCHITECTURES = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")
"""Variants with a suffix, such as resnet50d, have other stems, shortcuts or normalisations."""


class _Block(nn.Module):
    """A residual block of two or three convolutions. `weights` are those under its own name."""

    def __init__(self, weights: Mapping[str, Tensor], channels: int, stride: int) -> None:
        super().__init__()
        self.depth = 3 if "conv3.weight" in weights else 2
        self.channels = channels
        for number in range(1, self.depth + 1):
            weight = weights[f"conv{number}.weight"]
            layer_stride = stride if number == self.depth - 1 else 1
            self.add_module(f"conv{number}", _convolution(weight, self.channels, layer_stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(len(weight)))
            self.add_module(f"act{number}", nn.ReLU())
            self.channels = len(weight)
        self.downsample = nn.Sequential()
        if (shortcut := weights.get("downsample.0.weight")) is not None:
            self.downsample.append(_convolution(shortcut, channels, stride))
            self.downsample.append(nn.BatchNorm2d(self.channels))

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs
        for number in range(1, self.depth + 1):
            values = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(values))
            if number == self.depth:
                values = values + self.downsample(inputs)
            values = getattr(self, f"act{number}")(values)
        return values


def resnet(weights: Mapping[str, Tensor]) -> nn.Module:
    """Return the network with these weights. Raise `KeyError` or `RuntimeError` for any others."""
    stem = weights["conv1.weight"]
    channels = len(stem)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_convolution(stem, stem.shape[1], stride=2),
        bn1=nn.BatchNorm2d(channels),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    for stage in range(1, 5):
        blocks = layers[f"layer{stage}"] = nn.Sequential()
        while block_weights := _under(f"layer{stage}.{len(blocks)}.", weights):
            block = _Block(block_weights, channels, 2 if stage > 1 and not blocks else 1)
            blocks.append(block)
            channels = block.channels
    layers["global_pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    if "fc.weight" in weights:
        layers["fc"] = nn.Linear(channels, len(weights["fc.weight"]))
    network = nn.Sequential(layers)
    network.load_state_dict(weights)
    return network


def _convolution(weight: Tensor, channels: int, stride: int) -> nn.Conv2d:
    filters, channels_in_group, kernel, _ = weight.shape
    groups = channels // channels_in_group
    return nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key[len(prefix) :]: weights[key] for key in weights if key.startswith(prefix)}
