"""The oracle that checks a property which the user writes as a Python function.

An oracle's *margin* is positive where an input fails, and guides the search. `confirm` gives the
verdict, on the user's original model.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace
from deepwitness.core.user_function import UserCodeError
from deepwitness.oracles import ORACLES


@ORACLES.register("property")
class Property(Oracle):
    """A test fails if the function of `--holds` returns false or a negative number for it.

    The function takes batches: `(inputs, outputs)`, or `(inputs, outputs, seed_inputs,
    seed_outputs)`.
    """

    confirm_overrides = True
    differentiable = has_targets = has_ties = False

    def __init__(self, context: OracleContext, spares_seeds: bool = False) -> None:
        """With `spares_seeds`, an input that equals its seed always passes."""
        super().__init__(context)
        if context.holds is None:
            raise InputError(
                "the property oracle needs a function.\nPass it as --holds file.py:function."
            )
        if context.holds.arity not in (2, 4):
            raise InputError(
                f"{context.holds.name} must take (inputs, outputs), or (inputs, outputs, "
                "seed_inputs, seed_outputs).\nEach is a NumPy batch."
            )
        self._holds, self._spares_seeds = context.holds, spares_seeds
        first_seeds = np.arange(min(len(context.expected), self.model.batch_size))
        magnitudes = np.abs(self._values(context.seeds(first_seeds), first_seeds))
        self._near_zero = MARGIN * float(np.median(magnitudes).clip(1e-3, 1e3))

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        assert trace.inputs is not None
        return torch.as_tensor(-self._values(trace.inputs, seeds), device=trace.inputs.device)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        values = self._values(inputs, seeds)
        # A number near zero could have the other sign in another batch, so it is computed alone.
        for row in np.flatnonzero(np.abs(values) < self._near_zero):
            (values[row],) = self._values(inputs[row, None], seeds[row, None])
        details = [{"broken": self._holds.name} if value < 0 else {} for value in values]
        prediction = self.model.predict(self.batch(inputs, seeds))
        return Verdicts(values < 0, prediction.answers, details, prediction.outputs)

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        return self.confirm(inputs, seeds).failed

    def statement(self) -> str:
        return f"{self._holds.name} does not hold of it"

    def _values(self, inputs: Tensor, seeds: Array) -> Array:
        """Return the function's result for each input as a number, with true 1 and false -1."""
        seed_batch, name = self.seed_batch(seeds), self._holds.name
        points, seed_points = to_numpy(inputs), to_numpy(seed_batch.inputs)
        outputs = self.model.original_outputs(self.batch(inputs, seeds))
        arguments = [points, outputs]
        if self._holds.arity == 4:
            arguments += [seed_points, self.model.original_outputs(seed_batch)]
        result = self._holds(*arguments)
        if result.size != len(inputs) or result.dtype.kind not in "bfi":
            raise UserCodeError(
                f"{name} must return a truth value or a number for each of {len(inputs)} inputs, "
                f"but returned {result.dtype} of shape {shape_text(result.shape)}",
                points[0],
            )
        if result.dtype.kind == "b":
            result = np.where(result, 1, -1)
        values = result.reshape(-1).astype(np.float64)
        if (undefined := np.isnan(values) & np.isfinite(outputs).all(1)).any():
            raise UserCodeError(f"{name} returned NaN", points[undefined.argmax()])
        if self._spares_seeds:
            values[(points == seed_points).reshape(len(points), -1).all(1)] = 1
        return values
