"""Sigma-zero (Cinà et al., 2025): gradient descent on a smooth count of the changed pixels."""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import adam, cosine
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.norms import L0Box

FIRST_THRESHOLD = 0.3
THRESHOLD_STEP = 0.01


@attack("sigma-zero", norms=("l0",), minimal=True)
def sigma_zero(trial: Trial, *, steps: int = 500, sigma: float = 0.001) -> None:
    """Descends a smooth L0 norm, and zeroes the changes below a threshold that adapts."""
    # Changes are shares of each feature's range here.
    own = trial.state(shares=trial.zeros(), threshold=trial.full(FIRST_THRESHOLD))
    for step in trial.steps(steps):
        box, width, rate = trial.box, trial.domain.width, cosine(step, steps, 1, 0.1)
        assert isinstance(box, L0Box)
        look = trial.evaluate(own.shares * width, gradient=True)
        squares = box.spread(box.by_pixel(own.shares.square()), own.shares)
        count = 2 * sigma * own.shares / (squares + sigma + 1e-12).square() / own.shares.shape[1]
        gradient = count - look.gradient * width * ~look.failed[:, None]
        gradient /= gradient.abs().amax(1, keepdim=True).clamp(min=1e-37)
        mean, root = adam(own, gradient, step)
        shares = (
            trial.domain.clamp((own.shares - rate * mean / root) * width) / width
        ).nan_to_num()
        own.threshold = (own.threshold + THRESHOLD_STEP * rate * (2 * look.failed - 1)).clamp(0, 1)
        large = box.by_pixel((shares.abs() >= own.threshold[:, None]).float()) > 0
        own.shares = torch.where(box.spread(large, shares), shares, 0)
