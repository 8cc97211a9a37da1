"""What one draw votes for: a class, or a side of each of the task's conditions.

A first few draws *select* the vote to count, and fresh ones are then counted. A draw whose outputs
are NaN votes for nothing, so it counts against whatever was selected.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol, TypeAlias, cast

import numpy as np
import torch

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.task import LinearTask
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS

Selection: TypeAlias = int | str | None
"""The vote that is counted. It is None if no selecting draw had a finite answer."""


class Ballot(Protocol):
    """The way in which the draws around one input vote."""

    @property
    def right(self) -> Selection:
        """Return the vote that means that the answer is the expected one."""

    def cast(self, batch: Batch, on_device: bool) -> Array:
        """Return each draw's vote, from the model's own runtime or from its copy on the device."""

    def select(self, votes: Array) -> Selection: ...

    def count(self, votes: Array, selected: Selection) -> Array:
        """Return one or more counts, each of which must be a majority for `selected` to hold."""

    def spoilt(self, votes: Array) -> int:
        """Return the number of draws that had no finite answer."""


def ballot_for(model: LoadedModel, expected: Array) -> Ballot:
    return (ClassBallot if model.task.has_classes else MedianBallot)(model, expected)


@dataclass(frozen=True)
class ClassBallot:
    """Each draw votes for its class, and the smoothed model gives the likeliest one."""

    model: LoadedModel
    expected: Array

    @property
    def right(self) -> Selection:
        return self._key(int(self.expected))

    def cast(self, batch: Batch, on_device: bool) -> Array:
        if on_device:
            return self.model.task.answers(_scores_on_device(self.model, batch))
        return self.model.original_answers(batch)

    def select(self, votes: Array) -> Selection:
        return next((key for key, _ in self._tally(votes).most_common(1)), None)

    def count(self, votes: Array, selected: Selection) -> Array:
        return np.array([self._tally(votes)[selected]])

    def spoilt(self, votes: Array) -> int:
        return int((votes == NO_LABEL).sum())

    def _tally(self, votes: Array) -> Counter[Selection]:
        classes, counts = np.unique(votes[votes != NO_LABEL], return_counts=True)
        return Counter(dict(zip(map(self._key, classes.tolist()), counts.tolist(), strict=True)))

    def _key(self, index: int) -> int | str:
        """A model that answers with names numbers them as they come, so only the name will do."""
        names = self.model.class_names if self.model.link == LABELS else []
        return names[index] if index < len(names) else index


@dataclass(frozen=True)
class MedianBallot:
    """The smoothed model gives each output's median, as in Chiang et al. (2020).

    A median meets a one-sided condition if most draws do, so each of the task's conditions has a
    vote of its own. The selection 0 says that all are met, and `k + 1` that condition `k` is not.
    The lowest count is at most that of the condition which is truly the weakest. So a bound from it
    holds for all of them together, and the confidence need not be divided among them.
    """

    model: LoadedModel
    expected: Array

    @property
    def right(self) -> Selection:
        return 0

    def cast(self, batch: Batch, on_device: bool) -> Array:
        """Return -1 for a condition that is met, 1 for one that is not, 0 for a tie, or NaN."""
        model, task = self.model, cast(LinearTask, self.model.task)
        scores = _scores_on_device(model, batch) if on_device else model.original_scores(batch)
        violations = task.violations(torch.from_numpy(scores).double(), self.expected, None)
        # A condition allows for rounding, so an answer may miss it narrowly and still be right.
        expected = np.broadcast_to(self.expected, (len(scores), *self.expected.shape)).copy()
        is_wrong = task.differs(task.answers(scores), expected)
        return np.asarray(np.minimum(np.sign(violations.numpy()), is_wrong[:, None]))

    def select(self, votes: Array) -> Selection:
        against = (votes > 0).sum(0)
        return int(against.argmax()) + 1 if 2 * against.max() > len(votes) else 0

    def count(self, votes: Array, selected: Selection) -> Array:
        if selected == 0:
            return np.asarray((votes < 0).sum(0))
        return np.array([(votes[:, cast(int, selected) - 1] > 0).sum()])

    def spoilt(self, votes: Array) -> int:
        return int(np.isnan(votes).any(1).sum())


def _scores_on_device(model: LoadedModel, batch: Batch) -> Array:
    with torch.no_grad():
        return to_numpy(model.scores(batch.to(model.device.home)))
