"""Image classifiers and encoders that were saved by timm, given by their name or their folder."""

import importlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from deepwitness.core.errors import InputError, first_line, untrusted
from deepwitness.models.hugging_face import timm_resnets
from deepwitness.models.hugging_face.images import ImageClassifier
from deepwitness.models.hugging_face.repository import CONFIG, fetch
from deepwitness.models.hugging_face.timm_configuration import (
    timm_class_names,
    timm_processor,
    timm_settings,
)
from deepwitness.models.source import Source

WEIGHTS = "model.safetensors"


class TimmClassifier(ImageClassifier):
    def __init__(
        self, name: str, config: Mapping[str, Any], trust: bool, output: str | None
    ) -> None:
        self._config, self._trust = config, trust
        settings = timm_settings(config)
        processor = timm_processor(name, config)
        timm = _timm_if_needed(name, settings)
        super().__init__(name, _load(name, timm, trust), processor, output)
        if settings.get("num_classes") == 0:
            self.declared_task = "embedding"  # Without a head, it gives its pooled features.
        else:
            self.class_names = timm_class_names(config) or _imagenet_names(timm, settings)

    def _saved_in(self, folder: Path) -> Source:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG).write_text(json.dumps(self._config, indent=2), "utf-8")
        state = self._module.get_submodule("model").state_dict()
        save_file(
            {key: value.contiguous().clone() for key, value in state.items()}, folder / WEIGHTS
        )
        return TimmClassifier(str(folder), self._config, self._trust, self.origin.output)


def _timm_if_needed(name: str, settings: Mapping[str, Any]) -> Any:
    """Return the `timm` package, or None if it does not import and the model runs without it."""
    try:
        return importlib.import_module("timm")
    except Exception as error:  # A torchvision for another PyTorch raises a RuntimeError.
        architecture = str(settings.get("architecture"))
        is_plain = not settings.get("model_args") and settings.get("global_pool", "avg") == "avg"
        if is_plain and timm_resnets.ARCHITECTURES.fullmatch(architecture):
            return None
        raise InputError(
            f"{name} is a {architecture} of timm, which cannot be imported ({first_line(error)}).\n"
            "Run: pip install timm, with the torchvision that suits your PyTorch. Or export the "
            "model to ONNX, and give that file with this config.json beside it."
        ) from None


def _load(name: str, timm: Any, trust: bool) -> nn.Module:
    folder = fetch(name, [WEIGHTS])
    if not (folder / WEIGHTS).is_file():
        if timm is None or not trust:
            raise untrusted(name, f"has no {WEIGHTS}", "Save its weights under that name")
        folder = fetch(name, ["*.bin", "*.pth"])
    try:
        if timm is None:
            return timm_resnets.resnet(load_file(folder / WEIGHTS))
        model: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except Exception as error:  # timm and safetensors each have errors of their own.
        raise InputError(
            f"{name} cannot be loaded as a timm model ({first_line(error)}).\n"
            "Check that its weights belong to its config.json, and that timm is up to date."
        ) from None
    return model


def _imagenet_names(timm: Any, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return ImageNet's names if timm has them for this number of classes, as timm itself does."""
    with suppress(AttributeError):
        if subset := timm.data.infer_imagenet_subset(dict(settings)):
            return tuple(timm.data.ImageNetInfo(subset).label_descriptions())
    return ()
