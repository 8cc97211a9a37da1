"""Decodes the values in the JSON of a `.pt2` archive."""

from typing import Any

import torch

from deepwitness.core import limits
from deepwitness.models.pytorch.interpreter import Variable

_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_STRIDED = 7
"""The archive's code for the layout of a dense tensor."""
_PLAIN = {"int": int, "float": float, "bool": bool, "string": str}
"""`float` also reads "Infinity" and "NaN", which JSON has no numbers for."""
_UNIONS = ("sym_int", "sym_float", "sym_bool", "optional_tensor")


class NeedsTrustError(Exception):
    """Only PyTorch's own loader can read the file. The message completes "FILE ..."."""


def untag(union: dict[str, Any]) -> tuple[str, Any]:
    """Return the tag and the content of a tagged union, such as {"as_int": 3}."""
    ((tag, content),) = union.items()
    return tag.removeprefix("as_"), content


def dtype_of(code: int) -> torch.dtype:
    if code not in _DTYPES:
        raise NeedsTrustError("has a type of number that only PyTorch's own loader reads")
    return _DTYPES[code]


class ValueDecoder:
    """Decodes arguments and results, and remembers the variables that the graph has defined."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._variables: dict[str, Variable] = {}

    def value(self, argument: dict[str, Any]) -> Any:
        return self._decode(*untag(argument), defining=False, depth=0)

    def define(self, output: dict[str, Any]) -> Any:
        """Return a new variable for a result, a list for several, or None for a constant."""
        return self._decode(*untag(output), defining=True, depth=0)

    def _decode(self, tag: str, content: Any, defining: bool, depth: int) -> Any:
        limits.check_nesting(self._source, depth)
        if tag in ("tensor", "name"):
            return self._variable(content["name"] if tag == "tensor" else content, defining)
        if tag in _UNIONS:
            return self._decode(*untag(content), defining, depth + 1)
        if tag.endswith("s"):  # A plural, such as `tensors` or `ints`, is a list.
            return [self._decode(tag[:-1], item, defining, depth + 1) for item in content]
        return None if defining else _constant(tag, content)

    def _variable(self, name: str, defining: bool) -> Variable:
        if defining and name in self._variables:
            raise ValueError(f"{name!r} is defined twice")
        if not defining and name not in self._variables:
            raise ValueError(f"{name!r} is never defined")
        return self._variables.setdefault(name, Variable())


def _constant(tag: str, content: Any) -> Any:
    if tag in _PLAIN:
        return _PLAIN[tag](content)
    match tag:
        case "none":
            return None
        case "scalar_type":
            return dtype_of(content)
        case "memory_format":
            return _MEMORY_FORMATS[content]
        case "layout" if content == _STRIDED:
            return torch.strided
        case "device":
            return torch.device("cpu")  # A run puts the input's device in its place.
        case "complex":
            return complex(float(content["real"]), float(content["imag"]))
    raise NeedsTrustError(f"has an argument of the kind {tag[:40]!r}")
