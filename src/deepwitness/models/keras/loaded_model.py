"""Keras models that Keras itself has loaded, so that it can run them as the original."""

import os
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from deepwitness.core.errors import InputError, extra, first_line
from deepwitness.models.callables import FunctionSource
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.inputs import ModelInput
from deepwitness.models.keras.formats import read_saved
from deepwitness.models.keras.inputs import keras_input
from deepwitness.models.keras.reader import read_keras
from deepwitness.models.outputs import as_array
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.pytorch.nested import leaves, map_leaves
from deepwitness.models.source import Source


def is_keras(model: Any) -> bool:
    """Return whether an object is a Keras model, without importing Keras."""
    return any(
        base.__name__ == "Model" and base.__module__.split(".")[0] in ("keras", "tf_keras")
        for base in type(model).__mro__
    )


def keras_file_source(path: Path, output: str | None) -> Source:
    """Load a file with Keras, which runs whatever code the file holds."""
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "torch")
    with extra("keras", f"loading {path} with --trust"):
        import keras
    saved = read_saved(path)
    changed = saved.version == 2 and not keras.__version__.startswith("2.")
    if changed and "'hard_sigmoid'" in repr(saved.config):
        raise InputError(
            f"{path} was saved by Keras 2 and uses hard_sigmoid, whose slope Keras 3 has changed, "
            "so it would compute something else here.\nExport it to ONNX from Keras 2, or build it "
            "with the old function, clip(0.2 * x + 0.5, 0, 1), and give file.py:factory."
        )
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=False)
    except Exception as error:  # The file's own code may raise anything.
        raise InputError(
            f"Keras cannot load {path} ({first_line(error)}).\n"
            "Load it in a function of your own, with its custom objects, and give file.py:factory."
        ) from None
    return keras_source(model, output)


def keras_source(model: Any, output: str | None) -> Source:
    """Wrap a Keras model so that as much of it as possible can be seen.

    The best case is deepwitness's own translation to PyTorch. The next is a model whose backend is
    PyTorch, and the last is a black box.
    """
    inputs = _declared_inputs(model)
    shape = inputs[0].shape if len(inputs) == 1 else None
    source: Source
    name: str = model.name
    if network := _translated(model):
        with_original = replace(network, original=partial(_predict, model))
        source = TorchModule.of(with_original, "keras", name, output)
    elif isinstance(model, nn.Module):
        network = StoredNetwork(_Inference(model), shape, inputs=inputs)
        source = TorchModule.of(network, "keras", name, output)
    else:
        source = _KerasBlackBox(partial(_predict, model), output)
        source.kind, source.name, source.shape, source.inputs = "keras", name, shape, inputs
    source.runtime = "Keras"
    return source


def _declared_inputs(model: Any) -> tuple[ModelInput, ...]:
    """Return a model's inputs in Keras's order. A subclassed model declares none."""
    try:
        tensors = list(model.inputs)
    except (AttributeError, ValueError, TypeError):
        return ()
    names = _input_keys(model) or [tensor.name.split(":")[0] for tensor in tensors]
    return tuple(
        keras_input(name, tensor.dtype, tuple(tensor.shape)[1:])
        for name, tensor in zip(names, tensors, strict=True)
    )


def _input_keys(model: Any) -> list[str]:
    """Return the keys, in Keras's order, of a model that takes its inputs as a dict."""
    structure = getattr(model, "input", None)
    return sorted(structure) if isinstance(structure, dict) else []


def _structured(model: Any, inputs: Any) -> Any:
    """Return a tensor, or a list of them, in the structure that the model was built with."""
    keys = _input_keys(model)
    return dict(zip(keys, leaves(inputs), strict=True)) if keys else inputs


def _predict(model: Any, inputs: Any) -> Any:
    return _named(model, model.predict_on_batch(_structured(model, map_leaves(as_array, inputs))))


def _named(model: Any, outputs: Any) -> Any:
    """Give a list of outputs the names of their layers, as deepwitness's own reader does."""
    names = getattr(model, "output_names", None) or ()
    if isinstance(outputs, list | tuple) and len(outputs) == len(set(names)) > 1:
        return dict(zip(names, outputs, strict=True))
    return outputs


class _KerasBlackBox(FunctionSource):
    def _apply(self, tensors: Mapping[Any, Any]) -> Any:
        if len(tensors) == 1:
            return self._function(*tensors.values())
        return self._function([tensors[name] for name in self.input_names])


class _Inference(nn.Module):
    """Calls a Keras model whose backend is PyTorch with `training=False`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def train(self, mode: bool = True) -> "_Inference":
        """Only record the mode. Keras has no modes, and the user's model is left as it is."""
        self.training = mode
        return self

    def forward(self, inputs: Any) -> Any:
        return _named(self.model, self.model(_structured(self.model, inputs), training=False))


def _translated(model: Any) -> StoredNetwork | None:
    """Save a model and read it with deepwitness's own reader. Return None if that fails."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            file = Path(folder, "model.keras")
            model.save(file)
            return read_keras(file)
        except Exception:  # A model with code of its own may fail to be saved in any way.
            return None
