"""Giving an ONNX file or a timm module the preprocessing that its configuration describes.

Such a model stays as it is. Its pictures are resized when they are read, and normalised before
each call as `--mean` and `--std` would do it.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import nn

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.pictures.image_processor import Configuration, ImageProcessor
from deepwitness.data.pictures.resize_methods import DEFAULT_METHOD, resized
from deepwitness.data.preprocessing import Normalisation
from deepwitness.models.hugging_face.hub import load_part
from deepwitness.models.hugging_face.input_scaling import Scaling, input_scaling
from deepwitness.models.hugging_face.processors import Processor, split_processor
from deepwitness.models.hugging_face.repository import CONFIG, PROCESSOR_FILES, read_json
from deepwitness.models.hugging_face.timm_configuration import (
    is_timm,
    timm_class_names,
    timm_processor,
    timm_settings,
)
from deepwitness.models.onnx.file import OnnxFile
from deepwitness.models.source import Source

_IMAGE_SETTINGS = {"image_processor_type", "image_processor", "image_mean", "do_resize"}
"""A processor's file with one of these keys is for images, and not for audio."""
_WHOLE_PICTURES = "detection", "segmentation"
"""The tasks whose pictures must not be cropped."""


def configure_export(file: OnnxFile, folder: Path, config: Mapping[str, Any], trust: bool) -> None:
    """Give an ONNX file the preprocessing in a folder, if that describes any.

    One that cannot be followed is no error yet, since options or a stored suite may replace it.
    """
    try:
        _refuse_unnormalised_audio(file, folder)
        _configure_pictures(file, folder, config, trust)
    except InputError as error:
        file.configuration = Configuration(None, {}, obstacle=str(error))


def _refuse_unnormalised_audio(file: OnnxFile, folder: Path) -> None:
    settings = read_json(folder / PROCESSOR_FILES[0])
    is_waveform = settings.get("feature_extractor_type") == "Wav2Vec2FeatureExtractor"
    if is_waveform and settings.get("do_normalize", True):
        raise InputError(
            f"{file.name} takes recordings that its feature extractor has normalised, and that is "
            "done only for PyTorch weights.\nGive those."
        )


def _refuse_damaged_settings(folder: Path) -> None:
    """Refuse a processor's or timm's file that is not JSON. Other programs' files are ignored."""
    for path in filter(Path.is_file, (folder / name for name in (CONFIG, *PROCESSOR_FILES))):
        content = path.read_bytes()
        if path.name != CONFIG or b"pretrained_cfg" in content or b"crop_pct" in content:
            try:
                json.loads(content)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path} is not valid JSON ({first_line(error)}).") from None


def _configure_pictures(
    file: OnnxFile, folder: Path, config: Mapping[str, Any], trust: bool
) -> None:
    pictures = [entry for entry in file.inputs if len(entry.shape or ()) == 3]
    if len(pictures) != 1:
        return
    _refuse_damaged_settings(folder)
    first, middle, last = pictures[0].shape or ()
    channels, sides = (last, (first, middle)) if last in (1, 3) else (first, (middle, last))
    size = (sides[0], sides[1]) if sides[0] and sides[1] else None
    if any(_IMAGE_SETTINGS & read_json(folder / name).keys() for name in PROCESSOR_FILES):
        loaded = load_part(str(folder), "AutoImageProcessor", trust)
        processor = split_processor(file.name, loaded)
    elif is_timm(config):
        processor = timm_processor(file.name, config, size)
    else:
        return
    if channels not in (None, len(processor.order)):
        file.notes.append(
            f"Warning: the configuration in {folder} is not used, since it is for pictures of "
            f"{len(processor.order)} channels."
        )
        return
    has_other_size = size not in (None, processor.size) or not processor.has_one_size
    if has_other_size and file.declared_task in _WHOLE_PICTURES:
        size = size or processor.size
        file.notes.append(
            f"The pictures are stretched to {shape_text(size)}, which is not what the model's "
            "image processor does; --size and --resize choose another way."
        )
        processor = replace(processor, resize=partial(_resized, size, "stretch"))
    elif has_other_size and size:
        file.notes.append(
            f"The model takes pictures of {shape_text(size)}, which its image processor does not "
            "give. So they are scaled and cropped at the centre; --resize chooses another way."
        )
        processor = replace(processor, resize=partial(_resized, size, DEFAULT_METHOD))
    described = processor.describe()
    scaling = input_scaling(file.graph, pictures[0].name)
    names = [name for name in (CONFIG, *PROCESSOR_FILES) if (folder / name).is_file()]
    files = {name: (folder / name).read_bytes() for name in names}
    _attach(
        file,
        processor,
        described,
        Configuration(_remaining_normalisation(described, scaling), files),
    )


def configure_module(source: Source, module: nn.Module) -> None:
    """Give a module that timm has made the preprocessing and the names in its `pretrained_cfg`."""
    stated = getattr(module, "pretrained_cfg", None)
    if not isinstance(stated, dict) or "input_size" not in stated:
        return
    settings = timm_settings({"pretrained_cfg": stated})
    stem = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if stem is not None and [stem.in_channels] != list(settings["input_size"])[:1]:
        return  # timm keeps the configuration when it adapts a model to other channels.
    config = {"pretrained_cfg": {key: settings[key] for key in settings if key != "state_dict"}}
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    processor = timm_processor(source.name, config, size if isinstance(size, tuple) else None)
    described = processor.describe()
    files = {CONFIG: json.dumps(config, default=str).encode()}
    _attach(source, processor, described, Configuration((described.mean, described.std), files))
    names = timm_class_names(config)
    if len(names) == getattr(module, "num_classes", None):
        source.class_names = names


def _attach(
    source: Source, processor: Processor, described: ImageProcessor, configuration: Configuration
) -> None:
    source.resize, source.processor = processor.resize, described
    source.configuration = configuration


def _resized(size: tuple[int, int], method: str, picture: Image) -> Array:
    return np.asarray(resized(picture, size, method))


def _remaining_normalisation(
    processor: ImageProcessor, scaling: Scaling | None
) -> Normalisation | None:
    """Return the mean and std that pixels in 0..1 still need, given the file's own `scaling`.

    A file that normalises by itself needs only its range, 0..1 or 0..255. The result is None if
    the file's scaling is unknown, or is not the processor's.
    """
    if scaling is None:
        return None
    gain, shift = scaling
    if np.allclose(gain, 1) and np.allclose(shift, 0):
        return processor.mean, processor.std
    mean, std = np.array(processor.mean), np.array(processor.std)
    if {gain.size, shift.size} <= {1, len(std)} and np.allclose(shift, -mean / std, atol=0.01):
        for white in (1, 255):
            if np.allclose(gain * white, 1 / std, rtol=0.01):
                return [0.0], [1 / white]
    return None
