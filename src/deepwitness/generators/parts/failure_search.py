"""A search for failures that follows the gradient of the oracle's margin from each seed.

An outcome is a class, or in a regression one output moving too far up or too far down.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.ascent import ascend
from deepwitness.generators.parts.guidance import count_gradient_step, run_guided

NAME = "failure-search"
TARGETS = 9
"""A seed is pushed towards at most this many other outcomes: those that it scores highest."""
ROUNDS = 4
"""Each target gets this many attempts. Later ones start at random, and take more steps."""
STEPS = 12


def ascend_margin(
    search: Search, seeds: Array, starts: Tensor, steps: int, targets: Array | None = None
) -> Proposal:
    """Follow the gradient of the oracle's margin from each start, towards its target if any."""
    effort = np.zeros(len(seeds))

    def objective(points: Tensor, rows: Array) -> tuple[Tensor, Tensor]:
        labels = targets[rows] if targets is not None and search.oracle.has_targets else None
        points.register_hook(partial(count_gradient_step, effort, rows))  # type: ignore[no-untyped-call]
        margin = search.margins_of(run_guided(search, points), seeds[rows], labels)
        return margin, search.oracle.fails_clearly(margin, seeds[rows])

    box, cost = search.region.box(seeds), search.model.cost()
    points, _ = ascend(objective, starts, box, steps, cost, search.budget)
    return Proposal(NAME, points, search.corpus.seed_tests[seeds], effort)


def likeliest_outcomes(search: Search, seeds: Array) -> Array:
    """Return each seed's wrong outcomes, shape (seeds, up to `TARGETS`), the highest first."""
    scores = search.run(search.region.centres[seeds]).scores
    assert scores is not None
    scores, correct = search.model.task.outcome_scores(scores, search.corpus.expected[seeds])
    others = scores.scatter(1, correct[:, None], -torch.inf)
    return others.topk(_target_count(search)).indices.numpy()


def _target_count(search: Search) -> int:
    return min(search.model.task.outcome_count(search.model.classes) - 1, TARGETS)


class FailureSearch:
    """Drives each seed towards each likely wrong outcome. Unbroken seeds come first."""

    def __init__(self) -> None:
        self._attempts = np.zeros(0, dtype=np.int64)

    def propose(self, search: Search) -> Proposal | None:
        corpus = search.corpus
        seeds, targets, rounds = self._choose(search)
        if not len(seeds):
            return None if self._finished(search).all() else Proposal.empty(NAME)
        starts = corpus.points(corpus.seed_tests[seeds])
        retries = np.flatnonzero(rounds > 0)
        if not search.oracle.has_targets:  # A seed's attempts then differ only in their starts.
            retries = np.arange(len(seeds))
        if len(retries):
            starts[retries] = search.region.sample(seeds[retries], search.rng)
        return ascend_margin(search, seeds, starts, STEPS * (1 + int(np.median(rounds))), targets)

    def _finished(self, search: Search) -> Array:
        """Return the seeds that need no more. Once nothing is left to cover, one round is
        enough."""
        rounds = ROUNDS if search.frontier.has_open else 1
        return ~search.corpus.can_fail | (self._attempts >= rounds * _target_count(search))

    def _choose(self, search: Search) -> tuple[Array, Array, Array]:
        """Return the seed, the target label and the round of each of the next attempts."""
        corpus, per_round = search.corpus, _target_count(search)
        if not len(self._attempts):
            self._attempts = np.zeros(len(corpus.expected), dtype=np.int64)
        waiting = search.rng.permutation(np.flatnonzero(~self._finished(search)))
        if not len(waiting):
            return waiting, waiting, waiting
        broken = corpus.broken()[waiting]
        order = np.argsort(self._attempts[waiting] + per_round * broken, kind="stable")
        capacity = int(np.clip(search.model.batch_size // 2, 1, 64))
        seeds = waiting[order[:capacity]]
        ranked = likeliest_outcomes(search, seeds).tolist()
        attempts = []
        for seed, labels in zip(seeds.tolist(), ranked, strict=True):
            for _ in range(min(capacity // len(seeds), per_round)):
                round_, rank = divmod(int(self._attempts[seed]), per_round)
                self._attempts[seed] += 1
                if (seed, labels[rank]) not in corpus.failures:
                    attempts.append((seed, labels[rank], round_))
        columns = np.array(attempts, dtype=np.int64).reshape(-1, 3).T
        return columns[0], columns[1], columns[2]
