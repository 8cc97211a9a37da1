"""Printing labelled lines and tables in the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deepwitness.core.printable import printable, printable_lines


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Spell out control characters. Every string that is printed passes here, cells too."""
        return super().render_str(printable_lines(text), **options)

    def on_broken_pipe(self) -> None:
        """Stop printing once the reader has left, as `head` does. The job keeps its own exit
        code."""
        self.quiet = True


class _Table(Table):
    def add_row(self, *cells: Any, **options: Any) -> None:
        """Keep each string on one line. A cell that is meant to have several is a `Text`."""
        one_line = (printable(cell) if isinstance(cell, str) else cell for cell in cells)
        super().add_row(*one_line, **options)


class Lines:
    """Prints only if it is `verbose`. Markup and control characters in names stay plain text."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._printed_notes: set[str] = set()
        self._console = _Console(markup=False, highlight=False, emoji=False, quiet=not verbose)

    @property
    def width(self) -> int:
        return self._console.width

    def line(self, label: str, text: object, style: str | None = None) -> None:
        self._console.print(printable(f"{label:<10}{text}"), style=style, soft_wrap=True)

    def notes(self, notes: list[str]) -> None:
        """Print the notes that have not been printed yet."""
        for note in notes:
            if note not in self._printed_notes:
                self.line("Note", note, "yellow" if note.startswith("Warning") else None)
        self._printed_notes.update(notes)

    def table(self, table: Table) -> None:
        self._console.print()
        self._console.print(table)
        self._console.print()


def table_of(left: list[str], right: list[str], rows: Iterable[Sequence[str]] = ()) -> Table:
    """Return a table with the heads of its left-aligned columns, and of its right-aligned ones."""
    table = _Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    # What is too wide for its column goes on in the next line, and is never cut off.
    for header in left:
        table.add_column(header, overflow="fold")
    for header in right:
        table.add_column(header, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
