"""Choosing the class that runs a Hugging Face model, from the architecture that it names."""

from contextlib import suppress

from deepwitness.models.hugging_face.hub import download, quiet_transformers
from deepwitness.models.hugging_face.images import ImageClassifier
from deepwitness.models.hugging_face.sequences import (
    AudioClassifier,
    SpeechRecogniser,
    TextClassifier,
)
from deepwitness.models.source import Source
from deepwitness.tasks.choice import unsupported_task

_UNSUPPORTED_TASKS = {
    "Segmentation": "segmentation",
    "ForObjectDetection": "detection",
    "ModelWithProjection": "embedding",
    "ForXVector": "embedding",
}
"""The keys are the endings of the architectures' names."""


def open_hugging_face(name: str, trust: bool) -> Source:
    """Load a model. If its configuration cannot be read, `ImageClassifier` reports the cause."""
    architecture = ""
    takes_audio = is_headless = False
    with quiet_transformers(name) as transformers, suppress(Exception):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        architecture = (config.architectures or [""])[0]
        base_models = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
        is_headless = architecture == base_models.get(config.model_type)
        takes_audio = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
    finding = f"{name} is a {architecture}"
    for ending, task in _UNSUPPORTED_TASKS.items():
        if architecture.endswith(ending):
            raise unsupported_task(task, finding)
    if is_headless:
        raise unsupported_task("embedding", f"{finding}, which has no classification head")
    if architecture.endswith("ForCTC"):
        return SpeechRecogniser(name, *download(name, trust, "AutoModelForCTC", "AutoProcessor"))
    if takes_audio and architecture.endswith("Classification"):
        loaded = download(name, trust, "AutoModelForAudioClassification", "AutoFeatureExtractor")
        return AudioClassifier(name, *loaded)
    if architecture.endswith("ForSequenceClassification"):
        loaded = download(name, trust, "AutoModelForSequenceClassification", "AutoTokenizer")
        return TextClassifier(name, *loaded)
    return ImageClassifier(name, trust)
