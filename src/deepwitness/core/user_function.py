"""Calling a function that the user wrote, so that its errors are reported as its own."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from inspect import Parameter, getsource, signature
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line

MODULE_PREFIX = "deepwitness_model_"
"""A user's file is imported under this prefix, since under its own name it could hide a library."""


class UserCodeError(InputError):
    """An error in a user's function. `culprit` is the input on which it happened."""

    def __init__(self, finding: str, culprit: Array) -> None:
        shown = np.array2string(culprit, threshold=12, edgeitems=2, precision=6, separator=", ")
        super().__init__(f"{finding} on the input {' '.join(shown.split())}.")
        self.finding, self.culprit = finding, culprit

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCodeError, (self.finding, self.culprit)


@dataclass(frozen=True)
class UserFunction:
    """A user's function that takes NumPy batches and returns one. The first batch holds the
    inputs."""

    function: Callable[..., Any]
    name: str
    location: str | None = None
    """Its place as `file.py:name`, if it can be loaded again."""

    @property
    def arity(self) -> int:
        """Return the number of arguments that the function needs."""
        try:
            parameters = signature(self.function).parameters.values()
        except (TypeError, ValueError):
            return 1
        positional = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
        return max(sum(p.kind in positional and p.default is p.empty for p in parameters), 1)

    def __call__(self, *batches: Array) -> Array:
        try:
            # It gets copies, and may change them in place.
            return np.asarray(self.function(*(batch.copy() for batch in batches)))
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            finding = f"{self.name} raised {type(error).__name__} ({first_line(error)})"
            raise UserCodeError(finding, batches[0][self._culprit(batches)]) from error

    @property
    def fingerprint(self) -> str | None:
        """Return the SHA-256 of the function's source, if that can be found."""
        try:
            return sha256(getsource(self.function).encode()).hexdigest()
        except (OSError, TypeError):
            return None

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "location": self.location}

    def _culprit(self, batches: tuple[Array, ...]) -> int:
        """Return the first row on which the function raises by itself, or 0 if none does."""
        for row in range(len(batches[0])):
            try:
                self.function(*(batch[row : row + 1].copy() for batch in batches))
            except (Exception, SystemExit):
                return row
        return 0
