"""The paths that have been run, and the turns that none has taken yet."""

from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from deepwitness.programs.generation.kinds import Variables
from deepwitness.programs.symbolic.path import Site, Trace

ORDERS = "guided", "depth-first", "breadth-first"
OPEN_BONUS = 4

Literal = tuple[int, bool]
"""The id of a condition's term, and the truth value that the condition must have."""
Node = dict[Literal, "Node"]


class Verdict(Enum):
    """The solver's answer when it has found no arguments that meet a path's conditions."""

    NEVER = "no arguments meet them"
    NO_REALS = "no real numbers do"
    TOO_LONG = "only a longer string or list does"
    UNKNOWN = "the solver gave up"


@dataclass(frozen=True)
class Turn:
    """Follow a run's path so far, and then go the other way."""

    node: Node
    path: list[Literal]
    depth: int
    variables: Variables

    @property
    def literal(self) -> Literal:
        term, truth = self.path[self.depth]
        return term, not truth

    @property
    def literals(self) -> list[Literal]:
        return [*self.path[: self.depth], self.literal]

    @property
    def is_taken(self) -> bool:
        return self.literal in self.node


@dataclass
class Tree:
    order: str
    root: Node = field(default_factory=dict)
    forks: bool = False
    """Whether two runs that agreed so far have asked different things."""
    _waiting: dict[tuple[Site, bool] | int, deque[Turn]] = field(default_factory=dict)
    _tries: Counter[tuple[Site, bool] | int] = field(default_factory=Counter)

    def add(self, trace: Trace, ids: list[int], variables: Variables, is_new: bool) -> None:
        """The turns of a run that covered something new come first."""
        node, path, asked = self.root, list[Literal](), set[int]()
        for index, truth, site in trace.branches:
            if (term := ids[index]) in asked:
                continue
            asked.add(term)
            path.append((term, truth))
            if (term, truth) not in node and (term, not truth) not in node:
                self.forks |= bool(node)
                key = (site, not truth) if self.order == "guided" else len(path)
                waiting, turn = (
                    self._waiting.setdefault(key, deque()),
                    Turn(node, path, len(path) - 1, variables),
                )
                (waiting.appendleft if is_new or self.order == "depth-first" else waiting.append)(
                    turn
                )
            node = node.setdefault((term, truth), {})
        self._tries.update({(site, truth) for _, truth, site in trace.branches})

    def next(self, open_lines: Collection[int]) -> Turn | None:
        """Guided: the way that was tried least often, and sooner in a line with something open."""

        def rank(key: tuple[Site, bool] | int) -> float:
            if isinstance(key, int):
                return -key if self.order == "depth-first" else key
            return self._tries[key] / (OPEN_BONUS if key[0][0] in open_lines else 1)

        while self._waiting:
            turn = self._waiting[key := min(self._waiting, key=rank)].popleft()
            if not self._waiting[key]:
                del self._waiting[key]
            if not turn.is_taken:
                self._tries[key] += 1
                return turn
        return None
