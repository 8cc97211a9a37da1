"""The name under which a class is shown."""

from collections.abc import Sequence


def class_name(index: int, names: Sequence[str]) -> str:
    """Return the first of a class's synonyms, or its index if it has no name."""
    return names[index].split(", ")[0] if 0 <= index < len(names) else str(index)


def class_phrase(index: int, names: Sequence[str], noun: str = "class") -> str:
    """Return a class's name for a sentence, in which a bare number could be read as a count."""
    name = class_name(index, names)
    return f"{noun} {name}" if name.isdecimal() else name
