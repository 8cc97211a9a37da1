"""The unit in which edits to a text are counted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """Something in a text that one edit can change, such as a word or all uses of a variable."""

    spans: tuple[tuple[int, int], ...]
    """The ranges of characters that an edit replaces, all with the same one of the `options`."""
    options: tuple[str, ...]
    probe: str
    """The replacement by which a search learns how much the place matters. It is no valid test."""
