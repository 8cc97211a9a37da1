"""The margins that a search follows, from one picture's candidates before suppression.

They are those of the boxes that remain, so they agree with the verdict on the answer. But which
boxes remain can hang on a tie: between two scores, between two classes, or between an IoU and the
threshold of suppression. A failure that such a tie could undo gets next to no margin, since it
might not show in another runtime.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks.boxes.failures import Demands, margins_of
from deepwitness.tasks.boxes.suppression import Scored, Suppression

GOLDEN_RATIO = 0.6180339887


class Ranked(NamedTuple):
    """One picture's candidates, each with its best and its second class."""

    candidates: Scored
    leads: Tensor
    """By how much each box's best class scores above its second."""
    runners_up: Array

    @classmethod
    def of(cls, table: Tensor) -> "Ranked":
        """Read columns of four corners, the score, the lead, the class and the second class."""
        classes, runners_up = table[:, 6:].detach().long().numpy().T
        return cls(Scored(table[:, :4], table[:, 4], classes), table[:, 5], runners_up)

    def margins(self, demands: Demands, confidence: float, suppression: Suppression) -> Tensor:
        """Return the margin of each outcome."""
        # Weak boxes suppress no better ones, and they show the way to an invented object.
        rows = replace(suppression, lowest=0).kept(self.candidates)
        found, leads = suppression.chosen(self.candidates, rows), self.leads[torch.from_numpy(rows)]
        margins = margins_of(found, demands, confidence, leads).by_outcome()
        largest = float(margins.detach().max())
        if largest > MARGIN and not self._fails_despite_ties(demands, confidence, suppression):
            # The gradient stays as it is, so that a search moves on from the tie.
            doubt = margins.detach().clamp(min=0) * (1 - MARGIN / 10 / largest)
            return margins - doubt
        return margins

    def _fails_despite_ties(
        self, demands: Demands, confidence: float, suppression: Suppression
    ) -> bool:
        """Return whether the boxes still fail once their ties are broken one way and the other."""
        boxes, scores, classes = self.candidates
        # This pattern differs widely between neighbouring boxes, which are the likeliest to tie.
        pattern = torch.arange(len(scores), dtype=torch.float64) * GOLDEN_RATIO % 1 - 0.5
        swapped = np.where(self.leads.detach().numpy() < MARGIN / 2, self.runners_up, classes)
        for sign, other_classes in ((1, classes), (-1, swapped)):
            nudged = Scored(
                boxes.detach(), scores.detach() + sign * MARGIN * pattern, other_classes
            )
            overlap = suppression.overlap and suppression.overlap + sign * MARGIN / 2
            found = replace(suppression, lowest=confidence, overlap=overlap).chosen(nudged)
            if not margins_of(found, demands, confidence).by_outcome().max() > 0:
                return False
        return True
