"""A rotation and a translation suffice (Engstrom et al., 2019).

The `trial` runs the model on a batch of seeds, each transformed by three *amounts*: the angle and
the two shifts, as shares of their limits.
"""

from typing import Any, Literal

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import ascend, random_start
from deepwitness.core.images import ImageLayout
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS
from deepwitness.regions.relations import Relations

ANGLES, SHIFTS = 31, 5
"""The paper's grid has this many angles, and this many shifts along each axis."""
STEP = 0.05
"""A gradient step is this share of the limits on the angle and the shift."""


def _relations(layout: ImageLayout, valid_range: Any, parameters: dict[str, Any]) -> Relations:
    limits = {"rotation": parameters["degrees"], "translation": parameters["shift"]}
    return Relations(limits, (), layout, valid_range)


@attack(
    "rotate-translate",
    norms=NORMS,
    needs=Access.LABELS,
    pictures=True,
    renderer=_relations,
    etsi="4.4.3.5",
)
def rotate_translate(
    trial: Trial,
    *,
    method: Literal["grid", "worst-of-k", "gradient"] = "grid",
    degrees: float = 30.0,
    shift: float = 0.1,
    k: int = 10,
    steps: int = 100,
) -> None:
    """Rotates by up to `degrees`, and moves by up to the share `shift` of the side. It tries a grid
    of 775 points, `k` random ones, or `steps` steps of gradient ascent."""
    if method == "gradient":
        state = trial.state(amounts=random_start(trial))
        for _ in trial.steps(steps):
            gradient = trial.evaluate(state.amounts, trial.loss, gradient=True).gradient
            state.amounts = ascend(trial, state.amounts, gradient, STEP)
    elif method == "worst-of-k":
        for _ in trial.steps(k):
            trial.evaluate(random_start(trial))
    else:
        grid = torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in (ANGLES, SHIFTS, SHIFTS)))
        # In a random order, a few tries see all of the range.
        grid = grid[trial.rng.permutation(len(grid))].to(trial.device)
        for step in trial.steps(len(grid)):
            trial.evaluate(grid[step].expand(len(trial), -1))
