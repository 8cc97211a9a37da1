"""Object detectors of Transformers, such as DETR, given by their name or their folder.

Their processors may keep a picture's aspect ratio. The pictures are then held on one padded canvas,
and the model runs on each picture's own part of it, its *frame*, as it would on that picture alone.
"""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.core.images import FRAME_INPUT
from deepwitness.models.declared_detectors import declare_transformers
from deepwitness.models.hugging_face.hub import download, load_part, quiet_transformers
from deepwitness.models.hugging_face.images import ImageClassifier, PixelLogits
from deepwitness.models.hugging_face.processors import split_processor
from deepwitness.models.hugging_face.timm_backbones import without_timm
from deepwitness.models.inputs import ModelInput
from deepwitness.models.source import Source


class _FramedBoxes(PixelLogits):
    """Runs one picture's frame, and gives its boxes as fractions of the whole input."""

    def forward(self, pixel_values: Tensor, frame: Tensor | None = None) -> Any:
        height, width = pixel_values.shape[2:]
        shares = np.array([0, 0, 1, 1] if frame is None else frame[0].tolist())
        left, top, right, bottom = (shares * ([width, height] * 2)).round().astype(int).tolist()
        outputs = super().forward(pixel_values[:, :, top:bottom, left:right])
        origin = outputs.pred_boxes.new_tensor([left / width, top / height, 0, 0])
        extent = origin.new_tensor([(right - left) / width, (bottom - top) / height] * 2)
        boxes = origin + extent * outputs.pred_boxes
        return {"logits": outputs.logits, "pred_boxes": boxes}


class TransformersDetector(ImageClassifier):
    wrapper = _FramedBoxes

    def __init__(self, name: str, trust: bool, output: str | None) -> None:
        config = load_part(name, "AutoConfig", trust)
        model, self._processor = download(
            name,
            trust,
            "AutoModelForObjectDetection",
            "AutoImageProcessor",
            **without_timm(name, config),
        )
        processor = split_processor(name, self._processor)
        super().__init__(name, model, processor, output)
        self._trust, self.batch = trust, 1
        self.variable_size = not processor.has_one_size
        frame = ModelInput(FRAME_INPUT, np.dtype(np.float32), (4,), required=False)
        self.inputs = self.inputs[0], frame
        self.class_names = tuple(label for _, label in sorted(model.config.id2label.items()))
        declare_transformers(self, model.config.to_dict())

    def _saved_in(self, folder: Path) -> Source:
        model: Any = self._module.model
        with quiet_transformers(self.name):
            # The weights keep the names of the backbone that the configuration now describes.
            model.save_pretrained(folder, save_original_format=False)
            self._processor.save_pretrained(folder)
        return TransformersDetector(str(folder), self._trust, self.origin.output)
