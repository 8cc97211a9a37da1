"""From a change that fails to the nearest one on its ray that fails within the region and grid.

Rounding an attack's result would lose about half of them, since they lie on a boundary.
"""

import numpy as np
import torch

from deepwitness.attacks.parts.trial import Trial

REACH = 1.2
"""A change of up to so many radii may still fail when it is cut to the region."""
PRECISION = 0.004
FARTHEST = 600
"""A tiny change must grow a lot before it survives rounding."""
MOST_STEPS = 20


def land(trial: Trial) -> None:
    """Gallops from the change's own length, up or down, and then bisects."""
    finds, slots = trial.finds, trial.finds.slots(trial.seeds)
    distances, known = finds.changes.distances[slots], trial.exact
    own = trial.state(
        change=torch.from_numpy(finds.changes.values[slots]),
        low=trial.full(0.0),
        high=trial.full(1.0 if known else torch.inf),
        gap=trial.full(0.125 if known else PRECISION),
    )
    firsts = np.isin(np.arange(len(slots)), np.unique(slots, return_index=True)[1])
    own.done = torch.from_numpy(~firsts | (distances > REACH * trial.radius))
    own.done |= known and trial.space.norm == "l0"
    trial.exact, trial.enough, trial.spare = True, 0, 0
    precision = 4 * PRECISION if known else PRECISION
    for step in range(MOST_STEPS):
        if not trial.afford():
            break
        shares = (own.low + own.high) / 2
        shares = torch.where(own.low > 0, shares, shares.maximum(own.high - own.gap))
        shares = torch.where(own.high.isinf(), own.low + own.gap if step else 1, shares)
        failed = trial.evaluate(own.change * shares[:, None]).failed
        own.low, own.high = own.low.where(failed, shares), shares.where(failed, own.high)
        own.gap = own.gap * (4 if step or known else 1)
        settled = own.high - own.low <= 1.01 * precision * own.high
        if trial.space.norm == "l0":
            settled |= failed
        own.done = (settled & own.high.isfinite()) | (own.low > FARTHEST)
