"""A task's metrics, such as mAP, for a suite's seeds as they are and under attack.

Under attack, each seed is replaced by its *worst case*: the stored test that harms the task's main
metric most. So the figures are those of real inputs, and a stronger attack may lower them further.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.class_names import class_name
from deepwitness.core.results.attack import ClassMetric
from deepwitness.core.task import GradedTask, MeasuredTask
from deepwitness.reports.seeds import SeedCounts, nearest_failures, never_queried, unreached_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

Metrics: TypeAlias = dict[str, float]
"""Fractions by name, with the task's main metric first."""
ACCURACY = "accuracy"

_worst_cases: WeakKeyDictionary[Suite, list[Case]] = WeakKeyDictionary()
_attacked_metrics: WeakKeyDictionary[Suite, Metrics] = WeakKeyDictionary()
"""A report asks for these several times, and they are slow to work out."""


def labelled_metrics(suite: Suite) -> Metrics | None:
    """Return the metrics of the unchanged inputs, or None if no labels have shown them."""
    if suite.data["correct"] is None:
        return None
    metrics: Metrics | None = suite.data.get("metrics")
    return metrics or {ACCURACY: suite.data["correct"] / suite.data["inputs"]}


def seed_metrics(suite: Suite) -> Metrics:
    """Return the metrics of the unchanged inputs. Without labels, their answers serve as labels."""
    if (metrics := labelled_metrics(suite)) is not None:
        return metrics
    if isinstance(task := suite.built_in_task, MeasuredTask) and has_all_seeds(suite):
        return task.metrics(*_answers(suite.seeds))
    return {ACCURACY: 1.0}


def attacked_metrics(suite: Suite) -> Metrics:
    """Return the metrics under attack, in which a seed that the attack never reached earns nothing.

    Accuracy counts it as wrong. A task's own metrics have no such rule, so they are NaN.
    """
    if not isinstance(suite.built_in_task, MeasuredTask):
        counts = SeedCounts.of(suite)
        unbroken = counts.correct - counts.broken - counts.unknown
        return {ACCURACY: (unbroken - len(unreached_seeds(suite))) / counts.inputs}
    bounds = upper_bounds(suite)
    return dict.fromkeys(bounds, math.nan) if unreached(suite) else bounds


def upper_bounds(suite: Suite) -> Metrics:
    """Return the metrics of the worst cases. A seed that was not attacked counts as it is."""
    task = suite.built_in_task
    if not isinstance(task, MeasuredTask):
        counts = SeedCounts.of(suite)
        return {ACCURACY: (counts.correct - counts.broken) / counts.inputs}
    if not has_all_seeds(suite):
        return seed_metrics(suite)
    if suite not in _attacked_metrics:
        _attacked_metrics[suite] = task.metrics(*_answers(worst_cases(suite)))
    return _attacked_metrics[suite]


def left_out(suite: Suite) -> int:
    """Return how many inputs have had too little attack for `attacked_metrics` to be trusted."""
    counts = SeedCounts.of(suite)
    if not isinstance(suite.built_in_task, GradedTask):
        return counts.left_out
    if not has_all_seeds(suite) or "damage_unfinished" not in suite.findings:
        return counts.inputs
    return len(suite.findings["damage_unfinished"])


def unreached(suite: Suite) -> int:
    """Return how many of the inputs that are `left_out` a limit kept the attack from reaching."""
    if not has_all_seeds(suite):
        return left_out(suite)
    if not isinstance(suite.built_in_task, GradedTask):
        return len(unreached_seeds(suite))
    findings, every = suite.findings, range(len(suite.seeds))
    rows = set(findings.get("damage_unfinished", every))
    # An attack that runs to its end may pass over an input, as DeepFool does over a wrong one.
    if any(findings.get("queries", ())):
        rows.intersection_update(findings.get("unfinished", every))
    return len(never_queried(suite, rows))


def has_all_seeds(suite: Suite) -> bool:
    """Return whether every input is stored, which those of an interrupted run may not be."""
    return sum(seed.region is not None for seed in suite.seeds) == int(suite.data["inputs"])


def worst_cases(suite: Suite) -> list[Case]:
    """Return each seed's test with the most damage, or its nearest failure, or else the seed."""
    if suite not in _worst_cases:
        seeds = [seed for seed in suite.seeds if seed.region is not None]
        if isinstance(task := suite.built_in_task, GradedTask):
            families = defaultdict(list)
            for case in suite.cases.values():
                if case.id == case.seed or case.has_own_answer:
                    families[case.seed].append(case)
            families_in_order = (families[seed.id] for seed in seeds)
            worst = [cases[task.damage(*_answers(cases)).argmax()] for cases in families_in_order]
        else:
            nearest = nearest_failures(suite)
            worst = [nearest.get(seed.id, seed) for seed in seeds]
        _worst_cases[suite] = worst
    return _worst_cases[suite]


def class_metrics(suite: Suite) -> list[ClassMetric]:
    """Return the main metric of each class, with the lowest under attack first."""
    task = suite.built_in_task
    if not isinstance(task, MeasuredTask) or not has_all_seeds(suite):
        return []
    seeds = [seed for seed in suite.seeds if seed.region is not None]
    attacked = task.class_metrics(*_answers(worst_cases(suite)))
    classes = [
        ClassMetric(
            label=class_name(index, suite.model.get("classes", [])),
            inputs=inputs,
            clean=clean,
            attacked=attacked[index][0],
        )
        for index, (clean, inputs) in task.class_metrics(*_answers(seeds)).items()
    ]
    classes.sort(key=lambda row: (row.attacked, -row.inputs, row.label))
    return [replace(row, attacked=math.nan) for row in classes] if unreached(suite) else classes


def _answers(cases: list[Case]) -> tuple[Array, Array]:
    """Return the model's answers for these cases, and the expected ones."""
    return np.array([case.observed for case in cases]), np.array([case.expected for case in cases])
