"""`code.graph` and `code.expression`, which apply criteria to a plain graph or Boolean expression.

No program is run. A test is described by its *marks*: numbers that stand for the wanted paths
(*walks*) that it follows, or for its row of the truth table.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.registry import Choice
from deepwitness.programs import minimal_tests, requirements
from deepwitness.programs.criteria import CODE_CRITERIA, INPUT_KINDS
from deepwitness.programs.criteria.structure import wanted_paths
from deepwitness.programs.graphs import Graph
from deepwitness.programs.results import PlanResult, Requirement
from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import TourMatcher
from deepwitness.programs.truth_tables import read_expression

MOST_WAYS = 1000
"""A result lists at most this many ways to meet one requirement."""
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
    """Return a graph's requirements, and a small set of test paths that meets them.

    With `tests`, it returns which requirements those paths meet. By default the `start` node is
    the first that is named, and the `final` nodes are those without successors. `defs` and `uses`
    map nodes to the variables that they define and use.
    """
    choice = _choose(criterion, "graph")
    index, flow = _read_graph(edges, start, final, defs, uses)
    nodes = list(index)
    walks = requirements.Walks(itertools.count(len(nodes)))
    required = list(choice.build(flow, walks))
    specified = choice.parameters["paths"] if choice.name == "specified-path" else None
    if specified and len(required) < len(wanted_paths(specified)):
        raise InputError(f"one of {specified} is no path of the graph.")
    if tests is None:
        paths = minimal_tests.test_paths(flow, walks, required)
    else:
        paths = [tuple(_numbered(test, index)) for test in tests]
    for path in paths:
        follows_edges = all(b in flow.successors[a] for a, b in itertools.pairwise(path))
        if not (path and follows_edges and path[0] in flow.starts and path[-1] in flow.finals):
            raise InputError(f"{flow.text(path)} is no path from a start node to a final one.")
    by_mark, reachable = walks.by_mark(), minimal_tests.routes(flow, walks).keys()
    seen = set[Mark]().union(*map(TourMatcher(by_mark).toured, paths))
    nodes_of: dict[Mark, list[Hashable]] = {
        mark: [nodes[number] for number in walk[0]] for mark, walk in by_mark.items()
    }
    described = [
        _describe(requirement, seen, reachable, map(nodes_of.get, sorted(requirement.marks)))
        for requirement in required
    ]
    return PlanResult(requirements=described, tests=[[nodes[n] for n in path] for path in paths])


def expression(
    text: str, criterion: str = "mcdc", *, tests: Iterable[Mapping[str, bool]] | None = None
) -> PlanResult:
    """Return a Boolean expression's requirements, and a small set of assignments that meets them.

    With `tests`, it returns which requirements those assignments meet. The expression is Python,
    with `^` for exclusive or and `>>` for implication. There is no short-circuiting.
    """
    choice, table = _choose(criterion, "logic"), read_expression(text)
    required, clauses = list(choice.build(table)), list(table.clauses.values())
    rows: dict[Mark, dict[str, Any]] = {
        row.mark: dict(zip(clauses, row.values, strict=True)) for row in table.rows
    }
    mark_of = {row.values: row.mark for row in table.rows}
    chosen = minimal_tests.assignments(required) if tests is None else []
    for test in tests or ():
        if set(test) != set(clauses):
            raise InputError(
                f"the test {dict(test)} does not fit the expression.\n"
                f"Give a truth value for each of these clauses: {', '.join(clauses)}."
            )
        chosen.append(mark_of[tuple(bool(test[clause]) for clause in clauses)])

    def ways(requirement: requirements.Requirement) -> Iterable[Any]:
        for way in requirement.ways:
            for marks in itertools.product(*map(sorted, way)):
                yield [rows[mark] for mark in marks]

    described = [_describe(each, set(chosen), rows.keys(), ways(each)) for each in required]
    return PlanResult(requirements=described, tests=[rows[mark] for mark in chosen])


def _read_graph(
    edges: Iterable[Sequence[Hashable]],
    start: Collection[Hashable] | None,
    final: Collection[Hashable] | None,
    defs: Variables | None,
    uses: Variables | None,
) -> tuple[dict[Hashable, int], Graph]:
    """Return a number for each of the user's nodes, and the graph in those numbers."""
    pairs = [tuple(edge) for edge in edges]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise InputError("a graph's edges are pairs of nodes, such as [(0, 1), (1, 2)].")
    index = {node: number for number, node in enumerate(dict.fromkeys(itertools.chain(*pairs)))}

    def variables(by_node: Variables | None) -> dict[int, Collection[str]]:
        names = ([v] if isinstance(v, str) else v for v in (by_node or {}).values())
        return dict(zip(_numbered(by_node or (), index), names, strict=True))

    successors: dict[int, list[int]] = {number: [] for number in index.values()}
    for source, end in dict.fromkeys(pairs):
        successors[index[source]].append(index[end])
    sinks = [number for number, ends in successors.items() if not ends]
    finals = sinks if final is None else _numbered(final, index)
    if not finals:
        raise InputError("the graph has no node without a way out.\nName its final nodes.")
    starts = [0] if start is None else _numbered(start, index)
    labels = dict(enumerate(map(str, index)))
    return index, Graph(
        "the graph", successors, starts, finals, labels, defs=variables(defs), uses=variables(uses)
    )


def _numbered(nodes: Iterable[Hashable], index: Mapping[Hashable, int]) -> list[int]:
    if unknown := [node for node in nodes if node not in index]:
        raise InputError(f"{unknown[0]!r} is no node of the graph.\nAdd it to an edge.")
    return [index[node] for node in nodes]


def _describe(
    requirement: requirements.Requirement,
    seen: Set[Mark],
    reachable: Set[Mark],
    ways: Iterable[Any],
) -> Requirement:
    """Return the requirement in its public form, with its state."""
    if requirement.is_met(seen):
        state = "covered"
    else:
        state = "open" if requirement.is_met(reachable) else "unreachable"
    listed = list(itertools.islice(ways, MOST_WAYS))
    return Requirement(text=requirement.text, state=state, ways=listed)


def _choose(text: str, kind: str) -> Choice[Iterable[requirements.Requirement]]:
    """Return the criterion that `text` names. It must be of this `kind`: `graph` or `logic`."""
    fitting = [name for name in CODE_CRITERIA.names() if INPUT_KINDS[name] == kind]
    if (name := text.partition(":")[0].strip()) not in fitting:
        raise unknown_name(f"{kind} criterion", name, fitting)
    return CODE_CRITERIA.choose(text)
