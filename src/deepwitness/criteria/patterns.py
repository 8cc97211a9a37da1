"""Activation patterns, or safety coverage (Sun et al., Testing Deep Neural Networks, 2018).

An input's pattern says which neurons are active, that is, have a pre-activation above 0. A `Trace`
holds the layers' values for a batch, and a *hit* is a row of it that meets an open requirement. A
*goal* states a requirement as inequalities, for a search to aim at.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Criterion, Hits
from deepwitness.core.goals import Goal, Inequalities, Neurons
from deepwitness.core.model import Access, Model, require
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.counting import CountingCriterion

MOST_LISTED_NEURONS = 20
"""With up to this many neurons, every possible pattern is a requirement."""


@CRITERIA.register("patterns")
def patterns(model: Model) -> Criterion:
    """Counts the distinct patterns of active neurons among the tests. With up to 20 neurons, each
    possible pattern is a requirement."""
    require(model, Access.ACTIVATIONS, "patterns")
    sizes = [layer.size for layer in model.layers]
    return _EveryPattern(sizes) if sum(sizes) <= MOST_LISTED_NEURONS else _SeenPatterns(len(sizes))


def _signs(trace: Trace) -> list[Tensor]:
    return [(values > 0).flatten(1) for values in trace.pre_activations]


def _packed(layers: list[Tensor]) -> list[Array]:
    """Return each row of booleans as bytes. An accelerator packs them before they are copied."""
    if layers[0].is_cpu:
        return [np.packbits(signs.numpy(), axis=1, bitorder="little") for signs in layers]
    padded = [functional.pad(signs.byte(), (0, -signs.shape[1] % 8)) for signs in layers]
    bits = torch.cat(padded, 1).reshape(len(padded[0]), -1, 8)
    packed = (bits << torch.arange(8, device=bits.device).byte()).sum(2, dtype=torch.uint8)
    ends = np.cumsum([signs.shape[1] // 8 for signs in padded])
    return np.split(to_numpy(packed), ends[:-1], axis=1)


class _SeenPatterns(CountingCriterion):
    """Counts the patterns that occur, where there are too many possible ones to list."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.bytes_per_test = 250 * layers

    def layer_patterns(self, trace: Trace) -> list[Array]:
        return _packed(_signs(trace))


class _EveryPattern(Criterion):
    """Numbers a pattern by reading its signs as a binary number, with the first neuron leading.

    So the ids are the leaves of the activation tree, from left to right.
    """

    has_conjunctions = True

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self._sizes, self._bit_values = sizes, 1 << np.arange(sum(sizes))[::-1]
        self.groups = {"all": 2 ** sum(sizes)}

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        hits = Hits(
            np.arange(len(trace)), to_numpy(torch.cat(_signs(trace), dim=1)) @ self._bit_values
        )
        return hits[~covered[hits.requirements]]

    def goal(self, requirement: int, start: Trace) -> Goal:
        goal = []
        for layer, active in enumerate(self._by_layer(requirement)):
            neurons, signs = np.arange(len(active))[:, None], 2.0 * active[:, None] - 1
            goal.append(Inequalities(Neurons(layer), neurons, signs, np.zeros(len(active))))
        return tuple(goal)

    def describe(self, requirement: int) -> str:
        layers = ("".join(np.where(active, "+", "-")) for active in self._by_layer(requirement))
        return f"the pattern {' '.join(layers)}"

    def _by_layer(self, requirement: int) -> list[Array]:
        return np.split(requirement & self._bit_values > 0, np.cumsum(self._sizes)[:-1])
