"""The errors for a model that cannot run. They advise a remedy only where the cause is known."""

import re
import traceback
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError, first_line

_ABOUT_SHAPE = re.compile(
    "|".join(
        [
            # PyTorch
            r"shapes cannot be multiplied",
            r"size mismatch",
            r"must match the size of tensor",
            r"is invalid for input of size",
            r"expected input.* to have \d+ channels",
            r"expected \dD .*input",
            r"expected input to be \dD",
            r"expected input with shape",
            r"must be equal to input_size",
            r"running_mean should contain \d+ elements",
            r"kernel size can't be greater than actual input size",
            r"output size is too small",
            r"number of dimensions in the tensor input does not match",
            # NumPy, and indexing in both
            r"mismatch in its core dimension",
            r"shapes .* not aligned",
            r"could not be broadcast together",
            r"cannot reshape array",
            r"too many indices for",
            # scikit-learn and Keras
            r"has \d+ features, but",
            r"found array with dim \d",
            r"is incompatible with the layer",
        ]
    ),
    re.IGNORECASE,
)
_ABOUT_INTEGERS = re.compile(
    r"'indices' to have one of the following scalar types|only applicable to index tensor"
    r"|used as indices must be|expected dtype int\S* for index",
    re.IGNORECASE,
)


class ModelError(InputError):
    """A model has failed to run on a batch."""

    def __init__(self, finding: str, remedy: str | None = None) -> None:
        self.finding = finding
        super().__init__(f"{finding}\n{remedy}" if remedy else finding)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args  # From a worker process, only the message comes back.


class ShapeError(ModelError):
    """A model is known not to take inputs of the shape that it was given."""

    def __init__(self, finding: str, remedy: str | None = None) -> None:
        usual = "Give data of the model's shape, with a first axis that counts the inputs."
        super().__init__(finding, remedy or usual)


def model_error(failure: str, error: BaseException, has_context: bool = False) -> ModelError:
    """Return our error for an exception from a model.

    `failure` says what could not be done. `has_context` says whether the model has further inputs
    beside the one that a search varies.
    """
    if _ABOUT_INTEGERS.search(str(error)) and has_context:
        return ModelError(
            f"{failure}, because it takes integer ids ({first_line(error)}).",
            "Store the ids as int64, and name a floating-point input with --input.",
        )
    if _ABOUT_INTEGERS.search(str(error)):
        return ModelError(
            f"{failure}, because it takes integer ids ({first_line(error)}).",
            "deepwitness gives a model floating-point inputs, and cannot vary integer ids. To "
            "measure coverage, begin the model with a cast such as x.long(). To test a model of "
            "texts, give a function of a list of strings.",
        )
    if _ABOUT_SHAPE.search(str(error)):
        return ShapeError(f"{failure} ({first_line(error)}).")
    cause = type(error).__name__
    if str(error).strip():
        cause += f": {first_line(error)}"
    return ModelError(f"{failure} ({cause}).", _locate_in_users_code(error))


def _locate_in_users_code(error: BaseException) -> str | None:
    """Name the last line of the traceback that belongs neither to us nor to a library."""
    package = Path(__file__).parents[1]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and "site-packages" not in file.parts and package not in file.parents:
            return f"It was raised in {file}, line {frame.lineno}."
    return None
