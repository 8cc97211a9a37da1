"""The name under which a class is shown."""

from collections.abc import Sequence


def class_name(index: int, names: Sequence[str]) -> str:
    """Return the first of a class's synonyms, or its index if it has no name."""
    return names[index].split(", ")[0] if 0 <= index < len(names) else str(index)
