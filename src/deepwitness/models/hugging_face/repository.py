"""The files of a model's repository, which is a folder or a name on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError, extra, first_line

CONFIG = "config.json"
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json"
_SMALL_FILES = "*.json", "*.txt", "*.model"
"""These hold the configuration, the processor and the tokenizer."""
_DEFAULT_EXPORTS = "model.onnx", "onnx/model.onnx"
_PYTORCH_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>(\w[\w.-]*/?){1,2}))?")
_FILE_NAME = re.compile(
    r".*\.(onnx|tflite|h5|hdf5|keras|pt2?|pth|nnet|rlv|pkl|joblib|py|safetensors|npz)", re.I
)


def split_hub_name(text: str) -> tuple[str, str | None] | None:
    """Return the repository and the file in `owner/name` or `owner/name/file.onnx`.

    Return None for any other text, and for one that looks like a mistyped path.
    """
    found = _HUB_NAME.fullmatch(text)
    if not found or _FILE_NAME.fullmatch(found["repository"]):
        return None
    repository, file = found["repository"], found["file"]
    if Path(repository).parent.exists() or (file and not file.endswith(".onnx")):
        return None
    return repository, file


def is_hub_name(text: str) -> bool:
    return split_hub_name(text) is not None


def is_repository(text: str) -> bool:
    """Return whether a text names a model on the hub, or a folder that is laid out like one."""
    return _has_configuration(Path(text)) or is_hub_name(text)


def folder_around(file: Path) -> Path | None:
    """Return the folder whose configuration belongs to an ONNX file, if there is one."""
    folder = file.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next(filter(_has_configuration, folders), None)


def lasting_location(text: str) -> str:
    """Return a path with its symbolic links resolved, or a name on the hub as it is.

    A file that is a link, as in the hub's cache, is not followed away from its configuration.
    """
    path = Path(text)
    if not path.exists():
        return text
    if path.is_file() and folder_around(path):
        return str(path.parent.resolve() / path.name)
    return str(path.resolve())


def _has_configuration(folder: Path) -> bool:
    return holds(folder, (CONFIG, *PROCESSOR_FILES, *TOKENIZER_FILES))


def holds(folder: Path, files: Sequence[str]) -> bool:
    """Return whether a folder has any of these files."""
    return any((folder / file).is_file() for file in files)


def read_config(name: str) -> dict[str, Any]:
    """Return a repository's `config.json`. It is empty if that is missing or cannot be read."""
    file = Path(name, CONFIG)
    if not Path(name).is_dir():
        hub = _hub(name)
        with suppress(Exception):  # Loading the model will say what is wrong.
            file = Path(hub.hf_hub_download(name, CONFIG))
    return read_json(file)


def read_json(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file. It is empty if the file is missing or holds no object."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(config := json.loads(file.read_bytes()), dict):
            return config
    return {}


def export_to_run(name: str) -> str | None:
    """Return the ONNX file that stands for a repository without PyTorch weights, if it has one."""
    files = list_files(name)
    exports = sorted(file for file in files if file.endswith(".onnx"))
    if not exports or any(map(_PYTORCH_WEIGHTS.fullmatch, files)):
        return None
    if default := next((file for file in _DEFAULT_EXPORTS if file in exports), None):
        return default
    if len(exports) > 1:
        raise InputError(
            f"{name} holds several ONNX files, and none is model.onnx: {', '.join(exports)}.\n"
            f"Name one, as in {name}/{exports[0]}."
        )
    return exports[0]


def list_files(name: str) -> list[str]:
    """Return a repository's files. Of a folder, only those at the top and in `onnx` count."""
    folder = Path(name)
    if not folder.is_dir():
        hub = _hub(name)
        with suppress(Exception):  # Without a connection, an earlier download has to serve.
            return list(hub.list_repo_files(name))
        folder = _download_folder(name)
    files = [*folder.glob("*"), *folder.glob("onnx/*")]
    return [file.relative_to(folder).as_posix() for file in files]


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """Return a folder with a repository's configuration, and with its files that match."""
    if Path(name).is_dir():
        return Path(name)
    hub, folder = _hub(name), _download_folder(name)
    had_bars = not hub.utils.are_progress_bars_disabled()
    hub.utils.disable_progress_bars()
    try:
        hub.snapshot_download(name, allow_patterns=[*_SMALL_FILES, *patterns], local_dir=folder)
    except Exception as error:  # The hub and the network each have their own.
        raise InputError(
            f"{name} is no folder here, and cannot be downloaded from Hugging Face "
            f"({first_line(error)}).\nCheck the name, or the path if it is meant to be a file."
        ) from None
    finally:
        if had_bars:
            hub.utils.enable_progress_bars()
    return folder


def _download_folder(name: str) -> Path:
    """Return a folder for plain copies of files.

    The hub's usual cache holds links, and ONNX Runtime refuses a link to a model's weights.
    """
    return Path(_hub(name).constants.HF_ASSETS_CACHE, "deepwitness", name)


def _hub(name: str) -> Any:
    with extra("huggingface", f"the Hugging Face model {name}"):
        # The package loads its parts lazily, and does not offer these two until they are imported.
        import huggingface_hub.constants
        import huggingface_hub.utils
    return huggingface_hub
