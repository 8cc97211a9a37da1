"""Showing a result in a notebook, as a table whose long entries are folded away."""

from html import escape
from typing import Any

ROWS_SHOWN = 12


def as_html(title: str, fields: dict[str, Any]) -> str:
    return f"<div><b>{escape(title)}</b>{_render(fields)}</div>"


def _render(value: Any) -> str:
    if isinstance(value, dict):
        rows = [(key, entry) for key, entry in value.items() if entry not in (None, [], {})]
        return _table([], [[escape(key), _folded(entry)] for key, entry in rows])
    if not isinstance(value, list):
        return f"{value:.6g}" if isinstance(value, float) else escape(str(value))
    shown, more = value[:ROWS_SHOWN], " ..." if len(value) > ROWS_SHOWN else ""
    if shown and isinstance(shown[0], dict):
        cells = [
            [_render("" if entry is None else entry) for entry in row.values()] for row in shown
        ]
        return _table([*map(escape, shown[0])], cells) + more
    separator = "<br>" if shown and isinstance(shown[0], str | list) else ", "
    return separator.join(map(_render, shown)) + more


def _folded(value: Any) -> str:
    """Render a value, inside a collapsed element if it has more than two entries."""
    nested = isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values())
    if (isinstance(value, list) or nested) and len(value) > 2:
        return f"<details><summary>{len(value):,}</summary>{_render(value)}</details>"
    return _render(value)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        style = 'style="text-align: left; vertical-align: top"'
        return f"<tr>{''.join(f'<{tag} {style}>{cell}</{tag}>' for cell in cells)}</tr>"

    head = row("th", heads) if heads else ""
    return f"<table>{head}{''.join(row('td', cells) for cells in rows)}</table>"
