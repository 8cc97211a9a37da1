"""The possible counterexamples that provers yield, for their caller to check.

A prover works on our own copy of the network, so what it finds counts only once the caller has
checked it on the original model. The prover waits at its `yield` until then.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array


class Candidates(NamedTuple):
    """Inputs that seem to be counterexamples, each with the clause (way to fail) that it meets."""

    points: Tensor
    clauses: Tensor
    confirmed: Tensor
    """A mask that starts as all false. The caller marks the real counterexamples in place."""


class SeedCandidates(NamedTuple):
    """Inputs for the judge, with the seed in whose region each lies."""

    seeds: Array
    points: Tensor

    @classmethod
    def around(cls, seed: int, points: Tensor) -> "SeedCandidates":
        return cls(np.full(len(points), seed), points)
