"""Monte Carlo tree search over an input's features (Wicker, Huang and Kwiatkowska, 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.steps import Steps, seed_turns

NAME = "mcts"
EXPLORATION = 0.3


@dataclass
class _Node:
    moves: Array
    """For each feature: -1 if it has gone to its lower end, 1 to its upper, and 0 if not yet."""
    best: float = -math.inf
    """The highest margin of a playout from here."""
    visits: int = 0
    children: list["_Node"] = field(default_factory=list)


@GENERATORS.register(NAME)
def mcts(setting: Setting, *, features: int = 36, iterations: int = 12) -> Generator:
    """A move takes one of so many `features`, which are blocks of a picture, up or down. Playouts
    are scored by the oracle's margin. A seed's later games take more `iterations`."""
    require_parameter(features > 0, f"{NAME}:features", "above 0", features)
    require_parameter(iterations > 0, f"{NAME}:iterations", "above 0", iterations)

    def loop(search: Search) -> Iterator[Proposal]:
        for seeds, turn in seed_turns(search, 1):
            points, playouts = _play(
                search, seeds, _partition(search, seeds, features), iterations * (1 + turn)
            )
            parents = search.corpus.seed_tests[seeds].repeat(len(points))
            yield Proposal(NAME, points, parents, effort=playouts / len(points))

    return Steps(loop)


def _partition(search: Search, seeds: Array, count: int) -> Tensor:
    """For each value of a point, the number of its feature."""
    if layout := search.pictures:
        side = max(math.isqrt(count), 1)
        rows, columns = (
            torch.arange(size) * min(side, size) // size for size in (layout.height, layout.width)
        )
        return layout.spread((rows[:, None] * min(side, layout.width) + columns)[None])[0]
    free = search.region.box(seeds).width[0] > 0
    places = (free.ravel().cumsum(0) - 1).clamp(min=0).view(free.shape)
    return places * min(count, int(free.sum())) // max(int(free.sum()), 1)


def _play(search: Search, seeds: Array, partition: Tensor, iterations: int) -> tuple[Tensor, int]:
    """Return the best playout of each iteration, and how many playouts there were."""
    count, rng, centre = int(partition.max()) + 1, search.rng, search.region.centres[seeds]
    root, found = _Node(np.zeros(count, dtype=np.int64)), []
    leader, low, high = root.moves, math.inf, -math.inf
    playouts = 0
    for _ in range(iterations):
        path = [root]
        while path[-1].children:
            path.append(_select(path[-1], low, high))
        leaf = path[-1]
        for feature in np.flatnonzero(leaf.moves == 0):
            leaf.children += [
                _Node(leaf.moves + s * (np.arange(count) == feature)) for s in (-1, 1)
            ]
        # All children share one playout, so that their moves make the difference. It varies the
        # best so far.
        varied = rng.random(count) < (0.1 if leader.any() else 1)
        playout = np.where(varied, rng.integers(-1, 2, size=count), leader)
        nodes = leaf.children or [leaf]
        moves = np.array([np.where(node.moves == 0, playout, node.moves) for node in nodes])
        box, sides = (
            search.region.box(seeds.repeat(len(nodes))),
            torch.from_numpy(moves)[:, partition],
        )
        points = box.project(
            torch.where(sides == 0, centre, torch.where(sides > 0, box.upper, box.lower))
        )
        margins = search.failure_margins(points, seeds.repeat(len(nodes)))
        playouts += len(points)
        for node, margin in zip(leaf.children, margins.tolist(), strict=False):
            node.best, node.visits = margin, 1
        for node in path:
            node.best, node.visits = max(node.best, margins.max()), node.visits + 1
        if margins.max() >= high:
            leader, high = moves[margins.argmax()], margins.max()
        low = min(low, margins.min())
        found.append(points[margins.argmax()])
        if search.oracle.fails_clearly(np.array([high]), seeds) or search.budget.expired:
            break
    return torch.stack(found), playouts


def _select(node: _Node, low: float, high: float) -> _Node:
    """By the upper confidence bound."""
    best, visits = np.array([(child.best, child.visits) for child in node.children]).T
    rewards = (best - low) / (high - low) if 0 < high - low < math.inf else 0
    return node.children[np.argmax(rewards + EXPLORATION * np.sqrt(math.log(node.visits) / visits))]
