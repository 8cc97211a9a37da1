"""Showing text from a user's files without letting it control the display."""

import re

_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f"  # C0, DEL and C1, which a terminal obeys
    r"\u2028\u2029"  # the line and paragraph separators
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"  # these reorder the text around them
)


def printable(text: str) -> str:
    r"""Return the text on one line, with each control character spelled out, such as `\x1b`."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """Spell out the control characters of a text of several lines, and keep its line breaks."""
    return "\n".join(printable(line) for line in text.split("\n"))
