"""Reading the names of classes from a text file, or from the YAML file of a YOLO data set."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.text_files import read_lines, read_text

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "obj.names")
"""LabelImg and Darknet keep the names in these."""
_LEVELS = 3
"""A data set's names lie with its labels, as in `labels/val`, or up to two folders above them."""


def read_class_names(path: Path) -> list[str]:
    """Return the classes in a file, in the order of the model's outputs.

    A text file has one class a line. If every line starts with its own index, as in `0 cat` or
    `1: dog`, the indices are dropped. An index that a YAML file skips is named by its number.
    """
    if path.suffix.lower() in YAML_SUFFIXES:
        if not (names := _yaml_names(path)):
            raise InputError(
                f"--classes {path} has no names.\nList them under `names`, as in a data.yaml."
            )
        return [names.get(index, str(index)) for index in range(max(names) + 1)]
    try:
        lines = _listed_names(path)
    except ValueError as error:
        raise InputError(
            f"--classes {path} cannot be read ({first_line(error)}).\n"
            "Give a UTF-8 file with one class a line, or list the classes as in --classes cat,dog."
        ) from None
    if not lines:
        raise InputError(
            f"--classes {path} is empty.\n"
            "Write one class a line, in the order of the model's outputs."
        )
    return lines


def names_near(folder: Path, yaml_only: bool = False) -> tuple[Path, dict[int, str]] | None:
    """Return the nearest file that names the classes of a folder of labels, and those names."""
    folder = folder.absolute()
    for place in [folder, *folder.parents][:_LEVELS]:
        found = {}
        with suppress(OSError):
            for file in sorted(place.iterdir()):
                if file.name == "data.yaml":
                    found[file] = _yaml_names(file)
                elif file.suffix.lower() in YAML_SUFFIXES:
                    with suppress(InputError):  # It may be any other YAML file.
                        found[file] = _yaml_names(file)
                elif file.name in _NAMES_FILES and not yaml_only and _is_data_set(place, folder):
                    found[file] = dict(enumerate(_listed_names(file)))
        found = {file: names for file, names in found.items() if names}
        if found:
            first, *others = found.values()
            return None if any(names != first for names in others) else (next(iter(found)), first)
    return None


def read_yaml(path: Path) -> dict[str, Any] | None:
    """Return the mapping in a YAML file, in which every value is text. Other files give None."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return None
    import yaml

    try:
        # This loader builds only lists, mappings and text, so `no` and `007` stay as they are.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not valid YAML ({cause}).\nCorrect it.") from None
    return content if isinstance(content, dict) else None


def _is_data_set(place: Path, folder: Path) -> bool:
    """Return whether a list of names in this place is about the labels in `folder`.

    Further up, such a list may as well be a model's.
    """
    return place == folder or place.name == "labels"


def _listed_names(path: Path) -> list[str]:
    lines = [line.strip() for line in read_lines(path) if line.strip()]
    numbered = [re.fullmatch(rf"{index}[:,;\s]\s*(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in numbered if match]
    return names if len(names) == len(lines) else lines


def _yaml_names(path: Path) -> dict[int, str]:
    """Return the names that a YAML file lists, or maps numbers to, as `names` or `classes`."""
    settings = read_yaml(path) or {}
    listed = settings.get("names", settings.get("classes"))
    if isinstance(listed, list):
        listed = {str(index): name for index, name in enumerate(listed)}
    if not isinstance(listed, dict):
        return {}
    for number, name in listed.items():
        if not (re.fullmatch(r"\d{1,5}", number) and isinstance(name, str)):
            raise InputError(
                f"the names in {path} are not a list, nor a mapping from numbers to names.\n"
                "Write them as in `names: [cat, dog]`."
            )
    return {int(number): name.strip() for number, name in listed.items()}
