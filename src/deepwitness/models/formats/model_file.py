"""What the readers of model files share: their errors, and the lines of a text format."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError, first_line

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII | re.I)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn every failure while a model's file is read into an `InputError` that names the file."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder.\nGive the file that holds the model.")
        if not path.stat().st_size:
            raise InputError(f"{path} is empty.\nSave or copy it again.")
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} does not exist.\nCheck the path.") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied.\nCheck its mode.") from None
    except Exception as error:  # Damaged bytes can make a parser raise anything.
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from error


@dataclass(frozen=True)
class Line:
    """One line of a text file, with its number for error messages."""

    path: Path
    number: int
    text: str

    def error(self, cause: str, remedy: str = "Correct it, or copy the file again.") -> InputError:
        return InputError(f"{self.path}, line {self.number}: {cause}.\n{remedy}")

    def value(self, word: str, infinite: bool = False) -> float:
        """Parse a word of this line as a number, which may be infinite only if that is allowed."""
        # Stricter than `float`, which also takes "nan" and "1_0".
        if not _NUMBER.fullmatch(word) or not (infinite or math.isfinite(float(word))):
            raise self.error(f"{word[:40]!r} is not a finite number")
        return float(word)


def read_lines(path: Path, comment: str) -> list[Line]:
    """Return the stripped lines that are neither blank nor start with `comment`."""
    # A comment may be in any encoding. Elsewhere, a replaced character fails to parse.
    texts = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    lines = (Line(path, number, text.strip()) for number, text in enumerate(texts, 1))
    return [line for line in lines if line.text and not line.text.startswith(comment)]
