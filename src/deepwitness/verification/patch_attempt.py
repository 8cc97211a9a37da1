"""Decides whether a seed is robust against a patch, one place after another.

Interval bounds go through a batch of places at once, as in Chiang et al. (2020). Each place that
they leave open is then a verification problem of its own, in which only the patch's pixels are
free. A *place* is the row and the column of a patch's top left pixel, and a *clause* is one way to
fail, such as one wrong class.
"""

from collections.abc import Generator, Iterator

import numpy as np

from deepwitness.bounds import intervals
from deepwitness.bounds.robustness import prove_by_intervals
from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.patches import PatchBox
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.candidates import Candidates
from deepwitness.verification.robustness import robustness


def robustness_attempt(model: GraphModel, box: Box, expected: Array, attack: bool) -> Attempt:
    """Return an attempt to prove that all of one seed's box gives the `expected` answer."""
    if isinstance(box, PatchBox):
        return PatchAttempt(model, box, expected)
    return Attempt(robustness(model, box, expected), attack)


class PatchAttempt(Attempt):
    """Proves its clauses only together, once every place has been proved."""

    def __init__(self, model: GraphModel, box: PatchBox, expected: Array) -> None:
        super().__init__(robustness(model, box, expected), attack=False)
        self._model, self._box, self._expected = model, box, expected

    def _run(self) -> Iterator[Candidates | None]:
        model = self._model
        for places in self._box.all_places().split(max(model.batch_size // 4, 1)):
            boxes = self._box.at_places(places)
            expected = np.asarray(self._expected)[None].repeat(len(places), 0)
            proved = prove_by_intervals(model, boxes, expected)
            self._budget.spend(intervals.COST * model.cost().of(len(places)))
            yield None
            for row in np.flatnonzero(~proved).tolist():
                # A bound method would hold the attempt itself, and not its proxy.
                if not (yield from PatchAttempt._prove_place(self, boxes[row : row + 1])):
                    self.open[:] = False
                    return
        self.proved[:], self.open[:] = True, False

    def _prove_place(self, box: Box) -> Generator[Candidates | None, None, bool]:
        attempt = Attempt(robustness(self._model, box, self._expected), attack=False)
        while attempt.goes_on:
            yield from attempt.advance(self._budget)
            self.rounds += 1
            self.root_bounds, self.nbytes = attempt.root_bounds, attempt.nbytes
            yield None
        self.falsified, self.reason = attempt.falsified, attempt.reason
        return bool(attempt.proved.all())
