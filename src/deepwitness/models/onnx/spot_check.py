"""Comparing a model's copy in PyTorch, its *twin*, with ONNX Runtime while a job runs.

The check before the job sees only a few inputs, and others may take other branches.
"""

from collections.abc import Callable

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.tolerances import score_scale, score_sizes

ROWS = 8
"""How many inputs of a batch are compared."""
_LEAST_ALLOWED = 1e-6
"""A difference up to this size is allowed even where the outputs are 0."""


class SpotCheck:
    """Checks the twin's runs number 1, 2, 4, 8, ..., and each that has taken a new branch.

    Checks grow rare because ONNX Runtime runs on the CPU, and would hold up a twin on a GPU.
    """

    def __init__(self, usual_outputs: Array, share: float) -> None:
        """`usual_outputs` are the runtime's for a few of the user's inputs. `share` is how far
        outputs may differ, as a share of their size."""
        self._share = share
        self._usual_size = score_scale(_finite(usual_outputs))
        """Near a decision boundary, outputs are small although their rounding errors are not."""
        self._runs = self._nodes_checked = 0

    def difference(
        self, inputs: int, nodes: int, outputs: Callable[[Array], tuple[Array, Array]]
    ) -> float:
        """Return how far a run's outputs are from the runtime's, or 0 if no difference is found.

        `nodes` is the number of different nodes that the twin has run so far, and `outputs` gives
        the twin's and ONNX Runtime's outputs for some rows of the batch of `inputs`.
        """
        self._runs += 1
        is_power_of_two = self._runs.bit_count() == 1
        if not is_power_of_two and nodes == self._nodes_checked:
            return 0.0
        self._nodes_checked = nodes
        rows = np.linspace(0, inputs - 1, min(inputs, ROWS)).astype(np.int64)
        ours, theirs = outputs(rows)
        gaps = np.where(np.isfinite(theirs), np.abs(ours - _finite(theirs)), 0)
        sizes = np.maximum(score_sizes(_finite(theirs)), self._usual_size)[:, None]
        allowed = self._share * (sizes + np.abs(_finite(theirs))) + _LEAST_ALLOWED
        return 0.0 if (gaps <= allowed).all() else float(gaps.max())


def _finite(outputs: Array) -> Array:
    return np.nan_to_num(outputs.astype(np.float64), posinf=0, neginf=0)
