"""RayS (Chen and Gu, 2020): a search for the corner whose ray meets a boundary soonest."""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

PRECISION = 0.01


@attack("rays", norms=("linf",), needs=Access.LABELS, minimal=True)
def rays(trial: Trial, *, steps: int = 5000) -> None:
    """Flips the signs of ever smaller blocks, and keeps a flip if the ray then fails sooner."""
    features = trial.box.lower.shape[1]
    longest = trial.domain.width.amax(1)
    own = trial.state(signs=trial.zeros() + 1, high=longest, low=longest, known=trial.full(False))
    own.turn = torch.zeros(len(trial), dtype=torch.int64)
    for _ in trial.steps(steps):
        # Each row either tries its next block, or narrows down the radius of its last flip.
        flipping = own.high - own.low <= PRECISION * own.high
        own.turn = (own.turn + flipping) % (2 << max(features - 1, 0).bit_length())
        blocks = 2 ** own.turn.clamp(min=1).log2().floor().long()[:, None]
        inside = torch.arange(features) * blocks // features == own.turn[:, None] - blocks
        # Until a ray fails at all, whole random corners are tried too.
        wild = (~own.known & (own.turn % 2 == 0))[:, None] & (trial.signs() > 0)
        signs = torch.where((inside | wild) & flipping[:, None], -own.signs, own.signs)
        gallop = (own.high * (1 - 4 * PRECISION)).where(own.low == 0, (own.low + own.high) / 2)
        length = torch.where(flipping, own.high, gallop.where(own.low >= 0, own.high / 2))
        failed = trial.evaluate(trial.domain.clamp(length[:, None] * signs)).failed
        own.signs, own.known = signs.where(failed[:, None], own.signs), own.known | failed
        # A `low` of 0 means that a small gain is tried first, and -1 that it was there.
        after_failure = torch.where(flipping, 0, torch.where(own.low == 0, -1, own.low))
        own.low = torch.where(failed, after_failure, own.low.where(flipping, length))
        own.high = length.where(failed, own.high)
