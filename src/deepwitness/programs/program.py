"""The code under test: its requirements, and the instrumented code that shows which are met."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property
from types import CodeType
from typing import Any

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.programs.call_graph import Calls
from deepwitness.programs.control_flow import Function, Unit, units_of
from deepwitness.programs.criteria import CODE_CRITERIA, ON
from deepwitness.programs.criteria.structure import wanted_paths
from deepwitness.programs.exclusions import excluded_lines, is_compiled
from deepwitness.programs.feature_contexts import Contexts
from deepwitness.programs.instrumentation import Probes, instrument
from deepwitness.programs.predicates import Predicate, predicates_in
from deepwitness.programs.requirements import Requirement, Walks
from deepwitness.programs.runtime.recorder import Mark
from deepwitness.programs.runtime.tours import DIRECT
from deepwitness.programs.targets import File, Target, compiling
from deepwitness.programs.truth_tables import MOST_ROWS


class Program:
    @compiling()
    def __init__(
        self,
        target: Target,
        criteria: Sequence[str],
        features: Sequence[str] = (),
        for_search: bool = False,
    ) -> None:
        """A search is guided by nodes, branches and clauses, whichever criteria count."""
        self.target, self._fresh = target, itertools.count()
        choices = CODE_CRITERIA.choose_all(list(criteria))
        names = Counter(own.name for own in choices)
        self.criteria = {own.name if names[own.name] == 1 else own.text: own for own in choices}
        trees = {file: file.parse() for file in target.files}
        self._excluded = {file: excluded_lines(file.text, tree) for file, tree in trees.items()}
        self.notes: list[str] = []
        self._all = [u for file, tree in trees.items() for u in units_of(file, tree, self._fresh)]
        self.units = self._counted()
        self.unit_of = {node: unit for unit in self.units for node in unit.steps}
        self._walks, self._features = Walks(self._fresh), self._read_features(features)
        subjects = {ON[own.name] for own in choices}
        logic = for_search or "logic" in subjects
        self._predicates = [own for unit in self.units if logic for own in self._find(unit)]
        self.contradictions = {mark for _, own in self._predicates for mark in own.contradictions}
        self._static = {key: self._build(key) for key in self.criteria}
        self._probes = Probes(
            for_search or bool(self._walks.marks),
            for_search or "branch" in names,
            any(ON[name] == "graph" for name in names.keys() - {"node", "branch"}),
            "features" in subjects,
        )
        self.plan = self._plan(trees)
        self.constants = self._constants() if for_search else []
        self.code = {file.path: self._compile(file, tree) for file, tree in trees.items()}
        """For each file, at each level of `python -O`."""

    def requirements(self, seen: Set[Mark]) -> dict[str, list[Requirement]]:
        """Features may be seen in contexts that nothing foretold, which then count too."""
        return {
            key: self._split(key, seen) if ON[own.name] == "features" else self._static[key]
            for key, own in self.criteria.items()
        }

    def place(self, requirement: Requirement) -> tuple[Unit, int]:
        """Its function and its first line."""
        unit = self.unit_of[node := next(iter(requirement.nodes))]
        return unit, unit.steps[node].line

    def is_impossible(self, requirement: Requirement) -> bool:
        """By the Boolean structure alone."""
        return not any(
            all(not own or own - self.contradictions for own in way) for way in requirement.ways
        )

    def open_lines(self, seen: Set[Mark]) -> set[int]:
        return {
            self.unit_of[node].steps[node].line
            for requirements in self.requirements(seen).values()
            for own in requirements
            if not own.met(seen) and not self.is_impossible(own)
            for node in own.nodes
        }

    def _constants(self) -> list[ast.Constant]:
        """Those of the units, and of the globals that they name."""
        parts = [part for unit in self.units for step in unit.steps.values() for part in step.parts]
        names = {own.id for part in parts for own in ast.walk(part) if isinstance(own, ast.Name)}
        module = self._all[0]
        named = (node for node, own in module.graph.defs.items() if names.intersection(own))
        parts += [part for node in named for part in module.steps[node].parts]
        return [own for part in parts for own in ast.walk(part) if isinstance(own, ast.Constant)]

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self._all)

    def _counted(self) -> list[Unit]:
        units = self._all
        if (name := self.target.function) is not None:
            if not (own := [u.entry for u in units if f"{u.name}.".startswith(f"{name}.")]):
                known = [unit.name for unit in units if isinstance(unit.scope, Function)]
                raise unknown_name(f"function in {self.target.files[0].name}", name, known)
            reached = self._calls.reached(own)
            units = [unit for unit in units if unit.entry in reached]
        compiled = [unit for unit in units if is_compiled(unit.scope, unit.file.text)]
        inside = tuple(f"{unit.title}." for unit in compiled)
        units = [unit for unit in units if not f"{unit.title}.".startswith(inside)]
        self.notes += [f"{unit.title} is compiled by Numba, and not measured." for unit in compiled]
        if left_out := sum(
            not step.helper and step.line in self._excluded[unit.file]
            for unit in units
            for step in unit.steps.values()
        ):
            self.notes.append(
                "Statements that do not count, by `# pragma: no cover`, `if TYPE_CHECKING` or as "
                "a "
                f"stub: {left_out:,}."
            )
        return [unit for unit in units if not all(step.helper for step in unit.steps.values())]

    def _read_features(self, names: Sequence[str]) -> dict[int, str]:
        if bool(names) != any(ON[own.name] == "features" for own in self.criteria.values()):
            raise InputError(
                "--features and the criteria feature-sensitive or call-path-sensitive need each "
                "other.\nPass both, such as --criterion feature-sensitive --features add,subtract."
            )
        functions = [u for u in self.units if isinstance(u.scope, Function)]
        found: dict[int, str] = {}
        for name in names:
            own = [u for u in functions if name in (u.title, u.name, u.name.rpartition(".")[2])]
            if not own:
                raise unknown_name("function", name, (unit.name for unit in functions))
            found |= {unit.entry: unit.name for unit in own}
        return found

    def _find(self, unit: Unit) -> Iterator[tuple[int, Predicate]]:
        conditions = {getattr(own, "test", getattr(own, "guard", None)) for own, _ in unit.at}
        for node, step in unit.steps.items():
            for part in step.parts:
                if not isinstance(part, ast.arguments | ast.pattern):
                    found = predicates_in(part, part in conditions, self._fresh)
                    yield from ((node, own) for own in found)

    def _build(self, key: str) -> list[Requirement]:
        choice, found = self.criteria[key], list[Requirement]()
        if ON[choice.name] == "graph":
            for unit in self.units:
                if unit.first_line not in self._excluded[unit.file] or unit.name == "<module>":
                    found += choice.build(unit.graph, self._walks)
        elif ON[choice.name] == "logic":
            for node, own in self._predicates:
                if self._counts([node]):
                    self._check_size(node, own)
                    line, made = f"line {own.expression.lineno}: ", choice.build(own.table)
                    found += (replace(r, text=line + r.text, nodes=[node]) for r in made)
        else:
            self._split(key, set())  # Bad parameters and explosions show now.
        if choice.name == "specified-path":
            self._check_specified(choice.parameters["paths"], found)
        return [own for own in found if self._counts(own.nodes)]

    def _counts(self, nodes: Any) -> bool:
        unit = self.unit_of[next(iter(nodes))]
        ends = unit.entry, unit.at[unit.scope, "exit"]
        lines = [unit.steps[node].line for node in nodes if node not in ends]
        return self._excluded[unit.file].isdisjoint(lines)

    def _check_size(self, node: int, predicate: Predicate) -> None:
        if not predicate.table.rows:
            raise InputError(
                f"the {len(predicate.clauses)} clauses in line {predicate.expression.lineno} of "
                f"{self.unit_of[node].file.name} can be evaluated in more than {MOST_ROWS:,} ways, "
                "which is the limit.\nGive a part of them a name, or mark it `# pragma: no cover`."
            )

    def _check_specified(self, text: str, found: list[Requirement]) -> None:
        if len(self.target.files) > 1:
            raise InputError("specified-path names lines.\nGive one file as the target.")
        for path in map("-".join, wanted_paths(text)):
            if all(own.text != f"path {path}" for own in found):
                raise InputError(
                    f"{path} is no path in {self.target.text}.\nGive the first line of each "
                    "statement on it; --criterion edge lists the edges."
                )

    def _split(self, key: str, seen: Set[Mark]) -> list[Requirement]:
        def plain(name: str, unit: Unit) -> list[Requirement]:
            found = CODE_CRITERIA.choose(name).build(unit.graph, self._walks)
            return [own for own in found if self._counts(own.nodes)]

        sites = {
            node: self._sites[u.file.path][step.line]
            for u in self.units
            for node, step in u.steps.items()
            if not step.helper
        }
        sites |= {node: node for node in self.unit_of.keys() - sites.keys()}
        contexts = Contexts(self.units, self._calls, self._features, sites, plain, seen)
        return list(self.criteria[key].build(contexts))

    @cached_property
    def _sites(self) -> dict[str, dict[int, int]]:
        """For each line of each file, the statement that it is a part of."""
        sites: dict[str, dict[int, int]] = {file.path: {} for file in self.target.files}
        for unit in self.units:
            lines = sites[unit.file.path]
            for node, step in unit.steps.items():
                last = max(
                    [step.line, *(getattr(own, "end_lineno", None) or 0 for own in step.parts)]
                )
                for line in () if step.helper else range(step.line, last + 1):
                    lines.setdefault(line, lines.get(step.line, node))
        return sites

    def _plan(self, trees: dict[File, ast.Module]) -> dict[str, Any]:
        """What a `Recorder` needs, in types that `marshal` takes."""
        depths = [
            own.parameters["k"] for own in self.criteria.values() if ON[own.name] == "features"
        ]
        walks = self._walks.by_mark()
        if self._probes.paths or self._probes.features:
            walks |= {node: ((node,), DIRECT, frozenset()) for node in self.unit_of}
        features = (self.unit_of[entry] for entry in self._features)
        return {
            "files": {file.path: number for number, file in enumerate(trees)},
            "walks": walks if self._probes.paths or self._probes.features else {},
            "depth": max(depths, default=0),
            "features": {
                (u.file.path, u.first_line, u.name.split(".")[-1]): u.entry for u in features
            },
            "sites": self._sites if depths else {},
        }

    def _compile(self, file: File, tree: ast.Module) -> list[CodeType]:
        units = [unit for unit in self.units if unit.file is file]
        predicates = [own for node, own in self._predicates if self.unit_of[node].file is file]
        tree = instrument(tree, units, predicates, self._probes)
        try:
            return compile_levels(tree, file)
        except (SyntaxError, RecursionError) as error:
            raise InputError(
                f"{file.name} is nested too deeply for probes ({error}).\n"
                "Choose node, branch or a logic criterion, which add no blocks."
            ) from None


def compile_levels(tree: ast.Module, file: File) -> list[CodeType]:
    return [compile(tree, file.path, "exec", dont_inherit=True, optimize=own) for own in range(3)]
