"""Hugging Face models that give an embedding of a picture, a text or a voice."""

import inspect
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepwitness.core.errors import InputError
from deepwitness.models.hugging_face.hub import download, load_part, quiet_transformers
from deepwitness.models.hugging_face.images import ImageClassifier
from deepwitness.models.hugging_face.processors import split_processor
from deepwitness.models.hugging_face.sentence_pooling import has_sentence_steps, sentence_steps
from deepwitness.models.hugging_face.sequences import AudioClassifier, TextModel, fields_for
from deepwitness.models.source import Source

EMBEDDING = "embedding"
"""The name of the task, and of the output that holds the embedding."""
_ENDINGS = "ModelWithProjection", "ForXVector"


def is_embedder(name: str, architecture: str, is_headless: bool) -> bool:
    """Return whether a model's architecture, or its files, show that it gives embeddings."""
    if is_headless or architecture.endswith(_ENDINGS):
        return True
    # Sentence Transformers keeps the architecture's name of the model that it started from.
    return architecture.endswith(("Model", "ForMaskedLM", "ForCausalLM")) and has_sentence_steps(
        name
    )


def open_embedder(name: str, architecture: str, trust: bool, output: str | None) -> Source:
    """Load an embedding model. `output` names one of its outputs, or for texts a pooling."""
    source: Source
    if architecture.endswith("ForXVector"):
        model, extractor = download(name, trust, "AutoModelForAudioXVector", "AutoFeatureExtractor")
        source = AudioClassifier(name, model, extractor, "embeddings")
    else:
        is_part = architecture.endswith(("WithProjection", "EncoderModel"))
        model_class = architecture if is_part else "AutoModel"
        model, _ = download(name, trust, model_class)
        if hasattr(model, "get_image_features") or model.main_input_name == "pixel_values":
            source = PictureEmbedder(name, model, trust, output)
        elif model.main_input_name == "input_ids" and not model.config.is_encoder_decoder:
            source = _text_embedder(name, model, trust, output)
        else:
            raise InputError(
                f"{name} is a {architecture}, which has no head and gives no single embedding.\n"
                "Wrap it in a module that pools its outputs, and give file.py:factory with --task."
            )
    source.declared_task, source.class_names = EMBEDDING, ()
    return source


class _PictureFeatures(nn.Module):
    """Gives a vision model's outputs by name, with the pooled one as `EMBEDDING`."""

    main_input_name = "pixel_values"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.takes_first_token = _is_untrained(getattr(model, "pooler", None))
        if self.takes_first_token:
            model.pooler = None

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        # A model of both pictures and texts, such as CLIP, would ask for a text too.
        encode = getattr(self.model, "get_image_features", self.model)
        outputs = encode(pixel_values=pixel_values)
        if isinstance(outputs, Tensor):
            return {EMBEDDING: outputs}
        pooled = outputs.get("image_embeds", outputs.get("pooler_output"))
        if self.takes_first_token:
            pooled = outputs["last_hidden_state"][:, 0]
        return dict(outputs) if pooled is None else {EMBEDDING: pooled.flatten(1)}


class PictureEmbedder(ImageClassifier):
    def __init__(self, name: str, model: Any, trust: bool, output: str | None) -> None:
        self._architecture, self._trust = type(model).__name__, trust
        self._processor = load_part(name, "AutoImageProcessor", trust)
        features = _PictureFeatures(model)
        processor = split_processor(name, self._processor)
        super().__init__(name, features, processor, output or EMBEDDING)
        if output is None:
            taken = "first token" if features.takes_first_token else "pooled output"
            self.notes.append(f"The embedding is the {taken} of the model's picture encoder.")

    def _saved_in(self, folder: Path) -> Source:
        model: Any = self._module.get_submodule("model.model")
        with quiet_transformers(self.name):
            model.save_pretrained(folder)
            self._processor.save_pretrained(folder)
        return open_embedder(str(folder), self._architecture, self._trust, self.origin.output)


class _TextFeatures(nn.Module):
    """Takes (texts, fields, tokens), where the fields are the tokenizer's, such as `input_ids`."""

    def __init__(self, model: Any, fields: list[str], head: nn.Module) -> None:
        super().__init__()
        self.model, self.fields, self.head = model, fields, head

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        fields = {name: inputs[:, row].long() for row, name in enumerate(self.fields)}
        outputs = self.model(**fields)
        if "text_embeds" in outputs:
            return {EMBEDDING: outputs["text_embeds"]}
        return {EMBEDDING: self.head(outputs["last_hidden_state"])}


def _text_embedder(name: str, model: Any, trust: bool, output: str | None) -> Source:
    tokenizer, steps = load_part(name, "AutoTokenizer", trust), sentence_steps(name, output, trust)
    if "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
        model.pooler = None  # Its neurons have no part in the embedding, so they are not counted.
    fields = fields_for(model, tokenizer)
    features = _TextFeatures(model, fields, steps.head)
    source = TextModel(name, features, tokenizer, fields, steps.texts)
    if not type(model).__name__.endswith("WithProjection"):
        source.notes.append(steps.note)
    return source


def _is_untrained(pooler: Any) -> bool:
    """Return whether a pooler has weights that the model's files lack, which load as zeros."""
    weights = list(pooler.parameters()) if isinstance(pooler, nn.Module) else []
    return bool(weights) and not any(weight.any() for weight in weights)
