"""Loads what `torch.save` or safetensors wrote, and runs none of it without trust."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from deepwitness.core.errors import InputError, first_line, untrusted
from deepwitness.models.formats.model_file import reading
from deepwitness.models.pytorch.archive import check_archive

_SAVE_WEIGHTS = "Save only the weights, with torch.save(model.state_dict(), FILE)"
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module")
_DEPTH = 3
"""A checkpoint is searched for a model down to this many nested dicts."""
FIRST_SAFE_LOADER = "2.10"
"""Before this version of PyTorch, even `weights_only` loading of a crafted file is unsafe."""


def load_content(path: Path, trust: bool) -> Any:
    """Return the object in a file. Only with `trust` are arbitrary pickles loaded."""
    with reading(path):
        if check_archive(path, "torch", "safetensors") == "safetensors":
            return safetensors.torch.load_file(path)
        if not trust and torch.__version__ < FIRST_SAFE_LOADER:
            raise InputError(
                f"PyTorch {torch.__version__} cannot load {path} safely (CVE-2026-24747).\n"
                f"Install PyTorch {FIRST_SAFE_LOADER} or later, or save the weights as safetensors."
            )
        try:
            return _load(path, weights_only=True)
        except pickle.UnpicklingError as error:
            if not trust:
                culprit = re.search(r"GLOBAL ([\w.]{1,100})", str(error))
                danger = "holds pickled Python objects" + (f" ({culprit[1]})" if culprit else "")
                raise untrusted(path, danger, _SAVE_WEIGHTS) from None
        try:
            return _load(path, weights_only=False)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{path} needs a class that cannot be imported ({first_line(error)}).\n"
                "A pickle holds only the name of a class. Put its module on PYTHONPATH, or save "
                "model.state_dict() and give file.py:factory as the model, with --weights FILE."
            ) from None


def _load(path: Path, weights_only: bool) -> Any:
    with path.open("rb") as file:  # Given a path, PyTorch would go by its suffix.
        return torch.load(file, map_location="cpu", weights_only=weights_only)


def checkpoint_entries(content: Any) -> Iterator[tuple[str, Mapping[Any, Any] | nn.Module]]:
    """Yield a checkpoint's mappings and modules with their paths, the likeliest model first."""
    level, seen = [("", content)], set()
    for _ in range(_DEPTH + 1):
        next_level = []
        for location, item in level:
            if id(item) in seen or not isinstance(item, Mapping | nn.Module):
                continue
            seen.add(id(item))
            yield location, item
            if isinstance(item, Mapping):
                keys = dict.fromkeys([*(key for key in _USUAL_KEYS if key in item), *item])
                next_level += [(f"{location}/{key}".lstrip("/"), item[key]) for key in keys]
        level = next_level
