"""DeepTest's greedy search over composed transformations (Tian et al., 2018, algorithm 1)."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.steps import Steps
from deepwitness.generators.parts.transforming import Transformer

NAME = "deeptest"


@dataclass
class _Lane:
    """One row of each batch runs the paper's loop on one stored test."""

    test: int
    amounts: Tensor
    helpful: deque[int] = field(default_factory=deque)
    """The transformations that have added coverage here, to be tried again."""
    failed_tries: int = 0


@GENERATORS.register(NAME)
def deeptest(setting: Setting, *, tries: int = 10) -> Generator:
    """Applies two transformations at a time, and builds on each result that adds coverage.

    It leaves a test after so many `tries` that added nothing.
    """
    require_parameter(tries > 0, f"{NAME}:tries", "above 0", tries)
    transformer = Transformer(setting)

    def loop(search: Search) -> Iterator[Proposal]:
        corpus, none = search.corpus, torch.zeros(len(transformer.relations.limits[0]))
        fresh, stack, lanes = cycle(corpus.seed_tests.tolist()), list[_Lane](), list[_Lane]()
        while True:
            lanes = [lane for lane in lanes if lane.failed_tries < tries]
            while len(lanes) < search.model.batch_size:
                # Every other free lane takes a seed, so that each of many gets its turn.
                lanes.append(
                    stack.pop() if stack and len(lanes) % 2 == 0 else _Lane(next(fresh), none)
                )
            kinds = search.rng.integers(transformer.count, size=(len(lanes), 2))
            for row, lane in enumerate(lanes):
                kinds[row, 0] = lane.helpful.popleft() if lane.helpful else kinds[row, 0]
            before, parents = (
                torch.stack([lane.amounts for lane in lanes]),
                np.array([lane.test for lane in lanes]),
            )
            amounts = transformer.compose(before, transformer.draw(search, kinds))
            points = transformer.points(search, corpus.seed_of[parents], amounts)
            yield (proposal := Proposal(NAME, points, parents, effort=1))
            for lane, test, pair, own in zip(
                lanes, proposal.kept, kinds.tolist(), amounts, strict=True
            ):
                if test < 0:
                    lane.failed_tries += 1
                else:
                    lane.helpful += pair
                    stack.append(_Lane(test, own))

    return Steps(loop)
