"""The boundary attack (Brendel, Rauber and Bethge, 2018), which sees only labels.

A step goes `delta` along the sphere around the seed, and then `epsilon` towards the seed. Both are
shares of the current distance. The `trial` runs the model on a *change*, or perturbation, to each
seed of a batch. Its `domain` holds the changes that keep within the data's range.
"""

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import unit
from deepwitness.core.model import Access

START_TRIES, START_BISECTIONS = 200, 10
"""These limit the search for a first failure, and for the boundary between it and the seed."""
SPHERICAL_EVERY = 5
"""One step in this many only moves on the sphere, to see how often such a step still fails."""
SPHERICAL_RATE, INWARD_RATE = 0.4, 0.25
"""The two step sizes adapt until these shares of their steps still fail."""
ADAPTATION = 0.15
"""Each step changes the logarithm of its step size by less than this."""


@attack("boundary", norms=("l2",), needs=Access.LABELS, minimal=True, etsi="4.4.3.2")
def boundary(trial: Trial, *, steps: int = 5000) -> None:
    """Starts at any failure, and walks along the boundary towards the seed."""
    state = trial.state(change=_start(trial), delta=trial.full(0.05), epsilon=trial.full(0.01))
    state.done = ~state.change.any(1)
    for step in trial.steps(steps):
        only_spherical = step % SPHERICAL_EVERY == 0
        radial, noise = unit(state.change), trial.normal() * (trial.domain.width > 0)
        orthogonal = unit(noise - (noise * radial).sum(1, keepdim=True) * radial)
        distance = state.change.norm(dim=1, keepdim=True)
        candidate = unit(radial + state.delta[:, None] * orthogonal) * distance
        if not only_spherical:
            candidate = candidate * (1 - state.epsilon[:, None])
        candidate = trial.domain.clamp(candidate)
        failed = trial.evaluate(candidate).failed
        state.change = torch.where(failed[:, None], candidate, state.change)
        if only_spherical:
            state.delta = _adapt(state.delta, failed, SPHERICAL_RATE).clamp(max=1)
        else:
            state.epsilon = _adapt(state.epsilon, failed, INWARD_RATE).clamp(max=0.5)
            state.epsilon = state.epsilon.maximum(state.delta.square() / 8)


def _adapt(sizes: Tensor, succeeded: Tensor, rate: float) -> Tensor:
    return (sizes * (ADAPTATION * (succeeded.float() - rate)).exp()).clamp(min=1e-7)


def _start(trial: Trial) -> Tensor:
    """Find another seed or noise that fails, and bisect towards it. Rows without any stay zero."""
    starts, inner, centres = trial.zeros(), trial.fork(), trial.target.region.centres
    state = inner.state()
    for step in inner.steps(START_TRIES):
        others = centres[inner.rng.integers(len(centres), size=len(inner))]
        sources = [
            inner.domain.clamp(inner.space.changes(others)),
            inner.domain.uniform(inner.rng),
            inner.domain.random_corners(inner.rng),
        ]
        candidate = sources[step % len(sources)]
        state.done = inner.evaluate(candidate).failed
        starts[inner.rows[state.done]] = candidate[state.done]
    inner = trial.fork()
    state = inner.state(far=starts.clone(), near=trial.zeros(), done=~starts.any(1))
    for _ in inner.steps(START_BISECTIONS):
        middle = (state.near + state.far) / 2
        failed = inner.evaluate(middle).failed[:, None]
        state.near, state.far = state.near.where(failed, middle), middle.where(failed, state.far)
        starts[inner.rows] = state.far
    return starts
