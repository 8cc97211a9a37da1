"""Parses the JSON in which Keras describes a model."""

import json
from dataclasses import dataclass
from typing import Any

from deepwitness.core import limits

CallKey = tuple[str, int]
"""A layer's name and the index of one of its calls. A shared layer is called several times."""


@dataclass(frozen=True)
class TensorReference:
    """Names a tensor by its layer, the index of the call, and the index of the output."""

    layer: str
    call: int
    output: int

    @property
    def key(self) -> CallKey:
        return self.layer, self.call


def parse_config(name: object, text: str | bytes) -> Any:
    """Parse the JSON, with Keras's wrappers undone. `name` names the file in an error."""
    try:
        return json.loads(text, object_hook=_untag)
    except RecursionError:
        # This raises the usual error for a file that is nested too deeply.
        limits.check_nesting(f"the configuration in {name}", limits.NESTING + 1)
        raise


def _untag(value: dict[str, Any]) -> Any:
    """Turn a JSON object in which Keras wraps a tensor, tuple, array or slice into that value."""
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return TensorReference(*history)
        case (
            {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": content}}
            | {"class_name": "__tuple__", "config": list(content)}
            | {"class_name": "__tuple__" | "TensorShape", "items": content}
            | {"type": "ndarray", "value": content}
            | {"class_name": "__slice__", "config": content}
        ):
            return content
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
        case {"class_name": "__ellipsis__"}:
            return ...
    return value
