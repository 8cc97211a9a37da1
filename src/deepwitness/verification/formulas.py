"""Turns the formulas that a property file asserts into boxes of inputs with unsafe clauses.

The variables are the model's inputs `X_i` and outputs `Y_j`. An *atom* is one linear inequality,
and a *clause* is a conjunction of atoms.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.verification.unsafe import Unsafe

MOST_CLAUSES = 100_000
"""Limits the clauses of a property, once its disjunctions are multiplied out."""

Sum: TypeAlias = dict[str, float]
"""A linear sum, as the weight of each variable. The key "1" holds the constant."""


@dataclass(frozen=True, eq=False)
class Atom:
    """Says that a sum is at least 0, or if it is `strict`, above 0."""

    terms: Sum
    strict: bool = False

    @cached_property
    def bound(self) -> tuple[int, int, float] | None:
        """If it bounds one input, return the side (0 is the lower), that input and the value."""
        names = [name for name in self.terms if name != "1"]
        if len(names) != 1 or names[0][0] != "X":
            return None
        weight = self.terms[names[0]]
        value = 0 - self.terms.get("1", 0) / weight  # A plain negation could give -0.0.
        return int(weight < 0), int(names[0][2:]), value


Formula: TypeAlias = list[list[Atom]]
"""A disjunction of clauses."""


class TooLargeError(Exception):
    """A formula has more than `MOST_CLAUSES` clauses."""


def weighted(*summands: tuple[float, Sum]) -> Sum:
    """Return the total of some sums, each multiplied by its factor."""
    total: Sum = {}
    for factor, terms in summands:
        for name, weight in terms.items():
            total[name] = total.get(name, 0.0) + factor * weight
    return {name: weight for name, weight in total.items() if weight}


def both(formulas: Sequence[Formula]) -> Formula:
    """Return the conjunction of the formulas, multiplied out."""
    if math.prod(map(len, formulas)) > MOST_CLAUSES:
        raise TooLargeError
    return [[*itertools.chain(*clauses)] for clauses in itertools.product(*formulas)]


def unsafe_boxes(
    file: Path,
    asserted: Sequence[Formula],
    inputs: int,
    name_of: Callable[[int], str] = "X_{}".format,
) -> list[Unsafe]:
    """Group the clauses by their bounds on the inputs, and leave out boxes that are empty.

    `name_of` returns an input as the file writes it, for messages.
    """
    unconditional = [atom for formula in asserted if len(formula) == 1 for atom in formula[0]]
    common_sides = np.array([[-math.inf], [math.inf]]).repeat(inputs, 1)
    shared = _narrow(common_sides, unconditional)
    try:
        choices = both([formula for formula in asserted if len(formula) != 1])
    except TooLargeError:
        raise InputError(
            f"{file} has more than {MOST_CLAUSES:,} cases when its disjunctions are multiplied "
            "out.\nSplit it into several properties."
        ) from None
    boxes: dict[bytes, list[list[Atom]]] = {}
    fault = "its assertions contradict each other"
    for atoms in choices:
        sides = common_sides.copy()
        rows = shared + _narrow(sides, atoms)
        if len(empty := np.flatnonzero(sides[0] > sides[1])):
            low, high = sides[:, empty[0]]
            fault = f"{name_of(empty[0])} is to be at least {low:.9g} and at most {high:.9g}"
        elif not (np.abs(sides) < np.finfo(np.float32).max).all():
            feature, side = np.argwhere(~(np.abs(sides.T) < np.finfo(np.float32).max))[0]
            raise InputError(
                f"{name_of(feature)} has no {('lower', 'upper')[side]} bound in {file}.\n"
                "Give each input a finite bound on both sides."
            )
        else:
            boxes.setdefault(sides.tobytes(), []).append(rows or [Atom({"1": 1.0})])
    if not boxes:
        raise InputError(
            f"the region of {file} is empty: {fault}.\nThere is nothing to verify; correct it."
        )
    return [_unsafe(np.frombuffer(key).reshape(2, -1), clauses) for key, clauses in boxes.items()]


def _narrow(sides: np.ndarray, atoms: list[Atom]) -> list[Atom]:
    """Narrow the (2, inputs) `sides` by the bounds on single inputs. Return the atoms that say
    more."""
    bounds = [atom.bound for atom in atoms if atom.bound]
    for side, tighter in enumerate((np.maximum, np.minimum)):
        if on_side := [bound for bound in bounds if bound[0] == side]:
            _, features, values = zip(*on_side, strict=True)
            tighter.at(sides[side], list(features), values)
    return [atom for atom in atoms if atom.strict or not atom.bound]


def _unsafe(sides: np.ndarray, clauses: list[list[Atom]]) -> Unsafe:
    row_of = {atom: row for row, atom in enumerate(dict.fromkeys(itertools.chain(*clauses)))}
    return Unsafe(
        lower=sides[0].copy(),
        upper=sides[1].copy(),
        rows=[atom.terms for atom in row_of],
        clauses=[[row_of[atom] for atom in clause] for clause in clauses],
        strict=[row for atom, row in row_of.items() if atom.strict],
    )
