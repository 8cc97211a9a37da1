"""Reads properties in VNN-LIB 1.0: linear formulas over `X_i` and `Y_j` that say what is unsafe.

`X_i` is a model's input, and `Y_j` its output. A `Formula` is a disjunction of conjunctions of
*atoms*, and an atom is one linear inequality.
"""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.text_files import read_lines
from deepwitness.models.formats.model_file import Line, reading
from deepwitness.verification.formulas import Atom, Formula, Sum, TooLargeError, both, weighted

_TOKEN = re.compile(r"[()]|[^\s()]+")
_VARIABLE = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)
_SIGNS = {"<=": -1, "<": -1, ">=": 1, ">": 1}
DEEPEST = 100
"""Limits the nesting of brackets, since formulas are read recursively."""
REMEDY = "Correct the property."


@dataclass
class _Term:
    """One node of the file's syntax tree: a word, or a list in brackets."""

    line: Line
    word: str | None = None
    items: list["_Term"] = field(default_factory=list)

    def error(self, cause: str) -> InputError:
        return self.line.error(cause, REMEDY)

    def call(self, known: tuple[str, ...], least: int) -> tuple[str, list["_Term"]]:
        """Return the name and arguments of `(name ...)`, which must have `least` arguments or
        more."""
        name = self.items[0].word if self.items else None
        if name is None or name not in known:
            actual = (self.word or name or "()")[:40]
            raise self.error(
                f"expected a bracket that begins with {' or '.join(known)}, not {actual!r}"
            )
        if len(self.items) <= least:
            raise self.error(f"{name} has too few arguments")
        return name, self.items[1:]


@dataclass
class Stated:
    """A property as its file states it, before it is checked against a model."""

    file: Path
    variables: dict[str, Line] = field(default_factory=dict)
    """The line on which each variable is declared."""
    asserted: list[Formula] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return 1 + max((int(name[2:]) for name in self.variables if name[0] == "X"), default=-1)


def read_vnnlib(path: Path) -> Stated:
    stated = Stated(path)
    with reading(path):
        terms = _terms(path)
    commands = "declare-const", "declare-fun", "assert", "check-sat", "set-logic", "set-info"
    for term in terms:
        if term.items and term.items[0].word in ("vnnlib-version", "declare-network"):
            raise term.error("this is VNN-LIB 2, and only 1.0 is read")
        name, arguments = term.call(commands, 0)
        if name.startswith("declare"):
            _declare(stated, term, arguments)
        elif name == "assert":
            if len(arguments) != 1:
                raise term.error("assert takes one formula")
            try:
                stated.asserted.append(_formula(stated, arguments[0], negated=False))
            except TooLargeError:
                raise term.error(
                    "the formula has too many cases when it is multiplied out"
                ) from None
    if not stated.asserted or not stated.inputs:
        raise InputError(f"{path} asserts nothing about a model's inputs.\n{REMEDY}")
    return stated


def _terms(path: Path) -> list[_Term]:
    """Parse the file into its top-level terms."""
    stack = [_Term(Line(path, 1, ""))]
    for number, content in enumerate(read_lines(path), 1):
        line = Line(path, number, "")
        for token in _TOKEN.findall(content.partition(";")[0]):
            if token != ")":
                term = _Term(line, None if token == "(" else token)
                stack[-1].items.append(term)
                if token == "(":
                    stack.append(term)
            elif len(stack) == 1:
                raise line.error("a bracket closes that was never opened", REMEDY)
            else:
                stack.pop()
            if len(stack) > DEEPEST:
                raise stack[1].error(f"brackets are nested more than {DEEPEST} deep from here")
    if len(stack) > 1:
        raise stack[1].error("the bracket that opens here is never closed")
    return stack[0].items


def _declare(stated: Stated, term: _Term, arguments: list[_Term]) -> None:
    words = [argument.word for argument in arguments if argument.word or argument.items]
    name, *kind = words or [""]
    if not name or not _VARIABLE.fullmatch(name):
        raise term.error(f"the model has no variable {(name or '')[:40]!r}, but X_0, Y_0 and so on")
    if kind != ["Real"]:
        raise term.error(f"{name} must be declared as Real")
    stated.variables[name] = term.line


def _formula(stated: Stated, term: _Term, negated: bool) -> Formula:
    """Return a term, or its negation, as a disjunction of conjunctions."""
    name, arguments = term.call(("and", "or", "not", "=", *_SIGNS), 1)
    if name == "not":
        if len(arguments) > 1:
            raise term.error("not takes one formula")
        return _formula(stated, arguments[0], not negated)
    if name in ("and", "or"):
        operands = [_formula(stated, argument, negated) for argument in arguments]
    elif len(arguments) < 2:
        raise term.error(f"{name} has too few arguments")
    else:
        atoms = [
            Atom(weighted((sign, left), (-sign, right)), name in ("<", ">"))
            for left, right in pairwise(_sum(stated, argument) for argument in arguments)
            for sign in ((1, -1) if name == "=" else (_SIGNS[name],))
        ]
        if not all(math.isfinite(weight) for atom in atoms for weight in atom.terms.values()):
            raise term.error("a number is too large")
        if negated:
            atoms = [replace(a, terms=weighted((-1, a.terms)), strict=not a.strict) for a in atoms]
        operands = [[[atom]] for atom in atoms]
    if (name == "or") == negated:  # By De Morgan's laws, a negated "or" is a conjunction.
        return both(operands)
    return [clause for operand in operands for clause in operand]


def _sum(stated: Stated, term: _Term) -> Sum:
    """Return a linear term as the weight of each variable."""
    if term.word in stated.variables:
        return {str(term.word): 1.0}
    if term.word is not None:
        if term.word[0].isalpha():
            raise term.error(f"{term.word[:40]} has not been declared")
        return {"1": term.line.value(term.word)}
    name, arguments = term.call(("+", "-", "*", "/"), 1)
    total, *others = (_sum(stated, argument) for argument in arguments)
    if name in "+-":
        sign = 1 if name == "+" else -1
        return weighted((1 if others else sign, total), *((sign, other) for other in others))
    for other in others:
        varying, constant = total, other
        if name == "*" and other.keys() - {"1"}:
            varying, constant = other, total
        if constant.keys() - {"1"}:
            raise term.error("the term is not linear")
        if name == "/" and not constant.get("1"):
            raise term.error("it divides by zero")
        factor = constant.get("1", 0)
        total = weighted((factor if name == "*" else 1 / factor, varying))
    return total
