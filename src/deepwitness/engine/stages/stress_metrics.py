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
from deepwitness.suite.stress_record import ANSWERS, MOVED_LABELS, SEVERITIES
from deepwitness.suite.writer import Writer

MOST_GROUPS = 50
"""A column with more groups gets only error rates, since each group's metrics take time."""


def own_metrics(job: StressJob, task: MeasuredTask, writer: Writer, order: Array) -> dict[str, Any]:
    """Return the metrics under each condition, and each group's main metric, clean and stressed."""
    done = stress_record.inputs_done(writer.learned(stress_record.OUTCOMES), job.names)
    inputs, names = stress_record.common_part(done)
    rows, conditions = order[:inputs], defaultdict(list)
    stressed: dict[tuple[str, int], list[float]] = defaultdict(list)
    for name in names:
        for answers, expected in _by_severity(job, writer, name, rows):
            conditions[name].append(task.metrics(answers, expected))
            for group, value in _by_group(job, task, rows, answers, expected):
                stressed[group].append(value)
    groups: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    everything = np.arange(len(job.answers))
    for (column, index), clean in _by_group(job, task, everything, job.answers, job.expected):
        values = stressed.get((column, index))
        groups[column][str(index)] = [clean, fmean(values) if values else None]
    return {
        "inputs": inputs,
        "metrics": task.metrics(job.answers[rows], job.expected[rows]) if inputs else {},
        "conditions": conditions,
        "groups": groups,
    }


def _by_severity(
    job: StressJob, writer: Writer, name: str, rows: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the answers for these first rows of the order, and the expected ones."""

    def read(kind: str, like: Array) -> list[list[Array]]:
        batches = stress_record.batches_of(writer.learned(f"{kind}/{name}"), kind, name)
        unpacked = (stress_record.unpack_answers(batch, like.dtype == object) for batch in batches)
        return [np.split(batch, SEVERITIES) for batch in unpacked]

    def joined(batches: list[list[Array]], severity: int) -> Array:
        return np.concatenate([batch[severity] for batch in batches])[: len(rows)]

    answers, moved = read(ANSWERS, job.answers), read(MOVED_LABELS, job.expected)
    for severity in range(SEVERITIES):
        yield joined(answers, severity), joined(moved, severity) if moved else job.expected[rows]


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
