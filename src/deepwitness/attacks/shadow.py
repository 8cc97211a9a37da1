"""The shadow attack (Ghiasi, Shafahi and Goldstein, 2020): large changes that look natural.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows.
"""

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import unit


@attack("shadow", norms=("linf", "l2"), pictures=True, etsi="4.4.2.1.8")
def shadow(
    trial: Trial,
    *,
    steps: int = 300,
    rate: float = 0.01,
    smooth: float = 0.3,
    colour: float = 1.0,
    alike: float = 0.5,
) -> None:
    """Gradient ascent with penalties that keep the change `smooth`, small in the mean of each
    `colour`, and `alike` in all channels."""
    layout, state = trial.target.pictures, trial.state(change=trial.zeros())
    assert layout is not None
    length = rate * state.change.shape[1] ** 0.5

    def penalty(changes: Tensor) -> Tensor:
        maps = layout.to_maps(changes)
        total_variation = sum(maps.diff(dim=axis).abs().sum((1, 2, 3)) for axis in (2, 3))
        means, dissimilarity = maps.abs().mean((2, 3)), (maps - maps.roll(1, 1)).square()
        return (
            smooth * torch.as_tensor(total_variation).square().sum() / changes.shape[1]
            + colour * means.square().sum()
            + alike * dissimilarity.sum()
        )

    for _ in trial.steps(steps):
        gradient = trial.evaluate(state.change, trial.loss, gradient=True).gradient
        gradient -= torch.func.grad(penalty)(state.change)
        state.change = trial.box.clamp(state.change + length * unit(gradient))
