"""Opening a Hugging Face or timm model, in the way that its files and its architecture call for."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.models.declared_detectors import DETECTOR, declare_transformers
from deepwitness.models.hugging_face.configured import configure_export
from deepwitness.models.hugging_face.detectors import TransformersDetector
from deepwitness.models.hugging_face.embedders import is_embedder, open_embedder
from deepwitness.models.hugging_face.exported_embedders import open_exported_embedder
from deepwitness.models.hugging_face.exported_texts import ExportedTextClassifier, input_names
from deepwitness.models.hugging_face.hub import download, quiet_transformers
from deepwitness.models.hugging_face.images import TransformersClassifier
from deepwitness.models.hugging_face.named_tensors import NamedTensorModel
from deepwitness.models.hugging_face.repository import (
    CONFIG,
    TOKENIZER_FILES,
    export_to_run,
    fetch,
    folder_around,
    holds,
    read_config,
    read_json,
    split_hub_name,
)
from deepwitness.models.hugging_face.segmenters import (
    SEGMENTER,
    declare_exported_segmenter,
    open_segmenter,
)
from deepwitness.models.hugging_face.sequences import (
    AudioClassifier,
    SpeechRecogniser,
    TextClassifier,
)
from deepwitness.models.hugging_face.timm_configuration import is_timm, timm_class_names
from deepwitness.models.hugging_face.timm_models import TimmClassifier
from deepwitness.models.onnx.file import OnnxFile
from deepwitness.models.onnx.outputs import logits_behind
from deepwitness.models.pytorch.module import PROBLEM_TYPES
from deepwitness.models.source import Source

_GIVES_LOGITS = {"declared": {"outputs": "logits"}}
"""Without this, a multi-label head's small logits could be taken for probabilities."""


def open_hugging_face(name: str, trust: bool, output: str | None = None) -> Source:
    """Open a folder, or a name on the hub. Its PyTorch weights are preferred to its ONNX files.

    With `trust`, code that comes with the model may run. `output` names the output with the scores.
    """
    repository, file = split_hub_name(name) or (name, None)
    if file := file or export_to_run(repository):
        # A large model keeps its weights in a file such as model.onnx_data or model.onnx.data.
        path = fetch(repository, [f"{file}*", f"{file.removesuffix('.onnx')}.data"]) / file
        if not path.is_file():
            raise InputError(f"{repository} has no file {file}.\nCheck its name.")
        source = open_export(path, output, trust)
        if not name.endswith(file):
            source.notes.append(f"The model is {file} in {name}.")
        return source
    if is_timm(config := read_config(name)):
        return TimmClassifier(name, config, trust, output)
    source = _open_weights(name, trust, output)
    source.declared_parameters = source.declared_parameters or _GIVES_LOGITS
    return source


def _open_weights(name: str, trust: bool, output: str | None) -> Source:
    """Load a model of Transformers. If its configuration cannot be read, loading says why."""
    architecture = ""
    takes_audio = is_headless = takes_tensors = False
    with quiet_transformers(name) as transformers, suppress(Exception):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        architecture = (config.architectures or [""])[0]
        base_models = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
        is_headless = architecture == base_models.get(config.model_type)
        takes_audio = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            takes_tensors = _takes_more_than_text(getattr(transformers, architecture))
    if architecture.endswith("Segmentation"):
        return open_segmenter(name, architecture, trust, output)
    if architecture.endswith(DETECTOR):
        return TransformersDetector(name, trust, output)
    if is_embedder(name, architecture, is_headless):
        return open_embedder(name, architecture, trust, output)
    if architecture.endswith("ForCTC"):
        return SpeechRecogniser(name, *download(name, trust, "AutoModelForCTC", "AutoProcessor"))
    if takes_audio and architecture.endswith("Classification"):
        loaded = download(name, trust, "AutoModelForAudioClassification", "AutoFeatureExtractor")
        return AudioClassifier(name, *loaded)
    if architecture.endswith("ForSequenceClassification"):
        loaded = download(name, trust, "AutoModelForSequenceClassification", "AutoTokenizer")
        return TextClassifier(name, *loaded)
    if takes_tensors:
        return NamedTensorModel(name, download(name, trust, architecture)[0], output)
    return TransformersClassifier(name, trust, output)


def _takes_more_than_text(model_class: Any) -> bool:
    parameters = inspect.signature(model_class.forward).parameters
    return model_class.main_input_name != "input_ids" or "pixel_values" in parameters


def open_export(path: Path, output: str | None, trust: bool) -> Source:
    """Open an ONNX file, with the configuration and the tokenizer of the folder that it is in."""
    if embedder := open_exported_embedder(path, output, trust):
        return embedder
    file = OnnxFile(path, output)
    if (folder := folder_around(path)) is None:
        return file
    config = read_json(folder / CONFIG)
    if is_detector := _architecture(config).endswith(DETECTOR):
        declare_transformers(file, config)
    if is_segmenter := _architecture(config).endswith(SEGMENTER):
        declare_exported_segmenter(file, folder)
    source: Source = file
    if holds(folder, TOKENIZER_FILES) and (names := input_names(file)):
        _require_score_for_each_text(file, config)
        source = ExportedTextClassifier(file, names, folder, trust)
    else:
        configure_export(file, folder, config, trust)
    class_names = _class_names(config)
    if is_detector or is_segmenter or _output_shape(file)[-1:] in ([], [None], [len(class_names)]):
        source.class_names = class_names or source.class_names
    if _architecture(config).endswith("Classification") and _is_bare(file):
        source.declared_parameters = _GIVES_LOGITS
    if task := PROBLEM_TYPES.get(str(config.get("problem_type"))):
        source.declared_task, source.only_regresses = task, task == "regression"
    elif source.takes_text and _gives_class_logits(file, config):
        source.declared_task = "classification"
    return source


def _architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _gives_class_logits(file: OnnxFile, config: Mapping[str, Any]) -> bool:
    """Return whether a file is a sequence classifier of several classes, as Transformers has it."""
    is_classifier = _architecture(config).endswith("ForSequenceClassification")
    has_one_label = len(_class_names(config)) == 1
    return is_classifier and _is_bare(file) and not has_one_label


def _is_bare(file: OnnxFile) -> bool:
    """Return whether no softmax or sigmoid has been added to a file's logits."""
    return logits_behind(file.graph, file.output_name) == file.output_name


def _class_names(config: Mapping[str, Any]) -> tuple[str, ...]:
    if is_timm(config):
        return timm_class_names(config)
    names = config.get("id2label")
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        return ()
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _output_shape(file: OnnxFile) -> list[int | None]:
    """Return the shape that a file declares for its chosen output, without the batch axis."""
    output = next(value for value in file.graph.output if value.name == file.output_name)
    return [axis.dim_value or None for axis in output.type.tensor_type.shape.dim[1:]]


def _require_score_for_each_text(file: OnnxFile, config: Mapping[str, Any]) -> None:
    architecture = _architecture(config)
    if len(_output_shape(file)) > 1:
        raise InputError(
            f"the output {file.output_name} of {file.name} has values for each token, and not a "
            f"score for each class{architecture and f' (it is a {architecture})'}.\n"
            "Export a sequence classifier, or name the output that holds its scores with --output."
        )
