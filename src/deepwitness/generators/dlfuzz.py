"""DLFuzz (Guo et al., 2018): gradient mutations towards other labels and chosen neurons.

A mutant's *parent* is the stored test that it is made from. The judge stores the proposed mutants
that add something, and gives their ids as `kept`.
"""

from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.effort import PER_GRADIENT_STEP
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.ascent import trajectories
from deepwitness.generators.parts.loops import LoopGenerator

NAME = "dlfuzz"
STRATEGIES = ("often", "rarely", "near")
MOST_ROWS = 64


@GENERATORS.register(NAME)
def dlfuzz(
    setting: Setting,
    *,
    strategy: str = "rarely",
    k: int = 4,
    neurons: int = 10,
    weight: float = 0.5,
    step: float = 0.1,
    steps: int = 5,
) -> Generator:
    """Raises the `k` likeliest other labels, and `neurons` that were active `often` or `rarely` or
    are `near` their threshold. Mutants that add coverage are mutated further."""
    require_parameter(strategy in STRATEGIES, f"{NAME}:strategy", " or ".join(STRATEGIES), strategy)
    require_positive(NAME, k=k, neurons=neurons, step=step, steps=steps)
    setting.require_gradients()
    setting.require_fixed_labels()
    setting.require(setting.model.layers, "a model with neurons")

    def mutate(search: Search, parents: Array, active_counts: Tensor) -> Proposal:
        task, expected = search.model.task, search.corpus.expected[search.corpus.seed_of[parents]]
        chosen = None

        def gain(trace: Trace) -> Tensor:
            nonlocal chosen
            assert trace.scores is not None
            values = torch.cat([layer.flatten(1) for layer in trace.pre_activations], dim=1)
            active_counts.add_((values > 0).sum(0))
            if chosen is None:
                chosen = _choose_neurons(search, strategy, active_counts, values.detach(), neurons)
            scores, labels = task.outcome_scores(trace.scores, expected)
            others = scores.scatter(1, labels[:, None], -torch.inf)
            rivals = others.topk(min(k, scores.shape[1] - 1) if task.has_classes else 1).values
            margin = rivals.mean(1) - scores.gather(1, labels[:, None])[:, 0]
            return margin + weight * values.gather(1, chosen).sum(1)

        points, parents = trajectories(search, parents, gain, step, steps)
        return Proposal(NAME, points, parents, effort=PER_GRADIENT_STEP)

    def loop(search: Search) -> Iterator[Proposal]:
        neuron_count = sum(layer.size for layer in search.model.layers)
        active_counts = torch.zeros(neuron_count, device=search.device)
        seed_tests, size = cycle(search.corpus.seed_tests), min(search.model.batch_size, MOST_ROWS)
        waiting: deque[int] = deque()
        while True:
            # Half of each batch is seeds, or a few seeds' mutants would crowd the others out.
            mutants = [waiting.popleft() for _ in range(min(len(waiting), size // 2))]
            parents = np.array([*mutants, *islice(seed_tests, size - len(mutants))])
            proposal = mutate(search, parents, active_counts)
            yield proposal
            waiting.extend(proposal.kept[proposal.kept >= 0].tolist())

    return LoopGenerator(loop)


def _choose_neurons(
    search: Search, strategy: str, active_counts: Tensor, values: Tensor, number: int
) -> Tensor:
    """Return neurons, shape (N, number). Each row draws from the best hundred times as many."""
    if strategy == "near":
        merit = -values.abs().nan_to_num(torch.inf)
    else:
        merit = active_counts if strategy == "often" else -active_counts
    pool = min(100 * number, max(len(active_counts) // 4, 1))
    draws = search.tensor(search.rng.integers(pool, size=(len(values), number)))
    return merit.topk(pool).indices.expand(len(values), -1).gather(1, draws)
