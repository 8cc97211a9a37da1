"""Reads properties in VNN-LIB 1.0 and 2.0: linear formulas that say what is unsafe.

Both become formulas over a model's flat inputs `X_i` and outputs `Y_j`. A `Formula` is a
disjunction of conjunctions of *atoms*, and an atom is one linear inequality.
"""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.models.declared_network import DeclaredNetwork
from deepwitness.models.formats.model_file import Line, reading
from deepwitness.verification.formulas import Atom, Formula, Sum, TooLargeError, both, weighted
from deepwitness.verification.vnnlib_network import NetworkVariables, check_version
from deepwitness.verification.vnnlib_syntax import REMEDY, Bracket, read_brackets

_VARIABLE = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)
_SIGNS = {"<=": (-1,), "<": (-1,), ">=": (1,), ">": (1,), "=": (1, -1), "==": (1, -1)}
"""The signs of `left - right` that a comparison keeps at least 0."""
_FORMULAS = "and", "or", "not", *_SIGNS, "!="
_COMMANDS = (
    *("assert", "declare-const", "declare-fun", "declare-network", "vnnlib-version"),
    *("check-sat", "set-logic", "set-info"),
)


@dataclass
class Stated:
    """A property as its file states it, before it is checked against a model."""

    file: Path
    variables: dict[str, Line] = field(default_factory=dict)
    """In VNN-LIB 1.0, the line on which each variable is declared."""
    asserted: list[Formula] = field(default_factory=list)
    network: DeclaredNetwork | None = None
    """In VNN-LIB 2.0, the declared tensors."""

    @property
    def inputs(self) -> int:
        if self.network is not None:
            return self.network.size("X")
        return 1 + max((int(name[2:]) for name in self.variables if name[0] == "X"), default=-1)


def read_vnnlib(path: Path) -> Stated:
    with reading(path):
        commands = read_brackets(path)
    reader = _Reader(Stated(path))
    for command in commands:
        reader.read(command)
    if not reader.stated.asserted or not reader.stated.inputs:
        raise InputError(f"{path} asserts nothing about a model's inputs.\n{REMEDY}")
    return reader.stated


class _Reader:
    """Adds one command after another to a property."""

    def __init__(self, stated: Stated) -> None:
        self.stated = stated
        self._tensors: NetworkVariables | None = None
        self._bounds: dict[Bracket, Formula] = {}
        """The bounds on single inputs that have been read. Large disjunctions repeat them."""

    def read(self, command: Bracket) -> None:
        name, arguments = command.call(_COMMANDS, 0)
        if name == "assert":
            if len(arguments) != 1:
                raise command.error("assert takes one formula")
            try:
                formula = self._formula(command.inner(arguments[0]), negated=False)
            except TooLargeError:
                cause = "the formula has too many cases when it is multiplied out"
                raise command.error(cause) from None
            self.stated.asserted.append(formula)
        elif name == "vnnlib-version":
            check_version(command)
        elif name == "declare-network":
            self._tensors = NetworkVariables(command, self._tensors)
            self.stated.network = self._tensors.network
        elif name.startswith("declare"):
            self._declare(command, arguments)
        if self._tensors is not None and self.stated.variables:
            raise command.error("declare-const is VNN-LIB 1.0, and declare-network is 2.0")

    def _declare(self, command: Bracket, arguments: list[Bracket | str]) -> None:
        # The empty bracket of `declare-fun` lists no parameters.
        words = [word for word in arguments if isinstance(word, str) or word.items]
        name, *kind = words or [""]
        if not isinstance(name, str) or not _VARIABLE.fullmatch(name):
            shown = name[:40] if isinstance(name, str) else ""
            raise command.error(f"the model has no variable {shown!r}, but X_0, Y_0 and so on")
        if kind != ["Real"]:
            raise command.error(f"{name} must be declared as Real")
        self.stated.variables[name] = command.line

    def _formula(self, bracket: Bracket, negated: bool) -> Formula:
        """Return a bracket, or its negation, as a disjunction of conjunctions."""
        if not negated and bracket in self._bounds:
            return self._bounds[bracket]
        name, arguments = bracket.call(_FORMULAS, 1)
        if name == "not":
            if len(arguments) > 1:
                raise bracket.error("not takes one formula")
            return self._formula(bracket.inner(arguments[0]), not negated)
        if name in ("and", "or"):
            operands = [self._formula(bracket.inner(argument), negated) for argument in arguments]
            if (name == "or") == negated:  # By De Morgan's laws, a negated "or" is a conjunction.
                return both(operands)
            return [clause for operand in operands for clause in operand]
        if len(arguments) < 2:
            raise bracket.error(f"{name} has too few arguments")
        if name == "!=":
            if len(arguments) > 2:
                raise bracket.error("!= takes two terms")
            name, negated = "==", not negated
        atoms = self._atoms(bracket, name, negated)
        if negated:
            return [[atom] for atom in atoms]
        if bracket.head != "!=" and all(atom.bound and not atom.strict for atom in atoms):
            self._bounds[bracket] = [atoms]
        return [atoms]

    def _atoms(self, bracket: Bracket, comparison: str, negated: bool) -> list[Atom]:
        """Return the inequalities of a comparison, or the negation of each."""
        sums = [self._sum(argument, bracket) for argument in bracket.items[1:]]
        flip, strict = -1 if negated else 1, (comparison in ("<", ">")) != negated
        atoms = [
            Atom(weighted((flip * sign, left), (-flip * sign, right)), strict)
            for left, right in pairwise(sums)
            for sign in _SIGNS[comparison]
        ]
        if not all(math.isfinite(weight) for atom in atoms for weight in atom.terms.values()):
            raise bracket.error("a number is too large")
        return atoms

    def _sum(self, term: Bracket | str, around: Bracket) -> Sum:
        """Return a linear term as the weight of each variable."""
        if isinstance(term, str):
            return self._word(term, around)
        name, arguments = term.call(("+", "-", "*", "/"), 1)
        total, *others = (self._sum(argument, term) for argument in arguments)
        if name in "+-":
            sign = 1 if name == "+" else -1
            return weighted((1 if others else sign, total), *((sign, other) for other in others))
        for other in others:
            varying, constant = total, other
            if name == "*" and other.keys() - {"1"}:
                varying, constant = other, total
            if constant.keys() - {"1"}:
                raise term.error(
                    "the term is not linear",
                    "Let the model compute it as a further output, and compare that.",
                )
            if name == "/" and not constant.get("1"):
                raise term.error("it divides by zero")
            factor = constant.get("1", 0)
            total = weighted((factor if name == "*" else 1 / factor, varying))
        return total

    def _word(self, word: str, around: Bracket) -> Sum:
        if word in self.stated.variables:
            return {word: 1.0}
        if word[0].isalpha():
            if self._tensors is None:
                raise around.error(f"{word[:40]} has not been declared")
            return {self._tensors.flat_name(word, around): 1.0}
        value = around.line.value(word)
        if self._tensors is not None and self._tensors.element_type == "float32":
            # A number has the type of the variables, so an input may equal a bound such as 0.1.
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        return {"1": value}
