"""Whether formatting that works for one value may raise for another, as "%d" does for infinity."""

import re
from typing import Any

from deepwitness.programs.symbolic.path import gap
from deepwitness.programs.symbolic.values import is_symbolic, replaced

PERCENT = re.compile(r"%(?:\([^)]*\))?([-+ #\d.*]*.)")
BRACES = re.compile(r"\{[^:}\[]*([^}]*)")
WHOLE = re.compile(r"(.*)", re.DOTALL)
_RISKY = {int: r"[*{\[]|[ceEfFgG%]$", float: r"[*{\[]|[diu]$", str: r"[*{\[]|c$"}


def check_format(template: Any, codes: re.Pattern[str], values: Any) -> None:
    """`codes` finds what each field of the template says about the form of its value."""
    kinds: list[type] = []

    def note(own: Any) -> Any:
        kinds.append(own.__class__)
        return own

    replaced(values, note)
    if is_symbolic(template) or any(
        re.search(_RISKY.get(kind, ""), code)
        for code in codes.findall(template.replace("%%", ""))
        for kind in kinds
    ):
        gap("formats a value, which may raise")
