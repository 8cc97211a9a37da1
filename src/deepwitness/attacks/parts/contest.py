"""Scores, and the losses on them. Each loss rises towards a failure."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

USUAL_LEAD = 10.0
"""Scores are scaled so that the median seed's best leads its second by this. So no attack
depends on the size of a model's logits, and constants mean the same for every model."""


@dataclass(frozen=True)
class Contest:
    scores: Tensor
    """(rows, outcomes). A regression's outcomes are each output's moves up and down."""
    labels: Tensor
    """The outcome that passes."""
    aims: Tensor | None = None
    """The outcome to bring about, if it is not just any other."""

    def margin(self) -> Tensor:
        """Carlini and Wagner's: by how much another outcome leads, or the aim."""
        sign, own, others = self._split()
        # `max` picks one of several equals, where `amax` would let their gradients cancel.
        return sign * (own - others.max(1).values)

    def odds(self) -> Tensor:
        """The log-odds against the label, or for the aim.

        Its gradient has the direction of the cross-entropy's, and never underflows.
        """
        sign, own, others = self._split()
        return sign * (own - others.logsumexp(1))

    def duel(self) -> Tensor:
        """By how much the aim leads the label, whatever the others do."""
        return self.margin() if self.aims is None else self.gaps(self.aims[:, None])[:, 0]

    def ratio(self) -> Tensor:
        """Croce and Hein's difference of logits ratio; with too few classes, its numerator."""
        places = 3 if self.aims is None else 4
        if self.scores.shape[1] < places:
            return self.duel()
        best = self.scores.topk(places).values
        return self.duel() / (best[:, 0] - best[:, 2:].mean(1) + 1e-12)

    def rivals(self, most: int) -> Tensor:
        """(rows, up to `most`): the aim, or else the other outcomes, the highest first."""
        if self.aims is not None:
            return self.aims[:, None]
        return self._split()[2].topk(min(most, self.scores.shape[1] - 1)).indices

    def gaps(self, outcomes: Tensor) -> Tensor:
        return self.scores.gather(1, outcomes) - self.scores.gather(1, self.labels[:, None])

    def boundaries(self, most: int) -> Tensor:
        """(rows, up to `most`): functions that are zero on the faces that may lie nearest."""
        return self.gaps(self.rivals(most)) if self.aims is None else self.margin()[:, None]

    def _split(self) -> tuple[int, Tensor, Tensor]:
        sign, chosen = (-1, self.labels) if self.aims is None else (1, self.aims)
        own = self.scores.gather(1, chosen[:, None])[:, 0]
        return sign, own, self.scores.scatter(1, chosen[:, None], -math.inf)


Loss: TypeAlias = Callable[[Contest], Tensor]
"""A value for each row, or several."""


def scale_of(scores: Tensor) -> float:
    """Return the factor that gives these scores of some seeds the usual lead.

    It rests on medians, so that a few rows with huge scores do not change it.
    """
    ranked = scores.double().nan_to_num().sort(descending=True).values[:, :3]
    lead = float((ranked[:, 0] - ranked[:, min(1, ranked.shape[1] - 1)]).median())
    # A few seeds may all lie on a boundary. The third score then shows the scale, unless its class
    # is masked.
    spread = float((ranked[:, 0] - ranked[:, -1]).minimum(ranked[:, 0].abs()).median())
    return USUAL_LEAD / (max(lead, spread / 10) or 1)
