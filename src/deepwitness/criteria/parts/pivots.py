"""MC/DC requirements in the form for a generator that makes both tests of a pair at once.

The generator looks for a *pivot*: an input at which the condition and the decision are both zero.
Two tests close to it, on either side, are unlikely to differ in the sign of another condition.
A *decision* is a neuron, and its *conditions* are the neurons that it is computed from.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.trace import Trace, gather
from deepwitness.criteria.parts.decisions import Decisions


@dataclass(frozen=True)
class PairPivots:
    """A batch of requirements. In each method, `which` selects one for each row of the trace."""

    decisions: Decisions
    layer: int
    neurons: Array
    """Each requirement's condition and decision, shape (requirements, 2)."""
    other_conditions: list[Array]
    by_value: tuple[bool, bool]
    """Whether the condition, and whether the decision, changes its value and not its sign."""
    change: Array
    """The least ratio, difference and magnitude that make a change of value."""

    def values(self, trace: Trace, which: Array) -> Tensor:
        """Return the pre-activations of the condition and the decision, shape (rows, 2)."""
        rows = np.arange(len(which)).repeat(2)
        return self._read(trace, rows, self.neurons[which].ravel()).view(-1, 2)

    def sides(self, lengths: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the pre-activations that the two tests aim at, at least `lengths` from zero."""
        ratio, gap, _ = self.change.tolist()
        signs = lengths.new_tensor(rng.choice([-1, 1], tuple(lengths.shape)))
        # A change of value aims beyond what is needed, since the tests only come near their aims.
        by_value = torch.tensor(self.by_value, device=lengths.device)
        far = torch.where(by_value, 1.3 * ratio * lengths + 1.1 * gap, -lengths)
        return signs * lengths, signs * far

    def met(self, first: Trace, second: Trace, which: Array) -> Array:
        """Return whether each row of the two traces forms the pair that it is meant to."""
        ratio, gap, margin = self.change
        before, after = (to_numpy(self.values(trace, which)) for trace in (first, second))
        small, large = np.sort(np.abs([before, after]), axis=0)
        grown = (large > ratio * small) & (large > small + gap) & (large > margin)
        same_sign = (before > 0) == (after > 0)
        changed = np.where(self.by_value, same_sign & grown, ~same_sign) & (small > margin / 2)
        others = [self.other_conditions[index] for index in which]
        rows = np.arange(len(which)).repeat([len(conditions) for conditions in others])
        signs = [self._read(trace, rows, np.concatenate(others)) > 0 for trace in (first, second)]
        flips = np.bincount(rows[to_numpy(signs[0] != signs[1])], minlength=len(which))
        return np.asarray(changed.all(1) & (flips == 0))

    def _read(self, trace: Trace, rows: Array, neurons: Array) -> Tensor:
        """Return the pre-activation of `neurons[i]` in `rows[i]`, with its gradient."""
        result = trace.pre_activations[0].new_zeros(len(rows))
        sites = self.decisions.site_of(neurons)
        for site in np.unique(sites):
            in_site = np.flatnonzero(sites == site)
            indices = neurons[in_site] - self.decisions.starts[site]
            values = gather(self.decisions.sites[site](trace), indices, rows[in_site])
            result = result.index_put((torch.as_tensor(in_site, device=result.device),), values)
        return result
