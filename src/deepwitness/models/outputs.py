"""Choosing the output that holds the scores, for a model that returns several."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, unknown_name

USUAL_NAMES = ("logits", "scores", "predictions", "probabilities", "probs", "output", "out")
ONLY_OUTPUT = "output"
"""The name of an output that a model returns by itself, and so without a name."""
Loaded = TypeVar("Loaded")


class OnlyOutputError(InputError):
    """A model has a single output, and `--output` names another."""


def unknown_output(model: str, wanted: str, names: Sequence[str]) -> InputError:
    error = unknown_name(f"output of {model}", wanted, names)
    return OnlyOutputError(*error.args) if len(names) == 1 else error


def with_output_or_only(load: Callable[[str | None], Loaded], output: str | None) -> Loaded:
    """Load a model to compare with, using the tested model's `--output` or else its only output.

    An export often keeps just the scores, and gives them a name of its own.
    """
    try:
        return load(output)
    except OnlyOutputError:
        return load(None)


def named_outputs(result: Any, path: str = "") -> dict[str, Any]:
    """Return the arrays and tensors in nested containers, each by its path, such as `0.logits`."""
    if hasattr(result, "shape"):
        return {path or ONLY_OUTPUT: result}
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    elif isinstance(result, list | tuple):
        result = dict(enumerate(result))
    members = result.items() if isinstance(result, Mapping) else ()
    return {
        name: output
        for key, member in members
        for name, output in named_outputs(member, f"{path}.{key}" if path else str(key)).items()
    }


def with_rows(outputs: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Return the outputs that have a row for each of `count` inputs.

    The answer to a single input needs no batch axis, and gets one here.
    """
    return {
        name: values if values.shape[:1] == (count,) else values[None]
        for name, values in outputs.items()
        if count == 1 or values.shape[:1] == (count,)
    }


def choose_output(model: str, outputs: dict[str, Any], wanted: str | None) -> tuple[str, list[str]]:
    """Return the name of the wanted or the likeliest output, and a note if there was a choice."""
    names = list(outputs)
    if not names:
        raise InputError(f"{model} returns no tensor or array.\nMake it return its scores.")
    if wanted is not None:
        if wanted not in names and wanted.isdecimal() and int(wanted) < len(names):
            wanted = names[int(wanted)]
        if wanted not in names:
            raise unknown_output(model, wanted, names)
        return wanted, []
    flat = [name for name in names if len(outputs[name].shape) in (1, 2)] or names
    # Features that a further layer turns into another output are not the scores.
    final = [name for name in flat if not any(_feeds(outputs[name], outputs[to]) for to in flat)]
    chosen = next((name for name in USUAL_NAMES if name in names), (final or flat)[0])
    if len(names) == 1:
        return chosen, []
    listed = ", ".join(
        f"{name} ({shape_text(tuple(outputs[name].shape[1:]))})" for name in names[:8]
    )
    return chosen, [f"Of the model's outputs {listed}, {chosen} is taken; --output picks another."]


class OutputChoice:
    """Picks one of a model's outputs on its first call, and the same one from then on."""

    def __init__(self, wanted: str | None) -> None:
        self.wanted = wanted
        self.name: str | None = None
        self._label: str | None = None
        """The name of the output that holds the label, if its scores were picked instead."""

    @property
    def stands_for_label(self) -> bool:
        """Return whether scores were picked in place of a label, so the model is a classifier."""
        return self._label is not None

    def pick(self, model: str, outputs: dict[str, Any], keep_label: bool) -> tuple[str, list[str]]:
        """Return the output's name, and on the first call a note if there was a choice.

        If that output is the argmax of another, the other is picked, unless `keep_label` is set.
        """
        name, notes = choose_output(model, outputs, self.name or self.wanted)
        if self.name is None and self.wanted is None and not keep_label:
            scores = next((key for key in outputs if _is_argmax(outputs[name], outputs[key])), None)
            if scores is not None:
                self._label, name = name, scores
                notes = [scores_note(scores, self._label)]
        is_first = self.name is None
        self.name = name
        return name, notes if is_first else []

    def check(self, model: str, outputs: dict[str, Any]) -> None:
        """Refuse to go on with scores that stand in for a label, once the two have disagreed."""
        if self._label is None or self.name is None:
            return
        if not _is_argmax(outputs[self._label], outputs[self.name]):
            raise InputError(
                f"the label that {model} returns is not always that of its highest score.\n"
                f"Pass --output {self._label} to test the label, or --output {self.name} to test "
                "the scores."
            )


def scores_note(scores: str, label: str) -> str:
    return (
        f"The model's output {label} is the label of the highest score in its output {scores}, so "
        "those scores are taken; --output picks another."
    )


def _is_argmax(label: Any, scores: Any) -> bool:
    """Return whether `label` holds the index of a highest score for each row of `scores`."""
    if len(scores.shape) != 2 or scores.shape[1] < 2 or math.prod(label.shape) != len(scores):
        return False
    indices, values = as_array(label).ravel(), as_array(scores)
    if indices.dtype.kind not in "iu" or values.dtype.kind != "f":
        return False
    if indices.min() < 0 or indices.max() >= values.shape[1]:
        return False
    return not (values[np.arange(len(values)), indices] < values.max(1)).any()


def as_array(output: Any) -> Array:
    """Return an output of any framework on the host, in a type that NumPy has."""
    if not isinstance(output, Tensor):
        return np.asarray(output)
    host = output.detach().cpu()
    return (host.float() if host.dtype == torch.bfloat16 else host).numpy()


def _feeds(first: Any, second: Any) -> bool:
    """Return whether autograd shows that the matrix `second` was computed from `first`."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.grad_fn is None:
        return False
    if first.shape == second.shape or second.dim() != 2:
        return False
    waiting, ancestors = [second.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in ancestors:
            ancestors.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return first.grad_fn in ancestors
