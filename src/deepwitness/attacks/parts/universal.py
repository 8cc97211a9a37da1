"""What the universal attacks share: inputs to learn from, and a test on others beside noise."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.job import MOST_ROWS, MOST_VALUES, AttackJob, Counterexamples
from deepwitness.attacks.parts.moves import unit
from deepwitness.core.arrays import Array

MOST_EXAMPLES = 2000


def examples(job: AttackJob) -> tuple[AttackJob, Array]:
    """A rehearsal on the training data, or else on every other seed; and the seeds not in it."""
    target, seeds = job.target, np.arange(len(job.open))
    most = int(np.clip(8 * MOST_VALUES // target.region.centres[0].numel(), 1, MOST_EXAMPLES))
    seen = seeds[:0] if job.train else seeds[::2][:most]
    inputs = job.train(most) if job.train else target.region.centres[seen]
    scores = torch.cat(
        [target.model.scores(part) for part in torch.split(inputs, target.model.batch_size)]
    )
    return job.rehearsal(inputs, target.model.task.answers(scores.numpy())), ~np.isin(seeds, seen)


def within(change: Tensor, norm: str, radius: float) -> Tensor:
    if norm == "linf":
        return change.clamp(-radius, radius)
    return change * min(radius / max(float(change.norm()), 1e-30), 1)


def apply(job: AttackJob, name: str, change: Tensor, unseen: Array) -> Iterator[Counterexamples]:
    """Add one change to every open seed. On the unseen ones, try random noise of its size too."""
    waiting, tried, fooled, by_noise = np.flatnonzero(job.open), 0, 0, 0
    size = int(np.clip(MOST_VALUES // (8 * len(change)), 1, MOST_ROWS))
    noise = None
    for start in range(0, len(waiting), size):
        trial = job.trial(waiting[start : start + size])
        if noise is None:
            noise = trial.signs(len(change))
            noise = trial.radius * (noise if trial.space.norm == "linf" else unit(noise))
        if trial.afford(2):
            fresh, control = unseen[trial.seeds], job.trial(trial.seeds)
            # The noise is a control and no part of the attack, so it leaves each seed as it was.
            set_aside = job.target.set_aside.copy()
            by_noise += int(
                control.evaluate(noise.expand(len(trial), -1)).failed.numpy()[fresh].sum()
            )
            job.target.set_aside[:] = set_aside
            trial.evaluate(change.expand(len(trial), -1))
            yield Counterexamples(name, *trial.finds.failures())
            tried, fooled = (
                tried + int(fresh.sum()),
                fooled + int((~job.open[trial.seeds])[fresh].sum()),
            )
    own = {"attack": name, "unseen": tried, "broken": fooled, "broken_by_noise": by_noise}
    job.findings.setdefault("universal", []).append(own)
