"""Data-flow criteria, which follow a value from a variable's definition to its uses.

They are from Ammann and Offutt, Introduction to Software Testing. `walks.any_of` makes a
requirement that a test follows one of some paths, without passing another definition on the way.
With `DETOURS`, only the path's nodes must come in order, so a pair of nodes allows any route.
"""

from collections.abc import Iterator

from deepwitness.programs.criteria import Tour, criterion
from deepwitness.programs.graphs import Graph, Path
from deepwitness.programs.requirements import Requirement, Walks
from deepwitness.programs.runtime.tours import DETOURS


def _definitions(graph: Graph) -> Iterator[tuple[str, int, list[int], frozenset[int]]]:
    """Yield, for each definition, its variable, its node, the uses that it reaches, and all the
    nodes that define that variable."""
    for name in sorted({name for names in graph.defs.values() for name in names}):
        defs = frozenset(node for node, names in graph.defs.items() if name in names)
        for start in sorted(defs):
            reached, pending = set[int](), list(graph.successors[start])
            while pending:
                if (node := pending.pop()) not in reached:
                    reached.add(node)
                    pending += graph.handlers_of.get(node, ())
                    if node not in defs:
                        pending += graph.successors[node]
            if uses := sorted(node for node in reached if name in graph.uses.get(node, ())):
                yield name, start, uses, defs


@criterion("all-defs", on="graph")
def all_defs(graph: Graph, walks: Walks) -> Iterator[Requirement]:
    """The value of every definition reaches some use."""
    for name, start, uses, defs in _definitions(graph):
        text = f"{name} from {graph.labels[start]} to any use"
        yield walks.any_of(text, [(start, use) for use in uses], DETOURS, defs)


@criterion("all-uses", on="graph")
def all_uses(graph: Graph, walks: Walks) -> Iterator[Requirement]:
    """The value of every definition reaches every use that it can."""
    for name, start, uses, defs in _definitions(graph):
        for use in uses:
            text = f"{name} from {graph.labels[start]} to {graph.labels[use]}"
            yield walks.any_of(text, [(start, use)], DETOURS, defs)


@criterion("all-du-paths", on="graph")
def all_du_paths(graph: Graph, walks: Walks, *, tour: Tour = "direct") -> Iterator[Requirement]:
    """Every definition reaches each use along every simple path that does not redefine it."""
    for name, start, uses, defs in _definitions(graph):

        def next_nodes(path: Path, defs: frozenset[int] = defs) -> list[int]:
            return [] if len(path) > 1 and path[-1] in defs else graph.simple_extensions(path)

        candidates = graph.paths_from([start], next_nodes)
        paths = graph.within_limit(
            path for path in candidates if len(path) > 1 and path[-1] in uses
        )
        for path in paths:
            yield walks.any_of(f"{name} along {graph.text(path)}", [path], tour, defs)
        # The remaining uses are reached only through a handler, which no edge leads to.
        for use in sorted(set(uses) - {path[-1] for path in paths}):
            text = f"{name} from {graph.labels[start]} to {graph.labels[use]}, by an exception"
            yield walks.any_of(text, [(start, use)], DETOURS, defs)
