"""Reads a Keras file as a PyTorch module, without Keras and without running code from the file."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.keras.errors import NeedsKerasError, UnsupportedError, damaged, needs_keras
from deepwitness.models.keras.formats import SavedModel, read_saved
from deepwitness.models.keras.inputs import keras_input
from deepwitness.models.keras.layer import Layer
from deepwitness.models.keras.spec import LayerSpec, Translation
from deepwitness.models.keras.translators import translate
from deepwitness.models.keras.weights import load_weights

__all__ = ["NeedsKerasError", "read_keras"]

_H5_NOTE = (
    "An .h5 file names its layers' classes without their modules, so each is read as Keras's "
    "built-in of that name, as keras.saving.load_model reads it. If the model has a custom class "
    "with a built-in's name, give file.py:factory as the model instead."
)
# Matches what precedes a loss's name, which may stand alone, in a dict or in a list.
_LOSS = r"""["']loss["']: (\{[^{}]*|\[[^\[\]]*)?["']"""
_LOSS_NAMES = {
    "classification": r"(sparse_?)?categorical_?(focal_?)?crossentropy",
    "multilabel": r"bce|binary_?(focal_?)?crossentropy",
    "regression": r"ms[el]|ma[ep]|huber|log_?cosh|poisson|mean_?(squared|absolute)",
}
"""The losses of each task. Binary cross-entropy means a plain classifier if there is one output."""


def read_keras(path: Path) -> StoredNetwork:
    """Read an `.h5` or `.keras` file; the content decides which it is.

    The module takes a batch in Keras's layout, or a list of them for several inputs. It returns a
    tensor, or for several outputs a dict by their keys or by the names of the output layers.
    """
    try:
        saved = read_saved(path)
        model, translation = _translate(path, saved)
        load_weights(path, model, saved)
        _dry_run(path, model)
    except InputError:
        raise
    # A damaged configuration can put any value in any place, and so cause any exception.
    except Exception as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else first_line(error)
        raise damaged(path, cause[:300]) from error
    notes = list(translation.notes)
    if len(model.inputs) == 1 and (dtype := model.inputs[0].dtype) != np.float32:
        notes.append(f"Keras takes this model's input as {dtype}, and would drop any fractions.")
    if saved.weight_lists is not None:
        notes.append(_H5_NOTE)
    return StoredNetwork(
        model.eval(),
        model.shape,
        notes=notes,
        task=_task_of(saved.compile_config),
        low_precision=translation.low_precision,
        inputs=model.inputs,
        output_aliases=model.output_aliases,
    )


def _task_of(compile_config: str) -> str | None:
    """Return the task that the losses were made for, unless they are of different kinds."""
    tasks = [
        task
        for task, names in _LOSS_NAMES.items()
        if re.search(f"{_LOSS}({names})", compile_config, re.IGNORECASE)
    ]
    return tasks[0] if len(tasks) == 1 else None


def _translate(path: Path, saved: SavedModel) -> tuple[Layer, Translation]:
    translation = Translation(str(path), saved.version, saved.backend, translate)
    try:
        model = translate(LayerSpec(saved.config, translation))
    except Exception as error:
        # What looks like damage may be the notation of an unsupported layer.
        if isinstance(error, InputError) or not translation.unsupported:
            raise
    if translation.unsupported:
        raise needs_keras(path, translation.unsupported)
    return model, translation


def _dry_run(path: Path, model: Layer) -> None:
    """Check every tensor's shape and size by running an empty batch, which allocates nothing."""
    tensors = []
    for entry in model.inputs or [keras_input("", "float32", model.shape)]:
        shape = entry.shape
        if any(size is not None and (type(size) is not int or size < 1) for size in shape or ()):
            raise ValueError(f"the shape of its input is {shape}")
        if shape is None or None in shape:
            return
        sizes = [size for size in shape if size is not None]
        model.check_size(sizes)
        tensors.append(torch.zeros(0, *sizes, dtype=torch.float32, device="cpu"))
    current_layer, call_count = model.title, 0

    def count_call(layer: Any, inputs: Any) -> None:
        nonlocal current_layer, call_count
        call_count += 1
        limits.check_nodes(f"{path}, unrolled,", call_count)
        current_layer = layer.title

    hooks = [layer.register_forward_pre_hook(count_call) for layer in model.modules()]
    try:
        model(tensors if len(tensors) > 1 else tensors[0])
    except InputError:
        raise
    except UnsupportedError as error:
        raise needs_keras(path, {str(error): current_layer}) from None
    except Exception as error:
        raise damaged(path, f"layer {current_layer!r} cannot run: {first_line(error)}") from error
    for hook in hooks:
        hook.remove()
