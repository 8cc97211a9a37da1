"""Choosing the task from `--task` and `--tolerance`, or from a stored suite."""

from collections.abc import Mapping
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.tasks import TASKS

DEFAULT = "classification"
UNSUPPORTED = {
    "multilabel": "multi-label classification",
    "segmentation": "segmentation",
    "detection": "object detection",
    "embedding": "embeddings",
}
AS_REGRESSION = "pass --task regression and --tolerance, the largest error that is allowed"


def choose_task(name: str | None = None, tolerance: float | None = None) -> Task:
    """Return the task for `--task` and `--tolerance`. A tolerance alone means a regression."""
    if name in UNSUPPORTED:
        raise unsupported_task(str(name), f"--task is {name}")
    choice = TASKS.choose(str(name or (DEFAULT if tolerance is None else "regression")))
    if tolerance is None:
        return choice.build()
    if "tolerance" not in choice.parameters:
        raise InputError(f"--tolerance is for a regression, but --task is {name}.\nLeave one out.")
    return choice.factory(**choice.parameters | {"tolerance": float(tolerance)})


def stored_task(model: Mapping[str, Any]) -> Task:
    """Return the task in a suite's record of its model. Formats 1 and 2 may lack the name."""
    return choose_task(model.get("task"), model.get("tolerance"))


def unsupported_task(name: str, evidence: str) -> InputError:
    """Return the error for one of the `UNSUPPORTED` tasks. `evidence` is a whole clause."""
    return InputError(
        f"{evidence}, and deepwitness cannot test {UNSUPPORTED[name]} yet.\n"
        "It tests classifiers that give one label for each input, and regressions."
    )
