"""The base of criteria with a fixed number of requirements per neuron, and helpers for layers.

A `Trace` holds the layers' values for a batch, and a *hit* is a row of it that meets an open
requirement. A *goal* states a requirement as inequalities, for a search to aim at.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import CoverageState, Criterion, Hits
from deepwitness.core.goals import Goals, Inequalities
from deepwitness.core.model import Access, Layer, Model, require
from deepwitness.core.trace import Trace

GATHER_COST = 40
"""Reading one chosen neuron takes about as long as reading this many in order."""
MOST_MAXIMA = 16
"""A device finds up to this many top neurons one by one, since a sort reads a layer many times."""


class Limit(NamedTuple):
    """What one slot asks of a layer: that each neuron lies above, or below, its bound."""

    layer: int
    bounds: Array
    above: bool
    activated: bool
    """Whether the activations are compared, and not the pre-activations."""
    slot: int = 0


class NeuronCriterion(Criterion):
    """Gives each neuron `per_neuron` consecutive requirements, which are its *slots*.

    Ids follow the layers in execution order, each flattened in the model's own layout.
    """

    def __init__(self, model: Model, name: str, per_neuron: int = 1) -> None:
        super().__init__()
        require(model, Access.ACTIVATIONS, name)
        self.layers, self.per_neuron = model.layers, per_neuron
        self.groups = {layer.name: layer.size * per_neuron for layer in self.layers}
        self._on_device: dict[Hashable, list[Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    def uploaded(
        self, key: Hashable, arrays: Iterable[Array], device: torch.device
    ) -> list[Tensor]:
        """Return fixed arrays as tensors on a device. They are copied there once for each `key`."""
        if (key, device) not in self._on_device:
            self._on_device[key, device] = [torch.tensor(array, device=device) for array in arrays]
        return self._on_device[key, device]

    def ids(self, layer: int, device: torch.device, slot: int = 0) -> Tensor:
        """Return the requirement of each of a layer's neurons in one slot."""
        start, stop = self.starts[layer : layer + 2].tolist()
        return torch.arange(start + slot, stop, self.per_neuron, device=device)

    def describe(self, requirement: int) -> str:
        layer, index = self.locate(requirement)
        return neuron_name(self.layers[layer], index // self.per_neuron)

    def open_neurons(self, covered: Bits, layer: int, slot: int = 0) -> Array:
        is_covered = covered.mask(*self.starts[layer : layer + 2])
        return np.flatnonzero(~is_covered[slot :: self.per_neuron])

    def hits_beyond(
        self, trace: Trace, covered: Bits, limits: Sequence[Limit], only_firsts: bool
    ) -> Hits:
        """Return the hits of the slots that ask each neuron to pass its limit.

        With `only_firsts`, a hit may be left out if an earlier row meets the same requirement.
        """
        if limits and not trace.pre_activations[0].is_cpu:
            return self._hits_on_device(trace, covered, limits, only_firsts)
        return Hits.join([self._hits_on_cpu(trace, covered, each, only_firsts) for each in limits])

    def _hits_on_device(
        self, trace: Trace, covered: Bits, limits: Sequence[Limit], only_firsts: bool
    ) -> Hits:
        """Compare all layers before reading any result, since each read stalls the device."""
        device = trace.pre_activations[0].device
        all_bounds = self.uploaded("limits", (limit.bounds for limit in limits), device)
        beyond = []
        for limit, bounds in zip(limits, all_bounds, strict=True):
            values = trace.layer(limit.layer, limit.activated)
            # The bounds take the layer's shape, since flattening the layer would copy it.
            passes = torch.gt if limit.above else torch.lt
            beyond.append(passes(values, bounds.view(values.shape[1:])).flatten(1))
        ids = torch.cat([self.ids(limit.layer, device, limit.slot) for limit in limits])
        if not only_firsts:
            return Hits.of_open(torch.cat(beyond, 1), ids, covered)
        is_met, first_rows = torch.cat(beyond, 1).max(0)
        new = (is_met & ~covered.contains(ids)).nonzero()[:, 0]
        return Hits(*to_numpy(torch.stack([first_rows[new], ids[new]])))

    def _hits_on_cpu(self, trace: Trace, covered: Bits, limit: Limit, only_firsts: bool) -> Hits:
        """Read only the neurons that are still open, which pays on the CPU."""
        layer, bounds, above, activated, slot = limit
        start, stop = self.starts[layer : layer + 2].tolist()
        is_open = ~covered.mask(start, stop)[slot :: self.per_neuron]
        passes = np.greater if above else np.less
        if activated and not above and (floor := self.layers[layer].floor) is not None:
            is_open &= bounds > floor  # No ReLU goes below 0.
        if GATHER_COST * np.count_nonzero(is_open) > len(bounds):
            # One sweep over the layer is cheaper than gathering this many neurons.
            is_open &= passes(trace.extreme(layer, activated, above), bounds)
        if not len(neurons := is_open.nonzero()[0]):
            return Hits(neurons, neurons)
        flat, axes = trace.in_memory_order(layer, activated)
        columns = _columns_in_memory(self.layers[layer].shape, axes)[neurons]
        met = passes(flat.take(columns, 1), bounds[neurons])
        ids = start + slot + neurons * self.per_neuron
        if only_firsts:
            return Hits(met.argmax(0), ids)[np.flatnonzero(met.any(0))]
        return Hits.where(met, ids)

    def goals_by_layer(
        self, requirements: Array | None, bounds: Callable[[int, Array, Array], tuple[Array, Array]]
    ) -> Goals:
        """Build goals from `bounds(layer, neurons, slots)`, which bounds the pre-activations."""
        goals = []
        for layer in range(len(self.layers)):
            start, stop = self.starts[layer : layer + 2]
            if requirements is None:
                ids = np.arange(start, stop)
            else:
                ids = requirements[(requirements >= start) & (requirements < stop)]
            neurons, slots = np.divmod(ids - start, self.per_neuron)
            lower, upper = bounds(layer, neurons, slots)
            goals.append(Goals(ids, np.full(len(ids), layer), neurons, lower, upper))
        return Goals.join(goals)


class FirstHitCoverage(CoverageState):
    """Measures without listing every hit, of which a first batch may have millions."""

    def __init__(self, criterion: Criterion, first_hits: Callable[[Trace, Bits], Hits]) -> None:
        super().__init__(criterion)
        self._first_hits = first_hits

    def measure(self, trace: Trace, names: Array) -> Array:
        hits = self._first_hits(trace, self.covered)
        return self.add_tests(trace, np.arange(len(trace)), names, hits).kept


def neuron_name(layer: Layer, neuron: int) -> str:
    return f"{layer.name}[{','.join(map(str, np.unravel_index(neuron, layer.shape)))}]"


def memory_order(shape: Shape, axes: tuple[int, ...]) -> Array:
    """Return the flat index of each neuron of a layer whose axes are stored in this order."""
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).ravel()


_cached_memory_order = lru_cache(maxsize=256)(memory_order)


@lru_cache(maxsize=256)
def _columns_in_memory(shape: Shape, axes: tuple[int, ...]) -> Array:
    """Return the place in memory of each neuron, which is the inverse of `memory_order`."""
    return memory_order(tuple(shape[axis] for axis in axes), tuple(np.argsort(axes).tolist()))


def top_neurons(trace: Trace, layers: Sequence[Layer], k: int) -> list[Array]:
    """Return for each layer every input's up to `k` most active neurons, or -1s if it did not
    run."""
    if not trace.pre_activations[0].is_cpu:
        tops = [_top_on_device(trace.layer(i, activated=True), k) for i in range(len(layers))]
        ends = np.cumsum([top.shape[1] for top in tops])
        return np.split(to_numpy(torch.cat(tops, 1)), ends[:-1], axis=1)
    from deepwitness.criteria.compiled.top_k import top_k

    neurons = []
    for index, layer in enumerate(layers):
        values, axes = trace.in_memory_order(index, activated=True)
        neurons.append(top_k(values, _cached_memory_order(layer.shape, axes), min(k, layer.size)))
    return neurons


def _top_on_device(activations: Tensor, k: int) -> Tensor:
    """Give ties to the lower neuron, which `max` and a stable sort promise, and `topk` does not."""
    known = activations.flatten(1).nan_to_num(-math.inf, math.inf, -math.inf)
    if k > MOST_MAXIMA:
        ranked, order = known.sort(dim=1, descending=True, stable=True)
        return order[:, :k].where(ranked[:, :k] > -math.inf, -1)
    neurons = []
    for _ in range(min(k, known.shape[1])):
        highest, neuron = known.max(1, keepdim=True)
        neurons.append(neuron.where(highest > -math.inf, -1))
        known.scatter_(1, neuron, -math.inf)
    return torch.cat(neurons, 1)


def scaled_goal(
    values: Callable[[Trace], Tensor],
    indices: Array,
    weights: Array,
    start_terms: Array,
    target: int,
    share: float,
) -> Inequalities:
    """Require term `target` to lie more than `share` of the way from the least term to the largest.

    The terms are `weights * values[indices]`. Any of them could become the least, but to keep the
    goal linear it stays the least of the `start_terms`.
    """
    every = np.arange(len(start_terms))
    least = int(np.where(every == target, np.inf, start_terms).argmin())
    terms = np.stack(np.broadcast_arrays(target, least, every), axis=1)
    factors = weights[terms] * [1, share - 1, -share]
    return Inequalities(values, indices[terms], factors, np.zeros(len(every)))
