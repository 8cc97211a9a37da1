"""A patch for each picture, whose place and content are both optimised along the gradient.

A *place* is the row and the column of a patch's top left pixel. Its *promise* is what the best
content there would add to the loss if the model were linear. So on a linear model, the first patch
that is tried is the best of all. The content is then improved by gradient ascent on its own pixels.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.annealed_pgd import annealed_step
from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.core.box import Box
from deepwitness.core.patches import PATCH, PatchBox, best_places, patch_radii

SHORT_STEPS = 5
"""A place is judged after this many steps on its content."""
SHRINKING_STEPS = 8
"""Each smaller patch gets this many steps."""
TRIED = 1e-3
"""The promise of a place shrinks by this factor once one that it mostly overlaps has been tried."""


@attack("patch", norms=(PATCH,), width=14)
def patch(
    trial: Trial,
    *,
    steps: int = 40,
    places: int = 8,
    random_start: bool = False,
    shrink: bool = False,
) -> None:
    """Tries the `places` that the gradient favours, and then half as many beside the best so far.
    The best patch gets `steps` more steps. With `random_start`, places and contents are random.
    With `shrink`, a broken seed is then attacked with ever smaller patches."""
    _search(trial.fork(), steps, places, random_start)
    if shrink and not trial.seeks_damage:
        _shrink(trial)


def patch_box(trial: Trial) -> PatchBox:
    """Return the changes that a trial in the region of `--patch` allows."""
    assert isinstance(trial.box, PatchBox)
    return trial.box


def _shrink(trial: Trial) -> None:
    """Attack the broken seeds with each smaller size in turn, until one does not break them."""
    box, larger = patch_box(trial), trial.radius
    for size in reversed(patch_radii(larger, box.proportions)[1:-1]):
        smaller, smaller_box = trial.fork(), replace(box, radius=size)
        distances = trial.best.changes.distances[trial.best.slots(trial.seeds)]
        if not (distances <= larger).any():
            return
        smaller.space, smaller.stop_distance = replace(trial.space, box=smaller_box), size + 0.5
        smaller.state(done=trial.tensor(distances > larger))
        _search(smaller, SHRINKING_STEPS, places=1, random_start=False)
        larger = size


def _search(trial: Trial, steps: int, places: int, random_start: bool) -> None:
    search = trial.state(best_loss=trial.full(-math.inf), gradient=trial.zeros())
    for _ in trial.steps(0 if random_start else 1):
        search.gradient = trial.probe(trial.zeros(), _loss(trial), gradient=True).gradient
    if not trial.can_continue():
        return
    _start(trial, search)
    if places > 1:
        for number in range(places + places // 2):
            if not trial.can_continue():
                return
            box = patch_box(trial)
            if number < places:
                place, start = _next_place(box, search), search.corner
            else:
                place = _beside(trial, search.best_place)
                start = torch.where(search.best_change != 0, search.best_change, search.corner)
            _ascend(trial, search, place, start, SHORT_STEPS)
    _ascend(trial, search, search.best_place, search.best_change, steps)


def _loss(trial: Trial) -> Loss:
    """Return the usual loss, unless an untargeted attack aims at one wrong class. It is then enough
    for that class to overtake the label."""
    only_aims = trial.target_labels is not None and trial.target.target_labels is None
    return OutcomeScores.target_lead if only_aims else trial.loss


def _start(trial: Trial, search: State) -> None:
    """Find each pixel's best value and each place's promise. Without a slope, both are random."""
    box = patch_box(trial)
    signs = torch.where(search.gradient != 0, search.gradient.sign(), trial.signs())
    search.corner = torch.where(signs > 0, box.upper, box.lower)
    promise = box.sums(search.gradient * search.corner)
    has_promise = promise.flatten(1).any(1)[:, None, None]
    search.promise = promise.where(has_promise, box.sums(box.width) * trial.uniform(*promise.shape))
    search.best_place = _within_frames(box, best_places(search.promise))
    search.best_change = search.corner


def _next_place(box: PatchBox, search: State) -> Tensor:
    """Return each row's most promising place, and mark those around it as tried."""
    place = best_places(search.promise)
    near = [
        2 * (torch.arange(count, device=place.device) - place[:, axis, None]).abs() <= side
        for axis, (count, side) in enumerate(zip(search.promise.shape[1:], box.patch, strict=True))
    ]
    is_tried = near[0][:, :, None] & near[1][:, None, :]
    search.promise = torch.where(is_tried, TRIED * search.promise, search.promise)
    return _within_frames(box, place)


def _beside(trial: Trial, places: Tensor) -> Tensor:
    """Move places at random, by up to a quarter of the patch or else by one pixel."""
    box = patch_box(trial)
    reach = [max(side // 4, 1) for side in box.patch]
    shifts = trial.rng.integers([-side for side in reach], reach, (len(trial), 2), endpoint=True)
    return _within_frames(box, places + trial.tensor(shifts))


def _within_frames(box: PatchBox, places: Tensor) -> Tensor:
    return places.clamp(*box.place_limits())


def _ascend(trial: Trial, search: State, place: Tensor, start: Tensor, steps: int) -> None:
    """Improve the content at one place for each row, and keep the best patch in `search`."""
    inner, box = trial.fork(), patch_box(trial).at_places(place)
    state = inner.state(lower=box.lower, upper=box.upper, place=place, change=box.clamp(start))
    state.velocity, loss = trial.zeros(), _loss(trial)
    search.best_change, search.best_place = search.best_change.clone(), search.best_place.clone()
    for step in inner.steps(steps):
        is_last = step == steps - 1
        value, _, gradient = inner.evaluate(state.change, loss, gradient=not is_last)
        better = (value > search.best_loss[inner.rows]).nonzero()[:, 0]
        rows = inner.rows[better]
        search.best_loss[rows], search.best_place[rows] = value[better], state.place[better]
        search.best_change[rows] = state.change[better]
        if not is_last:
            box = Box(state.lower, state.upper)
            state.change = annealed_step(box, state.change, state.velocity, gradient, step / steps)
