"""Loading the functions that a suite's task was made with, such as that of `--boxes`."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from deepwitness.core import user_code
from deepwitness.core.errors import InputError
from deepwitness.core.given_functions import admit, names_function
from deepwitness.suite.reader import Suite


def load_task_functions(suite: Suite, trust: bool, given: Mapping[str, Any]) -> None:
    """Make the functions known that the user has `given` by parameter, or with `trust` the suite's.

    A copy of a file beside the suite is preferred. Any function that stays unknown is refused when
    the task first needs it.
    """
    parameters = suite.task_record["parameters"]
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        if not names_function(parameters.get(key)) or not names_function(admit(value)):
            raise InputError(
                f"--{key} can only put a function in place of the one that a suite was made with."
                "\nLeave it out."
            )
        admit(value, stands_for=parameters[key])
    for key, name in parameters.items():
        if trust and key not in given and isinstance(name, str) and user_code.is_reference(name):
            file, _, function = name.rpartition(":")
            # A Windows path accepts either separator, so the suite may come from any system.
            beside = suite.file.with_name(PureWindowsPath(file).name)
            admit(f"{beside}:{function}" if beside.is_file() else name, stands_for=name)
