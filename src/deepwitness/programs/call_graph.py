"""Which functions each function may call, judged by the names in its source.

A unit is a function, a class body or a module. It is identified by the number of its entry node.
"""

import ast
from collections.abc import Iterator, Sequence

from deepwitness.programs.control_flow import Function, Unit


class CallGraph:
    """The calls between units. A function counts as called wherever its name is mentioned."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._by_name: dict[str, list[Unit]] = {}
        self._global_values: dict[tuple[str, str], list[ast.AST]] = {}
        """The statements that assign each global, by the file and the global's name."""
        classes = {(u.file.path, u.name) for u in units if isinstance(u.scope, ast.ClassDef)}
        self._methods = {
            u.entry for u in units if (u.file.path, u.name.rpartition(".")[0]) in classes
        }
        for unit in units:
            if isinstance(unit.scope, Function):
                *enclosing, name = unit.name.split(".")
                self._by_name.setdefault(name, []).append(unit)
                # Naming a class calls its constructors.
                if enclosing and name in ("__new__", "__init__", "__post_init__"):
                    self._by_name.setdefault(enclosing[-1], []).append(unit)
            elif isinstance(unit.scope, ast.Module):
                for node, statement in unit.nodes.items():
                    for name in unit.graph.defs[node]:
                        key = unit.file.path, name
                        self._global_values.setdefault(key, []).extend(statement.syntax)
        self.sites = {
            unit.entry: [
                (node, callee)
                for node, statement in unit.nodes.items()
                for callee in dict.fromkeys(self._mentioned(unit, statement.syntax, set()))
            ]
            for unit in units
            if isinstance(unit.scope, Function)
        }
        """Each function's call sites, as pairs of the calling node and the callee's entry."""

    def reached(self, entries: Sequence[int]) -> set[int]:
        """Return these functions, and all that they may call directly or indirectly."""
        reached, pending = set[int](), list(entries)
        while pending:
            if (entry := pending.pop()) not in reached:
                reached.add(entry)
                pending += [callee for _, callee in self.sites.get(entry, ())]
        return reached

    def _mentioned(self, unit: Unit, syntax: Sequence[ast.AST], seen: set[str]) -> Iterator[int]:
        """Yield the functions that the syntax names, directly or through a global such as a
        dispatch table. `seen` holds the globals that are being followed."""
        local_names = set().union(*unit.graph.defs.values())
        for node in (node for root in syntax for node in ast.walk(root)):
            if isinstance(node, ast.Attribute):
                for callee in self._by_name.get(node.attr, ()):
                    if callee.entry in self._methods or callee.file != unit.file:
                        yield callee.entry
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                name, is_local = node.id, node.id in local_names
                visible = [u for u in self._by_name.get(name, ()) if self._sees(unit, u, is_local)]
                in_same_file = [callee for callee in visible if callee.file == unit.file]
                yield from (callee.entry for callee in in_same_file or visible)
                if not visible and not is_local and name not in seen:
                    values = self._global_values.get((unit.file.path, name), ())
                    yield from self._mentioned(unit, values, seen | {name})

    def _sees(self, unit: Unit, callee: Unit, is_local: bool) -> bool:
        """Return whether a bare name in `unit` can mean `callee`, by Python's scope rules."""
        enclosing = callee.name.split(".")[: -2 if callee.entry in self._methods else -1]
        if callee.entry in self._methods and not callee.name.endswith("__"):
            return False
        if not enclosing:
            return not is_local
        return callee.file == unit.file and unit.name.split(".")[: len(enclosing)] == enclosing
