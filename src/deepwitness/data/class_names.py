"""The list of classes that a user gives in a file."""

import re
from pathlib import Path

from deepwitness.core.errors import InputError, first_line


def read_class_names(path: Path) -> list[str]:
    """Return the classes in a text file with one class a line, in the order of the model's outputs.

    If every line starts with its own index, as in `0 cat` or `1: dog`, the indices are dropped.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"--classes {path} cannot be read as a UTF-8 file ({first_line(error)}).\n"
            "Give a text file with one class a line, or list the classes as in --classes cat,dog."
        ) from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) < 2:
        raise InputError(
            f"--classes {path} has fewer than two lines.\n"
            "Write one class a line, in the order of the model's outputs."
        )
    numbered = [re.fullmatch(rf"{index}[:,\s]\s*(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in numbered if match]
    return names if len(names) == len(lines) else lines
