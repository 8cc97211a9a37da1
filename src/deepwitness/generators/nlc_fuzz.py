"""The fuzzer that neural coverage guides (NLC; Yuan, Pang and Wang, 2023).

The *pool* holds the seeds, and each mutant that has raised the pool's NLC. Mutants are made from
its members.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.trace import Trace
from deepwitness.criteria.nlc import MOST_ENTRIES, Covariance
from deepwitness.criteria.parts.channels import Channels
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.loops import LoopGenerator, in_batches
from deepwitness.regions.rendered import RenderedModel

NAME = "nlc-fuzz"
CHILDREN, LEAST_PRIORITY = 5, 0.01
"""A member's priority falls from 1 to the least as this many of its mutants join the pool."""
MOST_VALUES = 2**25
"""The mutants in the pool hold about this many numbers at most. The oldest leave first."""
MOST_ENTRIES_PER_STEP = 2**28
"""A step makes so few mutants that their covariance matrices have about this many entries."""
ENTRY_COST = 20
"""The work of one entry of a covariance matrix, in a model's multiply-adds."""


@GENERATORS.register(NAME)
def nlc_fuzz(setting: Setting, *, noise: float = 0.2) -> Generator:
    """Adds white noise, and builds on each mutant that raises the neural coverage (NLC) of those
    before it."""
    require_positive(NAME, noise=noise)
    setting.require(setting.model.layers, "a model whose neurons it can see")
    model = setting.model.model if isinstance(setting.model, RenderedModel) else setting.model
    layers = [Channels(model, index) for index in range(len(model.layers))]
    entries = sum(layer.size**2 for layer in layers)
    setting.require(entries <= MOST_ENTRIES, "fewer --layers, for its covariance matrices")

    def loop(search: Search) -> Iterator[Proposal]:
        centres, coverage = search.region.centres, _PoolCoverage(layers)
        seed_count = len(centres)
        size = min(search.model.batch_size, MOST_ENTRIES_PER_STEP // entries)
        pool_seeds, children = np.arange(seed_count), np.zeros(seed_count)
        # The pool's first members are the seeds, which are read when they are chosen.
        pool_mutants, room = centres[:0], max(MOST_VALUES // centres[0].numel(), size)
        for seeds in in_batches(pool_seeds, search.model.batch_size):
            coverage.add(search.run(centres[seeds], seeds))
        while True:
            priorities = (1 - children / CHILDREN).clip(LEAST_PRIORITY)
            chosen = search.rng.choice(len(pool_seeds), size, p=priorities / priorities.sum())
            seeds = pool_seeds[chosen]
            members, mutant_rows = centres[seeds], np.flatnonzero(chosen >= seed_count)
            members[mutant_rows] = pool_mutants[chosen[mutant_rows] - seed_count]
            box = search.region.box(seeds)
            change = noise * box.width * search.normal(*box.lower.shape)
            mutants = box.project(members + change)
            trace = search.run(mutants, seeds)
            search.budget.spend(ENTRY_COST * entries * size)
            joining = coverage.add_those_that_raise(trace)
            margins = to_numpy(search.margins_of(trace, seeds, points=mutants))
            proposed = np.flatnonzero(joining | (margins > search.oracle.tie_margins(seeds)))
            parents = search.corpus.seed_tests[seeds[proposed]]
            yield Proposal(NAME, mutants[proposed], parents, effort=1)
            np.add.at(children, chosen[joining], 1)
            oldest = max(seed_count, len(pool_seeds) + joining.sum() - room)
            staying = np.r_[:seed_count, oldest : len(pool_seeds)]
            pool_mutants = torch.cat([pool_mutants[oldest - seed_count :], mutants[joining]])
            pool_seeds = np.concatenate([pool_seeds[staying], seeds[joining]])
            children = np.pad(children[staying], (0, joining.sum()))

    return LoopGenerator(loop)


class _PoolCoverage:
    """The NLC of all that has joined the pool."""

    def __init__(self, layers: list[Channels]) -> None:
        self._layers = layers
        self._matrices = [Covariance(layer.size) for layer in layers]

    def add(self, trace: Trace) -> None:
        for matrix, values in self._by_layer(trace):
            matrix.add(values)

    def add_those_that_raise(self, trace: Trace) -> Array:
        """Take the rows in order, add each that raises the NLC, and return which did."""
        by_layer, raising = self._by_layer(trace), np.zeros(len(trace), dtype=bool)
        nlc = sum(matrix.mean_magnitude() for matrix in self._matrices)
        for row in range(len(trace)):
            with_row = sum(matrix.mean_magnitude_with(values[row]) for matrix, values in by_layer)
            if with_row > nlc:
                nlc, raising[row] = with_row, True
                for matrix, values in by_layer:
                    matrix.add(values[row, None])
        return raising

    def _by_layer(self, trace: Trace) -> list[tuple[Covariance, Tensor]]:
        means = (layer.means(trace, activated=False).cpu() for layer in self._layers)
        return list(zip(self._matrices, means, strict=True))
