"""Hugging Face image classifiers, by name or folder, with their own resizing and normalisation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, fromarray, new
from torch import Tensor, nn

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError, extra, first_line, untrusted
from deepwitness.data.image_processor import ImageProcessor
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import Origin, Source

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE = re.compile(
    r".*\.(onnx|h5|hdf5|keras|pt2?|pth|nnet|rlv|pkl|joblib|py|safetensors|npz)", re.I
)


def is_hub_name(text: str) -> bool:
    """`owner/name`, unless it reads as a mistyped path."""
    looks_like_it = _NAME.fullmatch(text) and not _FILE.fullmatch(text)
    return bool(looks_like_it) and not Path(text).parent.exists()


class _Classifier(nn.Module):
    """Takes RGB pixels in 0..1, and gives the model `pixels[order] * gain + shift`."""

    def __init__(self, model: nn.Module, order: list[int], gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.model, self.normalises = model, True
        self.order, self.gain, self.shift = order, gain, shift

    def forward(self, pixels: Tensor) -> Any:
        pixels = pixels[:, self.order]
        pixels = pixels * self.gain + self.shift if self.normalises else pixels
        return self.model(pixel_values=pixels).logits


class HuggingFace(TorchModule):
    kind = "huggingface"

    def __init__(self, name: str, trust: bool) -> None:
        classes = "AutoModelForImageClassification", "AutoImageProcessor"
        model, self._processor = download(name, trust, *classes)
        # Processors scale and shift in many ways. What they make of plain colours tells how.
        colours = (new("RGB", (64, 48), colour) for colour in ("black", "red", "lime", "blue"))
        black, *primaries = (self._process(picture).flatten(1).median(1)[0] for picture in colours)
        gain, order = (torch.stack(primaries) - black).max(0)
        self._classifier = _Classifier(
            model, order.tolist(), gain[:, None, None], black[:, None, None]
        )
        super().__init__(self._classifier.eval())
        self.name, self.resize, self.needs_unit_range = name, self._resize, True
        self.shape, self._trust = (3, None, None), trust
        self.class_names = tuple(label for _, label in sorted(model.config.id2label.items()))
        self._check_processor()
        example = self._resize(_test_picture())
        self.processor = ImageProcessor(
            channels=order.tolist(),
            mean=(-black / gain).tolist(),
            std=(1 / gain).tolist(),
            size=list(example.shape[:2]),
            border=self._border(np.asarray(_test_picture(*example.shape[:2]))),
        )

    def prepare(self, steps: Preprocessing) -> None:
        if steps.normalises:
            self._classifier.normalises = self.needs_unit_range = False
        else:
            self.notes.append("Inputs are normalised as the model's own image processor does it.")

    def fit(self, data_shape: Shape | None, example: Array | None = None) -> Preprocessing:
        return super().fit(data_shape or self._resize(_test_picture()).shape, example)

    def save(self, folder: Path) -> tuple[Path, Source]:
        with library(self.name):
            parts: tuple[Any, Any] = self._module.model, self._processor
            for part in parts:
                part.save_pretrained(folder / "model")
        saved = HuggingFace(str(folder / "model"), self._trust)
        saved.origin = Origin(str((folder / "model").resolve()))
        return folder / "model", saved

    def _resize(self, picture: Image) -> Array:
        pixels: Array = self._pixels(picture).round().clamp(0, 255).byte().numpy()
        return pixels

    def _pixels(self, picture: Image) -> Tensor:
        """The processor's result, with its colour map undone."""
        colours = self._classifier
        pixels = 255 * (self._process(picture) - colours.shift) / colours.gain
        return pixels[np.argsort(colours.order).tolist()].permute(1, 2, 0)

    def _process(self, picture: Image) -> Tensor:
        pixels: Tensor = self._processor(picture, return_tensors="pt").pixel_values[0].float()
        return pixels

    def _border(self, picture: Array) -> list[int] | None:
        """Return the border with which this picture passes the processor unchanged."""
        for extra_pixels in range(max(picture.shape) // 4 + 1):  # Crops keep 80 % or more.
            half, rest = extra_pixels // 2, extra_pixels - extra_pixels // 2
            for before, after in dict.fromkeys([(half, rest), (rest, half)]):
                framed = np.pad(picture, [(before, after), (before, after), (0, 0)], mode="edge")
                if np.array_equal(self._resize(fromarray(framed)), picture):
                    return [before, after, before, after]
        return None

    def _check_processor(self) -> None:
        """We split its work in two, at the 8-bit picture. That must give what it gives."""
        ordered = sorted(self._classifier.order) == [0, 1, 2]
        if not ordered or not (self._pixels(_test_picture()) - 127.5).abs().max() < 129:
            raise InputError(
                f"the image processor of {self.name} does more than resize, scale and normalise.\n"
                "Wrap the model and those steps in a PyTorch module, and give file.py:factory."
            )


def _test_picture(height: int = 48, width: int = 64) -> Image:
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return fromarray(noise)


def download(name: str, trust: bool, model_class: str, processor_class: str) -> tuple[Any, Any]:
    with library(name) as transformers:
        classes = getattr(transformers, model_class), getattr(transformers, processor_class)
        return _download(name, trust, *classes)


def _download(name: str, trust: bool, model_class: Any, processor_class: Any) -> tuple[Any, Any]:
    try:
        model, report = model_class.from_pretrained(
            name,
            trust_remote_code=trust,
            use_safetensors=None if trust else True,
            # The configuration could otherwise name a kernel to download.
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
        )
        processor = processor_class.from_pretrained(name, trust_remote_code=trust)
    except (
        Exception
    ) as error:  # Transformers, the hub's client and the network each have their own.
        if "trust_remote_code" in str(error):
            raise untrusted(name, "comes with code of its own", "Choose another model") from None
        if "safetensors" in str(error) and any(Path(name).glob("pytorch_model*.bin")):
            raise untrusted(name, "has only pickled weights", "Save them as safetensors") from None
        pictures = "Image" in processor_class.__name__
        if pictures and Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
            raise InputError(
                f"{name} has no image processor, so the model's size and normalisation are not "
                "known.\nSave it there too: processor.save_pretrained(folder)."
            ) from None
        raise InputError(
            f"{name} cannot be loaded as a Hugging Face "
            f"{'image classifier' if pictures else 'model'} ({first_line(error)}).\n"
            "Check the name, or the path if it is meant to be a file."
        ) from None
    # Those two serve only in training, and for a pooled output that nothing here reads.
    unused = ("masked_spec_embed", *["pooler"] * (model_class.__name__ == "AutoModel"))
    if missing := sorted(
        key for key in report["missing_keys"] if not any(own in key for own in unused)
    ):
        raise InputError(
            f"{name} has no trained weights for {', '.join(missing[:3])}, so it would guess.\n"
            "Give a model that was trained to classify images, texts or audio, or to transcribe."
        )
    # They were filled at random, which would give each load another fingerprint.
    for key in report["missing_keys"]:
        model.state_dict()[key].zero_()
    return model, processor


@contextmanager
def library(name: str) -> Iterator[Any]:
    """Transformers, which stays quiet meanwhile."""
    with extra("huggingface", f"the Hugging Face model {name}"):
        import transformers
    logging: Any = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
