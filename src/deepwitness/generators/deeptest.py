"""DeepTest's greedy search over composed transformations (Tian et al., 2018, algorithm 1).

A test is a seed transformed by *amounts*, each a share of one transformation's limit. The judge
stores the proposed inputs that add something, and gives their ids as `kept`.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.loops import LoopGenerator
from deepwitness.generators.parts.transformations import TransformationSampler

NAME = "deeptest"


@dataclass
class _Chain:
    """The state of the paper's loop on one stored test. It takes one row of each batch."""

    test: int
    amounts: Tensor
    helpful: deque[int] = field(default_factory=deque)
    """The transformations that have added coverage here, to be tried again."""
    failed_tries: int = 0


@GENERATORS.register(NAME)
def deeptest(setting: Setting, *, tries: int = 10) -> Generator:
    """Applies two transformations at a time, and builds on each result that adds coverage.

    It leaves a test after this many `tries` that added nothing.
    """
    require_positive(NAME, tries=tries)
    sampler = TransformationSampler(setting)

    def loop(search: Search) -> Iterator[Proposal]:
        seed_tests = cycle(search.corpus.seed_tests.tolist())
        unchanged = torch.zeros_like(sampler.limits[0])
        chains: list[_Chain] = []
        stack: list[_Chain] = []  # The new tests that are still to be built on.
        while True:
            chains = [chain for chain in chains if chain.failed_tries < tries]
            while len(chains) < search.model.batch_size:
                # Every other free row takes a seed, so that each of many gets its turn.
                from_stack = stack and len(chains) % 2 == 0
                chains.append(stack.pop() if from_stack else _Chain(next(seed_tests), unchanged))
            kinds = search.rng.integers(sampler.count, size=(len(chains), 2))
            for row, chain in enumerate(chains):
                if chain.helpful:
                    kinds[row, 0] = chain.helpful.popleft()
            parents = np.array([chain.test for chain in chains])
            amounts = torch.stack([chain.amounts for chain in chains])
            amounts = sampler.compose(amounts, sampler.draw(search, kinds))
            points = sampler.points(search, search.corpus.seed_of[parents], amounts)
            proposal = Proposal(NAME, points, parents, effort=1)
            yield proposal
            for row, (chain, test) in enumerate(zip(chains, proposal.kept, strict=True)):
                if test < 0:
                    chain.failed_tries += 1
                else:
                    chain.helpful += kinds[row].tolist()
                    stack.append(_Chain(test, amounts[row]))

    return LoopGenerator(loop)
