"""The oracle for numerical errors (ETSI TR 104 066, 6.3.1; Odena et al., TensorFuzz, 2019).

An oracle's *margin* is positive where an input fails, and guides the search. `confirm` gives the
verdict, on the user's original model.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.oracle import Oracle, Verdicts
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("nan")
class NotANumber(Oracle):
    """A test fails if an output is NaN or infinite."""

    judges_nan = confirm_overrides = True
    has_targets = has_ties = False

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """Return 1 for a failure, and otherwise a negative value that rises with the largest score.

        The original model is run too, since a last function that the scores lack, such as the
        logarithm of a softmax, can overflow on its own.
        """
        assert trace.scores is not None
        largest = trace.scores.abs().amax(1)
        failed = (
            torch.as_tensor(self._fails(trace.batch), device=largest.device) | ~largest.isfinite()
        )
        return torch.where(failed, 1, largest.nan_to_num().log1p() - 1000)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        batch = self.batch(inputs, seeds)
        prediction, failed = self.model.predict(batch), self._fails(batch)
        answers = prediction.answers
        if answers.ndim == 1:
            answers = np.where(failed, NO_LABEL, answers)
        return Verdicts(failed, answers, outputs=prediction.outputs)

    def statement(self) -> str:
        return "an output is NaN or infinite"

    def _fails(self, batch: Batch) -> Array:
        return np.asarray(~np.isfinite(self.model.original_outputs(batch)).all(1))
