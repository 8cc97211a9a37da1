"""What Sentence Transformers does around a text encoder: pooling, dense layers and normalising.

A repository lists those steps in `modules.json`, and has a folder with the settings of each.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from deepwitness.core.errors import InputError, first_line, unknown_name, untrusted
from deepwitness.models.hugging_face.repository import fetch, list_files, read_json
from deepwitness.models.hugging_face.tokens import NO_LIMIT, TextSettings

MODULES = "modules.json"
_WRAP_IT = "Wrap the model in a function from a list of texts to embeddings, and give file.py:NAME."


def _weighted_mean(tokens: Tensor) -> Tensor:
    positions = torch.arange(1, tokens.shape[1] + 1).to(tokens)
    return (tokens * positions[:, None]).sum(1) / positions.sum()


POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.amax(1),
    "mean": lambda tokens: tokens.mean(1),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(1) / tokens.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[:, -1],
}
"""Each takes values of shape (texts, tokens, width), without any padding."""
_SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
"""Older configurations turn each of the `POOLINGS` on by `pooling_mode_` and one of these."""
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class _Pooling(nn.Module):
    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        self.modes = modes

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([POOLINGS[mode](tokens) for mode in self.modes], dim=1)


class _UnitLength(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings, dim=1)


@dataclass(frozen=True, kw_only=True)
class SentenceSteps:
    head: nn.Module
    """Turns the values of the tokens, shape (texts, tokens, width), into an embedding per text."""
    note: str
    texts: TextSettings = field(default_factory=TextSettings)


def has_sentence_steps(name: str) -> bool:
    """Return whether a folder, or a name on the hub, is a model of Sentence Transformers."""
    return MODULES in list_files(name)


def sentence_steps(name: str, output: str | None, trust: bool) -> SentenceSteps:
    """Return a repository's steps. `output` may name another pooling than its own.

    A repository that lists no steps gets the mean, as it does in Sentence Transformers.
    """
    if output not in (None, *POOLINGS):
        raise unknown_name(f"pooling of {name}", str(output), POOLINGS)
    if not has_sentence_steps(name):
        note = f"The embedding is the {output or 'mean'} pooling of the tokens."
        if output is None:
            note += " The model names no pooling; --output cls takes the first token instead."
        return SentenceSteps(head=_Pooling([output or "mean"]), note=note)
    weights = ["model.safetensors", "pytorch_model.bin"] if trust else ["model.safetensors"]
    folder = fetch(name, [f"*_Dense*/{file}" for file in weights])
    _, (_, pooling_folder), *later = _listed_steps(name, folder)
    pooling = read_json(pooling_folder / "config.json")
    modes = [output] if output else _modes(name, pooling)
    layers = [_UnitLength() if kind == "Normalize" else _dense(path, trust) for kind, path in later]
    texts = text_settings(folder)
    if texts.prompt and not pooling.get("include_prompt", True):
        raise InputError(f"{name} leaves its prompt out of the pooling.\n{_WRAP_IT}")
    steps = [f"{' and '.join(modes)} pooling", *(kind for kind, _ in later)]
    return SentenceSteps(
        head=nn.Sequential(_Pooling(modes), *layers),
        note=f"The tokens become one embedding by the steps in {MODULES}: {', '.join(steps)}.",
        texts=texts,
    )


def text_settings(folder: Path) -> TextSettings:
    """Return what Sentence Transformers does to a text before its tokenizer gets it."""
    encoder = read_json(folder / "sentence_bert_config.json")
    general = read_json(folder / "config_sentence_transformers.json")
    return TextSettings(
        most_tokens=encoder.get("max_seq_length") or NO_LIMIT,
        prompt=(general.get("prompts") or {}).get(general.get("default_prompt_name")) or "",
        lower_case=bool(encoder.get("do_lower_case")),
    )


def _listed_steps(name: str, folder: Path) -> list[tuple[str, Path]]:
    """Return the class and the folder of each step, or refuse steps that are not followed here."""
    try:
        listed = json.loads((folder / MODULES).read_bytes())
        steps = [(step["type"].rpartition(".")[2], folder / step["path"]) for step in listed]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"the {MODULES} of {name} cannot be read ({first_line(error)}).\nSave the model again."
        ) from None
    kinds = [kind for kind, _ in steps]
    is_usual = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_usual or steps[0][1] != folder:
        raise InputError(
            f"{name} has the steps {', '.join(kinds)}, and deepwitness follows only a Transformer "
            f"in the top folder with Pooling, Dense and Normalize.\n{_WRAP_IT}"
        )
    return steps


def _modes(name: str, config: Mapping[str, Any]) -> list[str]:
    switches = zip(POOLINGS, _SWITCHES, strict=True)
    switched_on = [mode for mode, switch in switches if config.get(f"pooling_mode_{switch}")]
    stated = config.get("pooling_mode") or switched_on
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not modes or not set(modes) <= set(POOLINGS):
        raise InputError(
            f"the pooling of {name} is missing or unknown.\n"
            f"Name it with --output, as one of {', '.join(POOLINGS)}."
        )
    return modes


def _dense(folder: Path, trust: bool) -> nn.Module:
    config, file = read_json(folder / "config.json"), folder / "model.safetensors"
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise InputError(f"{folder} is a kind of dense layer that is not known here.\n{_WRAP_IT}")
    pickled = folder / "pytorch_model.bin"
    if pickled.is_file() and not file.is_file() and not trust:
        raise untrusted(str(folder), "has only pickled weights", "Save them as safetensors")
    try:
        weights = load_file(file) if file.is_file() else torch.load(pickled, weights_only=True)
        linear = nn.Linear(config["in_features"], config["out_features"], "linear.bias" in weights)
        linear.load_state_dict({key.removeprefix("linear."): weights[key] for key in weights})
    except Exception as error:  # safetensors and PyTorch each have errors of their own.
        raise InputError(
            f"the dense layer in {folder} cannot be loaded ({first_line(error)}).\n"
            "Save it as model.safetensors, or pass --trust if it has only pickled weights."
        ) from None
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
