"""Universal adversarial perturbations (Moosavi-Dezfooli et al., 2017)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from deepwitness.attacks import attack
from deepwitness.attacks.deepfool import deepfool
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.universal import apply, examples, within

DEEPFOOL_STEPS = 6


@attack("universal", norms=("linf", "l2"), targeted=False, whole=True, joint=True, etsi="4.4.3.7")
def universal(
    job: AttackJob, *, epochs: int = 5, batch: int = 32, rate: float = 0.8, most: int = 500
) -> Iterator[Counterexamples]:
    """One change for all inputs: the sum of DeepFool's steps for those that it does not yet break.

    It learns from up to `most` inputs, a `batch` at a time, until it breaks the share `rate`.
    """
    rehearsal, unseen = examples(job)
    everyone = rehearsal.trial(np.arange(min(len(rehearsal.open), most)))
    space, rng = everyone.space, job.target.rng
    best = change = torch.zeros(space.box.lower.shape[1])
    highest = -1.0
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(len(everyone)), -(-len(everyone) // batch)):
            trial = rehearsal.trial(rows)
            standing = ~trial.probe(trial.domain.clamp(change.expand(len(rows), -1))).failed.numpy()
            if job.target.out_of_time() or not standing.any():
                continue
            moved = trial.space.points(trial.domain.clamp(change.expand(len(rows), -1)))[standing]
            again = job.rehearsal(moved, rehearsal.target.expected[rows[standing]])
            trial = again.trial(np.arange(len(moved)))
            trial.space = replace(trial.space, norm="l2")  # As in the paper, whatever the ball.
            trial.roam(spare=0, thrifty=False)
            deepfool(trial, steps=DEEPFOOL_STEPS)
            steps = torch.from_numpy(trial.finds.changes.values).sum(0)
            change = within(change + steps, space.norm, space.radius)
        broken = everyone.probe(space.domain.clamp(change.expand(len(everyone), -1))).failed
        if (share := float(broken.float().mean())) > highest:
            best, highest = change, share
        if highest >= rate or job.target.out_of_time():
            break
    yield from apply(job, "universal", best, unseen)
