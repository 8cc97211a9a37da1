"""An embedding model that was exported to ONNX, and has its Hugging Face configuration beside it.

The export of a text encoder usually ends with a vector for each token, and is pooled here. A
*field* is one of the rows that a tokenizer makes of a text, such as the ids.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.batch import Batch
from deepwitness.models.hugging_face.configured import configure_export
from deepwitness.models.hugging_face.embedders import EMBEDDING
from deepwitness.models.hugging_face.exported_texts import ExportedTextClassifier, input_names
from deepwitness.models.hugging_face.repository import (
    CONFIG,
    TOKENIZER_FILES,
    folder_around,
    holds,
    read_json,
)
from deepwitness.models.hugging_face.sentence_pooling import (
    MODULES,
    POOLINGS,
    SentenceSteps,
    sentence_steps,
    text_settings,
)
from deepwitness.models.onnx.file import OnnxFile
from deepwitness.models.source import Source
from deepwitness.models.views.taps import Survey, Visitor

_POOLED_PICTURES = "image_embeds", "pooler_output"
_POOLED_TEXTS = "sentence_embedding", "text_embeds"
_TOKENS = "token_embeddings", "last_hidden_state"
"""These are the names that Transformers and Optimum give to the outputs, the best first."""


def open_exported_embedder(path: Path, output: str | None, trust: bool) -> Source | None:
    """Open an ONNX file if its configuration and its outputs show that it gives embeddings."""
    folder = folder_around(path)
    config = {} if folder is None else read_json(folder / CONFIG)
    if folder is None or not (_has_no_head(config) or holds(folder, [MODULES])):
        return None
    pooling = output if output in POOLINGS else None
    file = OnnxFile(path, None if pooling else output)
    names = input_names(file) if holds(folder, TOKENIZER_FILES) else None
    usual = _POOLED_PICTURES if names is None else _TOKENS if pooling else _POOLED_TEXTS + _TOKENS
    outputs = [value.name for value in file.graph.output]
    offered = [file.output_name] if output and not pooling else outputs
    chosen = next((name for name in usual if name in offered), None)
    if chosen is None or (output is None and "logits" in outputs):
        return None
    if pooling or output is None:
        file = file if outputs == [chosen] else OnnxFile(path, chosen)
    source: Source = file
    if names is None:
        configure_export(file, folder, config, trust)
    elif chosen in _TOKENS:
        steps = sentence_steps(str(folder), pooling, trust)
        source = ExportedTextEncoder(file, names, folder, trust, steps)
    else:
        source = ExportedTextClassifier(file, names, folder, trust, text_settings(folder))
    source.declared_task = EMBEDDING
    return source


def _has_no_head(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures")
    architecture = str(names[0]) if isinstance(names, list) and names else ""
    return architecture.endswith(("Model", "ModelWithProjection"))


class ExportedTextEncoder(ExportedTextClassifier):
    """Runs a file that gives a vector for each token, and pools those."""

    def __init__(
        self, file: OnnxFile, names: dict[str, str], folder: Path, trust: bool, steps: SentenceSteps
    ) -> None:
        super().__init__(file, names, folder, trust, steps.texts)
        self._head = steps.head.requires_grad_(False)
        self.output_name, self.output_step, self.score_step = EMBEDDING, None, None
        self.notes.append(steps.note)

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        tokens = torch.from_numpy(super()._call(inputs, context)[self._file.output_name])
        return {EMBEDDING: self._pooled(tokens, inputs.shape[2]).numpy()}

    def survey(self, batch: Batch) -> Survey:
        survey = super().survey(batch)
        if survey.outputs is not None:
            survey.outputs = self._pooled(survey.outputs, self._one_text(batch).shape[2])
        return survey

    def tap(self, batch: Batch, visit: Visitor, leak: bool) -> Tensor:
        return self._pooled(super().tap(batch, visit, leak), self._one_text(batch).shape[2])

    def _pooled(self, outputs: Tensor, length: int) -> Tensor:
        """Return the embeddings of texts of this many tokens, from the file's outputs for them."""
        before, after = self._padding(length)
        tokens = outputs.reshape(len(outputs), before + length + after, -1).float()
        pooled: Tensor = self._head(tokens[:, before : before + length].cpu())
        return pooled.to(outputs.device)
