"""Working out from a suite's tables which requirements are covered, and which proofs rule out.

A *witness* is the case that first covered a requirement.
"""

from dataclasses import dataclass, replace
from sqlite3 import Connection
from typing import TYPE_CHECKING, Self

import numpy as np

from deepwitness.core.bits import Bits
from deepwitness.suite import tables
from deepwitness.suite.codec import decode_bits
from deepwitness.suite.records import StoredCriterion
from deepwitness.suite.unreachable import proved_unreachable

if TYPE_CHECKING:
    from deepwitness.suite.reader import Suite


@dataclass(frozen=True)
class StoredCoverage:
    """What a suite shows about one criterion's requirements."""

    covered: Bits
    covered_by_valid: Bits
    """What those cases cover that the validity filter accepts."""
    proved: Bits
    """What the proofs say that no input of the regions can meet."""

    def of_valid_cases(self) -> Self:
        return replace(self, covered=self.covered_by_valid)


def read_coverage(suite: "Suite", connection: Connection) -> dict[int, StoredCoverage]:
    """Return the coverage of each criterion by its id, for a suite whose other tables are read."""
    without_witnesses = _bit_sets(connection, "coverage") if suite.format > 1 else {}
    valid = _bit_sets(connection, "valid_coverage") if suite.validity else {}
    coverage = {}
    for criterion in suite.criteria:
        id_, total = criterion.id, criterion.total
        proofs = [proof for proof in suite.proofs if proof.criterion == id_]
        coverage[id_] = StoredCoverage(
            covered=_with_witnessed(suite, criterion, without_witnesses.get(id_, Bits())),
            covered_by_valid=valid.get(id_, Bits(total)),
            proved=proved_unreachable(proofs, suite.regions, suite.scopes, total),
        )
    return coverage


def _bit_sets(connection: Connection, table: str) -> dict[int, Bits]:
    rows = tables.rows(connection, table, "criterion, size, bits")
    return {criterion: decode_bits(size, blob) for criterion, size, blob in rows}


def _with_witnessed(suite: "Suite", criterion: StoredCriterion, covered: Bits) -> Bits:
    """Return the `covered` requirements together with those that have a witness."""
    witnessed = [w.requirements for w in suite.witnesses if w.criterion == criterion.id]
    ids = np.concatenate([np.zeros(0, dtype=np.int64), *witnessed])
    limit = len(suite.cases) if criterion.groups is None else criterion.total
    if max(covered.size, ids.max(initial=-1) + 1) > limit or ids.min(initial=0) < 0:
        raise ValueError("it covers requirements that do not exist")
    return covered | Bits.of(ids, criterion.total)
