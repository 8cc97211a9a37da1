"""Monte Carlo tree search over an input's features (Wicker, Huang and Kwiatkowska, 2018).

The oracle's *margin* is positive where an input fails. A *playout* completes a node's moves at
random, and is scored by that margin.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.loops import LoopGenerator, seed_turns

NAME = "mcts"
EXPLORATION = 0.3
"""The weight of the exploration term in the upper confidence bound."""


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
    """Splits the input into this many `features`, such as blocks, and moves each up or down.
    Playouts are scored by the oracle's margin. A seed's later games take more `iterations`."""
    require_positive(NAME, features=features, iterations=iterations)

    def loop(search: Search) -> Iterator[Proposal]:
        for seeds, turn in seed_turns(search, 1):
            partition = _partition(search, seeds, features)
            points, playouts = _play(search, seeds, partition, iterations * (1 + turn))
            parents = search.corpus.seed_tests[seeds].repeat(len(points))
            yield Proposal(NAME, points, parents, effort=playouts / len(points))

    return LoopGenerator(loop)


def _partition(search: Search, seeds: Array, count: int) -> Tensor:
    """Return the number of the feature that each value of a point belongs to."""
    if layout := search.pictures:
        side = max(math.isqrt(count), 1)
        rows, columns = (
            torch.arange(size) * min(side, size) // size for size in (layout.height, layout.width)
        )
        blocks = rows[:, None] * min(side, layout.width) + columns
        return search.tensor(layout.spread(blocks[None])[0])
    free = search.region.box(seeds).width[0] > 0
    free_index = (free.ravel().cumsum(0) - 1).clamp(min=0).view(free.shape)
    return free_index * min(count, int(free.sum())) // max(int(free.sum()), 1)


def _play(search: Search, seeds: Array, partition: Tensor, iterations: int) -> tuple[Tensor, int]:
    """Return the best playout of each iteration, and how many playouts there were."""
    count, rng, centre = int(partition.max()) + 1, search.rng, search.region.centres[seeds]
    root, best_points = _Node(np.zeros(count, dtype=np.int64)), []
    best_moves, low, high = root.moves, math.inf, -math.inf
    playouts = 0
    for _ in range(iterations):
        path = [root]
        while path[-1].children:
            path.append(_select(path[-1], low, high))
        leaf = path[-1]
        for feature in np.flatnonzero(leaf.moves == 0):
            move = np.arange(count) == feature
            leaf.children += [_Node(leaf.moves - move), _Node(leaf.moves + move)]
        # All children share one playout, so that their moves make the difference. It varies the
        # best so far.
        varied = rng.random(count) < (0.1 if best_moves.any() else 1)
        playout = np.where(varied, rng.integers(-1, 2, size=count), best_moves)
        nodes = leaf.children or [leaf]
        moves = np.array([np.where(node.moves == 0, playout, node.moves) for node in nodes])
        box = search.region.box(seeds.repeat(len(nodes)))
        sides = search.tensor(moves)[:, partition]
        corners = torch.where(sides > 0, box.upper, box.lower)
        points = box.project(torch.where(sides == 0, centre, corners))
        margins = search.failure_margins(points, seeds.repeat(len(nodes)))
        playouts += len(points)
        for node, margin in zip(leaf.children, margins.tolist(), strict=False):
            node.best, node.visits = margin, 1
        for node in path:
            node.best, node.visits = max(node.best, margins.max()), node.visits + 1
        if margins.max() >= high:
            best_moves, high = moves[margins.argmax()], margins.max()
        low = min(low, margins.min())
        best_points.append(points[margins.argmax()])
        if search.oracle.fails_clearly(np.array([high]), seeds) or search.budget.expired:
            break
    return torch.stack(best_points), playouts


def _select(node: _Node, low: float, high: float) -> _Node:
    """Return the child with the best upper confidence bound, with margins scaled to 0..1."""
    best, visits = np.array([(child.best, child.visits) for child in node.children]).T
    rewards = (best - low) / (high - low) if 0 < high - low < math.inf else 0
    return node.children[np.argmax(rewards + EXPLORATION * np.sqrt(math.log(node.visits) / visits))]
