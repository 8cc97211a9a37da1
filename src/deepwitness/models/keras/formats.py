"""Reads the two formats of a Keras model: one HDF5 file (`.h5`), or a zip archive (`.keras`)."""

import io
import re
import zipfile
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from deepwitness.core import limits
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.models.keras.config import parse_config
from deepwitness.models.keras.errors import damaged
from deepwitness.models.keras.hdf5 import read_hdf5

_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")
_TRAINING_STATE = r"(^|[/\\])_?(optimizer|\w*metrics\w*|loss\w*|seed_generator)($|[/\\])"


@dataclass(frozen=True)
class SavedModel:
    """What a Keras file holds: the model's configuration, its weights and how it was compiled."""

    config: Any
    version: int
    """The major version of the Keras that saved it."""
    arrays: dict[str, Array | None]
    """The weights by their HDF5 path. None stands for one that does not hold numbers."""
    compile_config: str
    weight_lists: dict[str, list[str]] | None = None
    """An `.h5` file lists the paths of each outermost layer's weights in order."""
    backend: str | None = None


def read_saved(path: Path) -> SavedModel:
    """Read a model's configuration and weights. The file's first bytes show its format."""
    readers = {b"\x89HDF": _read_h5, b"PK\x03\x04": _read_zip}
    try:
        with path.open("rb") as file:
            magic = file.read(4)
            content = magic + file.read() if magic in readers else b""
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.\nGive the path of an .h5 or .keras file."
        ) from None
    if magic not in readers:
        problem = "is not a Keras model file" if magic else "is empty"
        raise InputError(f"{path} {problem}.\nGive an .h5 or .keras file from model.save().")
    return readers[magic](path, content)


def _read_h5(path: Path, content: bytes) -> SavedModel:
    contents = read_hdf5(path, content, len(content), "^optimizer_weights$")
    root = contents.attributes.get("model_weights", {}) | contents.attributes[""]
    if "model_config" not in root:
        if _names(root, "layer_names") or any("vars/" in name for name in contents.arrays):
            raise InputError(
                f"{path} holds weights only, without the model's architecture.\n"
                "Rebuild the architecture in Keras, call load_weights and save the whole model "
                "with model.save(); or give file.py:factory as the model, with --weights FILE."
            )
        raise InputError(
            f"{path} is an HDF5 file, but holds no Keras model.\nGive a file from model.save()."
        )
    prefix = "model_weights/"
    weight_lists = {
        group.removeprefix(prefix): [f"{group}/{name}" for name in _names(values, "weight_names")]
        for group, values in contents.attributes.items()
        if group.startswith(prefix)
    }
    arrays = {name: array for name, array in contents.arrays.items() if name.startswith(prefix)}
    config = parse_config(path, root["model_config"])
    version = _version(path, root)
    compile_config = str(root.get("training_config"))
    return SavedModel(config, version, arrays, compile_config, weight_lists, root.get("backend"))


def _names(attributes: dict[str, Any], key: str) -> list[str]:
    """Return a list of names, which Keras splits over `key0`, `key1` and so on if it is long."""
    chunks = takewhile(attributes.__contains__, (f"{key}{index}" for index in count()))
    return [name for chunk in (key, *chunks) for name in attributes.get(chunk, [])]


def _read_zip(path: Path, content: bytes) -> SavedModel:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if missing := [name for name in _MEMBERS if name not in archive.namelist()]:
            raise InputError(
                f"{path} is a zip archive without {' and '.join(missing)}, so not a whole Keras "
                "model.\nSave it again with model.save(), without shards."
            )
        members = [archive.getinfo(name) for name in _MEMBERS]
        limits.check_unpacked(path, sum(member.file_size for member in members), len(content))
        config, metadata, weights = (_unpack(path, archive, member) for member in members)
    version = _version(path, parse_config(path, metadata))
    contents = read_hdf5(path, weights, len(content), _TRAINING_STATE)
    # Some versions write backslashes on Windows, and the underscores of private attributes.
    arrays = {re.sub(r"[/\\]_?", "/", name): array for name, array in contents.arrays.items()}
    model = parse_config(path, config)
    return SavedModel(model, version, arrays, str(model.get("compile_config")))


def _unpack(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # Only with these two methods does zipfile stop unpacking at the requested size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise damaged(path, f"{member.filename} is compressed in a way that Keras does not use")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _version(path: Path, metadata: dict[str, Any]) -> int:
    """Return the major version. It is never guessed, since Keras 3 changed some functions."""
    version = str(metadata.get("keras_version", "of an unstated version"))
    if not version.startswith(("2.", "3.")):
        raise InputError(
            f"{path} was saved by Keras {version}, and deepwitness reads Keras 2 and 3.\n"
            "Load it there and save it again, or export it to ONNX."
        )
    return int(version[0])
