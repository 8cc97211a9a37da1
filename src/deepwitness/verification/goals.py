"""Proves coverage goals unreachable, or finds inputs that reach them.

A *goal* is a range in which one neuron's value must lie. It is unreachable once it is ruled out
around every seed. Interval bounds do that for most pairs of a goal and a seed, and two *screenings*
of the goal's layer by linear relaxation for many more. The rest go to branch and bound, as the
*clauses* of *jobs*, and in the second layer also to *bisections* of their inputs. All these take
turns, in the order of their *price*: the work that each is expected to take for one goal that it
settles.
"""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from deepwitness.bounds import intervals
from deepwitness.bounds.affine_walk import MEMORY
from deepwitness.core import heap
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.region import Ball
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.candidates import Candidates, SeedCandidates
from deepwitness.verification.goal_jobs import Clause, Job, JobMaker, first_cost, problem_of
from deepwitness.verification.goal_pairs import DESPAIR, GoalPairs
from deepwitness.verification.goal_schedule import LayerWork, Offer, best_offer
from deepwitness.verification.goal_screening import Screening
from deepwitness.verification.neuron_bounds import TIGHT, USUAL, Effort
from deepwitness.verification.stepwise import FIRST_WORK, GROWTH

MOST_PAIRS = 2**25
"""One prover is given at most this many pairs of a goal and a seed."""
MOST_QUEUED = 2**16
"""A layer's jobs stand for about this many pairs at a time."""
PAIR_WORK = 2e5
"""The work of putting one pair into a job."""
KEPT_BYTES = 2**25
"""A layer's paused attempts may hold this much memory. The other attempts begin again."""
FIRST_WEIGHTS = 2**22
"""A job that needs more weights than this is put off. It takes much memory, and has so many neurons
of unknown sign that it seldom proves anything."""
DELAY = 16
"""The price of a job that has been put off is multiplied by this."""


class ReachabilityProver:
    """Decides goals around all seeds, as its `search` is iterated."""

    def __init__(
        self,
        model: GraphModel,
        region: Ball,
        goals: Goals,
        budget: Budget,
        screening_budget: Budget | None = None,
        tight_effort: Effort | None = TIGHT,
    ) -> None:
        """Screenings, which always come to an end, may have a budget of their own, and then go
        first. Without a `tight_effort`, there are no tight screenings and no bisections."""
        self._model, self._region, self._goals, self._budget = model, region, goals, budget
        self._screening_budget, self._tight_effort = screening_budget or budget, tight_effort
        self._pairs = GoalPairs(len(region.centres), len(goals))
        self.open, self.proved = self._pairs.open, self._pairs.proved
        """The goals that are still to be decided, which a caller may close, and the proved ones."""
        self.has_bisected = False
        self._layers: list[LayerWork] = []
        self._serials = itertools.count()

    @property
    def next_price(self) -> float:
        """Return the work for each goal that the next step is expected to settle."""
        cheapest = self._cheapest()
        return cheapest.price if cheapest else 0.0

    @property
    def screening_work(self) -> float:
        """Estimate the work left in the screening that is next. It is infinite if none is next."""
        if (cheapest := self._cheapest()) is None:
            return 0.0
        return cheapest.method.work_left if isinstance(cheapest.method, Screening) else np.inf

    def search(self) -> Iterator[SeedCandidates | None]:
        """Yield inputs that seem to meet goals, and None at the end of each step.

        The caller closes, in `open`, the goals that they really meet.
        """
        model, goals = self._model, self._goals
        if model.low_precision or not len(goals):
            return
        count, size = len(self._region.centres), max(model.batch_size // 4, 1)
        for start in range(0, count, size):
            seeds = np.arange(start, min(start + size, count))
            rows, columns = np.nonzero(intervals.excluded(model, self._region.box(seeds), goals))
            self._pairs.rule_out(seeds[rows], columns)
            self._budget.spend(intervals.COST * model.cost(int(goals.layer.max())).of(len(seeds)))
            yield None
        for index in np.unique(goals.layer).tolist():
            own = np.flatnonzero(goals.layer == index)
            self._layers.append(LayerWork(index, self._new_screening(own, USUAL), own))
        while cheapest := self._cheapest():
            _, layer, method = cheapest
            if isinstance(method, Screening):
                self._screen(layer, method)
                yield None
            elif method is not None:
                method.step(self._pairs, self._budget)
                self.has_bisected = True
                yield None
            elif layer.queue:
                yield from self._run_next_job(layer)
            else:
                yield from self._make_jobs(layer)

    def _cheapest(self) -> Offer | None:
        return best_offer(self._layers, screenings_first=self._screening_budget is not self._budget)

    def _screen(self, layer: LayerWork, screening: Screening) -> None:
        screening.advance(self._screening_budget)
        if screening.finished and layer.tight is None and self._tight_effort:
            layer.tight = self._new_screening(layer.unqueued, self._tight_effort)

    def _new_screening(self, own: Array, effort: Effort) -> Screening:
        return Screening(self._model, self._region, self._goals, own, self._pairs, effort)

    def _make_jobs(self, layer: LayerWork) -> Iterator[None]:
        """Queue jobs for the most promising of the goals that have none."""
        goals = layer.unqueued[self.open[layer.unqueued]]
        goals = goals[np.argsort(-self._pairs.shares(goals), kind="stable")]
        count = int(np.searchsorted(self._pairs.seeds_left[goals].cumsum(), MOST_QUEUED)) + 1
        chosen, layer.unqueued = np.sort(goals[:count]), goals[count:]
        maker, jobs = JobMaker(self._model, self._region, layer.index), dict[object, Job]()
        is_left = self._pairs.is_left[:, chosen]
        for done, seed in enumerate(np.flatnonzero(is_left.any(1)).tolist(), 1):
            with heap.uncollected():
                maker.add(jobs, seed, self._goals, chosen[is_left[seed]])
            self._budget.spend(PAIR_WORK * int(is_left[seed].sum()))
            if done % self._model.batch_size == 0:
                yield None
        shares = self._pairs.shares(slice(None)).tolist()
        for job in jobs.values():
            if worth := sum(shares[use.goal] for uses in job.clauses.values() for use in uses):
                heapq.heappush(layer.queue, (first_cost(job) / worth, next(self._serials), job))

    def _run_next_job(self, layer: LayerWork) -> Iterator[SeedCandidates | None]:
        old_price, _, job = heapq.heappop(layer.queue)
        layer.paused_bytes -= job.nbytes
        # A job whose goals have largely been closed since it was queued goes back in line.
        if self._price(job) <= 1.5 * old_price:
            work_before, pairs_before = self._budget.work, self._pairs.seeds_left.sum()
            yield from self._take_turn(job)
            layer.wasted += self._budget.work - work_before
            if self._pairs.seeds_left.sum() != pairs_before:
                layer.wasted = 0.0
        too_large = job.attempt is not None and job.attempt.reason == MEMORY
        job.is_large |= too_large
        price = self._price(job)
        if price == np.inf or too_large or layer.paused_bytes + job.nbytes > KEPT_BYTES:
            job.attempt = None
        if too_large:
            heap.trim()
        if price < np.inf:
            layer.paused_bytes += job.nbytes
            heapq.heappush(layer.queue, (price, next(self._serials), job))

    def _worths(self, job: Job, despair: float = DESPAIR) -> dict[Clause, float]:
        """Return how many open goals each remaining clause can be expected to settle."""
        clauses, starts, seeds, goals = job.index
        sums = np.add.reduceat(self._pairs.worths(seeds, goals, despair), starts).tolist()
        return {
            clause: worth
            for clause, worth in zip(clauses, sums, strict=True)
            if clause in job.clauses
        }

    def _price(self, job: Job) -> float:
        """Return the work for each goal that a turn may settle, and drop worthless clauses."""
        worths = self._worths(job)
        job.clauses = {clause: job.clauses[clause] for clause, worth in worths.items() if worth}
        if not job.clauses:
            return np.inf
        worth = max(worths.values()) if job.turns else sum(worths.values())
        return (job.cost if job.turns else first_cost(job)) * (DELAY if job.is_large else 1) / worth

    def _take_turn(self, job: Job) -> Iterator[SeedCandidates | None]:
        """Advance the job's attempt by one turn's work, and record the clauses that it decides."""
        if not job.clauses:
            return
        most_weights = None if job.is_large else FIRST_WEIGHTS
        if job.attempt is None:
            job.attempted = list(job.clauses)
            job.attempt = Attempt(problem_of(job, most_weights), attack=False)
        attempt = job.attempt
        end = attempt.work + (job.cost if job.turns else FIRST_WORK / 4)
        while not attempt.rounds or attempt.work < end:
            # Within a job the misses count for little, so that the clauses fill its batches.
            worth_of = self._worths(job, despair=1)
            listed = [worth_of.get(clause, 0.0) for clause in job.attempted]
            worths = torch.tensor(listed, dtype=torch.float64)
            attempt.open &= worths > 0
            if not attempt.open.any():
                break
            # Work on the easiest of the clauses that are worth most.
            attempt.focus = attempt.open & (worths >= worths[attempt.open].max() / 2)
            if job.turns:
                attempt.focus &= attempt.root_bounds <= attempt.root_bounds[attempt.focus].min()
            for candidates in attempt.advance(self._budget):
                yield from self._paste_into_seeds(job, candidates)
            if most_weights and attempt.reason == MEMORY:
                return
            for index in (~attempt.open).nonzero()[:, 0].tolist():
                if uses := job.clauses.pop(job.attempted[index], []):
                    seeds, goals = np.array([(use.seed, use.goal) for use in uses]).T
                    if attempt.proved[index]:
                        self._pairs.rule_out(seeds, goals)
                    else:  # A clause is also closed once none of its pairs is left.
                        self.open[goals[self._pairs.is_left[seeds, goals]]] = False
            yield None
        last_cost = job.cost if job.turns else 0.0
        job.cost = GROWTH**0.5 * max(attempt.work, last_cost, FIRST_WORK / 4)
        job.turns += 1

    def _paste_into_seeds(self, job: Job, candidates: Candidates) -> Iterator[SeedCandidates]:
        """Yield the windows as whole inputs, and confirm those whose goals are then all closed."""
        clauses = [job.attempted[index] for index in candidates.clauses.tolist()]
        uses_by_point = [job.clauses.get(clause, []) for clause in clauses]
        inputs, seeds = [], []
        for point, uses in zip(candidates.points, uses_by_point, strict=True):
            for use in (use for use in uses if self.open[use.goal]):
                pasted = self._region.centres[use.seed].clone(memory_format=torch.contiguous_format)
                pasted.view(-1)[use.features] = point.ravel()
                inputs.append(pasted)
                seeds.append(use.seed)
        if seeds:
            yield SeedCandidates(np.array(seeds), torch.stack(inputs))
        for index, uses in enumerate(uses_by_point):
            candidates.confirmed[index] = not any(self.open[use.goal] for use in uses)
