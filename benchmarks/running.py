"""How a benchmark is sized, how it prints, and how it ends."""

import os
import sys
import textwrap
from typing import TypeVar

TRIAL_VARIABLE = "DEEPWITNESS_BENCHMARK_TRIAL"
WRONG_RESULT = 3
"""The exit code of a benchmark that ran to its end and found a wrong result."""

Size = TypeVar("Size")


def sized(full: Size, trial: Size) -> Size:
    """Return the size for a published run, or the small one under `--trial`."""
    return trial if os.environ.get(TRIAL_VARIABLE) else full


def paragraph(text: str) -> None:
    wrapped = textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)
    print(f"\n{wrapped}\n", flush=True)


def row(*cells: object) -> None:
    """Print a row of a Markdown table. The table ends at the next line of another kind."""
    print(f"| {cells[0]:<22} |" + "".join(f" {cell!s:>12} |" for cell in cells[1:]), flush=True)


def percent(share: float, digits: int = 2) -> str:
    return f"{100 * share:.{digits}f} %"


def exit_if_wrong(problems: list[str]) -> None:
    """Publish each wrong result as a sentence, and then exit with `WRONG_RESULT`."""
    for problem in problems:
        paragraph(f"**Wrong result:** {problem}")
    if problems:
        sys.exit(WRONG_RESULT)
