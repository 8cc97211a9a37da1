"""The errors for an ONNX model that cannot run as a *twin*, which is its copy in PyTorch."""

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
    """The twin cannot stand for a model. `finding` completes the sentence "The model ..."."""

    def __init__(self, finding: str, has_remedy: bool = True) -> None:
        self.finding, self.has_remedy = finding, has_remedy
        super().__init__(f"the model {finding}." + (f"\n{REMEDY}" if has_remedy else ""))

    def __reduce__(self) -> tuple[Any, ...]:
        return TwinError, (self.finding, self.has_remedy)


def cannot_run(operators: Iterable[str]) -> TwinError:
    """Return the error that names the operators which the twin lacks."""
    names = list(dict.fromkeys(operators))
    # Trees and their like have no gradient in any form.
    is_classical = any(name.startswith("ai.onnx.ml.") for name in names)
    finding = f"uses operators that deepwitness cannot run in PyTorch: {', '.join(names)}"
    return TwinError(finding, has_remedy=not is_classical)
