"""The boundary attack (Brendel, Rauber and Bethge, 2018), which sees only labels."""

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import unit
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

STARTS = 200
HALVINGS = 10
CHECK = 5
"""After so many steps, one goes only sideways, to see how often that stays across."""
SIDEWAYS_RATE, INWARD_RATE = 0.4, 0.25
"""The shares of successes that the two step sizes are steered to."""
ADAPTATION = 0.15


@attack("boundary", norms=("l2",), needs=Access.LABELS, minimal=True, etsi="4.4.3.2")
def boundary(trial: Trial, *, steps: int = 5000) -> None:
    """Starts at any failure, and walks along the boundary towards the seed."""
    own = trial.state(change=_start(trial), sideways=trial.full(0.05), inward=trial.full(0.01))
    own.done = ~own.change.any(1)
    for step in trial.steps(steps):
        checks, length = step % CHECK == 0, own.change.norm(dim=1, keepdim=True)
        radial, noise = unit(own.change), trial.normal() * (trial.domain.width > 0)
        across = unit(noise - (noise * radial).sum(1, keepdim=True) * radial)
        tried = unit(radial + own.sideways[:, None] * across) * length
        tried = trial.domain.clamp(tried if checks else tried * (1 - own.inward[:, None]))
        failed = trial.evaluate(tried).failed
        own.change = torch.where(failed[:, None], tried, own.change)
        if checks:
            own.sideways = _steered(own.sideways, failed, SIDEWAYS_RATE).clamp(max=1)
        else:
            own.inward = _steered(own.inward, failed, INWARD_RATE).clamp(max=0.5)
            own.inward = own.inward.maximum(own.sideways.square() / 8)


def _steered(sizes: Tensor, succeeded: Tensor, rate: float) -> Tensor:
    return (sizes * (ADAPTATION * (succeeded.float() - rate)).exp()).clamp(min=1e-7)


def _start(trial: Trial) -> Tensor:
    """Another seed, or noise, that fails; and then the nearest failure on the way there."""
    found, inner, centres = trial.zeros(), trial.fork(), trial.target.region.centres
    own = inner.state()
    for step in inner.steps(STARTS):
        others = centres[inner.rng.integers(len(centres), size=len(inner))]
        tried = [
            inner.domain.clamp((others - inner.space.centres).flatten(1) / inner.space.unit),
            inner.domain.uniform(inner.rng),
            inner.domain.random_corners(inner.rng),
        ][step % 3]
        own.done = inner.evaluate(tried).failed
        found[inner.rows[own.done]] = tried[own.done]
    inner = trial.fork()
    own = inner.state(far=found.clone(), near=trial.zeros(), done=~found.any(1))
    for _ in inner.steps(HALVINGS):
        failed = inner.evaluate(middle := (own.near + own.far) / 2).failed[:, None]
        own.near, own.far = own.near.where(failed, middle), middle.where(failed, own.far)
        found[inner.rows] = own.far
    return found
