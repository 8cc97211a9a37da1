"""Writing a generator as one loop, which reads like its paper."""

from collections.abc import Callable, Iterator

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search


class Steps:
    """Each proposal that the loop yields is one step. When the loop goes on, it has been judged."""

    def __init__(self, loop: Callable[[Search], Iterator[Proposal]]) -> None:
        self._loop = loop
        self._running: Iterator[Proposal] | None = None

    def propose(self, search: Search) -> Proposal | None:
        self._running = self._running or self._loop(search)
        return next(self._running, None)


def seed_turns(search: Search, count: int, rounds: float = np.inf) -> Iterator[tuple[Array, int]]:
    """Again and again `count` seeds that can fail, and how often they have had a turn.

    Those with the fewest turns come first, and a failure counts as one. Few seeds are repeated.
    """
    corpus = search.corpus
    turns = np.zeros(len(corpus.expected), dtype=np.int64)
    while len(waiting := np.flatnonzero(corpus.can_fail & (turns < rounds))):
        chosen = waiting[np.argsort((turns + corpus.broken())[waiting], kind="stable")[:count]]
        yield np.resize(chosen, count), int(np.median(turns[chosen]))
        turns[chosen] += 1
