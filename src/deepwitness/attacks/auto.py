"""The default attack: an ensemble that runs cheap attacks first, and costly ones where needed.

A *rival* is a wrong class. A seed's *progress* towards a rival is the largest share of the gap
between their scores that any attack has closed: 0 at the seed, and 1 on the decision boundary. The
`job` holds the seeds, and the model as its `target`. A seed is *open* until it has a failure or a
proof.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.text_edits import edit_all
from deepwitness.core import effort
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS
from deepwitness.core.region import Ball
from deepwitness.regions.edits.region import EditRegion


class Round(NamedTuple):
    """One round of targeted attacks."""

    steps: int
    restarts: int
    best_rivals: int
    """Each seed is driven towards this many of its rivals: those with the most progress."""
    least_progress: float
    """It is also driven towards any other rival with this much progress."""


RIVALS = 9
"""Progress is tracked for this many rivals of each seed."""
ROUNDS = (
    Round(8, 1, RIVALS, np.inf),
    Round(30, 1, 2, 0.6),
    Round(100, 1, 1, 0.8),
    Round(100, 4, 0, 0.92),
)
MASKING_QUERIES = 100
"""Each seed gets this many queries without gradients, to show whether the gradients mislead."""
MASKING_GAIN = 0.05
"""The gradients count as masked if those queries add more than this to a seed's progress."""
GRADIENT_SAMPLES = 8
"""For a model with random outputs, a gradient is the mean of this many runs."""
MINIMUM_NORM_ATTACKS = {"l2": "ddn:steps=100", "l1": "pdpgd", "l0": "sigma-zero"}


class _Progress:
    """Tracks the progress of each seed towards each of its likeliest rivals."""

    def __init__(self, job: AttackJob) -> None:
        self._job, count = job, len(job.open)
        self._rivals = np.zeros((count, 0), dtype=np.int64)
        self._first_gaps, self._progress = np.ones((2, count, 0))
        waiting, size = np.flatnonzero(job.open), job.target.model.batch_size
        for start in range(0, len(waiting), size):
            trial = job.trial(waiting[start : start + size])
            if job.target.out_of_time() or not trial.can_continue():
                continue
            rivals_and_gaps = to_numpy(trial.probe(trial.zeros(), _rivals_and_gaps).value)
            rivals, gaps = rivals_and_gaps[..., 0], rivals_and_gaps[..., 1]
            if not self._rivals.size:  # The first batch shows how many rivals there are.
                shape = count, rivals.shape[1]
                self._rivals = np.zeros(shape, dtype=np.int64)
                self._first_gaps, self._progress = np.ones(shape), np.zeros(shape)
            self._rivals[trial.seeds] = rivals
            self._first_gaps[trial.seeds] = (-gaps).clip(min=1e-9)

    def update(self, seeds: Array, outcomes: OutcomeScores) -> None:
        rivals = self._rivals[seeds]
        gaps = to_numpy(outcomes.gaps(torch.as_tensor(rivals, device=outcomes.scores.device)))
        progress = 1 + gaps / self._first_gaps[seeds]
        # `fmax.at` is far quicker on flat indices.
        indices = seeds[:, None] * rivals.shape[1] + np.arange(rivals.shape[1])
        np.fmax.at(self._progress.reshape(-1), indices.ravel(), progress.ravel())

    @property
    def best(self) -> Array:
        return np.asarray(self._progress.max(1, initial=0))

    def seeds(self, least: float = -np.inf) -> Array:
        """Return the open seeds with at least this progress, those with the most first."""
        order = np.argsort(-self.best, kind="stable")
        return order[(self._job.open & (self.best >= least))[order]]

    def pairs(self, round_: Round) -> tuple[Array, Array]:
        """Return a round's seeds and target labels. Every seed's best comes before any second."""
        ranks = np.argsort(np.argsort(-self._progress, axis=1, kind="stable"), axis=1)
        chosen = (ranks < round_.best_rivals) | (self._progress >= round_.least_progress)
        chosen &= self._job.open[:, None]
        order = np.lexsort((-self._progress[chosen], ranks[chosen]))
        return np.nonzero(chosen)[0][order], self._rivals[chosen][order]


def _rivals_and_gaps(outcomes: OutcomeScores) -> torch.Tensor:
    rivals = outcomes.rivals(RIVALS)
    return torch.stack([rivals.to(outcomes.scores), outcomes.gaps(rivals)], dim=2)


def first_round(job: AttackJob) -> Iterator[Counterexamples]:
    """Give each seed the short attack that it needs at least, before it may count as unbroken."""
    target, region = job.target, job.target.region
    if isinstance(region, EditRegion):
        yield from edit_all(job, region, job.unattacked(), passes=1)
        return
    assert isinstance(region, Ball)
    dense = region.norm in ("linf", "l2")
    if Access.GRADIENTS in target.model.access:
        # With short steps from the seed, the first failure lies near it, which the curve of
        # robust accuracy needs.
        spec = f"{'bim:step=0.25' if dense else 'annealed-pgd'}:steps={effort.GRADIENT_STEPS}"
        yield from job.launch(spec, job.unattacked(), in_ensemble=True)
    by_squares = dense and target.pictures and Access.SCORES in target.model.access
    method = "square" if by_squares else "random-search"
    yield from job.launch(f"{method}:steps={effort.MINIMUM}", job.unattacked(), in_ensemble=True)


@attack("auto", norms=NORMS, needs=Access.LABELS, whole=True)
def auto(job: AttackJob) -> Iterator[Counterexamples]:
    """Short attacks, proofs, Auto-PGD towards each likely class, then attacks without gradients."""
    target, region = job.target, job.target.region
    if isinstance(region, EditRegion):
        yield from edit_all(job, region, np.flatnonzero(job.open))
        return
    assert isinstance(region, Ball)
    if Access.GRADIENTS not in target.model.access:
        job.warnings.append("the model gives no gradients, and attacks without them are weaker.")
    if Access.SCORES not in target.model.access:
        yield from _by_labels(job, region.norm, None)
        return
    progress, launch = _Progress(job), partial(job.launch, in_ensemble=True)
    target.on_candidate = progress.update
    black_box = "square" if region.norm in ("linf", "l2") else "random-search"
    gradients_help = Access.GRADIENTS in target.model.access
    if gradients_help:
        yield from _by_gradients(job, progress, region.norm)
        progress_before, was_open = progress.best, job.open.copy()
        yield from launch(f"{black_box}:steps={MASKING_QUERIES}", progress.seeds())
        gained = progress.best > progress_before + MASKING_GAIN
        did_better = ~job.open | gained | ~target.had_gradient
        if (was_open & did_better & target.had_black_box_attack).any():
            job.warnings.append(
                "the gradients seem masked: for some of the inputs they were zero, or "
                "led less far than a short random search. Attacks without gradients took over, "
                "and those are weaker."
            )
            gradients_help, target.leak = False, True
            yield from launch("apgd:loss=margin", progress.seeds())
    if gradients_help:
        yield from launch(f"{black_box}:steps=1000", progress.seeds(0.92))
    else:
        yield from launch(f"{black_box}:steps=5000", progress.seeds(0))
        if not target.pictures or region.features:
            yield from launch("random-search", progress.seeds())
        yield from _by_labels(job, region.norm, np.flatnonzero(progress.best <= 0))
    target.on_candidate, target.leak = None, False


def _by_gradients(job: AttackJob, progress: _Progress, norm: str) -> Iterator[Counterexamples]:
    """Run short attacks, then proofs, and then longer attacks on the seeds with most progress."""
    target, launch = job.target, partial(job.launch, in_ensemble=True)
    dense = norm in ("linf", "l2")
    if target.model.noise:
        target.gradient_samples = GRADIENT_SAMPLES
        job.warnings.append(
            f"the outputs are random, so each gradient is a mean of {GRADIENT_SAMPLES} runs."
        )
    if dense and target.target_labels is None:
        # DeepFool's failures are near their seeds, which the curve of robust accuracy needs.
        yield from job.launch("deepfool:steps=6:classes=3")
    yield from launch("pgd:steps=8:step=0.4")
    # The seeds with the least progress are the likeliest to be proved robust.
    farthest = progress.seeds()[::-1].copy()
    job.open[farthest[job.prove(farthest)]] = False
    for round_ in ROUNDS:
        method = "apgd:loss=margin" if dense else f"pgd:step={min(8 / round_.steps, 1)}"
        seeds, labels = (np.tile(column, round_.restarts) for column in progress.pairs(round_))
        yield from launch(f"{method}:steps={round_.steps}", seeds, labels)
    if dense:
        yield from launch("apgd", progress.seeds(0.8))
    if norm in MINIMUM_NORM_ATTACKS:
        yield from launch(MINIMUM_NORM_ATTACKS[norm], progress.seeds(0.8 if norm == "l2" else 0))
    target.gradient_samples = 1


def _by_labels(job: AttackJob, norm: str, seeds: Array | None) -> Iterator[Counterexamples]:
    yield from job.launch("random-search:steps=50", seeds, in_ensemble=True)
    if norm in ("linf", "l2"):
        yield from job.launch("rays" if norm == "linf" else "boundary", seeds, in_ensemble=True)
    yield from job.launch("random-search", seeds, in_ensemble=True)
