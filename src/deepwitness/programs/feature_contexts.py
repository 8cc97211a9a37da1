"""The contexts of feature-sensitive coverage (Park et al., PLDI 2023).

A feature is a function that the user names. A statement's context is the sequence of features that
are running when it is reached, and optionally the calls from the innermost feature on. The contexts
that count are those that the call graph predicts, and those that a run has shown.

A unit is a function, class body or module, known by its entry node. A mark is the number that a run
records for a statement or branch, here in a tuple with its context.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from deepwitness.core.errors import InputError
from deepwitness.programs.call_graph import CallGraph
from deepwitness.programs.control_flow import Unit
from deepwitness.programs.graphs import MOST_PATHS
from deepwitness.programs.requirements import Requirement
from deepwitness.programs.runtime.recorder import Mark, with_call

Key = tuple[tuple[int, ...], tuple[int, ...]]
"""A context: the entry nodes of its features, innermost first, and its call sites."""


@dataclass(frozen=True)
class Contexts:
    units: Sequence[Unit]
    calls: CallGraph
    features: Mapping[int, str]
    """The name of each feature, by its entry node."""
    site_of: Mapping[int, int]
    """The node that stands for all calls in each node's line."""
    plain: Callable[[str, Unit], list[Requirement]]
    """Returns a unit's requirements under the criterion `node` or `branch`."""
    seen: Set[Mark]
    """The marks that the tests have recorded."""

    def split(self, of: str, k: int, by_calls: bool) -> Iterator[Requirement]:
        """Yield each requirement of the criterion `of` once per context of up to `k` features."""
        expected = self._expected(k, by_calls)
        observed: dict[Mark, dict[Key, set[Mark]]] = {}
        for mark in self.seen:
            if isinstance(mark, tuple):
                plain_mark, features, calls = mark
                key = features[:k], calls if by_calls else ()
                observed.setdefault(plain_mark, {}).setdefault(key, set()).add(mark)
        lines = {number: node.line for unit in self.units for number, node in unit.nodes.items()}
        for unit in self.units:
            keys = expected.get(unit.entry, set()) | set(observed.get(unit.entry, ()))
            for features, calls in sorted(keys or {((), ())}):
                where = " in ".join(self.features[entry] for entry in features) or "no feature"
                if calls:
                    where += f" through line {'-'.join(str(lines[site]) for site in calls)}"
                for plain in self.plain(of, unit):
                    (mark,) = plain.marks
                    marks = frozenset(observed.get(mark, {}).get((features, calls), ()))
                    yield replace(plain, text=f"{plain.text} within {where}", ways=[(marks,)])

    def _expected(self, k: int, by_calls: bool) -> dict[int, set[Key]]:
        """Return the contexts that the call graph predicts for each function.

        The walk starts from the functions that no other calls, or from the first one of a cycle.
        """
        sites, contexts = self.calls.sites, dict[int, set[Key]]()
        functions = {unit.entry: unit for unit in self.units if unit.entry in sites}
        reach = {entry: len(self.calls.reached([entry])) for entry in functions}
        for root in sorted(functions, key=lambda entry: (-reach[entry], entry in self.features)):
            pending: list[tuple[int, Key]] = [] if root in contexts else [(root, ((), ()))]
            while pending:
                entry, (features, calls) = pending.pop()
                if entry in self.features:
                    features, calls = (entry, *features)[:k], ()
                if entry not in functions or (features, calls) in contexts.setdefault(entry, set()):
                    continue
                contexts[entry].add((features, calls))
                if len(contexts[entry]) > MOST_PATHS:
                    raise InputError(
                        f"{functions[entry].title} has more than {MOST_PATHS:,} contexts, which "
                        "is the limit.\nChoose a smaller k, or feature-sensitive."
                    )
                for node, callee in sites[entry]:
                    path = with_call(calls, self.site_of[node]) if by_calls and features else ()
                    pending.append((callee, (features, path)))
        return contexts
