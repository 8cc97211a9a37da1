"""A user's model before it is imported."""

from typing import Any, Protocol

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.builder import Builder, Value


class Source(Protocol):
    """One framework's side of an import. A new kind of model implements this."""

    kind: str
    name: str
    location: str | None
    """Where `replay` can load it again."""
    runtime: str
    """What `run` uses."""
    notes: list[str]

    @property
    def fingerprint(self) -> str: ...

    def fit(self, data_shape: Shape | None) -> Preprocessing:
        """How inputs of this shape reach the model; with None, inputs of its own shape."""

    def build(self, builder: Builder, value: Value) -> Value:
        """Describe what the model does to one input."""

    def run(self, inputs: Array) -> Array:
        """The model's own (inputs, outputs), for a batch in its own layout."""


def unsupported(name: str, operators: dict[str, Any]) -> InputError:
    return InputError(
        f"{name} uses operators that deepwitness does not support: {', '.join(operators)}.\n"
        "docs/models-and-data.md lists those that it does."
    )
