"""Matching a running path against many wanted paths at once.

A run tours a wanted path *directly* if it contains it, with *sidetrips* if it takes the path's
edges in order, and with *detours* if it visits its nodes in order (Ammann and Offutt). The matcher
is a deterministic automaton whose states are built as they are needed.
"""

from collections.abc import Iterable, Mapping

DIRECT, DETOURS = "direct", "detours"
GAP = -1
"""The node that stands in a running path where an exception has broken it."""
MOST_STATES = 50_000
"""The limit on the automaton's cached states. Beyond it, the cache is emptied."""

Walk = tuple[tuple[int, ...], str, frozenset[int]]
"""A wanted path: its nodes, how it may be toured, and the nodes that must not be visited between
its ends."""
Progress = frozenset[tuple[int, int]]
"""The walks that have been begun, each with the number of its nodes that have been matched."""


class State:
    """A state of the automaton. `done` holds the walks that its `node` has completed, and `after`
    the known transitions."""

    __slots__ = ("after", "done", "node", "progress")

    def __init__(self, node: int, progress: Progress, done: frozenset[int]) -> None:
        self.node, self.progress, self.done = node, progress, done
        self.after: dict[int, State] = {}


class TourMatcher:
    def __init__(self, walks: Mapping[int, Walk]) -> None:
        self._walks = walks
        self._starting: dict[int, list[tuple[int, int]]] = {}
        for key, (nodes, _, _) in walks.items():
            self._starting.setdefault(nodes[0], []).append((key, 0))
        self._states: dict[tuple[int, Progress, frozenset[int]], State] = {}
        self.start = State(GAP, frozenset(), frozenset())

    def toured(self, path: Iterable[int]) -> set[int]:
        """Return the keys of the walks that a whole path tours."""
        state, done = self.start, set[int]()
        for node in path:
            state = state.after.get(node) or self.step(state, node)
            done |= state.done
        return done

    def step(self, state: State, node: int) -> State:
        """Return the state that follows `state` at `node`, and cache the transition."""
        progress, furthest, done = set(), dict[int, int](), set()
        for key, matched in (*state.progress, *self._starting.get(node, ())):
            nodes, tour, avoid = self._walks[key]
            # Without detours, the run must come here straight from the walk's previous node.
            on_edge = not matched or tour == DETOURS or state.node == nodes[matched - 1]
            advances = on_edge and node == nodes[matched]
            if advances and matched + 1 == len(nodes):
                done.add(key)
            elif matched and node in avoid:
                continue
            elif tour == DIRECT:
                if advances:
                    progress.add((key, matched + 1))
            else:
                furthest[key] = max(furthest.get(key, 0), matched + advances)
        if len(self._states) > MOST_STATES:
            for forgotten in (self.start, *self._states.values()):
                forgotten.after.clear()
            self._states.clear()
        identity = node, frozenset([*progress, *furthest.items()]), frozenset(done)
        after = state.after[node] = self._states.setdefault(identity, State(*identity))
        return after
