"""What a detector's own metadata says: that it is one, the format of its boxes, and its classes."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx

from deepwitness.models.source import Source

DETECTOR = "ForObjectDetection"
"""The name of a detector's class in Transformers ends in this."""
_TRANSFORMERS_FORMATS = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), "detr"),
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr"), "detr-sigmoid"),
    **dict.fromkeys(("d_fine", "deimv2", "lw_detr", "rf_detr"), "detr-sigmoid"),
    **dict.fromkeys(("rt_detr", "rt_detr_v2"), "detr-sigmoid"),
}
"""The format for each `model_type`. Any other detector needs `--boxes`."""


def declare_transformers(source: Source, config: Mapping[str, Any]) -> None:
    """Mark a model as a detector of Transformers with this configuration."""
    source.declared_task = "detection"
    box_format = _TRANSFORMERS_FORMATS.get(str(config.get("model_type")))
    if box_format and config.get("use_focal_loss", True):
        source.declared_parameters = {"declared_boxes": box_format}


def declare_yolo(source: Source, model: onnx.ModelProto) -> None:
    """Read the metadata with which Ultralytics and YOLOv5 export a detector, if a file has it."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    names = _literal(metadata.get("names"))
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or set(names) != set(range(len(names))):
        return
    shape = [axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim]
    arguments = _literal(metadata.get("args"))
    suppresses = isinstance(arguments, dict) and arguments.get("nms")
    # With two classes, six columns could also be a box and its scores.
    may_be_list = len(names) != 2 or suppresses or metadata.get("end2end") == "True"
    box_format = None
    if metadata.get("task") == "detect":
        if shape[1:2] == [4 + len(names)]:
            box_format = "yolov8"
        elif shape[2:] == [6] and may_be_list:
            box_format = "yolov10"
    elif "task" not in metadata and "stride" in metadata and shape[2:] == [5 + len(names)]:
        box_format = "yolov5"
    else:
        return
    source.declared_task = "detection"
    source.class_names = tuple(str(names[index]) for index in range(len(names)))
    if box_format:
        source.declared_parameters = {"declared_boxes": box_format}


def _literal(text: str | None) -> Any:
    """Return the Python value that a text spells out, or None. No code runs."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text or "")
    return None
