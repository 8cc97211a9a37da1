"""Deciding a problem, a step at a time: bound cheaply, attack, branch, and bound harder."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds import lowering, one_pass
from deepwitness.bounds.terms import BUDGET, MEMORY, OVERFLOW, GaveUpError
from deepwitness.core.budget import Budget
from deepwitness.verification.problem import Problem
from deepwitness.verification.tree import Tree

METHOD = "branch and bound"
ROUNDING = "rounding"
LOW_PRECISION = "precision"
REASONS = {
    BUDGET: "the budget was spent",
    "max-steps": "the step limit was reached",
    "interrupted": "it was interrupted",
    MEMORY: "it would take too much memory",
    OVERFLOW: "the model's values may overflow float32",
    LOW_PRECISION: "the model computes in a type that is coarser than float32",
    ROUNDING: "all that is left lies within rounding of a failure, or between the data's values",
}

FIRST_WORK, GROWTH = 2e10, 4
"""Where several attempts take turns: the work of a first turn, and by how much each next grows."""
MOST_SPLIT_INPUTS = 100
WEIGHT_BYTES = 8 + 4
"""Each is held in both precisions."""
HEAD_START = 5e9
PATIENCE = 4
"""In passes for each bound on a unit."""
ATTACK_SHARE = 0.1
ATTACK_WORK = 3e9
"""Of the first attack, in multiply-adds."""
ATTACK_STEPS = 20
MOST_STARTS = 1024
SAMPLES = 16
"""For each start."""
STRIDES = (0.25, 0.05, 0.01)


class Attempt:
    method = METHOD

    def __init__(
        self, problem: Problem, confirm: Callable[[Tensor, Tensor], Tensor], attack: bool = True
    ) -> None:
        """`confirm` says which of some points are counterexamples of their clauses."""
        self.problem, self._confirm, self._attack_first = problem, confirm, attack
        count = len(problem.clauses)
        self.open = torch.ones(count, dtype=torch.bool)
        """A caller may close clauses that no longer matter."""
        self.proved, self.falsified = torch.zeros(2, count, dtype=torch.bool)
        self.focus = self.open.clone()
        """While any of these is open, the others wait."""
        self.tops = torch.full((count,), torch.inf, dtype=torch.float64)
        """Each clause's bound before any branching."""
        self.reason = BUDGET
        """Why some clause is neither proved nor falsified."""
        self.work, self.rounds = 0.0, 0
        """A round bounds one batch of parts."""
        self.nbytes = 0
        """About what its flat network and its waiting parts hold."""
        self._attack_work, self._rng = 0.0, np.random.default_rng(0)
        self._budget = Budget()
        # In a cycle with its steps, a dropped attempt would keep its memory for minutes.
        self._steps = type(self)._run(weakref.proxy(self))

    def advance(self, budget: Budget) -> None:
        self._budget, before = budget, budget.work
        try:
            next(self._steps, None)
        except GaveUpError as error:
            self.reason, self.open[:] = error.args[0], False
        self.work += budget.work - before

    def run(self, budget: Budget, work: float = np.inf) -> Self:
        """Until it is decided as a whole, or has had so much work in all."""
        while self.goes_on and self.work < work and not budget.stop_reason:
            self.advance(budget)
            budget.steps += 1
        return self

    @property
    def goes_on(self) -> bool:
        return bool(self.open.any() and not self.falsified.any())

    def _run(self) -> Iterator[None]:
        problem = self.problem
        if int((problem.box.width > 0).sum()) > MOST_SPLIT_INPUTS:
            own = problem.graph, problem.reals or problem.box, problem.rows
            tops = one_pass.tops(*own, int(problem.clauses.max()) + 1, self._budget)
            self.proved |= self.open & (tops[problem.clauses] < 0).any(1)
            self.open &= ~self.proved
            yield
        if self._attack_first:
            self._attack(ATTACK_WORK)
            yield
        # A bound method would hold the attempt itself, and not its proxy.
        if (yield from Attempt._branch(self, optimise=False)):
            yield from Attempt._branch(self, optimise=True)

    def _branch(self, optimise: bool) -> Generator[None, None, bool]:
        """The first tree ends when tighter bounds seem worth their cost, and says so."""
        chosen = self.open.nonzero()[:, 0]
        if not len(chosen):
            return False
        own = self.problem.only(chosen)
        flat, frame = lowering.lower(
            own.graph, own.reals or own.box, own.rows, self._budget, optimise, own.most_weights
        )
        # Where it is not clear whether to split inputs or units, two trees take turns.
        kinds = {True: flat.inputs <= MOST_SPLIT_INPUTS, False: flat.inputs > lowering.FEW_INPUTS}
        trees = [Tree(flat, frame.steps, own.clauses, kind) for kind in kinds if kinds[kind]]
        deep = not optimise and len(flat.layers) > 1 and kinds[False]
        patience = PATIENCE * flat.cost.of(2 * flat.units) if deep else np.inf
        while (among := self.open[chosen]).any():
            if sum(tree.work for tree in trees) > patience:
                return True
            tree = min(trees, key=lambda tree: tree.work - HEAD_START * (tree is trees[0]))
            tree.pool.keep(among)
            focused = among & self.focus[chosen]
            inputs, clauses = tree.step(focused if focused.any() else among, self._budget)
            self.rounds += 1
            self.nbytes = WEIGHT_BYTES * flat.weight_count + sum(t.pool.nbytes for t in trees)
            self.tops[chosen] = self.tops[chosen].minimum(tree.tops)
            if len(clauses):
                hopeful = flat(inputs).gather(1, own.clauses[clauses]).amin(1) >= 0
                points = frame.points(inputs).float()
                self._follow(points, chosen[clauses], bool(hopeful.any() or tree.stuck.any()))
            self.proved[chosen] |= self.open[chosen] & ~tree.waiting & ~tree.stuck
            self.open[chosen] &= tree.waiting
            if (tree.stuck & ~self.falsified[chosen]).any():
                self.reason = ROUNDING
            yield
        return False

    def _follow(self, points: Tensor, clauses: Tensor, hopeful: bool) -> None:
        """Try the tree's suspects as they are; and now and then climb from them, and from afar."""
        if hopeful:
            self._climb(points, clauses, 0, 0)
        if self._attack_work < ATTACK_SHARE * self.work:
            self._climb(points, clauses, ATTACK_STEPS, float(self._rng.choice(STRIDES)))
            if self._rng.random() < 0.25:
                self._attack(ATTACK_WORK)

    def _attack(self, work: float) -> None:
        """From the most promising of some random points."""
        problem, clauses = self.problem, self.open.nonzero()[:, 0]
        if not len(clauses):
            return
        cost = problem.graph.cost([problem.graph.output])
        each = (3 * ATTACK_STEPS + SAMPLES) * cost.per_input
        count = int(np.clip(work / each, min(len(clauses), 16), MOST_STARTS))
        # A third of the values go to an end, since faces and corners often hold the extremes.
        box = problem.boxes(SAMPLES * count)
        places = torch.from_numpy(self._rng.random(box.lower.shape, dtype=np.float32))
        points = box.at(1.5 * places - 0.25)
        slacks = torch.cat([problem.slacks(part) for part in points.chunk(SAMPLES)])[:, clauses]
        self._budget.spend(cost.of(len(points)))
        self._attack_work += cost.of(len(points))
        best, starts = slacks.topk(-(-count // len(clauses)), dim=0)
        kept = best.ravel().topk(count).indices
        stride = float(self._rng.choice(STRIDES)) if self.rounds else STRIDES[0]
        self._climb(
            points[starts.ravel()[kept]], clauses[kept % len(clauses)], ATTACK_STEPS, stride
        )

    def _climb(self, starts: Tensor, clauses: Tensor, steps: int, stride: float) -> None:
        before = self._budget.work
        points, slack = self.problem.climb(starts, clauses, steps, stride, self._budget)
        self._attack_work += self._budget.work - before
        order = slack.argsort(descending=True, stable=True)
        order = order[(slack[order] >= 0) & self.open[clauses[order]]]
        if len(order):
            order = order[np.unique(clauses[order], return_index=True)[1]]
            shown = clauses[order][self._confirm(points[order], clauses[order])]
            self.falsified[shown], self.open[shown] = True, False
