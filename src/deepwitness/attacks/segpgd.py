"""SegPGD (Gu et al., 2022): PGD that attends first to the pixels that are still right.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch.
"""

from functools import partial

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.abilities import PIXELS, Pixels
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import projected_ascent


@attack("segpgd", norms=("linf", "l2"), targeted=False, ability=PIXELS)
def segpgd(trial: Trial, *, steps: int = 40, step: float = 0.1) -> None:
    """PGD on a segmenter, in which the weight of the wrong pixels rises from 0 to a half."""
    projected_ascent(
        trial, steps, step, lambda done: partial(weighted_loss, wrong_weight=done / (2 * steps))
    )


def weighted_loss(outcomes: OutcomeScores, wrong_weight: float) -> Tensor:
    """Return the pixels' mean weighted cross-entropy. `wrong_weight` is the paper's lambda."""
    pixels = Pixels(outcomes)
    weights = torch.where(pixels.are_right(), 1 - wrong_weight, wrong_weight)
    return pixels.mean(weights * pixels.cross_entropies())
