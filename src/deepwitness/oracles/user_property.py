"""A function of the user's as the oracle."""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace
from deepwitness.core.user_function import UserCodeError
from deepwitness.oracles import ORACLES


@ORACLES.register("property")
class Property(Oracle):
    """The function of `--holds` is true of each test, or returns a number that is not negative.

    It takes batches: `(inputs, outputs)`, or `(inputs, outputs, seed_inputs, seed_outputs)`.
    """

    confirm_overrides = True
    differentiable = has_targets = has_ties = False

    def __init__(self, context: OracleContext, spares_seeds: bool = False) -> None:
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
        first = np.arange(min(len(context.expected), self.model.batch_size))
        values = np.abs(self._values(context.seeds(first), first))
        self._near = MARGIN * float(np.median(values).clip(1e-3, 1e3))

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        assert trace.inputs is not None
        return torch.from_numpy(-self._values(trace.inputs.detach(), seeds))

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        """A number near zero could have the other sign in another batch, so it is taken alone."""
        values = self._values(inputs, seeds)
        for row in np.flatnonzero(np.abs(values) < self._near):
            (values[row],) = self._values(inputs[row, None], seeds[row, None])
        details = [{"broken": self._holds.name} if value < 0 else {} for value in values]
        return Verdicts(values < 0, self.model.original_answers(inputs), details)

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        return self.confirm(inputs, seeds).failed

    def statement(self) -> str:
        return f"{self._holds.name} does not hold of it"

    def _values(self, inputs: Tensor, seeds: Array) -> Array:
        """Truth is 1, and falsehood -1."""
        origins = self.context.seeds(seeds)
        batches = [inputs.numpy(), self.model.original_outputs(inputs)]
        if self._holds.arity == 4:
            batches += [origins.numpy(), self.model.original_outputs(origins)]
        found = self._holds(*batches)
        if found.size != len(inputs) or found.dtype.kind not in "bfi":
            raise UserCodeError(
                f"{self._holds.name} must return a truth value or a number for each of "
                f"{len(inputs)} inputs, but returned {found.dtype} of shape "
                + shape_text(found.shape),
                batches[0][0],
            )
        truth = found.dtype.kind == "b"
        values = (np.where(found, 1, -1) if truth else found).reshape(-1).astype(np.float64)
        if (unknown := np.isnan(values) & np.isfinite(batches[1]).all(1)).any():
            raise UserCodeError(f"{self._holds.name} returned NaN", batches[0][unknown.argmax()])
        if self._spares_seeds:
            values[(inputs == origins).flatten(1).all(1).numpy()] = 1
        return values
