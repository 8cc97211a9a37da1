"""Semantic segmenters of Transformers, such as SegFormer, as weights or as ONNX exports."""

from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.models.hugging_face.hub import download, quiet_transformers
from deepwitness.models.hugging_face.images import ImageClassifier
from deepwitness.models.hugging_face.processors import split_processor
from deepwitness.models.hugging_face.repository import PROCESSOR_FILES, read_json
from deepwitness.models.source import Source

SEGMENTER = "ForSemanticSegmentation"
"""The name of a semantic segmenter's class in Transformers ends in this."""


class TransformersSegmenter(ImageClassifier):
    """It takes RGB pixels from 0 to 1, and gives logits of shape (classes, height, width)."""

    def __init__(self, name: str, trust: bool, output: str | None) -> None:
        model, self._processor = download(
            name, trust, f"AutoModel{SEGMENTER}", "AutoImageProcessor"
        )
        super().__init__(name, model, split_processor(name, self._processor), output)
        self._trust = trust
        self.class_names = tuple(label for _, label in sorted(model.config.id2label.items()))
        reduces = getattr(self._processor, "do_reduce_labels", False)
        _declare(self, reduce_labels=bool(reduces), channels="first", outputs="logits")

    def _saved_in(self, folder: Path) -> Source:
        model: Any = self._module.model
        with quiet_transformers(self.name):
            model.save_pretrained(folder)
            self._processor.save_pretrained(folder)
        return TransformersSegmenter(str(folder), self._trust, self.origin.output)


def open_segmenter(name: str, architecture: str, trust: bool, output: str | None) -> Source:
    """Open a model whose architecture ends in `Segmentation`, if it gives a map for each class."""
    if not architecture.endswith(SEGMENTER):
        raise InputError(
            f"{name} is a {architecture}, which gives a mask for each object, and no map for each "
            "class.\nWrap it in a PyTorch module that returns such maps, and give file.py:factory."
        )
    return TransformersSegmenter(name, trust, output)


def declare_exported_segmenter(source: Source, folder: Path) -> None:
    """Mark an ONNX file as a segmenter, with the settings of the image processor in a folder."""
    settings = read_json(folder / PROCESSOR_FILES[0])
    reduces = settings.get("do_reduce_labels", settings.get("reduce_labels"))
    _declare(source, reduce_labels=bool(reduces))


def _declare(source: Source, **declared: Any) -> None:
    source.declared_task, source.declared_parameters = "segmentation", {"declared": declared}
