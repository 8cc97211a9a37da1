"""Keras models that Keras itself has loaded, so that it can run them as the original."""

import os
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepwitness.core.errors import InputError, extra, first_line
from deepwitness.models.callables import FunctionSource
from deepwitness.models.formats.stored_network import StoredNetwork
from deepwitness.models.keras.formats import read_saved
from deepwitness.models.keras.reader import read_keras
from deepwitness.models.pytorch.module import TorchModule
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
    try:
        shape = tuple(model.input_shape[1:])
    except (AttributeError, ValueError, TypeError):
        shape = None
    source: Source
    name: str = model.name
    if network := _translated(model):
        judged = replace(network, original=lambda inputs: model.predict_on_batch(inputs.numpy()))
        source = TorchModule.of(judged, "keras", name, output)
    elif isinstance(model, nn.Module):
        source = TorchModule.of(StoredNetwork(_Inference(model), shape), "keras", name, output)
    else:
        source = FunctionSource(model.predict_on_batch, output)
        source.kind, source.name, source.shape = "keras", name, shape
    source.runtime = "Keras"
    return source


class _Inference(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def train(self, mode: bool = True) -> "_Inference":
        """Only record the mode. Keras has no modes, and the user's model is left as it is."""
        self.training = mode
        return self

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs, training=False)


def _translated(model: Any) -> StoredNetwork | None:
    """Save a model and read it with deepwitness's own reader. Return None if that fails."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            file = Path(folder, "model.keras")
            model.save(file)
            return read_keras(file)
        except Exception:  # A model with code of its own may fail to be saved in any way.
            return None
