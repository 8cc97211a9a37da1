"""The criteria for code, on a plain graph or Boolean expression."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.registry import Choice
from deepwitness.programs import minimal_tests, requirements
from deepwitness.programs.criteria import CODE_CRITERIA, ON
from deepwitness.programs.criteria.structure import wanted_paths
from deepwitness.programs.graphs import Graph
from deepwitness.programs.results import PlanResult, Requirement
from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import Tours
from deepwitness.programs.truth_tables import read_expression

WAYS = 1000
Variables = Mapping[Any, str | Collection[str]]


def graph(
    edges: Iterable[Sequence[Hashable]],
    criterion: str = "edge",
    *,
    start: Collection[Hashable] | None = None,
    final: Collection[Hashable] | None = None,
    defs: Variables | None = None,
    uses: Variables | None = None,
    tests: Iterable[Sequence[Hashable]] | None = None,
) -> PlanResult:
    """A graph's requirements, and few test paths that meet them; or what the given `tests` meet.

    By default the `start` node is the first that is named, and the `final` ones have no way out.
    `defs` and `uses` give the variables of nodes.
    """
    choice, pairs = _choose(criterion, "graph"), [tuple(own) for own in edges]
    if not pairs or any(len(own) != 2 for own in pairs):
        raise InputError("a graph's edges are pairs of nodes, such as [(0, 1), (1, 2)].")
    nodes = list(dict.fromkeys(itertools.chain(*pairs)))
    index = {node: place for place, node in enumerate(nodes)}

    def numbered(some: Iterable[Hashable]) -> list[int]:
        if unknown := [own for own in some if own not in index]:
            raise InputError(f"{unknown[0]!r} is no node of the graph.\nEach must be in an edge.")
        return [index[own] for own in some]

    def variables(own: Variables | None) -> dict[int, Collection[str]]:
        names = ([v] if isinstance(v, str) else v for v in (own or {}).values())
        return dict(zip(numbered(own or ()), names, strict=True))

    successors: dict[int, list[int]] = {place: [] for place in index.values()}
    for source, end in dict.fromkeys(pairs):
        successors[index[source]].append(index[end])
    finals = [n for n, ends in successors.items() if not ends] if final is None else numbered(final)
    if not finals:
        raise InputError("the graph has no node without a way out.\nName its final nodes.")
    starts, labels = (
        numbered(nodes[:1] if start is None else start),
        dict(enumerate(map(str, nodes))),
    )
    own = Graph(
        "the graph", successors, starts, finals, labels, (), variables(defs), variables(uses)
    )
    walks = requirements.Walks(itertools.count(len(nodes)))
    found = list(choice.build(own, walks))
    if choice.name == "specified-path" and len(found) < len(
        wanted_paths(choice.parameters["paths"])
    ):
        raise InputError(f"one of {choice.parameters['paths']} is no path of the graph.")
    paths = (
        minimal_tests.test_paths(own, walks, found)
        if tests is None
        else [tuple(numbered(t)) for t in tests]
    )
    for path in paths:
        joined = all(b in successors[a] for a, b in itertools.pairwise(path))
        if not (path and joined and path[0] in starts and path[-1] in finals):
            raise InputError(f"{own.text(path)} is no path from a start node to a final one.")
    tours, routes = Tours(by_mark := walks.by_mark()), minimal_tests.routes(own, walks)
    seen = set[Mark]().union(*map(tours.toured, paths))
    toured: dict[Mark, list[Hashable]] = {m: [nodes[n] for n in w[0]] for m, w in by_mark.items()}
    told = [_told(r, seen, routes.keys(), map(toured.get, sorted(r.ways[0][0]))) for r in found]
    return PlanResult(requirements=told, tests=[[nodes[n] for n in path] for path in paths])


def expression(
    text: str, criterion: str = "mcdc", *, tests: Iterable[Mapping[str, bool]] | None = None
) -> PlanResult:
    """An expression's requirements, and few assignments that meet them; or what the given `tests`
    meet. It is Python, with `^` for exclusive or and `>>` for implication. No clause is skipped."""
    choice, table = _choose(criterion, "logic"), read_expression(text)
    found, names = list(choice.build(table)), list(table.clauses.values())
    rows: dict[Mark, dict[str, Any]] = {
        row.mark: dict(zip(names, row.values, strict=True)) for row in table.rows
    }
    marks, chosen = {row.values: row.mark for row in table.rows}, list[Mark]()
    for test in tests or ():
        if set(test) != set(names):
            raise InputError(
                f"a test gives a truth for each of {', '.join(names)}; not {dict(test)}."
            )
        chosen.append(marks[tuple(bool(test[name]) for name in names)])
    chosen = minimal_tests.assignments(found) if tests is None else chosen

    def ways(own: requirements.Requirement) -> Iterable[Any]:
        picks = (pick for way in own.ways for pick in itertools.product(*map(sorted, way)))
        return ([rows[mark] for mark in pick] for pick in picks)

    told = [_told(own, set(chosen), rows.keys(), ways(own)) for own in found]
    return PlanResult(requirements=told, tests=[rows[mark] for mark in chosen])


def _choose(text: str, subject: str) -> Choice[Iterable[requirements.Requirement]]:
    fitting = [name for name in CODE_CRITERIA.names() if ON[name] == subject]
    if (name := text.partition(":")[0].strip()) not in fitting:
        raise unknown_name(f"{subject} criterion", name, fitting)
    return CODE_CRITERIA.choose(text)


def _told(
    own: requirements.Requirement, seen: Set[Mark], possible: Set[Mark], ways: Iterable[Any]
) -> Requirement:
    state = "covered" if own.met(seen) else "open" if own.met(possible) else "unreachable"
    return Requirement(text=own.text, state=state, ways=list(itertools.islice(ways, WAYS)))
