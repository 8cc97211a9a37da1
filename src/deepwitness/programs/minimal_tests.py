"""Choosing small sets of tests that meet given requirements.

A test is described by its marks, which stand for the paths that it tours or the row of a truth
table that it takes. A test *tours* a path if it runs through its nodes in order, and a *walk* is a
path that a requirement wants toured. A requirement's *ways* are the sets of marks that meet it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import chain, pairwise
from typing import TypeVar

from deepwitness.programs.graphs import Graph, Path
from deepwitness.programs.requirements import Requirement, Walks
from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import DETOURS, TourMatcher, Walk

Test = TypeVar("Test")


def fewest(tests: dict[Test, Set[Mark]], requirements: Iterable[Requirement]) -> list[Test]:
    """Return a subset that meets the same requirements, and from which no test can be dropped.

    Later tests are dropped first.
    """
    counts = Counter(chain.from_iterable(tests.values()))
    seen = set(counts)
    needing: dict[Mark, list[Requirement]] = {}
    for requirement in requirements:
        if requirement.is_met(seen):
            for mark in requirement.marks & seen:
                needing.setdefault(mark, []).append(requirement)
    needed = []
    for test in reversed(tests):
        unique = {mark for mark in tests[test] if counts[mark] == 1}
        seen -= unique
        if all(affected.is_met(seen) for mark in unique for affected in needing.get(mark, ())):
            counts.subtract(tests[test])
        else:
            seen |= unique
            needed.append(test)
    return needed[::-1]


def assignments(requirements: Sequence[Requirement]) -> list[Mark]:
    """Return the marks of a few rows of a truth table that meet the requirements.

    Requirements with little choice pick first. They prefer chosen rows, and then popular ones.
    """
    demand = Counter(mark for requirement in requirements for mark in requirement.marks)
    chosen: dict[Mark, Set[Mark]] = {}

    def worth(*marks: Mark) -> tuple[int, int]:
        return sum(mark in chosen for mark in marks), sum(demand[mark] for mark in marks)

    for requirement in sorted(requirements, key=lambda r: sum(map(len, chain(*r.ways)))):
        picks = [[max(sorted(marks), key=worth) for marks in way] for way in requirement.ways]
        chosen |= {mark: {mark} for mark in max(picks, key=lambda pick: worth(*pick), default=())}
    return sorted(fewest(chosen, requirements))


def routes(graph: Graph, walks: Walks) -> dict[Mark, Path]:
    """Return, for each wanted walk that some test can tour, a path that tours it."""
    usable = {
        node
        for node in graph.successors
        if graph.shortest_path(graph.starts, {node}) and graph.shortest_path([node], graph.finals)
    }
    candidates = {mark: _route(graph, walk) for walk, mark in walks.marks.items()}
    return {mark: path for mark, path in candidates.items() if path and usable.issuperset(path)}


def test_paths(graph: Graph, walks: Walks, requirements: Sequence[Requirement]) -> list[Path]:
    """Return a few paths from a start to a final node that meet the requirements.

    Each path goes on to the nearest open requirement for as long as one lies ahead.
    """
    route_of, matcher = routes(graph, walks), TourMatcher(walks.by_mark())
    wanted = [
        (r, min(paths, key=len))
        for r in requirements
        if (paths := [route_of[mark] for mark in sorted(r.marks) if mark in route_of])
    ]
    tests: dict[Path, Set[Mark]] = {}
    while wanted:
        route = max((route for _, route in wanted), key=len)
        path = graph.shortest_path(graph.starts, route[:1]) + route[1:]
        while True:
            toured = matcher.toured(path)
            wanted = [(r, route) for r, route in wanted if not r.is_met(toured)]
            if not (extension := _nearest(graph, path, [route for _, route in wanted])):
                break
            path += extension
        path += graph.shortest_path(path[-1:], graph.finals)[1:]
        tests[path] = toured = matcher.toured(path)
        wanted = [(r, route) for r, route in wanted if not r.is_met(toured)]
    return fewest(tests, requirements)


def _nearest(graph: Graph, path: Path, wanted: list[Path]) -> Path:
    """Return the shortest extension of `path` that tours a wanted route, or () if none can."""
    overlapping = [
        route[shared:]
        for route in wanted
        for shared in range(1, len(route))
        if route[shared - 1] == path[-1] and path[-shared:] == route[:shared]
    ]
    if overlapping:
        return min(overlapping, key=len)
    by_start = {route[0]: route for route in sorted(wanted, key=len)}
    link = graph.shortest_path(graph.successors[path[-1]], by_start)
    return link + by_start[link[-1]][1:] if link else ()


def _route(graph: Graph, walk: Walk) -> Path:
    """Return a path that tours the walk, or () if there is none.

    With detours, a walk's nodes need not be neighbours, so shortest paths join them.
    """
    nodes, tour, avoid = walk
    if tour != DETOURS:
        return nodes
    links = [graph.shortest_path(graph.successors[a], {b}, avoid) for a, b in pairwise(nodes)]
    return (nodes[0], *chain(*links)) if all(links) else ()
