"""Hugging Face image classifiers, with their own resizing and normalisation.

The work of the model's image processor is split in two. It resizes and crops each picture once,
when the data is read. Its normalisation becomes the model's first layer, so tests are 8-bit
pictures.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, fromarray, new
from torch import Tensor, nn

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.data.pictures.image_processor import ImageProcessor
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.hugging_face.hub import download, quiet_transformers
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import Origin, Source


class _PixelLogits(nn.Module):
    """Takes RGB pixels in 0..1, and gives the model `pixels[order] * gain + shift`."""

    def __init__(self, model: nn.Module, order: list[int], gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.model = model
        self.order, self.gain, self.shift = order, gain, shift
        self.normalises = True

    def forward(self, pixels: Tensor) -> Any:
        pixels = pixels[:, self.order]
        if self.normalises:
            pixels = pixels * self.gain + self.shift
        return self.model(pixel_values=pixels).logits


class ImageClassifier(TorchModule):
    kind = "huggingface"

    needs_unit_range = True

    def __init__(self, name: str, trust: bool) -> None:
        model, self._processor = download(
            name, trust, "AutoModelForImageClassification", "AutoImageProcessor"
        )
        # Processors scale and shift in many ways. What they make of plain colours tells how.
        colours = (new("RGB", (64, 48), colour) for colour in ("black", "red", "lime", "blue"))
        black, *primaries = (self._process(picture).flatten(1).median(1)[0] for picture in colours)
        gain, order = (torch.stack(primaries) - black).max(0)
        self._logits = _PixelLogits(
            model, order.tolist(), gain[:, None, None], black[:, None, None]
        )
        super().__init__(self._logits.eval())
        self.name, self._trust = name, trust
        self.resize = self._resize
        self.shape = (3, None, None)
        self.class_names = tuple(label for _, label in sorted(model.config.id2label.items()))
        self._check_processor()
        size = self._resize(_test_picture()).shape[:2]
        self.processor = ImageProcessor(
            channels=order.tolist(),
            mean=(-black / gain).tolist(),
            std=(1 / gain).tolist(),
            size=list(size),
            border=self._border(np.asarray(_test_picture(*size))),
        )

    def prepare(self, preprocessing: Preprocessing) -> None:
        if preprocessing.normalises:
            self._logits.normalises = self.needs_unit_range = False
        else:
            self.notes.append("Inputs are normalised as the model's own image processor does it.")

    def fit(self, data_shape: Shape | None, samples: Batch | None = None) -> Preprocessing:
        return super().fit(data_shape or self._resize(_test_picture()).shape, samples)

    def save(self, folder: Path) -> tuple[Path, Source]:
        path = folder / "model"
        model: Any = self._module.model
        with quiet_transformers(self.name):
            model.save_pretrained(path)
            self._processor.save_pretrained(path)
        saved = ImageClassifier(str(path), self._trust)
        saved.origin = Origin(str(path.resolve()))
        return path, saved

    def _resize(self, picture: Image) -> Array:
        pixels: Array = self._pixels(picture).round().clamp(0, 255).byte().numpy()
        return pixels

    def _pixels(self, picture: Image) -> Tensor:
        """Return the processor's result as RGB in 0..255, shape (height, width, 3)."""
        pixels = 255 * (self._process(picture) - self._logits.shift) / self._logits.gain
        return pixels[np.argsort(self._logits.order).tolist()].permute(1, 2, 0)

    def _process(self, picture: Image) -> Tensor:
        pixels: Tensor = self._processor(picture, return_tensors="pt").pixel_values[0].float()
        return pixels

    def _border(self, picture: Array) -> list[int] | None:
        """Return the border with which a picture passes the processor's crop unchanged, if any."""
        for extra_pixels in range(max(picture.shape) // 4 + 1):  # Crops keep 80 % or more.
            half, rest = extra_pixels // 2, extra_pixels - extra_pixels // 2
            for before, after in dict.fromkeys([(half, rest), (rest, half)]):
                framed = np.pad(picture, [(before, after), (before, after), (0, 0)], mode="edge")
                if np.array_equal(self._resize(fromarray(framed)), picture):
                    return [before, after, before, after]
        return None

    def _check_processor(self) -> None:
        """Refuse a processor whose work cannot be split into resizing and normalising."""
        ordered = sorted(self._logits.order) == [0, 1, 2]
        if not ordered or not (self._pixels(_test_picture()) - 127.5).abs().max() < 129:
            raise InputError(
                f"the image processor of {self.name} does more than resize, scale and normalise.\n"
                "Wrap the model and those steps in a PyTorch module, and give file.py:factory."
            )


def _test_picture(height: int = 48, width: int = 64) -> Image:
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return fromarray(noise)
