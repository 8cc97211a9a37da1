"""The features within which each function runs: those that its callers suggest, and those seen."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from deepwitness.core.errors import InputError
from deepwitness.programs.call_graph import Calls
from deepwitness.programs.control_flow import Unit
from deepwitness.programs.graphs import MOST_PATHS
from deepwitness.programs.requirements import Requirement
from deepwitness.programs.runtime.recorder import Mark, with_call

Key = tuple[tuple[int, ...], tuple[int, ...]]
"""Features by their entries, and calls by their sites."""


@dataclass(frozen=True)
class Contexts:
    units: Sequence[Unit]
    calls: Calls
    features: Mapping[int, str]
    site_of: Mapping[int, int]
    """The first node on a node's line stands for the calls there."""
    plain: Callable[[str, Unit], list[Requirement]]
    """A unit's requirements under `node` or `branch`."""
    seen: Set[Mark]

    def split(self, of: str, k: int, by_calls: bool) -> Iterator[Requirement]:
        expected, observed = self._expected(k, by_calls), dict[Mark, dict[Key, set[Mark]]]()
        for mark in self.seen:
            if isinstance(mark, tuple):
                key = mark[1][:k], mark[2] if by_calls else ()
                observed.setdefault(mark[0], {}).setdefault(key, set()).add(mark)
        lines = {node: step.line for unit in self.units for node, step in unit.steps.items()}
        for unit in self.units:
            keys = expected.get(unit.entry, set()) | set(observed.get(unit.entry, ()))
            for features, calls in sorted(keys or {((), ())}):
                where = " in ".join(self.features[own] for own in features) or "no feature"
                through = f" through line {'-'.join(str(lines[own]) for own in calls)}" * bool(
                    calls
                )
                for own in self.plain(of, unit):
                    (mark,) = own.ways[0][0]
                    marks = frozenset(observed.get(mark, {}).get((features, calls), ()))
                    yield replace(own, text=f"{own.text} within {where}{through}", ways=[(marks,)])

    def _expected(self, k: int, by_calls: bool) -> dict[int, set[Key]]:
        """From the functions that no other calls; in a cycle of those, from the one that is
        first."""
        sites, found = self.calls.sites, dict[int, set[Key]]()
        own = {unit.entry: unit for unit in self.units if unit.entry in sites}
        reach = {entry: len(self.calls.reached([entry])) for entry in own}
        for root in sorted(own, key=lambda entry: (-reach[entry], entry in self.features)):
            pending: list[tuple[int, Key]] = [] if root in found else [(root, ((), ()))]
            while pending:
                entry, (features, calls) = pending.pop()
                if entry in self.features:
                    features, calls = (entry, *features)[:k], ()
                if entry not in own or (features, calls) in found.setdefault(entry, set()):
                    continue
                found[entry].add((features, calls))
                if len(found[entry]) > MOST_PATHS:
                    raise InputError(
                        f"{own[entry].title} has more than {MOST_PATHS:,} contexts, which is the "
                        "limit.\nChoose a smaller k, or feature-sensitive."
                    )
                for node, callee in sites[entry]:
                    path = with_call(calls, self.site_of[node]) if by_calls and features else ()
                    pending.append((callee, (features, path)))
        return found
