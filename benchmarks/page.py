"""The generated sections of docs/benchmarks.md.

A section's end marker holds a checksum of its text, so that a test notices an edit by hand.
"""

import hashlib
import re
from itertools import groupby
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SECTION = re.compile(
    r"<!-- (?P<name>\w+) -->\n(?P<text>.*?)<!-- end (?P<checksum>\w*) ?-->\n", re.DOTALL
)


def section_names(page: str) -> list[str]:
    return [section["name"] for section in SECTION.finditer(page)]


def edited_sections(page: str) -> list[str]:
    """Return the names of the sections that are not as their benchmark printed them."""
    return [
        section["name"]
        for section in SECTION.finditer(page)
        if section["checksum"] != _checksum(section["name"], section["text"])
    ]


def with_section(page: str, name: str, lines: list[str]) -> str:
    """Return the page with these printed lines as the section of that name."""
    text = _markdown(lines)
    section = f"<!-- {name} -->\n{text}<!-- end {_checksum(name, text)} -->\n"
    return SECTION.sub(lambda found: section if found["name"] == name else found[0], page)


def _checksum(name: str, text: str) -> str:
    return hashlib.sha256(f"{name}\n{text}".encode()).hexdigest()[:12]


def _markdown(lines: list[str]) -> str:
    """Set paragraphs and tables apart, and underline the first row of each table."""
    blocks = []
    for kind, group in groupby(lines, _kind_of_line):
        block = [" ".join(line.split()) for line in group]
        if kind == "row":
            block.insert(1, "|---" * (block[0].count("|") - 1) + "|")
        if kind != "blank":
            blocks.append("\n".join(block) + "\n")
    return "\n".join(blocks)


def _kind_of_line(line: str) -> str:
    if line.startswith("|"):
        return "row"
    return "text" if line.strip() else "blank"
