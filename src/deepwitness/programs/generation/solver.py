"""Z3, on the conditions of a path.

Floats are first taken as real numbers, which is quick and proves nothing. `exactly` takes them as
IEEE 754 doubles.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import z3

from deepwitness.programs.generation.kinds import Variables
from deepwitness.programs.generation.tree import Literal, Verdict
from deepwitness.programs.symbolic.path import LEAVES, Term, Trace

EFFORT, EXACT_EFFORT = 1_000_000, 10_000_000
"""In Z3's own units, which do not depend on the machine."""
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "neg": operator.neg,
    "and": z3.And,
    "or": z3.Or,
    "if": z3.If,
}


class Solver:
    def __init__(self, longest: int) -> None:
        self._longest, self._context = longest, z3.Context()
        self._ids: dict[Term, int] = {}
        self._terms: list[Term] = []
        self._variables: list[frozenset[int]] = []
        self._made: dict[bool, dict[int, Any]] = {False: {}, True: {}}
        self._answers: dict[tuple[frozenset[Literal], bool], Variables | Verdict] = {}
        self._quick = z3.SimpleSolver(ctx=self._context)

    def learn(self, trace: Trace) -> list[int]:
        """For each of its terms, an id that is the same in every trace."""
        ids: list[int] = []
        for name, *operands in trace.terms:
            inner = [] if name in LEAVES else [ids[own] for own in operands]
            if (term := (name, *(inner or operands))) not in self._ids:
                self._ids[term] = len(self._terms)
                own = [len(self._terms)] * (name == "var")
                self._variables.append(frozenset(own).union(*(self._variables[i] for i in inner)))
                self._terms.append(term)
            ids.append(self._ids[term])
        return ids

    def has_floats(self, literals: Sequence[Literal]) -> bool:
        return any(self._terms[own][2] == "float" for own in self._relevant(literals)[1])

    def solve(
        self, literals: Sequence[Literal], exactly: bool, seconds: float
    ) -> Variables | Verdict:
        """New values for the variables that the last literal hangs together with."""
        chosen, variables = self._relevant(literals)
        if (key := (frozenset(chosen), exactly)) not in self._answers:
            try:
                self._answers[key] = self._solve(chosen, sorted(variables), exactly, seconds)
            except (z3.Z3Exception, NotImplementedError):
                self._answers[key] = Verdict.UNKNOWN
        return self._answers[key]

    def _relevant(self, literals: Sequence[Literal]) -> tuple[list[Literal], set[int]]:
        variables, size = set(self._variables[literals[-1][0]]), -1
        while size != len(variables):
            size = len(variables)
            for term, _ in reversed(literals):
                if not variables.isdisjoint(self._variables[term]):
                    variables |= self._variables[term]
        earlier = [
            own for own in literals[:-1] if not variables.isdisjoint(self._variables[own[0]])
        ]
        return [*earlier, literals[-1]], variables

    def _solve(
        self, literals: list[Literal], variables: list[int], exactly: bool, seconds: float
    ) -> Variables | Verdict:
        made = [(self._make(term, exactly), truth) for term, truth in literals]
        symbols = {own: self._make(own, exactly) for own in variables}
        ranges = list(map(self._ranges, variables, symbols.values()))
        domains, limits, wishes = ([r[i] for r in ranges if r[i] is not None] for i in range(3))
        # On a border, rounding would decide.
        apart = [own.arg(0) != own.arg(1) for own, _ in made if _compares_reals(own)]
        solver = z3.Solver(ctx=self._context) if exactly else self._quick
        solver.set(
            rlimit=EXACT_EFFORT if exactly else EFFORT, timeout=int(1000 * min(seconds, 60)) + 1
        )
        demands = [own if truth else z3.Not(own) for own, truth in made] + domains
        if exactly:
            solver.add(*demands)
            answer = solver.check() if not limits else solver.check(*limits)
        else:
            solver.push()
            solver.add(*demands)
            answer = solver.check(*limits, *wishes, *apart)
            if answer == z3.unsat and (wishes or apart) and len(solver.unsat_core()):
                answer = solver.check(*limits, *apart)
                answer = solver.check(*limits) if apart and answer == z3.unsat else answer
        try:
            if answer == z3.sat:
                model = solver.model()
                return {
                    self._terms[own][1]: _value(model.eval(symbol, True))
                    for own, symbol in symbols.items()
                }
            if answer == z3.unknown:
                return Verdict.UNKNOWN
            if not exactly and any(map(z3.is_real, symbols.values())):
                return Verdict.NO_REALS
            return Verdict.TOO_LONG if limits and solver.check() != z3.unsat else Verdict.NEVER
        finally:
            if not exactly:
                solver.pop()

    def _ranges(self, variable: int, symbol: Any) -> tuple[Any, Any, Any]:
        """What it can be, what the search allows, and what reads well."""
        match self._terms[variable][2]:
            case "length":
                return symbol >= 0, symbol <= self._longest, None
            case "char":
                return (
                    z3.And(symbol >= 0, symbol < 0x110000),
                    None,
                    z3.And(symbol >= 32, symbol < 127),
                )
        return None, None, None if z3.is_fp(symbol) else z3.And(symbol >= -1000, symbol <= 1000)

    def _make(self, root: int, exactly: bool) -> Any:
        made, pending = self._made[exactly], [root]
        while pending:
            name, *operands = self._terms[pending[-1]]
            missing = [] if name in LEAVES else [own for own in operands if own not in made]
            pending += missing
            if not missing and (own := pending.pop()) not in made:
                if name in LEAVES:
                    made[own] = self._leaf(name, operands, exactly)
                else:
                    made[own] = _apply(name, [made[inner] for inner in operands], exactly)
        return made[root]

    def _leaf(self, name: str, operands: list[Any], exactly: bool) -> Any:
        context, double = self._context, z3.Float64(self._context)
        if name == "int":
            return z3.IntVal(operands[0], context)
        if name == "var" and operands[1] != "float":
            return z3.Int(operands[0], context)
        if name == "var":
            return z3.FP(operands[0], double) if exactly else z3.Real(operands[0], context)
        value = float.fromhex(operands[0])
        if exactly:
            bits = z3.BitVecVal(int.from_bytes(struct.pack(">d", value)), 64, context)
            return z3.simplify(z3.fpBVToFP(bits, double, context))
        if math.isnan(value):
            raise NotImplementedError
        whole = Fraction(value) if math.isfinite(value) else int(math.copysign(1, value)) * 10**400
        return z3.RealVal(str(whole), context)


def _apply(name: str, operands: list[Any], exactly: bool) -> Any:
    a, b, context = operands[0], operands[-1], operands[0].ctx
    if exactly and name in ("real", "floor"):
        raise NotImplementedError
    if z3.is_fp(a) and name in ("+", "-", "*", "/"):
        function = {"+": z3.fpAdd, "-": z3.fpSub, "*": z3.fpMul, "/": z3.fpDiv}[name]
        return function(z3.RNE(context), a, b, context)
    match name:
        case "==":
            return z3.fpEQ(a, b, context) if z3.is_fp(a) else a == b
        case "abs":
            return z3.fpAbs(a, context) if z3.is_fp(a) else z3.If(a < 0, -a, a)
        case "isnan" | "isinf":
            test = z3.fpIsNaN if name == "isnan" else z3.fpIsInf
            return test(a, context) if exactly else z3.BoolVal(False, context)
        case "real":
            return z3.ToReal(a)
        case "floor":
            return z3.ToInt(a)
        case "//" | "%" if z3.is_int_value(b) and b.as_long() > 0:
            return a / b if name == "//" else a % b
        case "//":
            return z3.If(b > 0, a / b, -a / -b)
        case "%":
            return z3.If(b > 0, a % b, -(-a % -b))
    return _OPERATORS[name](*operands)


def _compares_reals(condition: Any) -> bool:
    ordered = (
        z3.is_lt(condition) or z3.is_le(condition) or z3.is_gt(condition) or z3.is_ge(condition)
    )
    return bool(ordered and z3.is_real(condition.arg(0)))


def _value(own: Any) -> float:
    if z3.is_int_value(own):
        return int(own.as_long())
    if z3.is_fp(own):
        bits = z3.simplify(z3.fpToIEEEBV(own, own.ctx))
        return (
            math.nan if own.isNaN() else float(struct.unpack(">d", bits.as_long().to_bytes(8))[0])
        )
    fraction = (own.approx(20) if z3.is_algebraic_value(own) else own).as_fraction()
    return float(fraction) if abs(fraction) < 2**1023 else math.inf if fraction > 0 else -math.inf
