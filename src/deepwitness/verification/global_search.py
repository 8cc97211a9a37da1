"""Lipschitz global optimisation (Ruan, Huang and Kwiatkowska, 2018), over a few features.

A value at a box's centre and a proved Lipschitz constant for each feature bound the whole box.
"""

from collections.abc import Iterator

import torch

from deepwitness.bounds.lipschitz import reach, rounding_error
from deepwitness.bounds.terms import MEMORY, Frame, GaveUpError
from deepwitness.core.budget import Budget
from deepwitness.verification import attempt
from deepwitness.verification.problem import Problem

METHOD = "lipschitz optimisation"
MOST_FEATURES = 8
MOST_BOXES = 2**21
BATCH_VALUES = 2**22


class Maximiser:
    """Of the largest row of a problem. `found <= maximum <= bound`, after every step."""

    def __init__(self, problem: Problem) -> None:
        self._graph, self._rows = problem.graph, problem.rows
        self._frame = frame = Frame.of(problem.box)
        origin, sides = frame.origin, (problem.box.lower.double(), problem.box.upper.double())
        moves = (frame.points(torch.eye(len(frame.free)).double()) - origin).abs()
        outputs = torch.zeros(problem.graph.nodes[problem.graph.output].size).double()
        weights = torch.func.jacrev(lambda y: problem.rows(origin.ravel(), y))(outputs).abs()
        gains = reach(problem.graph, moves, sides) if len(moves) else outputs[None][:0]
        self._constants = (gains @ weights.T).amax(1)
        self.error = float((rounding_error(problem.graph, sides) @ weights.T).max())
        """How far rounding can move a row."""
        self._size = max(min(BATCH_VALUES // sum(n.size for n in self._graph.nodes), 4096), 2) // 2
        self._centres = ((frame.lower + frame.upper) / 2)[None]
        self._halves = ((frame.upper - frame.lower) / 2)[None]
        self._tops = torch.full((1,), torch.inf).double()
        self.found, self.point, self.bound = -torch.inf, origin, torch.inf

    def step(self, budget: Budget, floor: float = -torch.inf) -> None:
        """Halve the highest boxes. Those below the `floor` are of no interest."""
        taken = torch.zeros(len(self._tops), dtype=torch.bool)
        taken[self._tops.topk(min(self._size, len(taken))).indices] = True
        centres, halves, frame = self._centres[taken], self._halves[taken], self._frame
        if len(frame.free):
            cut = torch.nn.functional.one_hot((halves * self._constants).argmax(1), halves.shape[1])
            shift = halves * cut / 2
            centres, halves = (
                torch.cat([centres - shift, centres + shift]),
                (halves - shift).repeat(2, 1),
            )
        points = frame.points(centres)
        outputs = self._graph.run(points, [self._graph.output])[self._graph.output].flatten(1)
        budget.spend(3 * self._graph.cost([self._graph.output]).of(len(points)) + 1e3 * len(taken))
        values = self._rows(points.flatten(1), outputs).amax(1)
        tops = values + halves @ self._constants + self.error
        tops = tops.nan_to_num(torch.inf, torch.inf, torch.inf)
        tops[(centres.abs() - halves).clamp(min=0).norm(dim=1) > frame.radius] = -torch.inf
        values = values.nan_to_num(-torch.inf).masked_fill(
            centres.norm(dim=1) > frame.radius, -torch.inf
        )
        if values.max() > self.found:
            self.found, self.point = float(values.max()), points[[int(values.argmax())]]
        tops = torch.cat([self._tops[~taken], tops])
        kept, self.bound = tops >= max(self.found, floor), float(tops.max())
        self._centres = torch.cat([self._centres[~taken], centres])[kept]
        self._halves, self._tops = torch.cat([self._halves[~taken], halves])[kept], tops[kept]

    @property
    def overflows(self) -> bool:
        return len(self._tops) > MOST_BOXES


class LipschitzAttempt(attempt.Attempt):
    """For a problem whose clauses each have one row."""

    method = METHOD

    def _run(self) -> Iterator[None]:
        search = Maximiser(self.problem)
        while self.open.any():
            search.step(self._budget, floor=0)
            self.rounds += 1
            if search.bound < 0:
                self.proved[:], self.open[:] = True, False
            elif search.found + search.error >= 0:
                clause = self.problem.slacks(point := search.point.float()).argmax(1)
                self._climb(point, clause, 10, 0.1)
                self.reason, self.open[:] = attempt.ROUNDING, False
            elif search.overflows:
                raise GaveUpError(MEMORY)
            yield


def output_range(problem: Problem, output: int, budget: Budget, work: float) -> list[float]:
    """A proved interval around one output, which is narrowed to a hundredth or for so much work."""
    rows = [lambda _, y, sign=sign: sign * y[..., [output]] for sign in (-1, 1)]
    sides = [Maximiser(Problem(problem.graph, problem.box, own, problem.clauses)) for own in rows]
    end = budget.work + work
    while True:
        (widest := max(sides, key=lambda side: side.bound - side.found)).step(budget)
        gap = max(side.bound - side.found for side in sides)
        close = gap <= sum(side.found for side in sides) / 100 + 10 * widest.error
        spent = budget.work > end or budget.expired or widest.overflows
        if (
            close
            or (spent and all(side.found > -torch.inf for side in sides))
            or budget.work > end + work
        ):
            return [-sides[0].bound, sides[1].bound]
