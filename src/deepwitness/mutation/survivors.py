"""Deciding what the survivors are: killable by a new test, or equivalent.

The search and the prover take turns on each open mutant, with more effort in each round. A step is
one mutant's turn in one round. *Work* is an estimate of the multiply-adds spent.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.results.mutation import EQUIVALENT, SURVIVED, NetworkMutant
from deepwitness.mutation.equivalence import EquivalenceProver, obstacle_to_equivalence
from deepwitness.mutation.kills import Referee
from deepwitness.mutation.network import with_halving
from deepwitness.mutation.regions import SeedRegion
from deepwitness.mutation.search import Candidate, KillSearch

ROUNDS = 9
PROOF_WORK = {2: 1e10, ROUNDS - 1: 2e11}
"""The rounds that end in branch and bound, and the work that it gets for each question."""
PROOF_SHARE = 0.25
"""One proof gets at most this share of the time that is left, unless few mutants are open."""


@dataclass(frozen=True)
class GeneratedTest:
    seed: int
    """The index of its seed."""
    point: Tensor
    batch: Batch
    """Its input and context, as a batch of one."""


class Pursuit:
    """Updates the survivors in `mutants`, by their ids, and collects the `tests` that kill them."""

    def __init__(
        self,
        referee: Referee,
        around: SeedRegion,
        mutants: dict[int, NetworkMutant],
        first_id: int,
        random_seed: int,
    ) -> None:
        """The tests will be stored as cases with the ids from `first_id` on."""
        self.around, self.tests = around, list[GeneratedTest]()
        self._referee, self._mutants, self._first_id = referee, mutants, first_id
        self._search = KillSearch(referee, around, random_seed)
        self._prover = None
        if obstacle_to_equivalence(referee.network, around) is None:
            self._prover = EquivalenceProver(referee.network, around, self._search.order)
        self._tests_seen: dict[int, int] = {}
        """For each mutant, how many of the generated tests it has been run on."""

    @property
    def open(self) -> list[NetworkMutant]:
        return [m for m in self._mutants.values() if m.state == SURVIVED and m.test is None]

    def run(self, budget: Budget, show_progress: Callable[[float], None]) -> str:
        """Return why it has stopped."""
        survivors, network = len(self.open), self._referee.network
        for number in range(ROUNDS):
            for mutant in self.open:
                if reason := budget.stop_reason:
                    return reason
                with_halving(partial(self._turn, mutant, number, budget), network, budget)
                budget.steps += 1
                decided = 1 - len(self.open) / survivors
                show_progress(max(decided, number / ROUNDS, budget.share_spent))
        for mutant in self.open:
            if budget.expired:
                return "budget"
            with_halving(partial(self._is_killed_by_earlier_test, mutant), network, budget)
        return "complete"

    def _turn(self, mutant: NetworkMutant, number: int, budget: Budget) -> None:
        if self._is_killed_by_earlier_test(mutant):
            return
        if number == 0 and self._is_proved(mutant, 0, budget):
            return
        if self._is_killed_by(mutant, self._search.round(mutant, number, budget)):
            return
        if budget.expired:
            return
        self._update(mutant, searched=True)
        if self._prover is not None and number in PROOF_WORK:
            self._is_proved(mutant, PROOF_WORK[number], budget)
            if self._mutants[mutant.id].state == SURVIVED:
                self._is_killed_by(mutant, self._prover.candidates)

    def _is_proved(self, mutant: NetworkMutant, work: float, budget: Budget) -> bool:
        if self._prover is None:
            return False
        with budget.share(max(PROOF_SHARE, 1 / len(self.open))):
            method = self._prover.prove(mutant, work, budget)
        if method is not None:
            self._update(mutant, state=EQUIVALENT, proof=method, proof_work=work)
        return method is not None

    def _is_killed_by_earlier_test(self, mutant: NetworkMutant) -> bool:
        size = self._referee.model.batch_size
        for start in range(self._tests_seen.get(mutant.id, 0), len(self.tests), size):
            batch = Batch.join([test.batch for test in self.tests[start : start + size]])
            if (kills := self._referee.kills(mutant, batch)).any():
                self._update(mutant, test=self._first_id + start + int(kills.argmax()))
                return True
        self._tests_seen[mutant.id] = len(self.tests)
        return False

    def _is_killed_by(self, mutant: NetworkMutant, candidates: Iterable[Candidate]) -> bool:
        """Keep the first candidate that is allowed, and that kills when it is run on its own."""
        for candidate in candidates:
            points, seeds = candidate.point[None], np.array([candidate.seed])
            if not self.around.region.contains(points, seeds)[0]:
                continue
            batch = self.around.batch(points, seeds)
            if self._referee.kills(mutant, batch)[0]:
                self.tests.append(GeneratedTest(candidate.seed, candidate.point, batch))
                self._update(mutant, test=self._first_id + len(self.tests) - 1, searched=True)
                return True
        return False

    def _update(self, mutant: NetworkMutant, **changes: object) -> None:
        self._mutants[mutant.id] = replace(self._mutants[mutant.id], **changes)  # type: ignore[arg-type]
