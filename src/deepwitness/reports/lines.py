"""Labelled lines and tables in the terminal."""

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
        """The reader has left, as `head` does. The job goes on, and keeps its own exit code."""
        self.quiet = True


class _Table(Table):
    def add_row(self, *cells: Any, **options: Any) -> None:
        """Keep each string on one line. A cell that is meant to have several is a `Text`."""
        one_line = (printable(cell) if isinstance(cell, str) else cell for cell in cells)
        super().add_row(*one_line, **options)


class Lines:
    """Prints nothing unless `verbose`. Names from users' files are shown, and never obeyed."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._shown: set[str] = set()
        self._console = _Console(markup=False, highlight=False, emoji=False, quiet=not verbose)

    def line(self, label: str, text: object, style: str | None = None) -> None:
        self._console.print(printable(f"{label:<10}{text}"), style=style, soft_wrap=True)

    def notes(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._shown:
                self.line("Note", note, "yellow" if note.startswith("Warning") else None)
        self._shown.update(notes)

    def table(self, table: Table) -> None:
        self._console.print()
        self._console.print(table)
        self._console.print()


def table_of(left: list[str], right: list[str]) -> Table:
    table = _Table(*left, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in right:
        table.add_column(header, justify="right")
    return table
