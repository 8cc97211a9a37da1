"""Simultaneous perturbation stochastic approximation (Uesato et al., 2018).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows, and its `domain` those within the data's range. `evaluate`
records failures, and `probe` does not.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import adam
from deepwitness.core.model import Access

FEWEST_STEPS = 20
"""Under a limit on queries, a step takes fewer samples, so that this many steps fit."""


@attack("spsa", norms=("linf", "l2"), needs=Access.SCORES, etsi="4.4.3.4", width=128)
def spsa(
    trial: Trial, *, steps: int = 100, samples: int = 64, delta: float = 0.01, rate: float = 0.5
) -> None:
    """Adam on a gradient estimated along `samples` random directions, `delta` to each side.

    The `rate` is a share of the radius.
    """
    state, features = trial.state(change=trial.zeros()), trial.box.lower.shape[1]
    affordable = max(min(trial.target.most_queries, 2**31) // (2 * FEWEST_STEPS), 1)
    count = int(min(samples, affordable))
    size = rate * trial.radius / (features**0.5 if trial.space.norm == "l2" else 1)
    for step in trial.steps(steps, cost=2 * count + 1):
        signs = trial.signs(len(trial), count, features)
        sides = state.change[:, None] + delta * torch.cat([signs, -signs], dim=1)
        up, down = trial.probe(trial.domain[:, None].clamp(sides)).value.chunk(2, dim=1)
        gradient = ((up - down).nan_to_num(0, 0, 0)[:, None] @ signs)[:, 0]
        mean, rms = adam(state, gradient, step)
        state.change = trial.box.clamp(state.change + size * mean / rms)
        trial.evaluate(state.change)
