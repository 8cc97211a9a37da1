"""Hugging Face models of text and of audio, whose inputs differ in length.

deepwitness holds a text as a row of code points and a recording as a row of samples, both padded
with zeros. These classes remove that padding, so the model sees each input as it would see it
alone.
"""

import inspect
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.audio import END_MARK, SHORTEST_UNMARKED, recording
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError
from deepwitness.core.text import decode
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import NO_ARRAYS, ViewError
from deepwitness.models.views.taps import Survey, Visitor

TEXTS_AT_ONCE = 32
"""The most texts in one call of a model."""
CUT_SHORT = "Some texts are longer than the model takes, so its tokenizer truncates them."
NO_LIMIT = 10**9
"""A number of tokens that no text has. A tokenizer without a limit states an even larger one."""
_POSITIONS = "max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len"
"""The names under which a configuration states how many positions the model has."""


class _TextLogits(nn.Module):
    """Takes (texts, fields, tokens), where the fields are the tokenizer's, such as `input_ids`."""

    def __init__(self, model: Any, fields: list[str]) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, inputs: Tensor) -> Any:
        fields = {name: inputs[:, row].long() for row, name in enumerate(self.fields)}
        return self.model(**fields).logits


class _AudioLogits(nn.Module):
    """Takes one waveform, and normalises it if the model's feature extractor does."""

    def __init__(self, model: Any, normalises: bool) -> None:
        super().__init__()
        self.model, self.normalises = model, normalises

    def forward(self, inputs: Tensor) -> Any:
        if self.normalises:
            inputs = (inputs - inputs.mean()) / (inputs.var(correction=0) + 1e-7).sqrt()
        return self.model(inputs).logits


class _SequenceSource(TorchModule):
    kind = "huggingface"
    variable_length = True

    def __init__(self, name: str, logits: _TextLogits | _AudioLogits) -> None:
        super().__init__(logits.eval())
        self.name, self._model = name, logits.model
        self.batch = 1
        labels = self._model.config.id2label
        self.class_names = tuple(label for _, label in sorted(labels.items()))

    def build(self, *_: Any) -> NoReturn:
        raise ViewError("takes inputs of any length")

    def trainable_copy(self, place: torch.device) -> NoReturn:
        raise InputError(f"{self.name} takes inputs of any length, and cannot be trained here.")

    def survey(self, batch: Batch) -> Survey:
        return super().survey(Batch(self._unpadded(batch.inputs)))

    def tap(self, batch: Batch, visit: Visitor, leak: bool) -> Tensor:
        return super().tap(Batch(self._unpadded(batch.inputs)), visit, leak)

    def _unpadded(self, padded: Tensor) -> Tensor:
        """Return what the model takes for a batch that holds one padded input."""
        raise NotImplementedError


class TextClassifier(_SequenceSource):
    takes_text = True

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(
                f"{name} has no tokenizer.\nSave it there: tokenizer.save_pretrained(folder)."
            )
        # Some families need more than the ids: XLNet, for one, marks its last token by its type.
        parameters = inspect.signature(model.forward).parameters
        optional = [field for field in ("attention_mask", "token_type_ids") if field in parameters]
        self._fields = ["input_ids", *(field for field in optional if field in tokenizer("text"))]
        super().__init__(name, _TextLogits(model, self._fields))
        self._tokenizer, self._config = tokenizer, model.config.get_text_config()
        self.only_regresses = model.config.problem_type == "regression"

    def run_named(self, inputs: Array, context: NamedArrays | Context = NO_ARRAYS) -> NamedArrays:
        """Return the logits that each text gets alone. Only texts that need no padding share a
        batch, so the side and the token that a model pads with never matter."""
        tokens = self._tokens(decode(inputs))
        end_token: Any = getattr(self._config, "eos_token_id", None)
        groups = defaultdict(list)
        for row, fields in enumerate(tokens):
            # BART and T5 refuse a batch whose texts hold different numbers of end tokens.
            groups[fields.shape[1], int(np.isin(fields[0], end_token).sum())].append(row)
        # A decoder without a padding token refuses any batch of more than one text.
        size = 1 if getattr(self._config, "pad_token_id", None) is None else TEXTS_AT_ONCE
        outputs = np.zeros((len(inputs), len(self.class_names)))
        for rows in groups.values():
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                fields = np.stack([tokens[row] for row in batch])
                outputs[batch] = self._call(fields, {})[self.output_name]
        return {self.output_name: outputs}

    def _unpadded(self, padded: Tensor) -> Tensor:
        return torch.from_numpy(np.stack(self._tokens(decode(padded.detach().cpu().numpy()))))

    def _tokens(self, texts: list[str]) -> list[Array]:
        """Return the (fields, tokens) of each text, truncated to what the model takes."""
        limit = min(int(self._tokenizer.model_max_length), NO_LIMIT)
        tokens = self._encode(texts, limit + 1)
        longest = max(fields.shape[1] for fields in tokens)
        if min(longest, limit) > min(self._possible_limits, default=NO_LIMIT):
            limit = min(limit, self._model_limit)
        if longest <= limit:
            return tokens
        if CUT_SHORT not in self.notes:
            self.notes.append(CUT_SHORT)
        return self._encode(texts, limit)

    def _encode(self, texts: list[str], limit: int) -> list[Array]:
        encoded = self._tokenizer(texts, truncation=True, max_length=limit)
        # No model runs on zero tokens, which remain when a text's only word is left out.
        return [
            np.array(
                [encoded[name][row] or [name == "attention_mask"] for name in self._fields],
                dtype=np.float32,
            )
            for row in range(len(texts))
        ]

    @cached_property
    def _possible_limits(self) -> list[int]:
        """Return the limits on the number of tokens that the configuration suggests, longest
        first."""
        stated = (getattr(self._config, name, None) for name in _POSITIONS)
        positions = next((number for number in stated if number is not None), -1)
        if positions <= 0:  # XLNet states -1 for no limit, and T5 states nothing.
            return []
        # RoBERTa and its relatives count positions from behind the padding token's id.
        shifted = positions - (getattr(self._config, "pad_token_id", None) or 0) - 1
        return [positions, shifted] if shifted > 0 else [positions]

    @cached_property
    def _model_limit(self) -> int:
        """Return the most tokens on which the model runs, by trying it.

        The configuration does not settle this, since models with relative or rotary positions run
        beyond the number that it states.
        """
        positions = self._possible_limits[0]
        for length in (positions + 1, *self._possible_limits):
            (fields,) = self._encode(["text " * length], length)
            with suppress(IndexError, RuntimeError, ValueError), torch.no_grad():
                _TextLogits(self._model, self._fields)(torch.from_numpy(fields[None]))
                return NO_LIMIT if length > positions else length
        return positions


class AudioClassifier(_SequenceSource):
    def __init__(self, name: str, model: Any, extractor: Any) -> None:
        if type(extractor).__name__ != "Wav2Vec2FeatureExtractor":
            raise InputError(
                f"{name} does not take a plain waveform.\n"
                "Wrap it and its processor in a function of a batch, and give file.py:function."
            )
        super().__init__(name, _AudioLogits(model, extractor.do_normalize))
        self.rate: int = extractor.sampling_rate

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        return super()._call(self._unpadded(torch.from_numpy(inputs)).numpy(), context)

    def _unpadded(self, padded: Tensor) -> Tensor:
        """Return the recording alone. One too short to fill a frame is lengthened with zeros."""
        row = padded.detach().cpu().numpy()[0]
        length = len(recording(row))
        least = int(SHORTEST_UNMARKED * self.rate)
        if END_MARK in row:
            least = _samples_in_a_frame(self._model.config)
        return nn.functional.pad(padded[:, :length], (0, max(least - length, 0)))


def _samples_in_a_frame(config: Any) -> int:
    """Return the receptive field of the model's first convolutions, and of SEW's pooling."""
    samples: int = getattr(config, "squeeze_factor", 1)
    layers = zip(config.conv_kernel, config.conv_stride, strict=True)
    for kernel, stride in reversed(list(layers)):
        samples = (samples - 1) * stride + kernel
    return samples


class SpeechRecogniser(AudioClassifier):
    """A CTC model of speech. Its transcript of a recording serves as the label."""

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        super().__init__(name, model, processor.feature_extractor)
        self._tokenizer, self.class_names = processor.tokenizer, ()

    def transcribe(self, outputs: Tensor) -> tuple[str, Tensor]:
        """Return the greedy transcript of one input's flat outputs, and its CTC loss."""
        frames = outputs.view(-1, self._model.config.vocab_size)
        blank = self._model.config.pad_token_id
        best = frames.argmax(1)
        merged = torch.unique_consecutive(best)
        spoken = merged[merged != blank]
        lengths = torch.tensor([len(frames)]), torch.tensor([len(spoken)])
        loss = nn.functional.ctc_loss(
            frames.log_softmax(1)[:, None], spoken[None], *lengths, blank, "sum"
        )
        return " ".join(self._tokenizer.decode(best.tolist()).split()), loss

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        logits = torch.from_numpy(super()._call(inputs, context)[self.output_name])
        return {self.output_name: np.array([[self.transcribe(logits)[0]]])}
