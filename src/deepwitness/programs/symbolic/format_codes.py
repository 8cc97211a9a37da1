"""Detecting formats that work for one value but may raise for another, as "%d" does for infinity.

A symbolic run stands for all arguments that take its path. If some of them might raise here, it
records a *gap*, which rules out a proof.
"""

import re
from typing import Any

from deepwitness.programs.symbolic.path import gap
from deepwitness.programs.symbolic.values import is_symbolic, replaced

PERCENT = re.compile(r"%(?:\([^)]*\))?([-+ #\d.*]*.)")
BRACES = re.compile(r"\{[^:}\[]*([^}]*)")
WHOLE = re.compile(r"(.*)", re.DOTALL)
"""These three find the format codes in a `%` template, in a `str.format` template, and in the
specification of one field of an f-string."""
_RISKY = {int: r"[*{\[]|[ceEfFgG%]$", float: r"[*{\[]|[diu]$", str: r"[*{\[]|c$"}
"""The format codes that can raise for some values of each type."""


def check_format(template: Any, codes: re.Pattern[str], values: Any) -> None:
    """Record a gap if the template may raise for other symbolic values of the same types.

    `codes` finds the format code of each field in the template.
    """
    kinds: list[type] = []

    def note(value: Any) -> Any:
        kinds.append(value.__class__)
        return value

    replaced(values, note)
    if is_symbolic(template) or any(
        re.search(_RISKY.get(kind, ""), code)
        for code in codes.findall(template.replace("%%", ""))
        for kind in kinds
    ):
        gap("formats a value, which may raise")
