"""Random tests: the baseline, and the cheapest method of the default generator.

A *corner* of a seed's region is an input with each feature at one end of its allowed interval.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.generators import GENERATORS

BLOCK_SIZES = (1, 1, 2, 2, 3, 4, 6, 8)
PATTERNS_PER_DRAW = 4


def sampled_seeds(search: Search) -> Iterator[Array]:
    """Yield batches of random seeds while a requirement is open, or without criteria for ever."""
    while not search.criteria or search.frontier.has_open:
        yield search.random_seeds(search.model.batch_size)


def random_proposal(search: Search, name: str, points: Tensor, seeds: Array) -> Proposal:
    """Propose random points. They count as an attack only in a search without criteria."""
    return Proposal(name, points, search.corpus.seed_tests[seeds], 0 if search.criteria else 1)


@GENERATORS.register("random")
class RandomCorners:
    """Sets each feature to a random end of its interval, or with `uniform` to any value in it."""

    def __init__(self, setting: Setting, *, uniform: bool = False) -> None:
        self._uniform = uniform

    def propose(self, search: Search) -> Proposal | None:
        if (seeds := next(sampled_seeds(search), None)) is None:
            return None
        region, rng = search.region, search.rng
        points = region.box(seeds).uniform(rng) if self._uniform else region.sample(seeds, rng)
        return random_proposal(search, "random", points, seeds)


class BlockCorners:
    """Proposes corners in which neighbouring features go to the same end.

    Deep layers average independent noise away, but respond to blocks and stripes.
    """

    def propose(self, search: Search) -> Proposal | None:
        if not search.frontier.has_open:
            return None
        seeds = search.random_seeds(search.model.batch_size)
        box = search.region.box(seeds)
        shape = tuple(box.lower.shape[1:])
        draws = [_blocks(shape, search.rng) for _ in range(0, len(seeds), PATTERNS_PER_DRAW)]
        sides = search.tensor(np.concatenate(draws)[: len(seeds)])
        inputs = box.corners(sides, search.rng)
        return Proposal("blocks", inputs, search.corpus.seed_tests[seeds])


def _blocks(shape: Shape, rng: np.random.Generator) -> Array:
    """Return `PATTERNS_PER_DRAW` random masks, made of blocks of one random size."""
    sides: Array = rng.random((PATTERNS_PER_DRAW, *shape), dtype=np.float32) < rng.uniform(0.2, 0.8)
    for axis, size in enumerate(shape, start=1):
        block = BLOCK_SIZES[rng.integers(len(BLOCK_SIZES))]
        sides = sides.take((np.arange(size) + rng.integers(block)) // block, axis, mode="clip")
    return sides
