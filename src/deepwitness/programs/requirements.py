"""Requirements for code, stated as the marks that meet them.

A mark stands for one thing that a run did, such as reaching a node of the control-flow graph. A run
*tours* a path if it goes through its nodes in order. A *walk* is a wanted path, with the rule for
touring it and the nodes to avoid.
"""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass

from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import DIRECT, Walk


@dataclass(frozen=True)
class Requirement:
    text: str
    ways: Sequence[tuple[frozenset[Mark], ...]]
    """The alternative ways to meet it. A way needs one mark from each of its sets: it has one set
    if a single test is enough, and two if a pair is needed."""
    nodes: Collection[int] = ()
    """The nodes of the control-flow graph that it is about."""

    @property
    def marks(self) -> frozenset[Mark]:
        """Return the marks that occur in any of its ways."""
        return frozenset().union(*(marks for way in self.ways for marks in way))

    def is_met(self, seen: Set[Mark]) -> bool:
        return any(all(not marks.isdisjoint(seen) for marks in way) for way in self.ways)


class Walks:
    """Gives a mark to each path that a criterion wants toured. A single node is its own mark."""

    def __init__(self, new_marks: Iterator[int]) -> None:
        self._new_marks = new_marks
        self.marks: dict[Walk, int] = {}

    def any_of(
        self,
        text: str,
        paths: Sequence[tuple[int, ...]],
        tour: str = DIRECT,
        avoid: frozenset[int] = frozenset(),
    ) -> Requirement:
        """Return a requirement that is met by touring any of the paths. No node of `avoid` may be
        visited between a path's ends."""
        marks = frozenset[Mark](self._mark((path, tour, avoid)) for path in paths)
        return Requirement(text, [(marks,)], paths[0])

    def by_mark(self) -> dict[int, Walk]:
        return {mark: walk for walk, mark in self.marks.items()}

    def _mark(self, walk: Walk) -> int:
        if len(nodes := walk[0]) == 1:
            return self.marks.setdefault((nodes, DIRECT, frozenset()), nodes[0])
        if walk not in self.marks:
            self.marks[walk] = next(self._new_marks)
        return self.marks[walk]
