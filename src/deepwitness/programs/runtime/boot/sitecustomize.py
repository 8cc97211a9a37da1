"""The start-up code of every Python that a measured command starts, found through PYTHONPATH."""

import os
import sys
from importlib import import_module
from types import ModuleType


def start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120  pathlib is slow to import.
    sys.path[:] = [entry for entry in sys.path if entry != here]
    folder = os.environ.get("DEEPWITNESS_PROBES", "")
    if sys.version_info[:2] >= (3, 11) and os.access(folder, os.W_OK):
        package = sys.modules["_deepwitness_runtime"] = ModuleType("_deepwitness_runtime")
        package.__path__ = [os.path.dirname(here)]  # noqa: PTH120
        import_module("_deepwitness_runtime.hook").Hook(folder).install()
    # Run the user's own sitecustomize, if this file has hidden one.
    this_module = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError:
        sys.modules["sitecustomize"] = this_module


if __name__ == "sitecustomize":
    start()
