"""The main job: prove, generate, judge and store, until nothing is open or the budget ends."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from deepwitness.campaign.base import Watcher
from deepwitness.campaign.baseline import Baseline
from deepwitness.campaign.closing import Closer
from deepwitness.campaign.journal import Yield
from deepwitness.campaign.kit import Brief, Kit
from deepwitness.campaign.lanes import Lane, Lanes
from deepwitness.campaign.proving import Prover
from deepwitness.campaign.recorder import progress
from deepwitness.campaign.sharing import Outcome, SharingCampaign
from deepwitness.campaign.stepping import OwnSteps, Steps
from deepwitness.campaign.until import Until
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.generator import Search
from deepwitness.core.region import Ball
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.first_round import first_round
from deepwitness.generators.parts.persistence import persist_on
from deepwitness.models.loaded import LoadedModel
from deepwitness.oracles.robustness import Robustness
from deepwitness.verification.certifying import Certifier
from deepwitness.verification.robustness import provable

CERTIFYING_SHARE = 0.5


class SearchCampaign(SharingCampaign):
    pursues_goals = True
    _certifier: Certifier | None = None
    _certified_work = 0.0

    def run(self, generator: str, watch: Watcher, until: Until | None) -> None:
        self._conduct(partial(self._explore, generator, watch, until))

    def _explore(
        self, generator: str, watch: Watcher, until: Until | None, persist: bool = True
    ) -> str:
        """Search until a limit or the aim is reached, and return why the search stopped.

        The default generator begins with a first round of attack, which counts as one step. If it
        is to `persist`, it ends only when every seed has a failure or a proof.
        """
        search, budget = self._search, self._search.budget
        baseline = Baseline(search, self._ledgers)
        self._start_clock()
        with self._writer.batch():
            self._writer.add_progress(progress(self._ledgers, "search", 0.0, 0) + baseline.points())
        default = GENERATORS.choose(generator).name == "auto"
        has_time = budget.is_default or not budget.expired
        if default and has_time and budget.max_steps != 0 and len(self._unattacked_seeds()):
            self._first_round(SearchCampaign._first_round_part, None, watch)
            # The methods that follow share out only their own work.
            budget.steps, budget.work = 1, 0.0
        steps = self._steps(generator)
        overtime = self._overtime() if default and persist else iter(())
        reached = self._pursue(until) if until else itertools.repeat(False)
        while not (limit := "until" if next(reached) else budget.stop_reason):
            if steps.step():
                with self._writer.batch():
                    self._writer.add_progress(baseline.keep_up())
            elif self._certify(share=1) or next(overtime, False):
                budget.steps += 1
            else:
                limit = "budget" if budget.expired else None
                break
            self._save()
            watch(budget, self._ledgers, self._judge.failures)
        proved = steps.finish()
        if until and limit != "until":
            self._warnings.append("the run ended before it had reached --until.")
        if not proved:
            self._warnings.append("time ran out before the proofs had been through every seed.")
        if limit or not proved:
            return limit or "budget"
        return "exhausted" if search.frontier.has_open else "complete"

    def _first_round_part(self, seeds: Array, watch: Watcher) -> Outcome:
        budget = self._search.budget
        for proposal in first_round(self._search, seeds):
            self._judge_all(proposal)
            self._save()
            watch(budget, self._ledgers, self._judge.failures)
        return "budget" if budget.expired else "complete", seeds[:0]

    def _overtime(self) -> Iterator[bool]:
        """Share the work between attacks on the undecided seeds and their proofs, step by step."""
        search, budget = self._search, self._search.budget
        attacks = persist_on(search, self._undecided)
        certifier = self._certifying() if self._seeds_are_provable() else None
        proving_lead = 0.0
        """How much more work the proofs have had than the attacks."""
        while (undecided := self._undecided()).any():
            before = budget.work
            if certifier is not None and (certifier.open & undecided).any() and proving_lead <= 0:
                certifier.open &= undecided
                next(certifier.steps, None)
                proving_lead += budget.work - before
            elif (proposal := next(attacks, None)) is not None:
                self._judge_all(proposal)
                proving_lead -= budget.work - before
            else:
                return
            yield True

    def _seeds_are_provable(self) -> bool:
        model, region, oracle = self._search.model, self._search.region, self._search.oracle
        if type(oracle) is not Robustness or not isinstance(region, Ball):
            return False
        assert isinstance(model, LoadedModel)
        try:
            provable(model, "a proof", region.norm)
        except InputError:
            return False
        return True

    def _steps(self, generator: str) -> Steps:
        """With the default generator, provers take over what the search leaves open."""
        search, seeds = self._search, np.arange(len(self._predictions))
        if self.crew is not None:

            def absorb(found: Yield, attacked: Array) -> None:
                self._absorb(found, seeds, nearer=False)
                self._states.attacked[:] |= attacked

            opener = partial(SearchCampaign._lane, generator)
            return Lanes(self.crew, search, opener, partial(self._brief, seeds), absorb)
        choice, cases = GENERATORS.choose(generator), self._seed_cases(seeds).tolist()
        prover = Prover(search, self._recorder, self._region_id, cases)
        closer = Closer(search, self._recorder, self._region_id, cases, self._offer)
        closer.finished |= choice.name != "auto"
        return OwnSteps(search, choice.build(search), self._judge_all, prover, closer)

    @classmethod
    def _lane(
        cls, generator: str, kit: Kit, brief: Brief, narrow: Callable[[Search], None]
    ) -> Lane:
        own = cls._on_worker(kit, brief, Budget())
        narrow(own._search)
        judged = own._search.corpus.judged
        return Lane(
            own._search,
            own._steps(generator),
            lambda: (own._yield(), own._states.attacked & judged),
        )

    def _pursue(self, until: Until) -> Iterator[bool]:
        """Whether it has been reached, after each step."""
        judged = self._search.corpus.judged
        wanted = until.wanted(len(judged), int(judged.sum()))
        certifier = self._certifier = self._certifying(until.radius) if wanted else None
        while True:
            proved = 0
            if certifier:
                proved = int(certifier.proved.sum())
                certifier.open &= proved < wanted <= proved + certifier.open.sum()
                self._certify(CERTIFYING_SHARE)
            yield proved >= wanted and until.is_covered(self._ledgers)

    def _certify(self, share: float) -> bool:
        """For a share of the work, or until a seed is decided. False if none is left."""
        certifier, budget = self._certifier, self._search.budget
        if certifier is None or not certifier.open.any():
            return False
        left = certifier.open.sum()
        while self._certified_work <= share * budget.work and not budget.expired:
            before = budget.work
            next(certifier.steps, None)
            self._certified_work += budget.work - before
            if share == 1 or certifier.open.sum() < left:
                break
        return True
