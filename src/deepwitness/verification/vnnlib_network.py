"""Reads the version and the network of VNN-LIB 2.0, and finds the elements of its tensors."""

import re

from deepwitness.core import limits
from deepwitness.models.declared_network import REAL, DeclaredNetwork, DeclaredTensor, starts
from deepwitness.verification.vnnlib_syntax import Bracket

ELEMENT_TYPES = REAL, "float32", "float64"
_NAME = r"[A-Za-z]\w*"
_INDICES = r"\s*\[\s*((?:\d{1,9}\s*(?:,\s*\d{1,9}\s*)*)?)\]"
_ELEMENT = re.compile(rf"({_NAME})(?:{_INDICES})?", re.ASCII)
_DECLARATION = re.compile(rf'({_NAME}) ({_NAME}){_INDICES}(?: "([^"]*)")?', re.ASCII)
_ONE_NETWORK = "deepwitness verifies one network at a time. Export both as one ONNX file."


def check_version(bracket: Bracket) -> None:
    version = "".join(item for item in bracket.items[1:] if isinstance(item, str)).strip("<>")
    if not re.fullmatch(r"[12]\.\d+", version):
        raise bracket.error(
            f"this is VNN-LIB {version[:40] or 'of no version'}", "Give a file in 1.0 or 2.0."
        )


class NetworkVariables:
    """The tensors of a `declare-network`, whose elements stand for the flat `X_i` and `Y_j`."""

    def __init__(self, bracket: Bracket, earlier: "NetworkVariables | None") -> None:
        if earlier is not None:
            raise bracket.error("the property declares a second network", _ONE_NETWORK)
        _, (_, *parts) = bracket.call(("declare-network",), 1)
        self.network = DeclaredNetwork([], [])
        for part in map(bracket.inner, parts):
            self._add(part)
        sides = {"X": self.network.inputs, "Y": self.network.outputs}
        for tensors in sides.values():
            if not tensors:
                raise bracket.error("the network needs a declare-input and a declare-output")
            names = [tensor.onnx_name for tensor in tensors]
            if any(names) and (not all(names) or len(set(names)) < len(names)):
                raise bracket.error("if one input or output has an ONNX name, each needs its own")
        self._tensors = {
            tensor.name: (letter, tensor.shape, start)
            for letter, tensors in sides.items()
            for tensor, start in starts(tensors)
        }

    @property
    def element_type(self) -> str:
        return self.network.inputs[0].element_type

    def flat_name(self, word: str, bracket: Bracket) -> str:
        """Return the flat variable that an element, such as `image[0,2]`, stands for."""
        match = _ELEMENT.fullmatch(word)
        if match is None:
            raise bracket.error(f"{word[:40]!r} is no variable, such as X[0,2]")
        if match[1] not in self._tensors:
            raise bracket.error(f"{match[1][:40]} has not been declared")
        (letter, shape, start), indices = self._tensors[match[1]], _integers(match[2])
        pairs = list(zip(indices, shape, strict=False))
        if len(indices) != len(shape) or any(index >= size for index, size in pairs):
            raise bracket.error(f"{word[:40]} is no element of {match[1]}, whose shape is {shape}")
        position = 0
        for index, size in pairs:
            position = position * size + index
        return f"{letter}_{start + position}"

    def _add(self, part: Bracket) -> None:
        if part.head in ("equal-to", "isomorphic-to"):
            raise part.error(f"{part.head} relates two networks", _ONE_NETWORK)
        if part.head == "declare-hidden":
            raise part.error(
                "deepwitness cannot verify a property of hidden nodes",
                "Export the model with that node as an output, and use declare-output.",
            )
        kind, words = part.call(("declare-input", "declare-output"), 1)
        match = _DECLARATION.fullmatch(" ".join(w if isinstance(w, str) else "()" for w in words))
        if match is None or 0 in (shape := _integers(match[3])):
            raise part.error(f"expected a name, a type and a shape, as in ({kind} X float32 [1,5])")
        tensor = DeclaredTensor(match[1], match[2].lower(), shape, match[4])
        limits.check_values(part.path, tensor.size)
        earlier = [*self.network.inputs, *self.network.outputs]
        if any(other.name == tensor.name for other in earlier):
            raise part.error(f"{tensor.name} is declared twice")
        if tensor.element_type not in ELEMENT_TYPES:
            raise part.error(
                f"deepwitness cannot verify tensors of {match[2][:40]}",
                f"Use one of {', '.join(ELEMENT_TYPES)}.",
            )
        if earlier and earlier[0].element_type != tensor.element_type:
            raise part.error(
                f"{tensor.name} and {earlier[0].name} have different element types",
                "Give all inputs and outputs the same one.",
            )
        (self.network.inputs if kind == "declare-input" else self.network.outputs).append(tensor)


def _integers(text: str | None) -> list[int]:
    return [*map(int, text.split(","))] if text else []
