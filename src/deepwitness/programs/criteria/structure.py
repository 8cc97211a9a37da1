"""Graph criteria on nodes, edges and paths (Ammann and Offutt, Introduction to Software Testing).

A test tours a path if it runs through that path's nodes in order. `walks.any_of` makes a
requirement that any of some paths is toured. Only a graph of real code has `helper_nodes`, such as
its entry, and `branches`, each with the number (*mark*) that a run records when it takes it.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from deepwitness.core.errors import InputError
from deepwitness.core.registry import require_parameter
from deepwitness.programs.criteria import Tour, criterion
from deepwitness.programs.graphs import Graph, Path
from deepwitness.programs.requirements import Requirement, Walks


def _each(graph: Graph, walks: Walks, paths: Iterable[Path], tour: str) -> Iterator[Requirement]:
    """Yield one requirement for each path."""
    for path in graph.within_limit(paths):
        kind = {1: "node", 2: "edge"}.get(len(path), "path")
        yield walks.any_of(f"{kind} {graph.text(path)}", [path], tour)


@criterion("node", on="graph")
def node(graph: Graph, walks: Walks) -> Iterator[Requirement]:
    """Every node is visited. In code: every statement."""
    for number in graph.successors:
        if number not in graph.helper_nodes:
            noun = "line" if graph.helper_nodes else "node"
            yield walks.any_of(f"{noun} {graph.labels[number]}", [(number,)])


@criterion("branch", on="graph")
def branch(graph: Graph, walks: Walks) -> Iterator[Requirement]:
    """Every edge out of a choice is taken. In code: both ways of each `if`, loop and `case`."""
    for mark, (source, truth, end) in graph.branches.items():
        text = f"branch {graph.labels[source]}-{graph.labels[end]} ({str(truth).lower()})"
        yield Requirement(text, [(frozenset([mark]),)], (source, end))
    if not graph.helper_nodes:
        choices = {source: ends for source, ends in graph.successors.items() if len(ends) > 1}
        yield from _each(graph, walks, ((a, b) for a in choices for b in choices[a]), "direct")


@criterion("edge", on="graph")
def edge(graph: Graph, walks: Walks) -> Iterator[Requirement]:
    """Every edge is taken."""
    for source, ends in graph.successors.items():
        is_isolated = not ends and not graph.predecessors[source]
        yield from _each(
            graph, walks, [(source,)] if is_isolated else [(source, end) for end in ends], "direct"
        )


@criterion("edge-pair", on="graph")
def edge_pair(graph: Graph, walks: Walks, *, tour: Tour = "direct") -> Iterator[Requirement]:
    """Every path of up to two edges is toured."""
    return k_path(graph, walks, k=2, tour=tour)


@criterion("k-path", on="graph")
def k_path(
    graph: Graph, walks: Walks, *, k: int = 3, tour: Tour = "direct"
) -> Iterator[Requirement]:
    """Every path of up to `k` edges is toured."""
    require_parameter(k >= 0, "k-path:k", "at least 0", k)
    paths = graph.paths_from(
        graph.successors, lambda path: graph.successors[path[-1]] if len(path) <= k else ()
    )
    return _each(graph, walks, paths, tour)


@criterion("simple-path", on="graph")
def simple_path(graph: Graph, walks: Walks, *, tour: Tour = "direct") -> Iterator[Requirement]:
    """Every path that repeats no node, but for its two ends, is toured."""
    return _each(graph, walks, graph.simple_paths(), tour)


@criterion("prime-path", on="graph")
def prime_path(graph: Graph, walks: Walks, *, tour: Tour = "direct") -> Iterator[Requirement]:
    """Every simple path that is part of no other is toured."""
    return _each(graph, walks, graph.prime_paths(), tour)


@criterion("complete-round-trip", on="graph")
def complete_round_trip(
    graph: Graph, walks: Walks, *, tour: Tour = "direct"
) -> Iterator[Requirement]:
    """Every prime path that ends where it begins is toured."""
    return _each(graph, walks, graph.round_trips(), tour)


@criterion("simple-round-trip", on="graph")
def simple_round_trip(
    graph: Graph, walks: Walks, *, tour: Tour = "direct"
) -> Iterator[Requirement]:
    """For each node in a loop, some round trip through it is toured."""
    trips = graph.round_trips()
    for number in sorted(graph.in_loops - set(graph.helper_nodes)):
        through = sorted(
            (trip for trip in trips if number in trip), key=lambda trip: trip[0] != number
        )
        yield walks.any_of(f"a round trip through {graph.labels[number]}", through, tour)


@criterion("complete-path", on="graph")
def complete_path(graph: Graph, walks: Walks, *, tour: Tour = "direct") -> Iterator[Requirement]:
    """Every path from a start to a final node is toured. There must be no loop."""
    if graph.in_loops:
        raise InputError(
            f"{graph.name} has a loop at {graph.labels[min(graph.in_loops)]}, so its complete "
            "paths are without number.\nChoose prime-path."
        )
    paths = graph.paths_from(graph.starts, lambda path: graph.successors[path[-1]])
    return _each(graph, walks, (path for path in paths if path[-1] in graph.finals), tour)


def wanted_paths(text: str) -> list[list[str]]:
    """Return the labels of each path in a text such as `3-4-7+3-5`."""
    paths = [re.split(r"\s*-\s*", path.strip()) for path in text.split("+")]
    rule = "nodes or lines, as in 3-4-7+3-5"
    require_parameter(all(map(all, paths)), "specified-path:paths", rule, repr(text))
    return paths


@criterion("specified-path", on="graph")
def specified_path(
    graph: Graph, walks: Walks, *, paths: str = "", tour: Tour = "direct"
) -> Iterator[Requirement]:
    """The `paths` that you give are toured: by their nodes or lines, as in `3-4-7+3-5`."""
    for labels in wanted_paths(paths):
        text = "-".join(labels)
        starts = [number for number, label in graph.labels.items() if label == labels[0]]
        prefixes = graph.paths_from(starts, partial(_next_towards, graph, text))
        if matches := [path for path in prefixes if graph.text(path) == text]:
            yield walks.any_of(f"path {text}", matches, tour)


def _next_towards(graph: Graph, text: str, path: Path) -> Iterator[int]:
    """Yield the successors with which the path still reads as the start of `text`."""
    so_far = graph.text(path)
    for end in () if so_far == text else graph.successors[path[-1]]:
        extended = graph.text((*path, end))
        # Within one line only forward edges count, or a loop on that line would never end.
        if f"{text}-".startswith(f"{extended}-") and (extended != so_far or end > path[-1]):
            yield end
