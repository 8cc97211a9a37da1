"""How closely a model's copy in PyTorch, its *twin*, must agree with ONNX Runtime.

Each check raises `TwinError` if it fails. A *step* is the distance between two quantised values.
"""

import math
from typing import NamedTuple

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.tolerances import close
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.views.links import guess_link
from deepwitness.models.views.logit_check import SMALLEST_SOFTMAX

AGREEMENT = 1e-3
"""How far the twin's outputs may be from the runtime's, as a share of their size."""
COARSE_AGREEMENT = 2e-2
"""The same where the runtime rounds at places of its own choice: in float16, and in products with
quantised weights."""
MOST_STEPS = 2
"""How many steps a quantised value may be from the runtime's, given the same operands."""
MEAN_STEPS = 1 / 3
"""The same for a tensor's mean. A twin that rounded down, or shifted values, would have 1/2."""
NOISE_FACTOR = 4
"""How many times further apart the two may be than rounding alone moves either of them."""
LOGARITHM_FACTOR = 10
"""The logarithms of probabilities may be this many times further apart than the probabilities."""


class Outputs(NamedTuple):
    """One output for one batch: the twin's, the twin's without rounding, and the runtime's."""

    ours: Array
    unrounded: Array
    theirs: Array

    def as_rows(self) -> "Outputs":
        """Return matrices, with 0 wherever the runtime's value is not finite."""
        shape = len(self.theirs) if self.theirs.ndim > 1 else 1, -1
        is_finite = np.isfinite(self.theirs)
        return Outputs(*(np.where(is_finite, x, 0).reshape(shape).astype(float) for x in self))


def check_steps(name: str, ours: Array, theirs: Array) -> None:
    """Compare one quantised tensor. A type of 16 bits is compared as if it had 7, since the
    runtime may still compute with 8."""
    if ours.shape != theirs.shape:
        raise TwinError(f"has another shape of {name} in PyTorch than in ONNX Runtime")
    if theirs.dtype.kind in "iu":
        ours = np.trunc(ours)  # The runtime cuts off the fractions of interpolated integers.
    theirs = theirs.astype(np.float64)
    largest = np.abs(theirs).max(initial=0)
    has_16_bits = largest > np.iinfo(np.uint8).max
    step = largest / 2**6 if has_16_bits else 1
    steps = np.abs(ours - theirs) / step
    # The mean of a few values may be high by chance.
    chance = 1 / math.sqrt(max(steps.size, 1))
    if steps.size and not (steps.max() <= MOST_STEPS and steps.mean() <= MEAN_STEPS + chance):
        raise TwinError(
            f"differs from ONNX Runtime by up to {steps.max():.3g} steps in its quantised value "
            f"{name}, when it runs in PyTorch"
        )


def check_output(batches: list[Outputs], is_coarse: bool) -> None:
    """Compare one output over all batches, with `COARSE_AGREEMENT` if `is_coarse`."""
    share = COARSE_AGREEMENT if is_coarse else AGREEMENT
    if any(batch.ours.shape != batch.theirs.shape for batch in batches):
        raise TwinError("has another shape of output in PyTorch than in ONNX Runtime")
    batches = [batch.as_rows() for batch in batches if batch.theirs.size]
    if all(_agree(batch.ours, batch.theirs, share) for batch in batches):
        return
    ours, unrounded, theirs = (
        np.concatenate([rows.ravel() for rows in kind]) for kind in zip(*batches, strict=True)
    )
    # A wrong twin is far from the runtime, though one of the two is near the unrounded result.
    noise = min(np.linalg.norm(ours - unrounded), np.linalg.norm(theirs - unrounded))
    if not np.linalg.norm(ours - theirs) <= NOISE_FACTOR * noise:
        largest = np.abs(ours - theirs).max()
        raise TwinError(f"differs from ONNX Runtime by up to {largest:.3g} when it runs in PyTorch")


def _agree(ours: Array, theirs: Array, share: float) -> bool:
    if share > AGREEMENT or guess_link(theirs) != "softmax":
        return close(ours, theirs, share)
    # Saturated probabilities hide wrong logits, which their logarithms still show.
    our_logs, their_logs = (np.log(rows.clip(min=SMALLEST_SOFTMAX)) for rows in (ours, theirs))
    return close(ours, theirs, share) and close(our_logs, their_logs, LOGARITHM_FACTOR * share)
