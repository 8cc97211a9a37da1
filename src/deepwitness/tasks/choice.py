"""Choosing the task from `--task` and `--tolerance`, and recording that choice in a suite.

A *task* says what a model's outputs mean, such as the scores of classes.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.core.registry import Choice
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
    if name in UNSUPPORTED and name not in TASKS.names():
        raise unsupported_task(str(name), f"--task is {name}")
    choice = TASKS.choose(str(name or (DEFAULT if tolerance is None else "regression")))
    if tolerance is None:
        return _build(choice)
    if "tolerance" not in choice.parameters:
        raise InputError(f"--tolerance is for a regression, but --task is {name}.\nLeave one out.")
    return _build(replace(choice, parameters=choice.parameters | {"tolerance": float(tolerance)}))


def describe_task(task: Task) -> dict[str, Any]:
    """Return the record of a task that `choose_task` or `stored_task` has made."""
    return dict(vars(task)["_record"])


def task_record(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task's record within a suite's record of its model.

    A suite that has none knows two tasks: a regression if it has a tolerance, or classification.
    """
    record: dict[str, Any] | None = model.get("task")
    return record or describe_task(choose_task(tolerance=model.get("tolerance")))


def stored_task(model: Mapping[str, Any]) -> Task:
    """Return the task of a suite, from its record of the model."""
    record = task_record(model)
    return _build(TASKS.restore(record["name"], record["parameters"]))


def unsupported_task(name: str, evidence: str) -> InputError:
    """Return the error for one of the `UNSUPPORTED` tasks. `evidence` is a whole clause."""
    return InputError(
        f"{evidence}, and deepwitness cannot test {UNSUPPORTED[name]} yet.\n"
        "It tests classifiers that give one label for each input, and regressions."
    )


def _build(choice: Choice[Task]) -> Task:
    """Build a task, and attach its record so that the task's own class need not keep one."""
    task = choice.build()
    record = {"name": choice.name, "parameters": choice.parameters, "has_classes": task.has_classes}
    vars(task)["_record"] = record
    return task
