"""The default attack on a `GradedTask`: rounds of growing length, for the most damaging tests.

*Damage* is a number from 0 to 1 that rises as the task's metric falls. Every seed has a round
before any has the next. The `job` holds the seeds, and the model as its `target`.
"""

from collections.abc import Iterator

import numpy as np

from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.box_task import BoxTask
from deepwitness.core.model import Access

SHORT_ROUNDS = ("damage-pgd:steps=25:random_start", "damage-pgd:steps=15:loss=alternative")
LONG_ROUND = "damage-pgd:steps=100"
LEAST_GAIN = 0.001
"""A seed gets a longer round only if the last ones have added this much damage."""
SEARCH_STEPS = (1000, 5000)
"""The rounds without gradients, after the first."""


def first_round(job: AttackJob, search: str) -> Iterator[Counterexamples]:
    """Give each seed the minimum of attack. `search` names the attack without gradients."""
    if Access.GRADIENTS in job.target.model.access:
        spec = f"damage-pgd:steps={effort.GRADIENT_STEPS}"
        yield from job.launch(spec, job.unattacked(), in_ensemble=True)
    yield from job.launch(f"{search}:steps={effort.MINIMUM}", job.unattacked(), in_ensemble=True)


def rounds_with_gradients(job: AttackJob) -> Iterator[Counterexamples]:
    """Try another loss and further starts, and a long attack where those have paid."""
    target, before = job.target, _damage(job)
    guided = _worth_more(job, np.flatnonzero(target.had_gradient | ~target.had_zero_gradient))
    for spec in SHORT_ROUNDS:
        yield from job.launch(spec, guided, in_ensemble=True)
    gaining = np.flatnonzero(_damage(job) > before + LEAST_GAIN)
    yield from job.launch(LONG_ROUND, gaining, in_ensemble=True)


def rounds_without_gradients(
    job: AttackJob, search: str, seeds: Array
) -> Iterator[Counterexamples]:
    """Search ever longer without gradients, on those of the seeds that gain by it."""
    seeds = _worth_more(job, seeds)
    for steps in SEARCH_STEPS:
        before = _damage(job)
        yield from job.launch(f"{search}:steps={steps}", seeds, in_ensemble=True)
        seeds = np.flatnonzero(_damage(job) > before + LEAST_GAIN)


def _worth_more(job: AttackJob, seeds: Array) -> Array:
    """Leave out a detector's pictures without objects.

    Their wrong boxes could always score a little higher, which hardly moves the mAP.
    """
    task, seeds = job.target.model.task, seeds[job.waiting[seeds]]
    if not isinstance(task, BoxTask):
        return seeds
    is_empty = [task.objects(expected).ignored.all() for expected in job.target.expected[seeds]]
    return np.asarray(seeds[~np.array(is_empty, dtype=bool)])


def _damage(job: AttackJob) -> Array:
    assert job.target.most_damaging is not None
    return job.target.most_damaging.damage.copy()
