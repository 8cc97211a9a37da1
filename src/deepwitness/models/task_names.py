"""The task that the user names with --task, and the errors for tasks that cannot be tested."""

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.task import Task, task_for

SUPPORTED = ("classification", "regression")
UNSUPPORTED = {
    "multilabel": "multi-label classification",
    "segmentation": "segmentation",
    "detection": "object detection",
    "embedding": "embeddings",
}
AS_REGRESSION = "pass --task regression and --tolerance, the largest error that is allowed"


def named_task(name: str | None, tolerance: float | None) -> Task:
    """Return the task for --task and --tolerance. A tolerance alone means a regression."""
    if name in UNSUPPORTED:
        raise unsupported_task(str(name), f"--task is {name}")
    if name is not None and name not in SUPPORTED:
        raise unknown_name("task", str(name), SUPPORTED)
    if name == "regression" and tolerance is None:
        raise InputError(
            "--task regression needs a tolerance.\n"
            "Pass --tolerance: the largest error of an output that is allowed, in its own units."
        )
    if name == "classification" and tolerance is not None:
        raise InputError(
            "--tolerance is for a regression, but --task is classification.\nLeave one out."
        )
    return task_for(tolerance)


def unsupported_task(name: str, evidence: str) -> InputError:
    """Return the error for one of the `UNSUPPORTED` tasks. `evidence` is a whole clause."""
    return InputError(
        f"{evidence}, and deepwitness cannot test {UNSUPPORTED[name]} yet.\n"
        "It tests classifiers that give one label for each input, and regressions."
    )
