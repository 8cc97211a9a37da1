"""Giving a second model a task of its own, for `--against` and `replay --model`.

Both models solve the same problem, but their outputs may have other forms: logits or
probabilities, a smaller map, or embeddings of another width. A task that was *fitted* to the first
model would misread those. A *gallery* holds one model's embeddings of all inputs of the data.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from deepwitness.core.answers import are_finite
from deepwitness.core.arrays import Array, shape_text, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.box_task import BoxTask
from deepwitness.core.errors import InputError
from deepwitness.core.gallery_task import GALLERY, GalleryTask
from deepwitness.core.task import GradedTask, Task, expected_for
from deepwitness.core.task_fitting import FittedTask
from deepwitness.data.dataset import Dataset
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.pictures import answers_for
from deepwitness.preparation.task_fit import fit_task
from deepwitness.tasks import TASKS
from deepwitness.tasks.choice import describe_task, with_parameters

RULES = "tolerance", "threshold", "nms", "confidence", "ignore_index"
"""These parameters say when a test fails, and so hold for every model."""


def needs_own_fit(task: Task) -> bool:
    """Return whether a task has learned the form of its model's outputs."""
    return isinstance(task, FittedTask) and not isinstance(task, GalleryTask)


def readings(task: Task) -> list[Task]:
    """Return tasks with the same rules that a second model's outputs may suit, this one first."""
    record = describe_task(task)
    rules = {key: value for key, value in record["parameters"].items() if key in RULES}
    unfitted = with_parameters(task, TASKS.restore(record["name"], rules).parameters)
    others = task.other_readings() if isinstance(task, BoxTask) else []
    return [task, unfitted, *(with_parameters(unfitted, parameters) for parameters in others)]


def fitted(model: LoadedModel, inputs: Batch) -> LoadedModel:
    """Return the model with its task fitted to its outputs for these inputs."""
    assert isinstance(model.task, FittedTask)
    data = Dataset(
        name="the inputs",
        raw=to_numpy(inputs.inputs),
        count=len(inputs),
        labels=None,
        notes=[],
        context={name: to_numpy(values) for name, values in inputs.context.items()},
    )
    return fit_task(model, model.task, data)[0]


def class_count(task: Task, outputs: int | None) -> int | None:
    """Return the number that two models must share to be compared, or None if there is none."""
    if isinstance(task, GalleryTask):
        return None
    parameters = describe_task(task)["parameters"] if isinstance(task, FittedTask) else {}
    count: int | None = parameters.get("classes", outputs)
    return count


def require_same_classes(model: LoadedModel, first_count: int | None, first_name: str) -> None:
    """Refuse a second model that has another `class_count` than the first."""
    count = class_count(model.task, model.classes)
    if None not in (count, first_count) and count != first_count:
        raise InputError(
            f"{model.source.name} has {count} classes or outputs, and {first_name} has "
            f"{first_count}.\nPass a model for the same task."
        )


def agreements(model: LoadedModel, inputs: Batch, first_answers: Array) -> Array:
    """Return for each input whether a second model gives about the answer of the first.

    That shows whether it is set up rightly, so an answer of many parts need only be mostly alike.
    """
    task, answers = model.task, answers_for(model, inputs)
    if isinstance(task, GalleryTask):
        return task.are_alike(answers, first_answers)
    agrees, finite = np.zeros(len(answers), dtype=bool), are_finite(first_answers)
    expected = expected_for(task, first_answers[finite], None)
    agrees[finite] = ~task.differs(answers[finite], expected)
    if isinstance(task, GradedTask):
        agrees[finite] |= task.damage(answers[finite], expected) < 0.5
    return agrees


def with_own_gallery(model: LoadedModel, inputs: int, batches: Iterable[Batch]) -> LoadedModel:
    """Return a second model whose task has its own gallery, if the task has one at all.

    `batches` yields so many `inputs` of the data, in order.
    """
    task, name = model.task, model.source.name
    if not isinstance(task, GalleryTask):
        return model
    if inputs != task.gallery_size():
        raise InputError(
            f"{name} has to embed all {task.gallery_size():,} inputs among which a test is judged, "
            f"and the suite holds only {inputs:,}.\n"
            "Give a suite of `attack`, `test` or `audit` that has stored all its seeds."
        )
    answers = np.concatenate([answers_for(model, batch) for batch in batches])
    if sum(size > 1 for size in model.source.output_shape) != 1:
        raise InputError(
            f"{name} gives {shape_text(model.source.output_shape or (1,))} values for each input, "
            "and not one embedding.\nPass a model for the same task."
        )
    return replace(model, task=with_parameters(task, {GALLERY: task.gallery_of(answers)}))
