"""Image classifiers from a Hugging Face folder, which run in PyTorch.

The normalisation of the model's image processor becomes its first layer, so it takes RGB pixels
from 0 to 1.
"""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepwitness.core.arrays import Shape
from deepwitness.core.batch import Batch
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.hugging_face.hub import download, quiet_transformers
from deepwitness.models.hugging_face.processors import Processor, split_processor
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import Source
from deepwitness.models.source_traits import Origin


class PixelLogits(nn.Module):
    """Takes RGB pixels in 0..1, and normalises them for the model."""

    def __init__(self, model: nn.Module, processor: Processor) -> None:
        super().__init__()
        self.model = model
        self.order, self.gain, self.shift = processor.order, processor.gain, processor.shift
        self.normalises = True

    def forward(self, pixel_values: Tensor) -> Any:
        pixels = pixel_values[:, self.order]
        if self.normalises:
            pixels = pixels * self.gain + self.shift
        if hasattr(self.model, "main_input_name"):  # It is a model of Transformers.
            return self.model(pixel_values=pixels)
        return {"logits": self.model(pixels)}


class ImageClassifier(TorchModule):
    """A classifier from Transformers or timm, behind the normalisation of its processor."""

    kind = "huggingface"
    needs_unit_range = True
    wrapper: type[PixelLogits] = PixelLogits

    def __init__(
        self, name: str, model: nn.Module, processor: Processor, output: str | None
    ) -> None:
        self._logits = self.wrapper(model, processor)
        super().__init__(self._logits.eval(), output or "logits")
        self.name, self.resize, self.processor = name, processor.resize, processor.describe()
        self.shape = (len(processor.order), None, None)
        self._data_shape = (*processor.size, len(processor.order))

    def prepare(self, preprocessing: Preprocessing) -> None:
        self._logits.normalises = self.needs_unit_range = not preprocessing.replaces_processor
        if self._logits.normalises:
            self.notes.append("Inputs are normalised as the model's own image processor does it.")

    def fit(self, data_shape: Shape | None, samples: Batch | None = None) -> Preprocessing:
        return super().fit(data_shape or self._data_shape, samples)

    def save(self, folder: Path) -> tuple[Path, Source]:
        path = folder / "model"
        saved = self._saved_in(path)
        saved.origin = Origin(str(path.resolve()), output=self.origin.output)
        return path, saved

    @abstractmethod
    def _saved_in(self, folder: Path) -> Source:
        """Write the model with its configuration, and return it as it loads from there."""


class TransformersClassifier(ImageClassifier):
    def __init__(self, name: str, trust: bool, output: str | None) -> None:
        model, self._processor = download(
            name, trust, "AutoModelForImageClassification", "AutoImageProcessor"
        )
        super().__init__(name, model, split_processor(name, self._processor), output)
        self._trust = trust
        self.class_names = tuple(label for _, label in sorted(model.config.id2label.items()))

    def _saved_in(self, folder: Path) -> Source:
        model: Any = self._module.model
        with quiet_transformers(self.name):
            model.save_pretrained(folder)
            self._processor.save_pretrained(folder)
        return TransformersClassifier(str(folder), self._trust, self.origin.output)
