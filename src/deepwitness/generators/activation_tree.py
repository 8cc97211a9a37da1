"""Walking the tree of activation patterns, and the other decisions under each pattern."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.tolerances import MARGIN
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.lazy_lp import nearest_on
from deepwitness.generators.parts.on_path import (
    MOST_ROWS,
    has_paths,
    in_a_box,
    lp_sides,
    other_decisions,
)
from deepwitness.generators.parts.steps import Steps
from deepwitness.graph.ops.base import Guards
from deepwitness.graph.path import Path, follow
from deepwitness.models.graph_model import GraphModel

TREE, SAME_PATH = "activation-tree", "same-path"
ATTEMPTS_PER_STEP = 8


@GENERATORS.register(TREE)
def activation_tree(setting: Setting, *, order: str = "depth", decisions: bool = True) -> Generator:
    """From each test, keep the signs before a neuron and change its own, `depth` or `breadth`
    first.

    With `decisions`, each pattern is also searched for the model's other decisions.
    """
    require_parameter(order in ("depth", "breadth"), f"{TREE}:order", "depth or breadth", order)
    model = _linear(setting)

    def walk(search: Search) -> Iterator[tuple[int, Tensor | None]]:
        def visit(seed: int, point: Tensor, first: int) -> Iterator[tuple[int, Tensor | None]]:
            path, sides = _path(search, model, seed, point)
            if decisions and search.corpus.can_fail[seed]:
                yield from ((seed, found) for found in other_decisions(search, path, seed, sides))
            branches = _branches(model, path)
            places = range(first, len(branches))
            for place in reversed(places) if order == "depth" else places:
                found = nearest_on(_turned(path, *branches[place]), sides, search.budget, MOST_ROWS)
                child = None if found is None else found.point.float()
                if child is not None:
                    waiting.append(visit(seed, child, place + 1))
                yield seed, child

        roots = [visit(seed, centre, 0) for seed, centre in enumerate(search.region.centres)]
        waiting = deque(reversed(roots) if order == "depth" else roots)
        while waiting:
            end = len(waiting) - 1 if order == "depth" else 0
            if (attempt := next(waiting[end], None)) is None:
                del waiting[end]
            else:
                yield attempt

    return Steps(lambda search: _batched(search, TREE, walk(search), decisions))


@GENERATORS.register(SAME_PATH)
def same_path(setting: Setting) -> Generator:
    """For each seed, an LP for each other decision under the seed's own activation pattern."""
    model = _linear(setting)

    def attempts(search: Search) -> Iterator[tuple[int, Tensor | None]]:
        for seed in np.flatnonzero(search.corpus.can_fail).tolist():
            path, sides = _path(search, model, seed, search.region.centres[seed])
            yield from ((seed, found) for found in other_decisions(search, path, seed, sides))
            yield seed, search.region.centres[seed]

    return Steps(lambda search: _batched(search, SAME_PATH, attempts(search), True))


def _linear(setting: Setting) -> GraphModel:
    setting.require(
        has_paths(setting.model), "a model that fits the graph, and is piecewise linear"
    )
    setting.require(in_a_box(setting), "--eps under --norm linf")
    assert isinstance(setting.model, GraphModel)
    return setting.model


def _path(
    search: Search, model: GraphModel, seed: int, point: Tensor
) -> tuple[Path, tuple[Tensor, Tensor]]:
    search.budget.spend(10 * model.cost().of(1))
    sides = lp_sides(search.region.box(np.array([seed])), point)
    return follow(model.graph, point, model.graph.output), sides


def _branches(model: GraphModel, path: Path) -> np.ndarray:
    """The signs of the layers that count, in order: each one's block of guards, and its row."""
    counted = {site.entering for site in model.sites}
    blocks = [
        np.column_stack(np.broadcast_arrays(block, np.arange(len(guards.offsets))))
        for block, (node, guards) in enumerate(path.guards)
        if node in counted and guards.indices.shape[1] == 1
    ]
    return np.concatenate([np.zeros((0, 2), dtype=np.int64), *blocks])


def _turned(path: Path, block: int, row: int) -> Path:
    """The path with one guard reversed, and none after it. Those before it keep off their edges."""
    node, last = path.guards[block]
    kept = [*path.guards[:block], (node, last[:row])] if row else path.guards[:block]
    firm = replace(path, guards=kept).firm().guards
    one = last[row : row + 1]
    return replace(
        path, guards=[(node, Guards(one.indices, -one.weights, -one.offsets - 2 * MARGIN)), *firm]
    )


def _batched(
    search: Search, name: str, attempts: Iterator[tuple[int, Tensor | None]], seeks: bool
) -> Iterator[Proposal]:
    while step := list(islice(attempts, ATTEMPTS_PER_STEP)):
        if not (found := [(seed, point) for seed, point in step if point is not None]):
            yield Proposal.empty(name)
            continue
        seeds, points = np.array([seed for seed, _ in found]), torch.stack([p for _, p in found])
        yield Proposal(
            name, search.region.project(points, seeds), search.corpus.seed_tests[seeds], seeks
        )
