"""How near the attacks have brought each seed to each wrong class, which decides the next ones.

A *rival* is a wrong class. A seed's *progress* towards a rival is the largest share of the gap
between their scores that any attack has closed: 0 at the seed, and 1 on the decision boundary. A
seed is *open* until it has a failure or a proof.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from deepwitness.attacks.parts.job import AttackJob
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.core.arrays import Array, to_numpy


class Round(NamedTuple):
    """One round of targeted attacks."""

    steps: int
    best_rivals: int
    """Each seed is driven towards this many of its rivals: those with the most progress."""
    least_progress: float
    """It is also driven towards any other rival with this much progress."""


class Progress:
    """Tracks the progress of each seed towards each of its likeliest rivals."""

    def __init__(self, job: AttackJob, most_rivals: int) -> None:
        self._job, count = job, len(job.open)
        self._rivals = np.zeros((count, 0), dtype=np.int64)
        self._first_gaps, self._progress = np.ones((2, count, 0))
        waiting, size = np.flatnonzero(job.open), job.target.model.batch_size
        for start in range(0, len(waiting), size):
            if job.target.out_of_time():
                break
            trial = job.trial(waiting[start : start + size])
            if not trial.can_continue():
                continue
            loss = partial(_rivals_and_gaps, most=most_rivals)
            rivals_and_gaps = to_numpy(trial.probe(trial.zeros(), loss).value)
            rivals, gaps = rivals_and_gaps[..., 0], rivals_and_gaps[..., 1]
            if not self._rivals.size:  # The first batch shows how many rivals there are.
                shape = count, rivals.shape[1]
                self._rivals = np.zeros(shape, dtype=np.int64)
                self._first_gaps, self._progress = np.ones(shape), np.zeros(shape)
            self._rivals[trial.seeds] = rivals
            self._first_gaps[trial.seeds] = (-gaps).clip(min=1e-9)

    def update(self, seeds: Array, outcomes: OutcomeScores) -> None:
        rivals = self._rivals[seeds]
        progress = 1 + _gaps(outcomes, rivals) / self._first_gaps[seeds]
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


def _gaps(outcomes: OutcomeScores, rivals: Array) -> Array:
    if not outcomes.scores.is_cpu:
        return to_numpy(outcomes.gaps(torch.as_tensor(rivals, device=outcomes.scores.device)))
    scores, rows = outcomes.scores.detach().numpy(), np.arange(len(rivals))[:, None]
    with np.errstate(invalid="ignore"):
        return np.asarray(scores[rows, rivals] - scores[rows, outcomes.labels.numpy()[:, None]])


def _rivals_and_gaps(outcomes: OutcomeScores, most: int) -> torch.Tensor:
    rivals = outcomes.rivals(most)
    return torch.stack([rivals.to(outcomes.scores), outcomes.gaps(rivals)], dim=2)
