"""Sigma-zero (Cinà et al., 2025): gradient descent on a smooth count of the changed pixels.

A change x counts as x^2 / (x^2 + sigma), and is set to zero if it is below a threshold tau. The
`trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain` holds
the changes that keep within the data's range.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import adam, cosine
from deepwitness.core.norms import L0Box

FIRST_THRESHOLD = 0.3
THRESHOLD_STEP = 0.01
"""Tau rises by this share of the step size while the point fails, and else falls by it."""


@attack("sigma-zero", norms=("l0",), minimal=True)
def sigma_zero(trial: Trial, *, steps: int = 500, sigma: float = 0.001) -> None:
    """Descends a smooth L0 norm, and zeroes the changes below a threshold that adapts."""
    # Changes are shares of each feature's range here.
    state = trial.state(shares=trial.zeros(), tau=trial.full(FIRST_THRESHOLD))
    for step in trial.steps(steps):
        box, width, rate = trial.box, trial.domain.width, cosine(step, steps, 1, 0.1)
        assert isinstance(box, L0Box)
        result = trial.evaluate(state.shares * width, gradient=True)
        squares = box.spread(box.by_pixel(state.shares.square()), state.shares)
        l0_gradient = 2 * sigma * state.shares / (squares + sigma + 1e-12).square()
        l0_gradient /= state.shares.shape[1]
        gradient = l0_gradient - result.gradient * width * ~result.failed[:, None]
        gradient /= gradient.abs().amax(1, keepdim=True).clamp(min=1e-37)
        mean, rms = adam(state, gradient, step)
        moved = trial.domain.clamp((state.shares - rate * mean / rms) * width)
        shares = (moved / width).nan_to_num()
        state.tau = (state.tau + THRESHOLD_STEP * rate * (2 * result.failed - 1)).clamp(0, 1)
        large = box.by_pixel((shares.abs() >= state.tau[:, None]).float()) > 0
        state.shares = torch.where(box.spread(large, shares), shares, 0)
