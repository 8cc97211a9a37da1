"""Turns the formulas that a property file asserts into boxes of inputs with unsafe clauses.

The variables are the model's inputs `X_i` and outputs `Y_j`. An *atom* is one linear inequality,
and a *clause* is a conjunction of atoms.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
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


def unsafe_boxes(file: Path, asserted: Sequence[Formula], inputs: int) -> list[Unsafe]:
    """Group the clauses by their bounds on the inputs, and leave out boxes that are empty."""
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
            fault = f"X_{empty[0]} is to be at least {low:.9g} and at most {high:.9g}"
        elif not (np.abs(sides) < np.finfo(np.float32).max).all():
            feature, side = np.argwhere(~(np.abs(sides.T) < np.finfo(np.float32).max))[0]
            raise InputError(
                f"X_{feature} has no {('lower', 'upper')[side]} bound in {file}.\n"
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
    others = []
    for atom in atoms:
        names = [name for name in atom.terms if name != "1"]
        if is_bound := len(names) == 1 and names[0][0] == "X":
            weight, feature = atom.terms[names[0]], int(names[0][2:])
            side, tighter = (0, max) if weight > 0 else (1, min)
            bound = 0 - atom.terms.get("1", 0) / weight  # A plain negation could give -0.0.
            sides[side, feature] = tighter(sides[side, feature], bound)
        if atom.strict or not is_bound:
            others.append(atom)
    return others


def _unsafe(sides: np.ndarray, clauses: list[list[Atom]]) -> Unsafe:
    row_of = {atom: row for row, atom in enumerate(dict.fromkeys(itertools.chain(*clauses)))}
    return Unsafe(
        lower=sides[0].copy(),
        upper=sides[1].copy(),
        rows=[atom.terms for atom in row_of],
        clauses=[[row_of[atom] for atom in clause] for clause in clauses],
        strict=[row for atom, row in row_of.items() if atom.strict],
    )
