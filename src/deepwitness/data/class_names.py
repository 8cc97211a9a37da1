"""Reading the file of class names that `--classes` gives."""

import re
from pathlib import Path

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.text_files import read_lines


def read_class_names(path: Path) -> list[str]:
    """Return the classes in a text file with one class a line, in the order of the model's outputs.

    If every line starts with its own index, as in `0 cat` or `1: dog`, the indices are dropped.
    """
    try:
        lines = [line.strip() for line in read_lines(path) if line.strip()]
    except ValueError as error:
        raise InputError(
            f"--classes {path} cannot be read ({first_line(error)}).\n"
            "Give a UTF-8 file with one class a line, or list the classes as in --classes cat,dog."
        ) from None
    if len(lines) < 2:
        raise InputError(
            f"--classes {path} has fewer than two lines.\n"
            "Write one class a line, in the order of the model's outputs."
        )
    numbered = [re.fullmatch(rf"{index}[:,;\s]\s*(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in numbered if match]
    return names if len(names) == len(lines) else lines
