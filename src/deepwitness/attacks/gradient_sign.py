"""The fast gradient sign method, and the attacks that repeat it.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. `evaluate`
records failures, and `probe` does not.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Transform, Trial
from deepwitness.attacks.parts.updates import ascend, random_start

NORMS = ("linf", "l2")
ITERATIVE_CLAUSE = "4.4.2.1.4"


@attack("fgsm", norms=NORMS, etsi="4.4.2.1.3")
def fgsm(trial: Trial) -> None:
    """One step of the whole radius (Goodfellow, Shlens and Szegedy, 2015)."""
    _iterate(trial, trial.zeros(), 1, 1.0)


@attack("bim", norms=NORMS, etsi=ITERATIVE_CLAUSE)
def bim(trial: Trial, *, steps: int = 40, step: float = 0.1) -> None:
    """The basic iterative method (Kurakin et al., 2017). A `step` is a share of the radius."""
    _iterate(trial, trial.zeros(), steps, step)


@attack("pgd", norms=(*NORMS, "l1", "l0"), etsi=ITERATIVE_CLAUSE)
def pgd(trial: Trial, *, steps: int = 40, step: float = 0.1, restarts: int = 1) -> None:
    """Projected gradient descent from a random start (Madry et al., 2018)."""
    for _ in range(restarts):
        _iterate(trial.fork(), random_start(trial), steps, step)


@attack("momentum", norms=NORMS, etsi=ITERATIVE_CLAUSE)
def momentum(trial: Trial, *, steps: int = 20, step: float = 0.1, decay: float = 1.0) -> None:
    """The momentum iterative method (Dong et al., 2018)."""
    _iterate(trial, trial.zeros(), steps, step, decay)


@attack("diverse-inputs", norms=NORMS, etsi=ITERATIVE_CLAUSE, pictures=True)
def diverse_inputs(
    trial: Trial,
    *,
    steps: int = 20,
    step: float = 0.1,
    decay: float = 1.0,
    probability: float = 0.5,
) -> None:
    """Momentum, with some gradients taken on a randomly shrunk picture (Xie et al., 2019)."""
    layout, rng = trial.target.pictures, trial.rng
    assert layout is not None

    def draw_transform() -> Transform | None:
        if rng.random() >= probability:
            return None
        share = rng.uniform(0.9, 1)
        sizes = [max(int(share * side), 1) for side in (layout.height, layout.width)]
        padding = layout.height - sizes[0], layout.width - sizes[1]
        top, left = (int(rng.integers(room + 1)) for room in padding)

        def shrink_and_pad(points: Tensor) -> Tensor:
            small = functional.interpolate(layout.to_maps(points), sizes, mode="bilinear")
            sides = left, padding[1] - left, top, padding[0] - top
            return layout.from_maps(functional.pad(small, sides, mode="replicate"))

        return shrink_and_pad

    _iterate(trial, trial.zeros(), steps, step, decay, draw_transform)


def _iterate(
    trial: Trial,
    start: Tensor,
    steps: int,
    share: float,
    decay: float = 0.0,
    draw_transform: Callable[[], Transform | None] = lambda: None,
) -> None:
    """Take steps of a `share` of the radius, with momentum if there is a `decay`."""
    state = trial.state(change=start, velocity=torch.zeros_like(start))
    for _ in trial.steps(steps):
        if through := draw_transform():
            result = trial.probe(state.change, trial.loss, gradient=True, through=through)
        else:
            result = trial.evaluate(state.change, trial.loss, gradient=True)
        direction = result.gradient
        if decay:
            direction /= direction.abs().sum(1, keepdim=True).clamp(min=1e-37)
            direction = state.velocity = decay * state.velocity + direction
        state.change = ascend(trial, state.change, direction, share)
    if trial.can_continue():
        trial.evaluate(state.change)
