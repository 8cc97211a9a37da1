"""Whether the edits that attacks make to Python source keep its meaning."""

import doctest
import importlib
import inspect
import re

import numpy as np

from benchmarks.running import exit_if_wrong, paragraph, sized
from deepwitness.regions.edits.region import OF_PYTHON, Editor

MODULES = sized(
    ("statistics", "difflib", "pickletools", "_pydecimal", "enum", "textwrap", "json"), ("difflib",)
)


def main() -> None:
    """Try each single edit of each function that has doctests, and 20 mixtures of edits."""
    editor, rng = Editor([*OF_PYTHON], 1, True, {}), np.random.default_rng(0)
    functions = changes = failed = 0
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            source = inspect.getsource(function)
            if (
                ">>>" not in source
                or function.__module__ != module.__name__
                or not passes(module, name, source)
            ):
                continue
            counts = np.array([len(place.options) for place in editor.places(source)], dtype=int)
            singles = [
                k * unit
                for unit, n in zip(np.eye(len(counts), dtype=int), counts, strict=True)
                for k in range(1, n + 1)
            ]
            tried = [*singles, *(rng.integers(counts + 1) for _ in range(20))]
            failed += sum(
                not passes(module, name, editor.edited(source, choices.tolist()))
                for choices in tried
            )
            functions, changes = functions + 1, changes + len(tried)
    paragraph(
        f"Of {changes:,} changes to {functions} functions of the standard library, "
        f"{failed} fail the function's doctests."
    )
    exit_if_wrong(["An edit changed what a function does."] if failed else [])


def passes(module, name: str, source: str) -> bool:
    exec(source, names := {"re": re} | vars(module))
    test = doctest.DocTestParser().get_doctest(names[name].__doc__ or "", names, name, None, 0)
    outcome = doctest.DocTestRunner().run(test, out=lambda _: None)
    return outcome.attempted > 0 == outcome.failed


if __name__ == "__main__":
    main()
