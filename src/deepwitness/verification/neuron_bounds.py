"""Bounds on single neurons of one layer by CROWN, for a batch of boxes at once.

A neuron of a feature map is bounded on its receptive field alone. A caller gives each bound an
*aim*: the value that it has to pass to be of use. *Work* is an estimate of the multiply-adds spent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from deepwitness.bounds import graph_crown
from deepwitness.bounds.affine_walk import BUDGET, GaveUpError
from deepwitness.bounds.graph_crown import GraphBounds
from deepwitness.bounds.output_rows import OutputRows
from deepwitness.bounds.relaxed_graph import OWN_ERROR, size_of
from deepwitness.bounds.relu_sums import ReluSums
from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tight_graph import TightGraph
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.fields import receptive_field
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation

MOST_WORK = 2e11
"""A layer whose bounds would take more work than this for one box is not bounded."""
BATCH_WORK, BATCH_VALUES = 1e10, 2**19
"""Limit a batch of boxes, in its work and in the values of all its nodes."""
FEW = 16
"""So many neurons are cheap to optimise, next to the bounds on the earlier layers."""


@dataclass(frozen=True)
class Effort:
    """How much the slopes of the relaxation are optimised (alpha-CROWN)."""

    steps: int = 12
    """The steps for a bound that narrowly misses its aim."""
    narrow: float = 0.15
    """A miss is narrow if it is at most this share of the bound's distance from the neuron's value
    at the centre of the box."""
    wide: float = 0.4
    """The `FEW` narrowest misses in each box may be this wide. Optimising seldom gains more."""
    earlier_steps: int = 0
    """The steps for the bounds on the neurons of earlier layers."""
    tight: bool = False
    """Whether the bounds are to come from a `TightGraph`."""


USUAL = Effort()
THOROUGH = Effort(steps=30, narrow=1.0, wide=1.0, earlier_steps=8)
TIGHT = Effort(steps=16, narrow=0.3, tight=True)
TIGHT_AGAIN = Effort(steps=48, narrow=0.5, wide=0.5, tight=True)
"""It repeats what `TIGHT` has proved, with room for another machine's rounding."""


class NeuronBounds:
    """Bounds on the values of one node. Each tensor has the shape (boxes, values), in float64.

    They begin as interval bounds, and are infinite in a box where float32 may overflow.
    """

    def __init__(
        self, graph: Graph, node: int, box: Box, budget: Budget, tight: bool = False
    ) -> None:
        """With `tight`, they come from a `TightGraph`, which takes more work."""
        self._graph, self._budget = Graph(graph.nodes[: node + 1], node), budget
        self._new_walk = partial(GraphBounds, self._graph, box, budget, tight=tight)
        self._walk = self._new_walk()
        fits, (lower, upper) = self._walk.fits[:, None], self._walk.last.bounds
        self.lower = lower.flatten(1).where(fits, -math.inf)
        self.upper = upper.flatten(1).where(fits, math.inf)
        self.centre = self._graph(self._walk.relaxed.inputs.origin.float()).flatten(1).double()
        """The values at the centre of each box. No proof rests on them."""

    def tighten(self, upper_aims: Tensor, lower_aims: Tensor, effort: Effort = USUAL) -> None:
        """Try to bring the upper bounds below their aims, and the lower ones above theirs.

        A bound whose aim is NaN is left as it is. Raise `GaveUpError` if the budget runs out.
        """
        for _ in self.tightening(upper_aims, lower_aims, effort, self.upper.shape[1]):
            pass

    def tightening(
        self, upper_aims: Tensor, lower_aims: Tensor, effort: Effort, size: int
    ) -> Iterator[None]:
        """Do what `tighten` does, but yield before optimising each `size` bounds of a box."""
        fits = self._walk.fits[:, None]
        wanted = fits & (self.upper >= upper_aims), fits & (self.lower <= lower_aims)
        if not (either := wanted[0] | wanted[1]).any():
            return
        # Unequal weights keep the neurons' paths from cancelling.
        mixture = either * torch.arange(2, either.shape[1] + 2, device=either.device).sqrt()
        sums = [lambda _, y, row=row: (y * row).sum(-1, keepdim=True) for row in mixture]
        needed = self._walk.needed(OutputRows(sums, either.new_zeros(1, dtype=torch.long)))
        if needed:
            self._walk = self._new_walk(wanted=needed, steps=effort.earlier_steps)
        sides = (1, wanted[0], upper_aims), (-1, wanted[1], -lower_aims)
        for sign, chosen, aims in sides:
            self._improve(sign, chosen, aims, 0)
        if self.is_sum_of_relus:  # The first pass has chosen all slopes.
            return
        for sign, chosen, aims in sides:
            misses = self._misses(sign, chosen, aims)
            narrowest = misses.topk(min(FEW, misses.shape[1]), largest=False).values
            is_narrow = misses <= narrowest[:, -1:].clamp(effort.narrow, effort.wide)
            turns = misses.argsort(dim=1, stable=True).argsort(dim=1) // size
            for turn in range(math.ceil(int(is_narrow.sum(1).max()) / size)):
                yield
                self._improve(sign, is_narrow & (turns == turn), aims, effort.steps)

    @property
    def is_sum_of_relus(self) -> bool:
        """Whether the graph is tight, and each value a weighted sum of the first layer's ReLUs."""
        relaxed = self._walk.relaxed
        return isinstance(relaxed, TightGraph) and relaxed.is_sum_of_relus(self._walk.last.node)

    def relu_sums(
        self, values: Tensor, signs: Tensor, chosen: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, ReluSums, Tensor]]:
        """State some of the `values` times their signs as sums, if `is_sum_of_relus`.

        `signs` and `chosen` have the shape (boxes, len(values)). Yield, for some of the chosen at a
        time, their rows and columns there, their sums, and what to add to each sum to lie above its
        value.
        """
        relaxed, last = self._walk.relaxed, self._walk.last
        assert isinstance(relaxed, TightGraph)
        chosen = chosen & self._walk.fits[:, None]
        above, below = (self._constants(sign)[:, values] for sign in (1, -1))
        own_constants = above.where(signs > 0, below)
        for part in self._parts(chosen):
            weights = RowWeights.of_neurons(values[part], signs.gather(1, part), last.shape)
            sums, constants = relaxed.relu_sums({last.node: weights})
            constants = constants + own_constants.gather(1, part)
            kept = chosen.gather(1, part).ravel().nonzero()[:, 0]
            yield kept // part.shape[1], part.ravel()[kept], sums[kept], constants.ravel()[kept]

    def _improve(self, sign: int, wanted: Tensor, aims: Tensor, steps: int) -> None:
        """Tighten the upper bounds on the wanted values times the `sign`."""
        maxima = self._maxima(sign, wanted, aims, steps)
        if sign > 0:
            self.upper = self.upper.fmin(maxima)
        else:
            self.lower = self.lower.fmax(-maxima)

    def _misses(self, sign: int, wanted: Tensor, aims: Tensor) -> Tensor:
        """Return by what share each wanted bound misses its aim, and infinity for the others."""
        bounds = self.upper if sign > 0 else -self.lower
        misses = ((bounds - aims) / (bounds - sign * self.centre)).nan_to_num(math.inf)
        return misses.where(wanted & (bounds >= aims), math.inf)

    def _constants(self, sign: int) -> Tensor:
        """Return what to add to a bound on each value's deviation times the `sign`."""
        last = self._walk.last
        return (sign * last.reference + last.error + OWN_ERROR * size_of(last)).flatten(1)

    def _parts(self, wanted: Tensor) -> Iterator[Tensor]:
        """Yield the columns that each box wants, as many at a time as one pass can take."""
        count = int(wanted.sum(1).max())
        # Boxes that want fewer fill their rows with others.
        columns = wanted.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        for chunk in self._walk.relaxed.chunks(count):
            if self._budget.expired:
                raise GaveUpError(BUDGET)
            yield columns[:, chunk]

    def _maxima(self, sign: int, wanted: Tensor, aims: Tensor, steps: int) -> Tensor:
        """Return upper bounds on the wanted values times the `sign`, and infinity elsewhere."""
        relaxed, last = self._walk.relaxed, self._walk.last
        constants = self._constants(sign)
        enough = (aims - constants).where(wanted, math.inf)
        maxima = torch.full_like(constants, math.inf)
        for part in self._parts(wanted):
            signs = constants.new_full(part.shape, sign)
            rows = {last.node: RowWeights.of_neurons(part, signs, last.shape)}
            # Float32 must not end the optimisation early.
            limits = enough.gather(1, part) - 1e-3 * constants.gather(1, part).abs()
            maxima.scatter_(1, part, relaxed.optimised_maxima(rows, steps, limits))
        bounds = (maxima + constants).nan_to_num(math.inf, math.inf, math.inf)
        return bounds.where(wanted & self._walk.fits[:, None], math.inf)


@dataclass(frozen=True)
class LayerCost:
    """An estimate of the work of `NeuronBounds` for one box."""

    earlier: float
    """The work for all earlier layers."""
    per_neuron: float
    most_boxes: int

    @classmethod
    def of(cls, graph: Graph, node: int) -> "LayerCost":
        nodes = [graph.nodes[index] for index in graph.ancestors([node])]
        earlier = 2 * graph_crown.COST * graph.cost([node]).per_input
        for each in nodes:
            if isinstance(each.op, Activation):
                earlier += each.size * _backward_work(graph, each.operands[0])
        most_boxes = max(BATCH_VALUES // sum(each.size for each in nodes), 1)
        return cls(earlier, _backward_work(graph, node), most_boxes)

    def work(self, neurons: int) -> float:
        """Return the work for one box, in which this many neurons are tightened."""
        return self.earlier + neurons * self.per_neuron

    def batch_size(self, neurons: int) -> int:
        return max(min(int(BATCH_WORK / self.work(neurons)), self.most_boxes), 1)


def _backward_work(graph: Graph, node: int) -> float:
    """Return the work of the backward passes for one of a node's values."""
    field = receptive_field(graph, node)
    return 3 * (field.cost if field else graph.cost([node])).per_input
