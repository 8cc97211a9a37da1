"""What the judge knows about the damage that each seed's stored tests do.

*Damage* is a number from 0 to 1 that a `GradedTask` gives an answer, and that rises as the task's
metric falls. Under any other task nothing does damage.
"""

import numpy as np

from deepwitness.core.answers import are_finite
from deepwitness.core.arrays import Array
from deepwitness.core.task import GradedTask, Task


class StoredDamage:
    """Tracks the most damage that each seed, or one of its stored tests, does."""

    def __init__(self, task: Task, expected: Array) -> None:
        self._task, self._expected = task if isinstance(task, GradedTask) else None, expected
        self.most = np.zeros(len(expected))

    def add(self, answers: Array, seeds: Array) -> None:
        """Take note of stored cases with these answers."""
        if self._task is not None:
            np.maximum.at(self.most, seeds, self._of(answers, seeds))

    def record_rows(self, answers: Array, seeds: Array, eligible: Array) -> list[int]:
        """Return for each seed its most damaging eligible row, if that outdoes its stored cases."""
        damage = self._of(answers, seeds)
        rows = np.flatnonzero(eligible & (damage > self.most[seeds]))
        rows = rows[np.argsort(damage[rows], kind="stable")]
        return list(dict(zip(seeds[rows].tolist(), rows.tolist(), strict=True)).values())

    def _of(self, answers: Array, seeds: Array) -> Array:
        damage = np.zeros(len(seeds))
        if self._task is not None and (finite := are_finite(answers)).any():
            damage[finite] = self._task.damage(answers[finite], self._expected[seeds[finite]])
        return damage
