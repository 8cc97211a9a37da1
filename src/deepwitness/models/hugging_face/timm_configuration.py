"""Reading what timm's `config.json`, or a timm model's `pretrained_cfg`, says about the model."""

from collections.abc import Mapping
from typing import Any

import torch

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.pictures.timm_resizing import CROP_MODES, INTERPOLATIONS, TimmResizing
from deepwitness.models.hugging_face.processors import Processor

_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
"""The values that timm's `resolve_data_config` takes for what a configuration leaves out."""


def is_timm(config: Mapping[str, Any]) -> bool:
    """Return whether a `config.json` is timm's. Its older form has no `pretrained_cfg`."""
    return isinstance(config.get("pretrained_cfg"), dict) or (
        {"architecture", "input_size", "crop_pct"} <= config.keys()
    )


def timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return all settings in one level, where those at the top override `pretrained_cfg`."""
    nested = config.get("pretrained_cfg")
    stated = {**nested, **config} if isinstance(nested, dict) else config
    return _DEFAULTS | {key: value for key, value in stated.items() if value is not None}


def timm_processor(
    name: str, config: Mapping[str, Any], size: tuple[int, int] | None = None
) -> Processor:
    """Return timm's preprocessing for evaluation. `size` is given if the model takes only that."""
    settings = timm_settings(config)
    try:
        return _processor(settings, size)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"the timm configuration of {name} cannot be used ({first_line(error)}).\n"
            "Correct its pretrained_cfg."
        ) from None


def _processor(settings: dict[str, Any], fixed_size: tuple[int, int] | None) -> Processor:
    channels, height, width = map(int, settings["input_size"])
    size, crop_share = fixed_size or (height, width), float(settings["crop_pct"])
    if size != (height, width) and list(size) == list(settings.get("test_input_size", ()))[1:]:
        crop_share = float(settings.get("test_crop_pct", crop_share))
    if channels not in (1, 3):
        raise ValueError(f"it has {channels} channels, and pictures have 1 or 3")
    if not (min(size) > 0 and crop_share > 0 and size[0] * size[1] < limits.PIXELS * crop_share**2):
        raise ValueError("input_size and crop_pct give no usable size")
    for key, known in {"crop_mode": CROP_MODES, "interpolation": INTERPOLATIONS}.items():
        if settings[key] not in known:
            raise ValueError(f"{key} is {settings[key]!r}, and not one of {', '.join(known)}")
    mean, std = (
        torch.tensor(settings[key], dtype=torch.float32).reshape(-1, 1, 1)
        for key in ("mean", "std")
    )
    if {len(mean), len(std)} - {1, channels} or not (std > 0).all():
        raise ValueError(f"mean and std must have {channels} values each, and std be above 0")
    # A border has the mean's colour. One mean serves for all three.
    fill = tuple(round(255 * value) for value in settings["mean"]) * (3 // len(mean))
    resize = TimmResizing(size, crop_share, settings["crop_mode"], settings["interpolation"], fill)
    shape = channels, 1, 1
    gain, shift = (1 / std).expand(shape).clone(), (-mean / std).expand(shape).clone()
    return Processor(resize, list(range(channels)), gain, shift)


def timm_class_names(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the `label_names`. A mapping from indices may leave some classes without one."""
    settings = timm_settings(config)
    names = settings.get("label_names") or settings.get("labels") or ()
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}
        count = min(settings.get("num_classes", len(names)), limits.PIXELS)
        names = [by_index.get(str(index), index) for index in range(count)]
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
