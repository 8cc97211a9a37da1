"""Which functions each function may call, as far as names tell."""

import ast
from collections.abc import Iterator, Sequence

from deepwitness.programs.control_flow import Function, Unit


class Calls:
    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = {unit.entry: unit for unit in units}
        self._named: dict[str, list[Unit]] = {}
        self._tables: dict[tuple[str, str], list[ast.AST]] = {}
        classes = {(u.file.path, u.name) for u in units if isinstance(u.scope, ast.ClassDef)}
        self._methods = {
            u.entry for u in units if (u.file.path, u.name.rpartition(".")[0]) in classes
        }
        for unit in units:
            if isinstance(unit.scope, Function):
                *outer, name = unit.name.split(".")
                built = name in ("__new__", "__init__", "__post_init__") and outer
                for key in (name, *(outer[-1:] if built else ())):
                    self._named.setdefault(key, []).append(unit)
            elif isinstance(unit.scope, ast.Module):
                for node, step in unit.steps.items():
                    for name in unit.graph.defs[node]:
                        self._tables.setdefault((unit.file.path, name), []).extend(step.parts)
        self.sites = {
            unit.entry: [
                (node, callee)
                for node, step in unit.steps.items()
                for callee in dict.fromkeys(self._mentioned(unit, step.parts, set()))
            ]
            for unit in units
            if isinstance(unit.scope, Function)
        }
        """For each function's entry: the nodes that name another, with that one's entry."""

    def reached(self, entries: Sequence[int]) -> set[int]:
        found, pending = set[int](), list(entries)
        while pending:
            if (entry := pending.pop()) not in found:
                found.add(entry)
                pending += [callee for _, callee in self.sites.get(entry, ())]
        return found

    def _mentioned(self, unit: Unit, parts: Sequence[ast.AST], seen: set[str]) -> Iterator[int]:
        """To name a function, or a module's table that does, is perhaps to call it."""
        local = set().union(*unit.graph.defs.values())
        for node in (own for part in parts for own in ast.walk(part)):
            if isinstance(node, ast.Attribute):
                named = self._named.get(node.attr, ())
                yield from (
                    u.entry for u in named if u.entry in self._methods or u.file != unit.file
                )
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                name = node.id
                named = [u for u in self._named.get(name, ()) if self._sees(unit, u, name in local)]
                yield from (u.entry for u in [u for u in named if u.file == unit.file] or named)
                if not named and name not in local | seen:
                    table = self._tables.get((unit.file.path, name), ())
                    yield from self._mentioned(unit, table, seen | {name})

    def _sees(self, unit: Unit, other: Unit, is_local: bool) -> bool:
        outer = other.name.split(".")[: -2 if other.entry in self._methods else -1]
        if other.entry in self._methods and not other.name.endswith("__"):
            return False
        if not outer:
            return not is_local
        return other.file == unit.file and unit.name.split(".")[: len(outer)] == outer
