"""RayS (Chen and Gu, 2020): a search for the corner whose ray meets a boundary soonest.

A ray is a vector of `signs` times a length. Its boundary lies between the lengths `low` and `high`.
The `trial` runs the model on a *change*, or perturbation, to each seed of a batch.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

PRECISION = 0.01
"""A ray's length is known well enough once it is known to within this share."""
TRY_SMALL_GAIN, TRY_HALF = 0, -1
"""While no length is known to pass, `low` holds one of these marks, which says what to try next."""


@attack("rays", norms=("linf",), needs=Access.LABELS, minimal=True)
def rays(trial: Trial, *, steps: int = 5000) -> None:
    """Flips the signs of ever smaller blocks, and keeps a flip if the ray then fails sooner."""
    features = trial.box.lower.shape[1]
    longest = trial.domain.width.amax(1)
    state = trial.state(signs=trial.zeros() + 1, high=longest, low=longest)
    state.has_failed = trial.full(False)
    # Blocks are numbered as in a binary heap: 1 is the whole input, and 2 and 3 are its halves.
    state.block = trial.full(0)
    positions = torch.arange(features, device=trial.device)
    for _ in trial.steps(steps):
        # Each row either flips its next block, or narrows down the length of its current ray.
        flipping = state.high - state.low <= PRECISION * state.high
        state.block = (state.block + flipping) % (2 << max(features - 1, 0).bit_length())
        level_size = 2 ** state.block.clamp(min=1).log2().floor().long()[:, None]
        block_of_feature = level_size + positions * level_size // features
        flips = block_of_feature == state.block[:, None]
        # Until a ray fails at all, whole random corners are tried too.
        flips |= (~state.has_failed & (state.block % 2 == 0))[:, None] & (trial.signs() > 0)
        signs = torch.where(flips & flipping[:, None], -state.signs, state.signs)
        just_flipped = state.low == TRY_SMALL_GAIN
        middle = (state.low + state.high) / 2
        length = torch.where(just_flipped, state.high * (1 - 4 * PRECISION), middle)
        length = torch.where(flipping, state.high, length.where(state.low >= 0, state.high / 2))
        failed = trial.evaluate(trial.domain.clamp(length[:, None] * signs)).failed
        state.signs = signs.where(failed[:, None], state.signs)
        state.has_failed = state.has_failed | failed
        mark = torch.where(flipping, TRY_SMALL_GAIN, torch.where(just_flipped, TRY_HALF, state.low))
        state.low = torch.where(failed, mark, state.low.where(flipping, length))
        state.high = length.where(failed, state.high)
