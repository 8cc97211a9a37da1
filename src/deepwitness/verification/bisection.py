"""Proves many sums of ReLUs to stay below their limits, by halving their boxes of inputs.

A neuron of the second layer is such a sum, over the few inputs of its receptive field. A *problem*
is one sum with its limit, and a *part* is a box within its box. All problems share the first
layer's weights, so one batch holds the parts of many, where branch and bound would pay for an
attempt on each. A part is bounded by the ReLUs' hulls, which are nearly exact once it is narrow in
a few inputs. *Work* is an estimate of the multiply-adds spent.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.relu_sums import TINY, ReluSums
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import Budget
from deepwitness.graph.network import CALL_COST

MOST_INPUTS = 256
"""With more inputs than this that can change, halving them gains too little."""
BATCH_VALUES = 2**17
"""Limits a batch, in the ReLUs of all its parts."""
QUEUED_VALUES = 2**21
"""Once the waiting parts hold more numbers, the problem that has most of them is given up."""
STEP_WORK = 2e9
ROUNDS, BATCH_CALLS = 2, 8
"""The rounds that fit the slopes for each part, and the calls that a batch counts for."""


class Bisection:
    """Each part is a tensor of the shape (3, inputs): its lower and upper ends, and the pulls from
    which its bound starts."""

    def __init__(self, sums: ReluSums, limits: Tensor) -> None:
        """The `limits` must allow for the rounding of bounds on the whole boxes, in float64."""
        self._problem_of, firsts = _distinct(sums, limits)
        """Equal sums, as on a blank background, are one problem."""
        self._sums, self._limits = sums[firsts], limits[firsts]
        half = self._sums.half_widths
        self._stacks = [[part[None]] for part in torch.stack([-half, half, 0 * half], 1)]
        """The waiting parts of each problem, in blocks. The newest go first, which saves memory."""
        self._waiting = np.ones(len(firsts), dtype=np.int64)
        """The count of each problem's waiting parts. It is also zero for one that was given up."""
        self._bounded = np.zeros(len(firsts), dtype=np.int64)
        self._proved = np.zeros(len(firsts), dtype=bool)
        self._part_work = (ROUNDS + 3) * sums.cost / len(limits)

    @property
    def proved(self) -> Array:
        """Marks the sums that lie below their limits throughout their boxes."""
        return np.asarray(self._proved[self._problem_of])

    @property
    def values(self) -> int:
        """The count of the numbers that it holds."""
        return 2 * self._sums.weights.numel() + self._queued_values

    def price(self, worths: Array) -> float:
        """Return the least work for each unit of worth, given what each sum's proof is worth."""
        return float(self._prices(worths).min())

    def step(self, worths: Array, budget: Budget) -> None:
        """Work for a while on the problems of the lowest prices."""
        end = budget.work + STEP_WORK
        size = max(BATCH_VALUES // self._sums.weights.shape[1] >> budget.halvings, 1)
        while budget.work < end and not budget.expired:
            prices = self._prices(worths)
            order = np.argsort(prices, kind="stable")[: int(np.isfinite(prices).sum())]
            if not len(order):
                return
            owners, parts = self._take(order, size)
            self._halve(owners, parts)
            budget.spend(self._part_work * len(owners) + BATCH_CALLS * CALL_COST)
            while self._queued_values > QUEUED_VALUES:
                self._give_up(int(self._waiting.argmax()))

    @property
    def _queued_values(self) -> int:
        return 3 * int(self._waiting.sum()) * self._sums.layer.inputs

    def _prices(self, worths: Array) -> Array:
        """Return each problem's price, if it takes as much work again as it has had."""
        worths = np.bincount(self._problem_of, worths) * (self._waiting > 0)
        work = self._part_work * (self._bounded + self._waiting)
        prices = np.full(len(work), np.inf)
        np.divide(work, worths, out=prices, where=worths > 0)
        return prices

    def _take(self, order: Array, size: int) -> tuple[Array, Tensor]:
        """Remove a batch of parts from the stacks, and return them with their problems."""
        blocks: list[Tensor] = []
        owners: list[int] = []
        for problem in order.tolist():
            stack = self._stacks[problem]
            while stack and (room := size - len(owners)):
                block = stack.pop()
                if len(block) > room:
                    stack.append(block[room:].clone())
                blocks.append(block[:room])
                owners += [problem] * len(blocks[-1])
            if len(owners) == size:
                break
        return np.array(owners), torch.cat(blocks)

    def _halve(self, owners: Array, parts: Tensor) -> None:
        """Bound the parts, and queue the halves of those that may hold a point above the limit."""
        rows, layer = torch.as_tensor(owners, device=parts.device), self._sums.layer
        lower, upper, pulls = parts.unbind(1)
        centres = layer((lower + upper) / 2).add_(self._sums.centres[rows])
        sums = ReluSums(layer, self._sums.weights[rows], centres, (upper - lower) / 2)
        slopes = sums.fitted(ROUNDS, pulls)
        bound, pulls = sums.bound(slopes)
        excess = (sums.maxima(bound) - self._limits[rows])[:, None]
        # A point above the limit lies near the corner in which the linear bound is highest.
        room = excess / bound.slope.abs()
        new_lower = lower.fmax(upper - room).where(bound.slope > 0, lower)
        new_upper = upper.fmin(lower + room).where(bound.slope < 0, upper)

        # The cut goes through the input that most widens the ReLUs of unknown sign.
        rough = sums.in_float32
        values = (rough.operands_at(pulls.float()).relu_() * rough.weights).sum(1)
        gaps = (1 - rough.centres.abs() / (rough.radii + TINY)).relu_().mul_(rough.weights.abs())
        gains = rough.layer.absolute.transposed(gaps) * (new_upper - new_lower)
        # Where a bound cannot fall below the limit, halving would never end.
        is_futile = ~(values < self._limits[rows]) | ~(gains.amax(1) > 0)
        is_left, is_futile = to_numpy(torch.stack([~(excess[:, 0] < 0), is_futile]))

        halves = _halves(torch.stack([new_lower, new_upper, pulls], 1), gains.argmax(1))
        left = torch.as_tensor(np.flatnonzero(is_left), device=parts.device)
        self._queue(owners[is_left].repeat(2), halves[left].flatten(0, 1))
        taken = np.bincount(owners, minlength=len(self._stacks))
        self._bounded += taken
        self._waiting -= taken
        self._proved |= (taken > 0) & (self._waiting == 0)
        for problem in np.unique(owners[is_left & is_futile]).tolist():
            self._give_up(problem)

    def _queue(self, owners: Array, parts: Tensor) -> None:
        """Put parts on their problems' stacks. Those of one problem must stand together."""
        problems, starts, counts = np.unique(owners, return_index=True, return_counts=True)
        for problem, start, count in zip(problems, starts, counts, strict=True):
            self._stacks[problem].append(parts[start : start + count].clone())
        self._waiting[problems] += counts

    def _give_up(self, problem: int) -> None:
        self._stacks[problem], self._waiting[problem] = [], 0


def _distinct(sums: ReluSums, limits: Tensor) -> tuple[Array, Tensor]:
    """Number the distinct problems. Return each sum's number, and the first sum of each number."""
    rows = torch.cat([sums.weights, sums.centres, sums.half_widths, limits[:, None]], 1)
    seen: dict[bytes, int] = {}
    numbers = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in to_numpy(rows)])
    _, firsts = np.unique(numbers, return_index=True)
    return numbers, torch.as_tensor(firsts, device=limits.device)


def _halves(parts: Tensor, inputs: Tensor) -> Tensor:
    """Cut each part in the middle of one input. The result has the shape (parts, 2, 3, inputs)."""
    halves, index = torch.stack([parts, parts], 1), inputs[:, None]
    middles = (parts[:, 0].gather(1, index) + parts[:, 1].gather(1, index)) / 2
    halves[:, 0, 1].scatter_(1, index, middles)
    halves[:, 1, 0].scatter_(1, index, middles)
    return halves
