"""How far the proofs of one seed's pixels have come, and what a suite stores of that.

A pixel is *right* if the model gives it its label on the seed. A seed's *record* holds a mask with
the label of each proved pixel, and the work that the proofs took.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.core.pixel_claims import PixelClaims

FINDING = "proved_pixels"
"""The key of a suite's findings that holds the records, by the seed's row."""
PROVED, CHANGES, GIVEN_UP = -1, -2, -3


@dataclass
class PixelProgress:
    """Each array has an entry for each right pixel."""

    states: Array
    """`PROVED`, `CHANGES` or `GIVEN_UP`, or for an open pixel the number of tries that it has had.

    The first try is a linear relaxation, and each later one is branch and bound with more work.
    """
    bounds: Array
    """The latest bound on the lead of a wrong class. It only orders the pixels."""
    work: float = 0.0
    reason: str | None = None
    """Why some pixel was given up."""

    @classmethod
    def of(cls, claims: PixelClaims, record: dict[str, Any] | None = None) -> Self:
        """Return the progress before any proof, or that which a record holds."""
        count = len(claims.pixels)
        progress = cls(np.zeros(count, dtype=np.int8), np.zeros(count, dtype=np.float16))
        if record is not None:
            classes = Mask.from_json(record["pixels"]).classes.ravel()
            progress.states[classes[claims.pixels] == claims.labels] = PROVED
            progress.work = record["work"]
        return progress

    def count(self, *states: int) -> int:
        return sum(int(np.count_nonzero(self.states == state)) for state in states)

    @property
    def unproved(self) -> int:
        return len(self.states) - self.count(PROVED)

    def record(self, claims: PixelClaims) -> dict[str, Any]:
        classes, is_proved = np.full(claims.mask_size, IGNORED), self.states == PROVED
        classes.flat[claims.pixels[is_proved]] = claims.labels[is_proved]
        return {"pixels": Mask.of(classes).to_json(), "work": self.work}


class PixelCounts(NamedTuple):
    """Numbers of pixels in all seeds together. Each is a part of the next."""

    proved: int
    right: int
    labelled: int


def pixel_counts(records: dict[str, Any], expected: Iterable[Reference[Mask]]) -> PixelCounts:
    """Count the pixels of a suite, from its records and what it expects of each seed."""
    proved = right = labelled = 0
    for record in records.values():
        proved += int((Mask.from_json(record["pixels"]).classes != IGNORED).sum())
    for reference in expected:
        labels = (reference.label or reference.on_seed).classes
        labelled += int((labels != IGNORED).sum())
        right += int((labels == reference.on_seed.classes).sum())
    return PixelCounts(proved, right, labelled)
