"""Reads the property in an `.rlv` file, whose `Assert` lines together say what is unsafe."""

from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.models.formats.rlv import read_asserts
from deepwitness.verification.formulas import Atom, weighted
from deepwitness.verification.vnnlib import Stated

SIGNS = {"<=": (1,), ">=": (-1,), "==": (1, -1)}
"""The signs of `sum - constant` that a relation keeps at least 0. The constant stands on its
left."""


def read_rlv_property(path: Path) -> Stated:
    inputs, asserts = read_asserts(path)
    if not asserts:
        raise InputError(f"{path} has no Assert lines.\nPass a --property, or data and --eps.")
    stated = Stated(path, {f"X_{feature}": asserts[0][0] for feature in range(inputs)})
    for line, relation, constant, terms in asserts:
        difference = weighted((-constant, {"1": 1}), *((w, {name: 1.0}) for name, w in terms))
        stated.variables |= {name: line for name, _ in terms}
        stated.asserted.append([[Atom(weighted((sign, difference))) for sign in SIGNS[relation]]])
    return stated
