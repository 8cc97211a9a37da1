"""How a suite holds what `stress` has measured.

The inputs are run in a random *order*, so that an unfinished run has measured a fair sample. Each
batch of them stores its results under each condition as arrays, whose keys end in the batch's
position in that order. The suite's findings hold the plan of the run.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from typing import Any, Self

import numpy as np

from deepwitness.core.answers import answer_json, as_answer, object_array
from deepwitness.core.arrays import Array
from deepwitness.suite.reader import Suite

FINDING = "stress"
"""The key of the plan among a suite's findings."""
SUBFOLDER = "stress"
"""An audit keeps the suite of its conditions in this folder, beside its own."""
SEVERITIES = 5

ORDER = "stress/order"
CLEAN = "stress/clean"
"""The `Outcome` of each unchanged input, in the order of the data."""
CLEAN_DAMAGE = "stress/clean damage"
OUTCOMES, DAMAGE = "stress/outcomes", "stress/damage"
"""Each batch has an array of shape (inputs, severities). Only a graded task has damage."""
ANSWERS, MOVED_LABELS = "stress/answers", "stress/moved labels"
"""A task with metrics of its own keeps these, one severity after the other."""
CLASS_ERRORS = "stress/class errors"
"""Such a task also has an error for each pair of an input and a class in it: first unchanged, and
then under each condition."""
GROUPS = "stress/groups"
"""A grouping has an array of shape (2, K), which pairs inputs with the groups that they are in."""


class Outcome(IntFlag):
    """What the model has made of one input."""

    WRONG = 1
    NOT_FINITE = 2
    FAILURE = 4
    """It is the mildest severity that is wrong beyond rounding, and the seed is right."""


def batch_key(kind: str, condition: str, position: int) -> str:
    return f"{kind}/{condition}/{position}"


def batches_of(arrays: Mapping[str, Array], kind: str, condition: str) -> list[Array]:
    """Return the arrays of one kind and condition, in the order in which their inputs were run."""
    prefix = f"{kind}/{condition}/"
    found = {int(key.removeprefix(prefix)): key for key in arrays if key.startswith(prefix)}
    return [arrays[found[position]] for position in sorted(found)]


def pack_answers(answers: Array) -> Array:
    """Return answers as an array of numbers. Boxes and masks become the bytes of their JSON."""
    if answers.dtype != object:
        return answers
    return np.frombuffer(json.dumps(answers.tolist(), default=answer_json).encode(), np.uint8)


def unpack_answers(packed: Array, are_objects: bool) -> Array:
    return object_array(map(as_answer, json.loads(packed.tobytes()))) if are_objects else packed


def inputs_done(arrays: Mapping[str, Array], conditions: Sequence[str]) -> dict[str, int]:
    """Return how many inputs have been run under each condition."""
    return {name: sum(map(len, batches_of(arrays, OUTCOMES, name))) for name in conditions}


def common_part(done: Mapping[str, int]) -> tuple[int, list[str]]:
    """Return how many inputs have been run under every condition that was reached, and those.

    `done` counts each condition's inputs. All figures rest on the same inputs, to be comparable.
    """
    reached = [name for name, inputs in done.items() if inputs]
    return min((done[name] for name in reached), default=0), reached


@dataclass(frozen=True)
class StressRecord:
    """The results for the inputs that have been run under each of the `conditions`."""

    plan: dict[str, Any]
    conditions: list[str]
    rows: Array
    """The positions of those inputs in the data, in ascending order."""
    outcomes: Array
    """Shape (rows, conditions, severities)."""
    errors: Array
    """Each input's mean error under each condition, from 0 to 1, with shape (rows, conditions)."""
    clean_outcomes: Array
    clean_errors: Array
    """These two have an entry for every input of the data."""
    is_graded: bool
    """Whether an error is the task's damage. Otherwise it is 1 for a wrong answer."""
    failures: int
    """The number of failures, which includes those of inputs that are not among `rows`."""

    @classmethod
    def of(cls, suite: Suite) -> Self:
        plan = suite.findings[FINDING]
        arrays = suite.learned([ORDER, CLEAN, CLEAN_DAMAGE, OUTCOMES, DAMAGE])
        found = {name: _joined(arrays, OUTCOMES, name) for name in plan["conditions"]}
        inputs, conditions = common_part({name: len(rows) for name, rows in found.items()})
        by_row = np.argsort(arrays[ORDER][:inputs])
        outcomes = _stacked([found[name][by_row] for name in conditions])
        errors, clean_errors = has(outcomes, Outcome.WRONG), has(arrays[CLEAN], Outcome.WRONG)
        if CLEAN_DAMAGE in arrays:
            errors = _stacked([_joined(arrays, DAMAGE, name)[by_row] for name in conditions])
            clean_errors = arrays[CLEAN_DAMAGE]
        return cls(
            plan=plan,
            conditions=conditions,
            rows=arrays[ORDER][:inputs][by_row],
            outcomes=outcomes,
            errors=errors.mean(2, dtype=np.float64),
            clean_outcomes=arrays[CLEAN],
            clean_errors=clean_errors.astype(np.float64),
            is_graded=CLEAN_DAMAGE in arrays,
            failures=sum(int(has(rows, Outcome.FAILURE).sum()) for rows in found.values()),
        )

    @property
    def figures(self) -> dict[str, Any] | None:
        """Return a task's own metrics, unless a run was killed before it could work them out."""
        figures: dict[str, Any] | None = self.plan.get("figures")
        if figures is None or figures["inputs"] != len(self.rows):
            return None
        return figures if list(figures["conditions"]) == self.conditions else None


def has(outcomes: Array, flag: Outcome) -> Array:
    return np.asarray(outcomes & flag.value > 0)


def _joined(arrays: Mapping[str, Array], kind: str, condition: str) -> Array:
    nothing = np.zeros((0, SEVERITIES), np.uint8)
    return np.concatenate([nothing, *batches_of(arrays, kind, condition)])


def _stacked(by_condition: Sequence[Array]) -> Array:
    return np.stack(by_condition, 1) if by_condition else np.zeros((0, 0, SEVERITIES), np.uint8)
