"""Loads a file of weights into a module, or explains why the file is not a model by itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from deepwitness.core import limits
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.pytorch.archive import archive_kind
from deepwitness.models.pytorch.torch_file import checkpoint_entries, load_content

__all__ = ["archive_kind", "load_weights", "read_torch_file"]

State = dict[str, Any]


@dataclass(frozen=True)
class _Candidate:
    """A state dict in a checkpoint, with `prefix` stripped from every key."""

    location: str
    """Its path within the checkpoint, which is empty if it is the whole checkpoint."""
    prefix: str
    state: State


def read_torch_file(path: Path, trust: bool) -> Any:
    """Return the module that was pickled whole into a file, alone or in a checkpoint."""
    content = load_content(path, trust)
    modules = {
        location: item
        for location, item in checkpoint_entries(content)
        if isinstance(item, nn.Module)
    }
    if len(modules) == 1:
        return next(iter(modules.values()))
    if modules:
        raise InputError(
            f"{path} holds several modules: {_first_few(list(modules))}.\n"
            "Give file.py:factory as the model, with a factory that loads the one to test."
        )
    if any(_candidates(content)):
        raise InputError(
            f"{path} holds only weights, not the network that they belong to.\n"
            f"Give file.py:factory as the model, with --weights {path}: the factory is a "
            "function or class that builds the module."
        )
    raise InputError(
        f"{path} holds a {type(content).__name__}, with neither a module nor weights.\n"
        "Give file.py:factory as the model, or a file from torch.export.save."
    )


def load_weights(module: nn.Module, path: Path, trust: bool) -> list[str]:
    """Replace every weight of the module, or raise an error. Return notes for the user."""
    candidates = list(_candidates(load_content(path, trust)))
    if not candidates:
        raise InputError(f"{path} holds no weights.\nSave model.state_dict() in it.")
    target = module.state_dict(keep_vars=True)
    fitting = [candidate for candidate in candidates if not _mismatches(target, candidate.state)]
    if not fitting:
        nearest = max(candidates, key=lambda candidate: len(target.keys() & candidate.state.keys()))
        raise InputError(
            f"{path} does not fit {type(module).__name__}: "
            f"{'; '.join(_mismatches(target, nearest.state))}.\n"
            "Check that the factory builds the network that these weights were trained in."
        )
    state = _completed(target, fitting[0].state)
    notes = _notes(path, fitting, target)
    # A module that was built on the meta device has no memory to copy into.
    is_meta = any(isinstance(value, Tensor) and value.is_meta for value in target.values())
    try:
        module.load_state_dict(state, assign=is_meta)
    except Exception as error:  # The module's own hooks may raise anything.
        # PyTorch lists the causes below a heading, each indented by a tab.
        cause = first_line(Exception(str(error).strip().split("\n\t")[-1]))
        raise InputError(
            f"{path} cannot be loaded into {type(module).__name__} ({cause}).\n"
            "Save model.state_dict() again."
        ) from error
    return notes


def _candidates(content: Any) -> Iterator[_Candidate]:
    """Yield every state dict in a checkpoint, as it is and then without each common prefix."""
    for location, item in checkpoint_entries(content):
        state: Mapping[Any, Any] = item.state_dict() if isinstance(item, nn.Module) else item
        if not all(isinstance(key, str) for key in state):
            continue
        if not any(isinstance(value, Tensor) for value in state.values()):
            continue
        prefix = ""
        for segment in next(iter(state)).split(".")[: limits.NESTING]:
            if not all(key.startswith(prefix) for key in state):
                break
            stripped = {key.removeprefix(prefix): value for key, value in state.items()}
            yield _Candidate(location, prefix, stripped)
            prefix += f"{segment}."


def _tied_keys(target: State) -> list[list[str]]:
    """Return the groups of keys that share one tensor."""
    groups: dict[object, list[str]] = {}
    for key, value in target.items():
        if isinstance(value, Tensor):
            address = not is_lazy(value) and value.layout == torch.strided and value.data_ptr()
            identity = (address, value.shape, value.stride()) if address else id(value)
            groups.setdefault(identity, []).append(key)
    return [keys for keys in groups.values() if len(keys) > 1]


def _completed(target: State, state: State) -> State:
    """Add what a valid file may leave out: tied weights, and counters that only training reads."""
    omitted = {key: value for key, value in target.items() if key.endswith("num_batches_tracked")}
    for keys in _tied_keys(target):
        if present := [key for key in keys if key in state]:
            omitted |= dict.fromkeys(keys, state[present[-1]])
    return omitted | state


def _mismatches(target: State, state: State) -> list[str]:
    """Describe each way in which a file's state dict differs from the module's, the `target`."""
    state = _completed(target, state)
    problems = {
        "it lacks": [key for key in target if key not in state],
        "the module has no": [key for key in state if key not in target],
        "shapes differ in": [
            f"{key} ({_shape(state[key])} in the file, {_shape(value)} in the module)"
            for key, value in target.items()
            if key in state and isinstance(value, Tensor) and not is_lazy(value)
            if _shape(state[key]) != _shape(value)
        ],
        "the module ties weights that differ in the file:": [
            " and ".join(keys)
            for keys in _tied_keys(target)
            if keys[0] in state and not all(_equal(state[keys[0]], state[key]) for key in keys)
        ],
    }
    return [f"{problem} {_first_few(names)}" for problem, names in problems.items() if names]


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _equal(first: Any, second: Any) -> bool:
    dense = all(
        isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        for value in (first, second)
    )
    return first is second or (dense and torch.equal(first, second))


def _notes(path: Path, fitting: list[_Candidate], target: State) -> list[str]:
    taken, notes = fitting[0], []
    if others := [repr(other.location) for other in fitting if other.location != taken.location]:
        notes.append(
            f"{path.name} holds several sets of weights that fit: {taken.location!r} was taken, "
            f"not {_first_few(others)}."
        )
    if taken.prefix:
        notes.append(f"The prefix {taken.prefix!r} was stripped from the keys of {path.name}.")
    rounded = {
        f"{value.dtype} to {target[key].dtype}": None
        for key, value in taken.state.items()
        if isinstance(value, Tensor) and isinstance(target[key], Tensor)
        if value.dtype.itemsize > target[key].dtype.itemsize
        or value.is_floating_point() != target[key].is_floating_point()
    }
    if rounded:
        notes.append(f"Weights of {path.name} were converted from {_first_few(list(rounded))}.")
    return notes


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(name[:200] for name in names[:3]) + more
