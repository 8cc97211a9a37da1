"""A directed graph with start and final nodes, and the kinds of path that criteria ask for."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice

from deepwitness.core.errors import InputError

Path = tuple[int, ...]

MOST_PATHS = 10_000
"""The limit on the requirements of one criterion in one graph."""
MOST_PARTIAL_PATHS = 1_000_000
"""The limit on the paths that are examined to find those requirements."""


@dataclass(frozen=True)
class Graph:
    name: str
    successors: Mapping[int, Sequence[int]]
    """The successors of each node. Every node is a key."""
    starts: Sequence[int]
    finals: Collection[int]
    labels: Mapping[int, str]
    helper_nodes: Collection[int] = ()
    """The nodes that are no statement, such as a function's entry. Only graphs of code have any."""
    defs: Mapping[int, Collection[str]] = field(default_factory=dict)
    """The variables that each node assigns."""
    uses: Mapping[int, Collection[str]] = field(default_factory=dict)
    """The variables that each node uses. Its uses come before its own definitions."""
    handlers_of: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Where an exception in each node leads. These are not edges, but values flow along them."""
    branches: Mapping[int, tuple[int, bool, int]] = field(default_factory=dict)
    """The source node, truth value and target node of each branch, by the number that a run
    records when it takes that branch."""

    @cached_property
    def predecessors(self) -> dict[int, list[int]]:
        predecessors: dict[int, list[int]] = {node: [] for node in self.successors}
        for node, successors in self.successors.items():
            for successor in successors:
                predecessors[successor].append(node)
        return predecessors

    def text(self, path: Path) -> str:
        """Return a path as `3-4-7`. In code, consecutive nodes on one line are named once."""
        labels = [self.labels[node] for node in path]
        return "-".join([label for label, _ in groupby(labels)] if self.helper_nodes else labels)

    def paths_from(
        self, starts: Iterable[int], next_nodes: Callable[[Path], Iterable[int]]
    ) -> Iterator[Path]:
        """Yield, depth first, every path that begins at one of `starts` and follows
        `next_nodes`."""
        pending: list[Path] = [(node,) for node in reversed(list(starts))]
        for _ in range(MOST_PARTIAL_PATHS):
            if not pending:
                return
            yield (path := pending.pop())
            pending += [(*path, node) for node in next_nodes(path)][::-1]
        raise self._too_many(f"{MOST_PARTIAL_PATHS:,} paths to look through")

    def within_limit(self, paths: Iterable[Path]) -> list[Path]:
        """Return the paths as a list, or raise an error if there are too many."""
        listed = list(islice(paths, MOST_PATHS + 1))
        if len(listed) > MOST_PATHS:
            raise self._too_many(f"{MOST_PATHS:,} paths")
        return listed

    def simple_extensions(self, path: Path) -> list[int]:
        """Return the nodes that keep a path simple: no node repeats, except as its two ends."""
        if _is_cycle(path):
            return []
        return [node for node in self.successors[path[-1]] if node == path[0] or node not in path]

    def simple_paths(self) -> Iterator[Path]:
        return self.paths_from(self.successors, self.simple_extensions)

    def prime_paths(self) -> list[Path]:
        """Return the simple paths that are part of no other simple path."""

        def is_prime(path: Path) -> bool:
            if self.simple_extensions(path):
                return False
            return _is_cycle(path) or all(node in path[:-1] for node in self.predecessors[path[0]])

        # Outside loops, a path can always be extended backwards to a node without predecessors.
        starts = [
            node
            for node, before in self.predecessors.items()
            if not before or node in self.in_loops
        ]
        return self.within_limit(filter(is_prime, self.paths_from(starts, self.simple_extensions)))

    def round_trips(self) -> list[Path]:
        """Return the simple paths that end where they begin."""

        def next_nodes(path: Path) -> list[int]:
            return [node for node in self.simple_extensions(path) if node in self.in_loops]

        paths = self.paths_from(sorted(self.in_loops), next_nodes)
        return self.within_limit(filter(_is_cycle, paths))

    @cached_property
    def in_loops(self) -> set[int]:
        """Return the nodes that are part of a cycle."""
        return {n for n, ends in self.successors.items() if self.shortest_path(ends, {n})}

    def shortest_path(
        self, sources: Iterable[int], ends: Collection[int], avoid: Collection[int] = ()
    ) -> Path:
        """Return a shortest path from any source to any end, or () if there is none. A node in
        `avoid` can only be its last."""
        paths: dict[int, Path] = {node: (node,) for node in sources}
        pending = deque(paths)
        while pending:
            if (node := pending.popleft()) in ends:
                return paths[node]
            for successor in () if node in avoid else self.successors[node]:
                if successor not in paths:
                    paths[successor] = (*paths[node], successor)
                    pending.append(successor)
        return ()

    def _too_many(self, what: str) -> InputError:
        return InputError(
            f"{self.name} has more than {what}, which is the limit.\n"
            "Choose a weaker criterion such as edge-pair, or a target without it; or split it."
        )


def _is_cycle(path: Path) -> bool:
    return len(path) > 1 and path[0] == path[-1]
