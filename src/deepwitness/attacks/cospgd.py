"""CosPGD (Agnihotri, Jung and Keuper, 2024): PGD that attends to a pixel as far as it is right.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch.
"""

from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.abilities import PIXELS, Pixels
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import projected_ascent


@attack("cospgd", norms=("linf", "l2"), targeted=False, ability=PIXELS)
def cospgd(trial: Trial, *, steps: int = 40, step: float = 0.1) -> None:
    """PGD on a segmenter, which weighs each pixel by how like its label its probabilities are."""
    projected_ascent(trial, steps, step, lambda _: weighted_loss)


def weighted_loss(outcomes: OutcomeScores) -> Tensor:
    """Return the mean cross-entropy, each pixel's times its cosine with the one-hot label."""
    pixels = Pixels(outcomes)
    probabilities = pixels.logits.detach().softmax(1)
    lengths = probabilities.square().sum(1).sqrt()
    cosines = probabilities.gather(1, pixels.labels[:, None])[:, 0] / lengths
    return pixels.mean(cosines * pixels.cross_entropies())
