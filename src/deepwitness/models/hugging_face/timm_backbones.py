"""Loading a detector whose backbone is one of timm's plain ResNets, where timm does not import.

Transformers' own ResNet computes the same, so only the names of the weights change.
"""

import importlib
from typing import Any

from deepwitness.core.errors import InputError, first_line
from deepwitness.models.hugging_face.hub import quiet_transformers

_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
"""Each one's kind of block, and the number of blocks in each stage."""


def without_timm(name: str, config: Any) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` with which a model needs no timm, if it does."""
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone":
        return {}
    try:
        importlib.import_module("timm")
    except Exception as error:  # A torchvision for another PyTorch raises a RuntimeError.
        is_dilated = getattr(config, "dilation", False) or backbone.output_stride not in (None, 32)
        if backbone.backbone not in _RESNETS or is_dilated:
            kind = f"dilated {backbone.backbone}" if is_dilated else backbone.backbone
            raise InputError(
                f"the backbone of {name} is a {kind} of timm, which cannot be imported "
                f"({first_line(error)}).\n"
                "Run: pip install timm, with the torchvision that suits your PyTorch."
            ) from None
    else:
        return {}
    block, depths = _RESNETS[backbone.backbone]
    with quiet_transformers(name) as transformers:
        config.backbone_config = transformers.ResNetConfig(
            num_channels=backbone.num_channels,
            layer_type=block,
            depths=depths,
            hidden_sizes=[(64 if block == "basic" else 256) << stage for stage in range(4)],
            out_indices=[index % 5 for index in backbone.out_indices],
        )
    return {"config": config, "key_mapping": _renamings()}


def _renamings() -> dict[str, str]:
    """Return the patterns that turn timm's names into those of Transformers."""
    renamings = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for number in range(3):
        parts[f"conv{number + 1}"] = f"layer.{number}.convolution"
        parts[f"bn{number + 1}"] = f"layer.{number}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            pattern = rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."
            renamings[pattern] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return renamings
