"""Choosing the task and its parameters from the options, and recording that choice in a suite.

A *task* says what a model's outputs mean, such as the scores of classes.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.core.given_functions import admit
from deepwitness.core.registry import Choice
from deepwitness.core.task import Task
from deepwitness.tasks import TASKS

DEFAULT = "classification"
EMBEDDING = "embedding"
TASK_OF_LABELS = {"boxes": "detection", "masks": "segmentation", "sets": "multilabel"}
"""Labels of each of these forms suit only one task."""
_TASK_OF_OPTION = {
    "boxes": "detection",
    "nms": "detection",
    "confidence": "detection",
    "ignore_index": "segmentation",
}
AS_REGRESSION = "pass --task regression and --tolerance, the largest error that is allowed"


def choose_task(name: str | None = None, tolerance: float | None = None, **options: Any) -> Task:
    """Return the task for `--task`. A tolerance alone means a regression.

    The tolerance and the other `options`, such as `nms`, set the task's parameters of the same
    name unless they are None.
    """
    choice = TASKS.choose(str(name or (DEFAULT if tolerance is None else "regression")))
    options["tolerance"] = None if tolerance is None else float(tolerance)
    given = {option: value for option, value in options.items() if value is not None}
    for option in given.keys() - choice.parameters.keys():
        users = [task for task in TASKS.names() if option in TASKS.choose(task).parameters]
        purpose = f"--{option.replace('_', '-')} is for {' or '.join(users)}"
        if name is None and tolerance is None:
            raise InputError(f"{purpose}, and nothing shows which is meant.\nPass --task.")
        raise InputError(
            f"{purpose}, but the task is {choice.short_name}.\n"
            "Leave it out, or pass another --task."
        )
    given = {option: admit(value) for option, value in given.items()}
    return _build(replace(choice, parameters=choice.parameters | given))


def task_of_options(options: Mapping[str, Any]) -> str | None:
    """Return the task's name if an option that only one task has is not None."""
    return next((task for key, task in _TASK_OF_OPTION.items() if options[key] is not None), None)


def label_form(chosen: str | None) -> str | None:
    """Return the form of the labels that only this `--task` has, whatever its parameters."""
    name = str(chosen).partition(":")[0].strip()
    return next((form for form, task in TASK_OF_LABELS.items() if task == name), None)


def with_parameters(task: Task, parameters: Mapping[str, Any]) -> Task:
    """Return a task like this one, in which these parameters are set."""
    record = describe_task(task)
    return _build(TASKS.restore(record["name"], record["parameters"] | dict(parameters)))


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


def _build(choice: Choice[Task]) -> Task:
    """Build a task, and attach its record so that the task's own class need not keep one."""
    task = choice.build()
    record = {"name": choice.name, "parameters": choice.parameters, "has_classes": task.has_classes}
    vars(task)["_record"] = record
    return task
