"""Working out a task's own metrics, such as mAP, from the answers that a run has stored.

Unlike an accuracy, they are no mean over inputs, so they need all answers of a severity at once.
The suite keeps the figures, and a report needs neither those answers nor the task's code.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.task import MeasuredTask
from deepwitness.data.groups import Grouping
from deepwitness.engine.stages.stress_job import StressJob
from deepwitness.suite import stress_record
from deepwitness.suite.stress_record import ANSWERS, CLASS_ERRORS, MOVED_LABELS, SEVERITIES
from deepwitness.suite.writer import Writer

MOST_GROUPS = 50
"""A column with more groups gets only error rates, since each group's metrics take time."""


def own_metrics(
    job: StressJob, task: MeasuredTask, writer: Writer, order: Array
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the figures for the suite's findings, and the errors by class under their key.

    The figures are the metrics under each condition, and each group's clean and stressed metric.
    """
    done = stress_record.inputs_done(writer.learned(stress_record.OUTCOMES), job.names)
    inputs, names = stress_record.common_part(done)
    rows, everything = order[:inputs], np.arange(len(job.answers))
    conditions: dict[str, list[dict[str, float]]] = defaultdict(list)
    stressed: dict[tuple[str, int], list[float]] = defaultdict(list)
    class_errors = [_class_errors(job, task, everything, job.answers[None], job.expected[None])]
    for name in names:
        all_answers, all_expected = _stored_answers(job, writer, name, rows)
        class_errors.append(_class_errors(job, task, rows, all_answers, all_expected))
        for answers, expected in zip(all_answers, all_expected, strict=True):
            conditions[name].append(task.metrics(answers, expected))
            for group, value in _by_group(job, task, rows, answers, expected):
                stressed[group].append(value)
    groups: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    for (column, index), clean in _by_group(job, task, everything, job.answers, job.expected):
        values = stressed.get((column, index))
        groups[column][str(index)] = [clean, fmean(values) if values else None]
    figures = {
        "inputs": inputs,
        "metrics": task.metrics(job.answers[rows], job.expected[rows]) if inputs else {},
        "conditions": conditions,
        "groups": groups,
        "class_errors": f"{CLASS_ERRORS}/{inputs} by {len(names)}",
    }
    return figures, {str(figures["class_errors"]): np.stack(class_errors, axis=1)}


def _stored_answers(job: StressJob, writer: Writer, name: str, rows: Array) -> tuple[Array, Array]:
    """Return the answers for these first rows of the order, and the expected ones.

    Both have the shape (severities, rows, ...).
    """

    def read(kind: str, like: Array) -> Array | None:
        batches = stress_record.batches_of(writer.learned(f"{kind}/{name}"), kind, name)
        unpacked = (stress_record.unpack_answers(batch, like.dtype == object) for batch in batches)
        parts = [batch.reshape(SEVERITIES, -1, *like.shape[1:]) for batch in unpacked]
        return np.concatenate(parts, axis=1)[:, : len(rows)] if parts else None

    answers, moved = read(ANSWERS, job.answers), read(MOVED_LABELS, job.expected)
    assert answers is not None
    return answers, np.stack([job.expected[rows]] * SEVERITIES) if moved is None else moved


def _class_errors(
    job: StressJob, task: MeasuredTask, rows: Array, answers: Array, expected: Array
) -> Array:
    """Return for each pair in `job.classes` what the class's metric on that input lacks of 1.

    `answers` and `expected` have the shape (copies, rows, ...). The error is NaN for other rows,
    and for a class that has left the picture in every copy.
    """
    errors, classes = np.full(job.classes.shape[1], np.nan, np.float32), job.classes[1].tolist()
    starts = np.searchsorted(job.classes[0], np.arange(len(job.answers) + 1)).tolist()
    for index, row in enumerate(rows.tolist()):
        if pairs := range(starts[row], starts[row + 1]):
            metrics = task.class_metrics(answers[:, index], expected[:, index])
            errors[pairs] = [1 - metrics.get(classes[pair], (math.nan, 0))[0] for pair in pairs]
    return errors


def _by_group(
    job: StressJob, task: MeasuredTask, rows: Array, answers: Array, expected: Array
) -> Iterator[tuple[tuple[str, int], float]]:
    """Yield each group, as its column and index, with the main metric of these rows' answers."""
    for grouping in job.columns:
        for index, chosen in _members_among(grouping, rows):
            main_metric, *_ = task.metrics(answers[chosen], expected[chosen]).values()
            if not math.isnan(main_metric):
                yield (grouping.column, index), main_metric
    if job.by_class is not None:
        of_class = task.class_metrics(answers, expected)
        for index, class_index in enumerate(np.unique(job.classes[1]).tolist()):
            if class_index in of_class:
                yield (job.by_class.column, index), of_class[class_index][0]


def _members_among(grouping: Grouping, rows: Array) -> Iterator[tuple[int, Array]]:
    if len(grouping.names) <= MOST_GROUPS:
        groups = grouping.members[1][rows]
        for index in np.unique(groups).tolist():
            yield index, groups == index
