"""Spatially transformed adversarial examples (Xiao et al., 2018): each pixel moves a little.

The `trial` runs the model on a batch of seeds, each resampled by a *flow*: a move for each pixel.
"""

from typing import Any

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import adam
from deepwitness.core.images import ImageLayout
from deepwitness.core.norms import NORMS
from deepwitness.regions.flow import Flow


def _flow(layout: ImageLayout, valid_range: Any, parameters: dict[str, Any]) -> Flow:
    return Flow(layout, parameters["limit"])


@attack("spatial-flow", norms=NORMS, pictures=True, renderer=_flow, etsi="4.4.2.2.1", width=16)
def spatial_flow(
    trial: Trial, *, limit: float = 2.0, steps: int = 100, tau: float = 0.05, rate: float = 0.05
) -> None:
    """Moves each pixel by up to `limit` pixels along each axis. `tau` weighs the flow's
    roughness."""
    layout, state = trial.target.pictures, trial.state(flow=trial.zeros())
    assert layout is not None

    def roughness(changes: Tensor) -> Tensor:
        """Return the paper's flow loss, with the flow measured in halves of the picture's side."""
        flow = changes.view(-1, 2, layout.height, layout.width)
        sums = [(flow.diff(dim=axis).square().sum(1) + 1e-8).sqrt().sum() for axis in (2, 3)]
        return (sums[0] + sums[1]) * 4 / max(layout.height, layout.width)

    for step in trial.steps(steps):
        gradient = trial.evaluate(state.flow, gradient=True).gradient
        mean, rms = adam(state, gradient - tau * torch.func.grad(roughness)(state.flow), step)
        state.flow = trial.box.clamp(state.flow + rate * mean / rms)
