"""Names and classifies the calls that a module makes, and tracks which submodule makes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

RESHAPES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "detach", "to", "type_as", "float", "double", "cpu"),
    *("unsafe_view", "alias", "to_copy", "ravel", "data"),
}
"""These functions keep the values and their order, so the result's shape describes them fully."""

MOVES = {
    *("getitem", "select", "slice", "narrow", "index_select", "chunk", "split", "split_with_sizes"),
    *("unbind", "flip", "roll", "expand", "repeat", "tile", "repeat_interleave", "movedim"),
    *("swapaxes", "t", "T", "mT", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
"""These functions only pick, repeat or reorder the values of their first argument."""

ESCAPES = {
    *("bool", "float", "int", "index", "item", "tolist", "numpy", "array"),
    *("equal", "allclose", "is_nonzero", "contains"),
}
"""These turn a tensor into Python values, on which the module might branch."""


def bare_name(func: Callable[..., Any]) -> str:
    """Return a function's name without underscores or overload: `add` for `aten.add_.Tensor`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = func.__self__.__name__  # type: ignore[attr-defined]
    return name.split(".")[0].strip("_")


@contextmanager
def submodule_stack(module: nn.Module) -> Iterator[list[str]]:
    """Yield a stack that always has the path of the running submodule on top."""
    stack = [""]

    def leave(*_: Any) -> None:
        stack.pop()

    def entering(path: str) -> Callable[..., None]:
        return lambda *_: stack.append(path)

    hooks = []
    try:
        for path, submodule in module.named_modules():
            if path and not isinstance(submodule, torch.jit.ScriptModule):
                hooks.append(submodule.register_forward_pre_hook(entering(path), prepend=True))
                hooks.append(submodule.register_forward_hook(leave))
        yield stack
    finally:
        for hook in hooks:
            hook.remove()
