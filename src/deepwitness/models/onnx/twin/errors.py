"""The errors for an ONNX model that its twin cannot run."""

from collections.abc import Iterable
from typing import Any

from deepwitness.core.errors import InputError

REMEDY = (
    "Export the model with ONNX's standard operators in that place, or give its PyTorch or Keras "
    "form."
)


class UnsupportedFormError(Exception):
    """An operator has no rule for this use. The message follows its name: "in training mode"."""


class TwinError(InputError):
    """The twin cannot run a model. `finding` completes the sentence "The model ..."."""

    def __init__(self, finding: str) -> None:
        self.finding = finding
        super().__init__(f"the model {finding}.\n{REMEDY}")

    def __reduce__(self) -> tuple[Any, ...]:
        return TwinError, (self.finding,)


def cannot_run(operators: Iterable[str]) -> TwinError:
    names = ", ".join(dict.fromkeys(operators))
    return TwinError(f"uses operators that deepwitness cannot run in PyTorch: {names}")
