"""From a graph and a region to a flat network, with bounds on each unit.

The graph runs once, on variables that are zero, and PyTorch records it. A value is then its row's
bias, and its gradient the row's weights. So an affine operator needs no rule of its own.
The gradient at each operator's result says how much of its rounding error reaches the row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from deepwitness.bounds.backward import Relaxation
from deepwitness.bounds.duals import best_tops
from deepwitness.bounds.flat import Flat, Layer, Rows
from deepwitness.bounds.terms import BUDGET, MEMORY, Frame, GaveUpError, Term, walk
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import CALL_COST, VALUE_COST, Graph
from deepwitness.graph.ops.activations import RELU, Activation
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.rounding import magnitude

FEW_INPUTS = 16
"""With no more, the inputs are split. Active ReLUs then stay units, which keeps the maps sparse."""
MOST_WEIGHTS = 2**26
HOPELESS = 4
"""Closer bounds may settle most units of a layer, but seldom all but one in so many."""
CHUNK_VALUES = 2**19
SLOPE_STEPS = 16
ROUNDING = 1e-14
"""Of float64, as a share of a row's terms, with room for their number."""


def lower(
    graph: Graph,
    box: Box,
    outputs: Callable[[Tensor, Tensor], Tensor],
    budget: Budget,
    optimise: bool = False,
    most_weights: int | None = None,
) -> tuple[Flat, Frame]:
    """`outputs` is an affine function from the graph's flat inputs and outputs to the rows wanted,
    with weights of at most 1.

    Raises `GaveUpError` if time or memory does not suffice.
    """
    frame = Frame.of(box)
    with torch.enable_grad():
        lowering = _Lowering(frame, budget, optimise, most_weights or MOST_WEIGHTS)
        points = frame.points(lowering.variables[0])
        first, last = walk(
            graph, box, points, lowering.activate, lowering.allow_error, lowering.count
        )
        values = outputs(points.ravel(), last.value.ravel())
    terms = torch.maximum(first.sizes.max(), last.sizes.detach().max()).expand(len(values))
    parts = [layer for _, layer in lowering.rows(values, terms, torch.arange(len(values)))]
    return replace(lowering.flat, outputs=_joined(parts, RELU)), frame


class _Lowering:
    def __init__(self, frame: Frame, budget: Budget, optimise: bool, most_weights: int) -> None:
        distances = frame.origin.ravel()[frame.free].abs() / frame.units
        self.flat = Flat(len(frame.free), frame.lower, frame.upper, frame.radius, distances)
        self.variables = [torch.zeros(1, len(frame.free), dtype=torch.float64, requires_grad=True)]
        self._nothing = 0 * self.variables[0].sum()
        self._budget, self._optimise, self._most_weights = budget, optimise, most_weights
        self._widest, self._cost, self._calls = frame.origin.numel(), 0, 0
        self._rounded: list[Tensor] = []
        self._errors: list[Tensor] = []
        """The result of each operator that rounds, and a bound on its error."""
        self._magnitudes: dict[int, Tensor] = {}
        """For each source, the magnitudes of its units as variables. Only splitting the inputs
        shrinks them much, so they are recorded only if there are few inputs."""

    def allow_error(self, value: Tensor, error: Tensor) -> None:
        self._rounded.append(value)
        self._errors.append(error)

    def count(self, op: Op, result: Term) -> None:
        size = result.value.numel()
        self._cost += size * (op.fan_in + VALUE_COST)
        self._widest, self._calls = max(self._widest, size), self._calls + 1

    def rows(self, values: Tensor, sizes: Tensor, chosen: Tensor) -> Iterator[tuple[Tensor, Layer]]:
        """Yield some of the flat `values` as rows, a few at a time. `sizes` bound their terms."""
        size = max(CHUNK_VALUES // max(self._widest, len(self.flat.lower)), 1)
        for part in chosen.split(size) if len(chosen) else ():  # type: ignore[no-untyped-call]
            if self._budget.expired:
                raise GaveUpError(BUDGET)
            seeds = values.new_zeros(len(part), len(values)).scatter_(1, part[:, None], 1)
            weights, error, error_weights = torch.vmap(partial(self._row, values))(seeds)
            self._budget.spend(5 * (len(part) * self._cost + CALL_COST * self._calls))
            rows = Rows(weights, values.detach()[part])
            yield part, Layer(rows, error + ROUNDING * sizes[part], error_weights=error_weights)

    def _row(
        self, values: Tensor, seed: Tensor
    ) -> tuple[dict[int, Tensor], Tensor, dict[int, Tensor]]:
        """Return the weights of the value that `seed` marks, its error, and its error weights."""
        sources = len(self.variables)
        found = _gradients([values], [*self.variables, *self._rounded], [seed])
        weights = {source: found[source][0] for source in found if source < sources}
        reached = [(self._errors[i - sources], found[i].abs()) for i in found if i >= sources]
        total = 0 * seed.sum()
        for error, gain in reached:
            total = total + gain.flatten() @ error.detach().flatten()
        recorded = [(error, gain) for error, gain in reached if error.requires_grad]
        if not recorded:
            return weights, total, {}
        errors, gains = zip(*recorded, strict=True)
        known = list(self._magnitudes)
        slopes = _gradients(errors, list(self._magnitudes.values()), gains)
        error_weights = {known[place]: slope for place, slope in slopes.items()}
        constant = total
        for source, slope in error_weights.items():
            constant = constant - slope @ self._magnitudes[source].detach()
        return weights, constant + ROUNDING * total, error_weights

    def activate(self, op: Activation, term: Term) -> Term:
        flat, values, shape = self.flat, term.value.reshape(-1), term.value.shape
        lower, upper = (side.flatten().clone() for side in term.bounds)
        sizes = term.sizes.detach().flatten()

        def is_unit(rows: Tensor | slice) -> Tensor:
            if op is not RELU:
                return torch.ones_like(upper[rows], dtype=torch.bool)
            return (upper[rows] > 0) & ((lower[rows] < 0) | (flat.inputs <= FEW_INPUTS))

        relaxation, kept, weights = Relaxation(flat, flat.lower[None], flat.upper[None]), [], 0
        doubtful = is_unit(slice(None)).nonzero()[:, 0]
        if len(doubtful) * flat.inputs > HOPELESS * self._most_weights:
            raise GaveUpError(MEMORY)
        for part, layer in self.rows(values, sizes, doubtful):
            for steps in (0, SLOPE_STEPS) if self._optimise and flat.layers else (0,):
                high, low = self._tops(relaxation, layer, steps)
                lower[part], upper[part] = lower[part].fmax(-low), upper[part].fmin(high)
                part, layer = part[still := is_unit(part)], layer[still]
            kept.append(layer)
            weights += sum(weight.numel() for weight in layer.rows.weights.values())
            if flat.weight_count + weights > self._most_weights:
                raise GaveUpError(MEMORY)
        units = is_unit(slice(None))
        through = ~units & (upper > 0)
        result = values * through if through.any() else self._nothing.expand_as(values)
        least, most = op.interval((lower.view(shape), upper.view(shape)))
        terms = (sizes * through).maximum(magnitude((least, most)).flatten())
        if units.any():
            self.variables.append(values.new_zeros(1, int(units.sum())).requires_grad_())
            result = result.index_add(0, units.nonzero()[:, 0], self.variables[-1][0])
            self.flat = replace(
                flat,
                lower=torch.cat([flat.lower, lower[units]]),
                upper=torch.cat([flat.upper, upper[units]]),
                layers=(*flat.layers, _joined(kept, op)),
            )
            if flat.inputs <= FEW_INPUTS:
                own = self._magnitudes[len(self.flat.layers)] = terms[units].requires_grad_()
                terms = terms.index_copy(0, units.nonzero()[:, 0], own)
        if not through.any():
            self._cost = self._calls = 0
        return Term(result.reshape(shape), (least, most), terms.view(shape))

    def _tops(self, relaxation: Relaxation, layer: Layer, steps: int) -> tuple[Tensor, ...]:
        rows = layer.rows.both_ways()
        if steps and len(layer):
            tops = best_tops(relaxation, rows, steps)
        else:
            tops = relaxation.top(relaxation.plane(rows))
        self._budget.spend((2 + 3 * steps) * self.flat.cost.of(2 * len(layer)))
        return tuple(tops.view(2, -1) + relaxation.noise(layer)[0])


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> dict[int, Tensor]:
    """Return the gradient of each input that the outputs depend on, by its index."""
    found = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
    return {index: gradient for index, gradient in enumerate(found) if gradient is not None}


def _joined(parts: list[Layer], op: Activation) -> Layer:
    def stacked(weights: list[dict[int, Tensor]]) -> dict[int, Tensor]:
        whole = {source: torch.cat([own[source] for own in weights]) for source in weights[0]}
        return {source: weight for source, weight in whole.items() if weight.any()}

    weights = stacked([part.rows.weights for part in parts])
    rows = Rows(weights, torch.cat([part.rows.bias for part in parts]))
    error = torch.cat([part.error for part in parts])
    return Layer(rows, error, op, stacked([part.error_weights for part in parts]))
