"""Matching the rows of suites that each hold only some of the user's inputs.

A suite numbers its inputs from 0. If `--first` or `--budget` has picked them, its `source_rows`
say which rows of the user's data they are.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from deepwitness.core.source_rows import inputs_not_run, source_row
from deepwitness.suite.reader import Suite


def number_rows_alike(suites: Sequence[Suite]) -> None:
    """Give each row of the user's data the same number in all of these open suites.

    An input that two of them share then counts once, and keeps its row and its file's name.
    """
    if not any(suite.data.get("source_rows") for suite in suites):
        return
    numbers: dict[int, int] = {}
    names: dict[int, set[str | None]] = defaultdict(set)
    for suite in suites:
        rows = suite.data.get("source_rows") or range(suite.data["inputs"])
        for row, file in zip_longest(rows, (suite.data.get("files") or [])[: len(rows)]):
            numbers.setdefault(row, len(numbers))
            names[row].add(file)
        cases = dict(suite.cases)
        for case in suite.cases.values():
            if case.data_row is not None:
                number = numbers.setdefault(source_row(suite.data, case.data_row), len(numbers))
                cases[case.id] = replace(case, data_row=number)
        suite.cases = cases
    agree = all(len(names[row]) == 1 and None not in names[row] for row in numbers)
    files = [names[row].pop() for row in numbers] if agree else []
    for suite in suites:
        suite.data = suite.data | {"source_rows": list(numbers), "files": files}


def not_run_together(suites: Sequence[Suite]) -> int:
    """Return how many inputs the samples among the suites lack.

    A sample does not count if a larger run on the same data holds all of its seeds.
    """
    if not any(inputs_not_run(suite.data) for suite in suites):
        return 0
    not_run, counted = 0, list[tuple[int, set[tuple[int, bytes]]]]()
    for suite in sorted(suites, key=lambda suite: -len(suite.seeds)):
        total = suite.data["inputs"] + inputs_not_run(suite.data)
        seeds = {(suite.row(seed), suite.digest(seed.id)) for seed in suite.seeds if seed.region}
        if not (seeds and any(total == size and seeds <= others for size, others in counted)):
            not_run += inputs_not_run(suite.data)
            counted.append((total, seeds))
    return not_run
