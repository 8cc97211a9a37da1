"""Recognising the kind of model that the user gives, and opening it as a `Source`.

A `Source` runs the model in its own runtime. A file's kind is decided by its content, and then by
its suffix.
"""

import hashlib
import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepwitness.core import user_code
from deepwitness.core.errors import InputError, extra, first_line, untrusted
from deepwitness.core.precision import full_precision
from deepwitness.core.urls import is_url
from deepwitness.models.callables import FunctionSource
from deepwitness.models.estimators.estimator import Estimator
from deepwitness.models.formats.nnet import read_nnet
from deepwitness.models.formats.rlv import read_rlv
from deepwitness.models.hugging_face.choice import open_export, open_hugging_face
from deepwitness.models.hugging_face.configured import configure_module
from deepwitness.models.hugging_face.repository import is_repository, lasting_location
from deepwitness.models.keras.loaded_model import is_keras, keras_file_source, keras_source
from deepwitness.models.keras.reader import NeedsKerasError, read_keras
from deepwitness.models.pytorch import program, script
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.pytorch.weights import archive_kind, load_weights, read_torch_file
from deepwitness.models.source import Source
from deepwitness.models.source_traits import Origin
from deepwitness.models.tflite.file import TfliteFile
from deepwitness.models.tflite.reader import IDENTIFIER as TFLITE_IDENTIFIER

_SUFFIXES = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "keras"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "pickle"),
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors"), "torch"),
    ".pt2": "program",
    ".nnet": "nnet",
    ".rlv": "rlv",
    ".tflite": "tflite",
}
_READERS = {"keras": read_keras, "nnet": read_nnet, "rlv": read_rlv}
"""The kinds of file that deepwitness reads without their own runtime."""


@full_precision()  # A pickle, or a model from a hub, may import code that turns TF32 on.
def open_source(
    model: Any,
    weights: str | os.PathLike[str] | None = None,
    output: str | None = None,
    trust: bool = False,
) -> Source:
    """Open a path, a URL, a Hugging Face name, `file.py:factory`, or a Python object.

    `weights` are loaded into the model that a factory makes. `output` picks one of several outputs.
    Without `trust`, the only code that runs is what `model` itself names.
    """
    if isinstance(model, Source):
        return model
    # `ServedModel` also refuses a URL with a mistyped scheme, without quoting any secret in it.
    mistyped = isinstance(model, str) and "/v2/models/" in model and not Path(model).exists()
    if (is_url(model) or mistyped) and weights is None:
        # Only runs on a served model pay for the import of urllib3.
        from deepwitness.models.served.model import ServedModel

        return ServedModel(model, output)
    argument = model
    location = None
    if isinstance(model, str | os.PathLike):
        text = os.fspath(model)
        if user_code.is_reference(text) and not Path(text).exists():
            location, model = user_code.absolute(text), user_code.load_reference(text)
        elif weights is None:
            source = _open_path(text, output, trust)
            source.origin = Origin(lasting_location(text), None, output)
            return source
    elif callable(model):
        model = user_code.made_by(model, getattr(model, "__name__", "the factory"))
    notes = []
    if weights is not None:
        if model is argument:  # No factory was called.
            raise InputError(
                "--weights goes with a factory, which makes the model that they are loaded into.\n"
                "Give file.py:factory or a function as the model, or leave --weights out."
            )
        notes = _load_weights(model, Path(weights), trust)
    source = _open_object(model, output)
    source.notes += notes
    weights_path = None if weights is None else str(Path(weights).resolve())
    source.origin = Origin(location, weights_path, output)
    return source


def _open_object(model: Any, output: str | None) -> Source:
    if is_keras(model):
        return keras_source(model, output)
    if isinstance(model, torch.export.ExportedProgram):
        return TorchModule.of(program.from_exported(model), "pytorch", "ExportedProgram", output)
    if isinstance(model, torch.jit.ScriptModule):
        return TorchModule.of(script.from_script(model), "pytorch", model.original_name, output)
    if isinstance(model, nn.Module):
        source = TorchModule(model, output)
        configure_module(source, getattr(model, "_orig_mod", model))
        return source
    if hasattr(model, "predict"):
        return Estimator(model)
    if callable(model):
        return FunctionSource(model, output)
    raise InputError(
        f"the model is a {type(model).__name__}.\n"
        "Give a model file, a PyTorch or Keras model, an estimator, or a function of a batch."
    )


def _open_path(text: str, output: str | None, trust: bool) -> Source:
    path = Path(text)
    if is_repository(text):
        return open_hugging_face(text, trust, output)
    if not path.exists():
        raise InputError(f"{path} does not exist.\nCheck the path of the model.")
    if path.suffix == ".py":
        raise InputError(
            f"{path} is code, and not a model.\nName what makes the model in it: {path}:factory."
        )
    if (path / "saved_model.pb").exists() or path.suffix == ".pb":
        raise InputError(
            f"{path} is a TensorFlow model.\nSave it from Keras as .keras, or convert it to TFLite."
        )
    try:
        source = _open_file(path, _file_kind(path), output, trust)
        if source.kind != "onnx":
            source.name = text
            with path.open("rb") as file:
                source.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
        return source
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nGive a model file.") from None


def _open_file(path: Path, kind: str, output: str | None, trust: bool) -> Source:
    if kind == "onnx":
        return open_export(path, output, trust)
    if kind == "tflite":
        return TfliteFile(path, output)
    if kind in ("program", "script"):
        read = program.read_program if kind == "program" else script.read_script
        return TorchModule.of(read(path, trust), "pytorch", str(path), output)
    if kind not in _READERS:
        model = _unpickle(path, trust) if kind == "pickle" else read_torch_file(path, trust)
        return _open_object(model, output)
    try:
        source = TorchModule.of(_READERS[kind](path), kind, str(path), output)
    except NeedsKerasError:
        if not trust:
            raise
        return keras_file_source(path, output)
    source.runtime = "deepwitness's own reading of the file"
    source.notes.append("No other runtime checks how deepwitness reads this file.")
    return source


def _file_kind(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(8)
    if head == b"\x89HDF\r\n\x1a\n":
        return "keras"
    if head[4:] == TFLITE_IDENTIFIER:
        return "tflite"
    if kind := archive_kind(path):
        return kind
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # Its reader reports any damage.
        if "config.json" in archive.namelist():
            return "keras"
    # A pickle starts with the opcode PROTO and the number of its protocol.
    pickled = head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")
    return "pickle" if pickled else _SUFFIXES.get(path.suffix.lower(), "onnx")


def _unpickle(path: Path, trust: bool) -> Any:
    if not trust:
        raise untrusted(path, "is a pickle", "Load it in your own file.py:factory")
    with extra("sklearn", f"loading {path}"):
        try:
            import joblib
        except ModuleNotFoundError:
            joblib = None
        try:
            return joblib.load(path) if joblib else pickle.loads(path.read_bytes())
        except Exception as error:  # A pickle may raise anything.
            if isinstance(error, ModuleNotFoundError) and error.name in ("joblib", "sklearn"):
                raise
            raise InputError(
                f"{path} cannot be unpickled ({first_line(error)}).\n"
                "Load it in your own file.py:factory, where its classes can be imported."
            ) from None


def _load_weights(model: Any, path: Path, trust: bool) -> list[str]:
    """Load a file of weights into a model, and return notes for the report."""
    if isinstance(model, nn.Module) and not is_keras(model):
        return load_weights(model, path, trust)
    if not is_keras(model):
        raise InputError(
            f"--weights needs a PyTorch or Keras model, and not a {type(model).__name__}.\n"
            "Load the weights in the factory."
        )
    try:
        model.load_weights(path)
    except Exception as error:  # Keras and HDF5 have errors of many kinds.
        raise InputError(
            f"Keras cannot load the weights in {path} ({first_line(error)}).\n"
            "Check that the factory builds the model that they were saved from."
        ) from None
    return []
