"""A campaign around seeds, from its checked parts to its report."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from deepwitness.api import folders, jobs
from deepwitness.api.preparing import Arguments
from deepwitness.campaign import resuming
from deepwitness.campaign.base import Campaign, Watcher
from deepwitness.campaign.criteria_setup import Measures
from deepwitness.campaign.kit import Kit
from deepwitness.campaign.oracle_setup import DEFAULT
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Setting
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, writing
from deepwitness.validity.base import Filter

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew

Kind = TypeVar("Kind", bound=Campaign)


@dataclass(frozen=True)
class Job:
    """Its arguments have all been checked, and nothing has been written yet."""

    command: str
    given: Arguments
    settings: dict[str, Any]
    description: dict[str, Any]
    measures: Measures
    setting: Setting
    predictions: Array
    crew: "Crew | None"
    oracle: str = DEFAULT
    sieve: Filter | None = None

    def run(
        self,
        kind: type[Kind],
        work: Callable[[Kind, Watcher], None],
        summarise: Callable[[Suite], jobs.Outcome],
        further: Sequence[str] = (),
    ) -> jobs.Outcome:
        """`further` names more reports."""
        settings, measures, model = self.settings, self.measures, self.measures.model
        if self.crew is not None:
            self.crew.send(Kit.of(model, self.setting, self.oracle, self.sieve))
        terminal, folder = Terminal(self.given["verbose"]), folders.out_folder(self.given["out"])
        budget = jobs.budget_for(self.given, settings)
        with exclusive(folder), jobs.keeping_the_suite(folder):
            runs = self._earlier_runs() if jobs.resumes(self.given) else 0
            # A resumed run must not retrace the first one's draws.
            rng = np.random.default_rng([settings["random_seed"], runs])
            terminal.setup(self.description, self.setting.region.describe())
            with writing(folder, self.command, settings | jobs.versions(), bool(runs)) as writer:
                with writer.batch():
                    writer.describe(**self.description)
                    writer.add_criteria([] if runs else measures.stored)
                    writer.add_learned(measures.learned)
                    parts = model, self.setting, self.predictions, writer, budget, rng
                    campaign = kind(*parts, self.oracle, self.sieve)
                campaign.crew = self.crew
                if runs:
                    with Suite(folder) as suite:
                        campaign.restore(suite)
                with suppress(KeyboardInterrupt), terminal.progress() as watch:
                    work(campaign, watch)
            return jobs.conclude(folder, summarise, terminal, further=further)

    def _earlier_runs(self) -> int:
        with Suite(self.given["out"]) as suite:
            suite.require_tests()
            same = resuming.same_measures(suite, self.measures)
            same |= resuming.same_search(
                suite, self.setting, self.description, self.command == "test"
            )
            resuming.check_same_job(suite, self.command, self.settings, self.measures.model, same)
            resuming.require_sound(suite, self.measures.model, self.setting)
            return len(suite.runs)
