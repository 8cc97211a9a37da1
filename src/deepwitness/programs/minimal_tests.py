"""Requirements of a plain graph or expression, and few tests that meet them."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import chain, pairwise
from typing import TypeVar

from deepwitness.programs.graphs import Graph, Path
from deepwitness.programs.requirements import Requirement, Walks
from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import DETOURS, Tours, Walk

Test = TypeVar("Test")


def fewest(tests: dict[Test, Set[Mark]], requirements: Iterable[Requirement]) -> list[Test]:
    """Some that meet as much as all do, and of which none can be spared. Earlier ones stay."""
    counts = Counter(chain.from_iterable(tests.values()))
    seen, needing = set(counts), dict[Mark, list[Requirement]]()
    for requirement in requirements:
        if requirement.met(seen):
            for mark in {mark for way in requirement.ways for own in way for mark in own & seen}:
                needing.setdefault(mark, []).append(requirement)
    kept = []
    for test in reversed(tests):
        lost = {mark for mark in tests[test] if counts[mark] == 1}
        seen -= lost
        if all(own.met(seen) for mark in lost for own in needing.get(mark, ())):
            counts.subtract(tests[test])
        else:
            seen |= lost
            kept.append(test)
    return kept[::-1]


def assignments(requirements: Sequence[Requirement]) -> list[Mark]:
    """Rows, by their marks. Requirements with little choice come first, and rows are shared."""
    wanted = Counter(mark for own in requirements for mark in set().union(*chain(*own.ways)))
    chosen: dict[Mark, Set[Mark]] = {}
    for own in sorted(requirements, key=lambda own: sum(map(len, chain(*own.ways)))):
        picks = [
            [max(sorted(side), key=lambda mark: (mark in chosen, wanted[mark])) for side in way]
            for way in own.ways
        ]
        worth = [
            (sum(m in chosen for m in pick), sum(map(wanted.__getitem__, pick))) for pick in picks
        ]
        chosen |= {mark: {mark} for mark in picks[worth.index(max(worth))]} if picks else {}
    return sorted(fewest(chosen, requirements))


def routes(graph: Graph, walks: Walks) -> dict[Mark, Path]:
    """For each walk that some test path can tour, a path that does."""
    usable = {
        node
        for node in graph.successors
        if graph.shortest(graph.starts, {node}) and graph.shortest([node], graph.finals)
    }
    found = {mark: _route(graph, walk) for walk, mark in walks.marks.items()}
    return {mark: path for mark, path in found.items() if path and usable.issuperset(path)}


def test_paths(graph: Graph, walks: Walks, requirements: Sequence[Requirement]) -> list[Path]:
    """Each goes on to the nearest open requirement for as long as there is one ahead."""
    known, tours = routes(graph, walks), Tours(walks.by_mark())
    wanted = [
        (own, min(paths, key=len))
        for own in requirements
        if (paths := [known[mark] for mark in sorted(own.ways[0][0]) if mark in known])
    ]
    tests: dict[Path, Set[Mark]] = {}
    while wanted:
        route = max((route for _, route in wanted), key=len)
        path = graph.shortest(graph.starts, route[:1]) + route[1:]
        while True:
            toured = tours.toured(path)
            wanted = [(own, route) for own, route in wanted if not own.met(toured)]
            if not (further := _nearest(graph, path, [route for _, route in wanted])):
                break
            path += further
        path += graph.shortest(path[-1:], graph.finals)[1:]
        tests[path] = toured = tours.toured(path)
        wanted = [(own, route) for own, route in wanted if not own.met(toured)]
    return fewest(tests, requirements)


def _nearest(graph: Graph, path: Path, wanted: list[Path]) -> Path:
    """What must follow for a wanted path to be toured. It may overlap with the end."""
    overlapping = [
        route[shared:]
        for route in wanted
        for shared in range(1, len(route))
        if route[shared - 1] == path[-1] and path[-shared:] == route[:shared]
    ]
    if overlapping:
        return min(overlapping, key=len)
    by_start = {route[0]: route for route in sorted(wanted, key=len)}
    link = graph.shortest(graph.successors[path[-1]], by_start)
    return link and link + by_start[link[-1]][1:]


def _route(graph: Graph, walk: Walk) -> Path:
    nodes, tour, avoid = walk
    if tour != DETOURS:
        return nodes
    links = [graph.shortest(graph.successors[a], {b}, avoid) for a, b in pairwise(nodes)]
    return (nodes[0], *chain(*links)) if all(links) else ()
