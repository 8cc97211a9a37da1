"""The adversarial patch (Brown et al., 2017): one sticker for all pictures.

It is trained by expectation over transformation, on random *views* of it: moved, shrunk, turned and
lit. Its content has the shape (channels, height, width), and runs from 0 to 1 over the valid range.
The `job` holds the model and the seeds. A *trial* runs the model on changes to a batch of seeds.
"""

import base64
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.job import AttackJob, Counterexamples, trial_size
from deepwitness.attacks.parts.losses import USUAL_LEAD
from deepwitness.attacks.parts.stickers import Viewing
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.attacks.parts.universal import TRAINING_SHARE, training_job
from deepwitness.attacks.parts.updates import adam, cosine, unit
from deepwitness.attacks.patch import patch_box
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.patches import PATCH

NAME = "universal-patch"
CONFIDENCE = USUAL_LEAD / 5
"""A view adds no more to the loss once a wrong answer leads by this."""
WHITE = 255
"""The finished patch has 8 bits, so that its PNG file is exactly what was measured."""
PICTURE_COUNTS = "unseen", "broken", "broken_by_noise"
VIEW_COUNTS = "views", "failing_views", "failing_views_of_noise"
"""The result's names for how many were tried, failed with the patch, and failed with noise."""


@attack(NAME, norms=(PATCH,), whole=True, joint=True)
def universal_patch(
    job: AttackJob,
    *,
    steps: int = 300,
    batch: int = 16,
    rate: float = 0.15,
    degrees: float = 20.0,
    scale: float = 0.7,
    light: float = 0.1,
    views: int = 10,
) -> Iterator[Counterexamples]:
    """One patch for all pictures, which is turned by up to `degrees`, shrunk down to `scale`, and
    changed in contrast and brightness by up to `light`. Each picture gets `views` views of it."""
    training, unseen = training_job(job)
    box = patch_box(training.trial(np.arange(1)))
    viewing = Viewing(box.patch, degrees, scale, light)
    start = box.random(job.target.rng, box.layout.channels, *box.patch)
    with job.target.budget.share(TRAINING_SHARE):
        content, steps_taken = _train(training, viewing, start, steps, batch, rate)
    if steps_taken < steps:
        job.warnings.append(
            f"time ran out after {steps_taken:,} of the {steps:,} steps of training the patch, so "
            "a stronger one may exist."
        )
    pixels = (WHITE * content).round()
    job.findings["patch"] = {
        "shape": list(pixels.shape),
        "pixels": base64.b64encode(to_numpy(pixels).astype(np.uint8).tobytes()).decode(),
        "degrees": viewing.largest_angle,
        "scale": scale,
        "light": light,
    }
    yield from _measure(job, viewing, pixels / WHITE, start.round(), unseen, views)


def _train(
    job: AttackJob, viewing: Viewing, content: Tensor, steps: int, batch: int, rate: float
) -> tuple[Tensor, int]:
    """Return the content after Adam's steps on fresh views, and the number of steps taken."""
    target, moments = job.target, State()
    for step in range(steps):
        if target.out_of_time():
            return content, step
        trial = job.trial(target.rng.integers(len(job.open), size=target.budget.fitting(batch)))
        box, content = patch_box(trial), content.detach().requires_grad_()
        with torch.enable_grad():
            changes = viewing.draw(box, target.rng).pasted(content, box)
        value, _, gradient = trial.probe(changes.detach(), trial.loss, gradient=True)
        if not trial.seeks_damage:
            gradient *= (value < CONFIDENCE)[:, None]
        # The scale of a damage loss is the task's own, and Adam's epsilon must not swamp it.
        with torch.enable_grad():
            gain = (changes * unit(gradient.ravel()).view_as(gradient)).sum()
        (slope,) = torch.autograd.grad(gain, content)
        mean, rms = adam(moments, slope, step)
        content = (content.detach() + cosine(step, steps, rate, rate / 10) * mean / rms).clamp(0, 1)
    return content, steps


def _measure(
    job: AttackJob, viewing: Viewing, content: Tensor, noise: Tensor, unseen: Array, views: int
) -> Iterator[Counterexamples]:
    """Try fresh views on every seed, and record how the patch compares with noise on unseen ones.

    Seeds that an earlier attack has broken count too, since the rest would be the hardest.
    """
    target, tallies = job.target, np.zeros((3, len(unseen)), dtype=np.int64)
    target.start_asking_original()
    first = target.region.centres[0]
    size = target.budget.fitting(trial_size(8 * first.numel(), first.device))
    can_fail = _can_fail(job)
    seeds = np.flatnonzero(can_fail | job.waiting)
    # Every seed gets one view before any gets a second, in case time runs out.
    for _, start in product(range(views), range(0, len(seeds), size)):
        if target.out_of_time():
            break
        trial = job.trial(seeds[start : start + size])
        for _ in trial.steps(1, cost=2):
            box = patch_box(trial)
            view = viewing.draw(box, trial.rng)
            # The noise is a control and no part of the attack, so nothing of it is recorded.
            control = trial.probe(_on_grid(trial, view.pasted(noise, box)))
            result = trial.evaluate(view.pasted(content, box))
            tallies[0, trial.seeds] += 1
            tallies[1:, trial.seeds] += to_numpy(torch.stack([result.failed, control.failed]))
        broken, points = trial.best.failures()
        is_new = np.flatnonzero(job.open[broken])
        yield Counterexamples(NAME, broken[is_new], points[is_new])
    counted = tallies[:, unseen & can_fail]
    counts = dict(zip(PICTURE_COUNTS, (counted > 0).sum(1).tolist(), strict=True))
    counts |= dict(zip(VIEW_COUNTS, counted.sum(1).tolist(), strict=True))
    job.findings.setdefault("universal", []).append({"attack": NAME, **counts})


def _on_grid(trial: Trial, changes: Tensor) -> Tensor:
    return trial.space.changes(trial.space.allowed.project(trial.space.points(changes)))


def _can_fail(job: AttackJob) -> Array:
    """Return a mask of the seeds that the model gets right, and whose label is not the target."""
    target, correct = job.target, job.open.copy()
    closed, size = np.flatnonzero(~job.open), target.model.batch_size
    for start in range(0, len(closed), size):
        seeds = closed[start : start + size]
        answers = target.model.original_answers(target.batch(target.region.centres[seeds], seeds))
        correct[seeds] = ~target.model.task.differs(answers, target.expected[seeds])
    if target.target_labels is not None:
        correct &= target.target_labels != target.expected
    return correct
