"""Loading the methods that a suite was made with, if the user named them as `FILE.py:NAME`."""

from pathlib import PureWindowsPath
from typing import Any

from deepwitness.core.registry import Registry, is_in_file
from deepwitness.criteria import CRITERIA
from deepwitness.oracles import ORACLES
from deepwitness.replays.task_functions import load_task_functions
from deepwitness.suite.reader import Suite
from deepwitness.tasks import TASKS


def load_extensions(suite: Suite, trust: bool, **functions: Any) -> None:
    """Run the files of the suite's criteria, oracle and task, or without `trust` refuse to.

    A copy of a file beside the suite is preferred, so that a suite can travel with it. Generators
    and attacks are not needed, since their results are stored. `functions` stand in for the task's
    parameters of the same names.
    """
    load_task_functions(suite, trust, functions)
    methods: list[tuple[Registry[Any], str]] = [(CRITERIA, c.name) for c in suite.criteria]
    methods += [(ORACLES, suite.oracle["name"]), (TASKS, suite.task_record["name"])]
    for registry, name in methods:
        if is_in_file(name) and not trust:
            registry.restore(name, {})  # It refuses, unless the user has named the file already.
        elif is_in_file(name):
            file, _, method = name.rpartition(":")
            # A Windows path accepts either separator, so the suite may come from any system.
            beside = suite.file.with_name(PureWindowsPath(file).name)
            registry.load(f"{beside}:{method}" if beside.exists() else name, stands_for=name)
