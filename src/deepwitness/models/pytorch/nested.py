"""Walks nested lists, tuples and dicts, such as a call's arguments. All else is a leaf."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(item: Any) -> list[Any]:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return [leaf for child in item for leaf in leaves(child)]
    return [item]


def tensors_in(item: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """Return the same structure, with `function(leaf)` in place of each leaf."""
    if isinstance(item, dict):
        return {key: map_leaves(function, child) for key, child in item.items()}
    if isinstance(item, list | tuple):
        children = [map_leaves(function, child) for child in item]
        return children if isinstance(item, list) else tuple(children)
    return function(item)
