"""The code under test: its requirements, and the instrumented code that shows which are met.

A unit is a function, class body or module, with its control-flow graph. A mark is a number that
stands for a node, a branch, a path or one way to evaluate a predicate. Probes are the expressions
that are added to the code, to record the marks that a run reaches. A feature is a function that
the user names, and a statement's context is the features that are running when it is reached.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property
from types import CodeType
from typing import Any

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.programs.call_graph import CallGraph
from deepwitness.programs.control_flow import Function, Unit, units_of
from deepwitness.programs.criteria import CODE_CRITERIA, INPUT_KINDS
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
    """The target's files, analysed for some criteria and compiled with the probes they need."""

    @compiling()
    def __init__(
        self,
        target: Target,
        criteria: Sequence[str],
        features: Sequence[str] = (),
        for_search: bool = False,
    ) -> None:
        """`for_search` adds the probes on nodes, branches and clauses that guide a search."""
        self.target = target
        self.notes: list[str] = []
        self._new_marks = itertools.count()
        choices = CODE_CRITERIA.choose_all(list(criteria))
        names = Counter(choice.name for choice in choices)
        self.criteria = {c.name if names[c.name] == 1 else c.text: c for c in choices}
        """The criteria by name, or by their whole text if a name is chosen twice."""
        input_kinds = {INPUT_KINDS[name] for name in names}

        trees = {file: file.parse() for file in target.files}
        self._excluded = {file: excluded_lines(file.text, tree) for file, tree in trees.items()}
        self._all_units = [
            unit for file, tree in trees.items() for unit in units_of(file, tree, self._new_marks)
        ]
        self.units = self._measured_units()
        self.unit_of = {node: unit for unit in self.units for node in unit.nodes}
        self._walks = Walks(self._new_marks)
        self._features = self._read_features(features)
        self._predicates = (
            list(self._find_predicates()) if for_search or "logic" in input_kinds else []
        )
        self.contradictions = {mark for _, p in self._predicates for mark in p.contradictions}
        self._static = {key: self._static_requirements(key) for key in self.criteria}

        self._probes = Probes(
            nodes=for_search or bool(self._walks.marks),
            branches=for_search or "branch" in names,
            paths=any(INPUT_KINDS[name] == "graph" for name in names.keys() - {"node", "branch"}),
            features="features" in input_kinds,
        )
        self.plan = self._plan()
        self.constants = self._constants() if for_search else []
        self.code = {file.path: self._compile(file, tree) for file, tree in trees.items()}
        """Each file's instrumented code, at each level of `python -O`."""

    def requirements(self, seen: Set[Mark]) -> dict[str, list[Requirement]]:
        """Return each criterion's requirements. The `seen` marks may add contexts of features."""
        return {
            key: self._requirements_by_context(key, seen)
            if INPUT_KINDS[choice.name] == "features"
            else self._static[key]
            for key, choice in self.criteria.items()
        }

    def location_of(self, requirement: Requirement) -> tuple[Unit, int]:
        """Return a requirement's unit and its first line."""
        node = next(iter(requirement.nodes))
        return self.unit_of[node], self.unit_of[node].nodes[node].line

    def is_impossible(self, requirement: Requirement) -> bool:
        """Return whether a contradiction in a predicate rules out every way to meet it."""
        return not any(
            all(not marks or marks - self.contradictions for marks in way)
            for way in requirement.ways
        )

    def open_lines(self, seen: Set[Mark]) -> set[int]:
        """Return the lines with a requirement that is neither met nor impossible."""
        return {
            self.unit_of[node].nodes[node].line
            for requirements in self.requirements(seen).values()
            for requirement in requirements
            if not requirement.is_met(seen) and not self.is_impossible(requirement)
            for node in requirement.nodes
        }

    def _constants(self) -> list[ast.Constant]:
        """Return the literals in the units and in the globals that they name, for the fuzzer."""
        roots = [
            root for unit in self.units for node in unit.nodes.values() for root in node.syntax
        ]
        names = {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}
        module = self._all_units[0]
        for number, defined in module.graph.defs.items():
            if names.intersection(defined):
                roots += module.nodes[number].syntax
        return [node for root in roots for node in ast.walk(root) if isinstance(node, ast.Constant)]

    @cached_property
    def _calls(self) -> CallGraph:
        return CallGraph(self._all_units)

    def _measured_units(self) -> list[Unit]:
        """Return the units that count, and note what is left out.

        If the target is a function, they are that function and all that it may call.
        """
        units = self._all_units
        if (name := self.target.function) is not None:
            entries = [unit.entry for unit in units if f"{unit.name}.".startswith(f"{name}.")]
            if not entries:
                known = [unit.name for unit in units if isinstance(unit.scope, Function)]
                raise unknown_name(f"function in {self.target.files[0].name}", name, known)
            reached = self._calls.reached(entries)
            units = [unit for unit in units if unit.entry in reached]
        compiled = [unit for unit in units if is_compiled(unit.scope, unit.file.text)]
        compiled_prefixes = tuple(f"{unit.title}." for unit in compiled)
        units = [unit for unit in units if not f"{unit.title}.".startswith(compiled_prefixes)]
        self.notes += [f"{unit.title} is compiled by Numba, and not measured." for unit in compiled]
        if left_out := sum(
            not node.is_helper and node.line in self._excluded[unit.file]
            for unit in units
            for node in unit.nodes.values()
        ):
            self.notes.append(
                "Statements that do not count, by `# pragma: no cover`, `if TYPE_CHECKING` or as "
                f"a stub: {left_out:,}."
            )
        return [unit for unit in units if not all(node.is_helper for node in unit.nodes.values())]

    def _find_predicates(self) -> Iterator[tuple[int, Predicate]]:
        """Yield (node, predicate) for each predicate of the measured units."""
        for unit in self.units:
            conditions = {getattr(s, "test", getattr(s, "guard", None)) for s, _ in unit.marks}
            for number, node in unit.nodes.items():
                for syntax in node.syntax:
                    if isinstance(syntax, ast.arguments | ast.pattern):
                        continue
                    for predicate in predicates_in(syntax, syntax in conditions, self._new_marks):
                        yield number, predicate

    def _read_features(self, names: Sequence[str]) -> dict[int, str]:
        """Return the name of each feature, by its entry node."""
        if bool(names) != any(INPUT_KINDS[c.name] == "features" for c in self.criteria.values()):
            raise InputError(
                "--features and the criteria feature-sensitive or call-path-sensitive need each "
                "other.\nPass both, such as --criterion feature-sensitive --features add,subtract."
            )
        functions = [u for u in self.units if isinstance(u.scope, Function)]
        features: dict[int, str] = {}
        for name in names:
            matches = [u for u in functions if name in (u.title, u.name, u.name.rpartition(".")[2])]
            if not matches:
                raise unknown_name("function", name, (unit.name for unit in functions))
            features |= {unit.entry: unit.name for unit in matches}
        return features

    def _static_requirements(self, key: str) -> list[Requirement]:
        """Return the requirements of a criterion that follow from the source alone."""
        choice = self.criteria[key]
        requirements: list[Requirement] = []
        if INPUT_KINDS[choice.name] == "graph":
            for unit in self.units:
                if unit.first_line not in self._excluded[unit.file] or unit.name == "<module>":
                    requirements += choice.build(unit.graph, self._walks)
        elif INPUT_KINDS[choice.name] == "logic":
            for node, predicate in self._predicates:
                if self._is_measured([node]):
                    self._check_size(node, predicate)
                    for requirement in choice.build(predicate.table):
                        text = f"line {predicate.expression.lineno}: {requirement.text}"
                        requirements.append(replace(requirement, text=text, nodes=[node]))
        else:  # Refuse bad parameters and too many contexts now, before anything is run.
            self._requirements_by_context(key, set())
        if choice.name == "specified-path":
            self._check_specified(choice.parameters["paths"], requirements)
        return [requirement for requirement in requirements if self._is_measured(requirement.nodes)]

    def _is_measured(self, nodes: Collection[int]) -> bool:
        """Return whether none of these nodes, all of one unit, is on an excluded line."""
        unit = self.unit_of[next(iter(nodes))]
        ends = unit.entry, unit.marks[unit.scope, "exit"]
        lines = [unit.nodes[node].line for node in nodes if node not in ends]
        return self._excluded[unit.file].isdisjoint(lines)

    def _check_size(self, node: int, predicate: Predicate) -> None:
        if not predicate.table.rows:
            raise InputError(
                f"the {len(predicate.clauses)} clauses in line {predicate.expression.lineno} of "
                f"{self.unit_of[node].file.name} can be evaluated in more than {MOST_ROWS:,} ways, "
                "which is the limit.\nGive a part of them a name, or mark it `# pragma: no cover`."
            )

    def _check_specified(self, text: str, requirements: list[Requirement]) -> None:
        if len(self.target.files) > 1:
            raise InputError(
                "specified-path names lines, so it needs one file.\nGive one file as the target."
            )
        for path in map("-".join, wanted_paths(text)):
            if all(requirement.text != f"path {path}" for requirement in requirements):
                raise InputError(
                    f"{path} is no path in {self.target.text}.\nGive the first line of each "
                    "statement on it; --criterion edge lists the edges."
                )

    def _requirements_by_context(self, key: str, seen: Set[Mark]) -> list[Requirement]:
        """Return a feature criterion's requirements, in the predicted and the `seen` contexts."""

        def plain(name: str, unit: Unit) -> list[Requirement]:
            requirements = CODE_CRITERIA.choose(name).build(unit.graph, self._walks)
            return [each for each in requirements if self._is_measured(each.nodes)]

        site_of = {
            number: number if node.is_helper else self._sites[unit.file.path][node.line]
            for unit in self.units
            for number, node in unit.nodes.items()
        }
        contexts = Contexts(self.units, self._calls, self._features, site_of, plain, seen)
        return list(self.criteria[key].build(contexts))

    @cached_property
    def _sites(self) -> dict[str, dict[int, int]]:
        """Return, for each line of each file, the node of the statement that it belongs to."""
        sites: dict[str, dict[int, int]] = {file.path: {} for file in self.target.files}
        for unit in self.units:
            lines = sites[unit.file.path]
            for number, node in unit.nodes.items():
                ends = [getattr(syntax, "end_lineno", None) or 0 for syntax in node.syntax]
                for line in () if node.is_helper else range(node.line, max([node.line, *ends]) + 1):
                    lines.setdefault(line, lines.get(node.line, number))
        return sites

    def _plan(self) -> dict[str, Any]:
        """Return what the measured process needs to record marks, in types that `marshal` takes."""
        depths = [
            choice.parameters["k"]
            for choice in self.criteria.values()
            if INPUT_KINDS[choice.name] == "features"
        ]
        walks = {}
        if self._probes.paths or self._probes.features:
            walks = self._walks.by_mark()
            walks |= {node: ((node,), DIRECT, frozenset()) for node in self.unit_of}
        features = (self.unit_of[entry] for entry in self._features)
        return {
            "files": {file.path: number for number, file in enumerate(self.target.files)},
            "walks": walks,
            "depth": max(depths, default=0),
            "features": {
                (u.file.path, u.first_line, u.name.split(".")[-1]): u.entry for u in features
            },
            "sites": self._sites if depths else {},
        }

    def _compile(self, file: File, tree: ast.Module) -> list[CodeType]:
        units = [unit for unit in self.units if unit.file is file]
        predicates = [p for node, p in self._predicates if self.unit_of[node].file is file]
        tree = instrument(tree, units, predicates, self._probes)
        try:
            return compile_levels(tree, file)
        except (SyntaxError, RecursionError) as error:
            raise InputError(
                f"{file.name} is nested too deeply for probes ({error}).\n"
                "Choose node, branch or a logic criterion, which add no blocks."
            ) from None


def compile_levels(tree: ast.Module, file: File) -> list[CodeType]:
    """Compile a file at each of the three levels of `python -O`."""
    return [
        compile(tree, file.path, "exec", dont_inherit=True, optimize=level) for level in range(3)
    ]
