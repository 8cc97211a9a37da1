"""A job holds all that a command has loaded and checked. A `Session` then runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from deepwitness.core.generator import Setting
from deepwitness.core.model import Prediction
from deepwitness.core.region import Region
from deepwitness.engine.session import Session
from deepwitness.options.commands import SessionOptions
from deepwitness.preparation.criteria import CriteriaSet
from deepwitness.preparation.data_origin import add_origin
from deepwitness.preparation.oracles import ConfiguredOracle
from deepwitness.preparation.regions import setting_for
from deepwitness.preparation.setup import Setup
from deepwitness.reports.destinations import out_folder
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.writer import package_versions
from deepwitness.validity.base import Filter

DEFAULT_SECONDS = 60.0
"""The time limit of a search or a proof, if the user gives no limit at all."""


@dataclass(frozen=True, kw_only=True)
class Job:
    command: str
    options: SessionOptions
    setup: Setup
    """The model and the data."""
    prediction: Prediction
    """The original model's answer and outputs for each seed."""
    region: Region
    """The inputs that are allowed around each seed, on the model's device."""
    oracle: ConfiguredOracle
    """Decides whether a test fails."""
    criteria_set: CriteriaSet
    notes: list[str]
    validity_filter: Filter | None = None
    has_default_limit: bool = True
    generates_tests: bool = False
    may_grow: bool = False
    """Whether a resumed run may have more seeds, or a larger radius."""
    fixed_settings: dict[str, Any] = field(default_factory=dict)
    """The settings that a resumed run must repeat."""
    other_settings: dict[str, Any] = field(default_factory=dict)
    other_records: dict[str, Any] = field(default_factory=dict)
    """What the suite stores about the set-up, beside the model, the data and the oracle."""
    other_checks: dict[str, Any] = field(default_factory=dict)
    """What the suite stores among the results of the set-up check."""
    findings: Callable[[Session], dict[str, Any]] = lambda _: {}
    """Returns what the command stores about the seeds, beside the cases and proofs."""

    @property
    def seconds(self) -> float | None:
        return self.options.seconds(DEFAULT_SECONDS if self.has_default_limit else None)

    @cached_property
    def folder(self) -> Path:
        """Return the suite's folder. Without `--out`, the first call creates it."""
        return out_folder(self.options.out)

    @cached_property
    def terminal(self) -> Terminal:
        """Return the terminal of the whole run, which prints each note once."""
        return Terminal(self.options.verbose)

    @cached_property
    def setting(self) -> Setting:
        """Return the model, region, oracle and criteria, as a test generator takes them."""
        criteria_set = self.criteria_set
        return setting_for(
            criteria_set.model, self.region, self.oracle.oracle, criteria_set.criteria
        )

    @cached_property
    def description(self) -> dict[str, Any]:
        """Return the suite's record of the set-up."""
        description = self.setup.describe(self.prediction.answers)
        description["notes"] += self.notes
        add_origin(description, self.options, self.setup.data)
        description["checks"] |= self.other_checks
        return description | {"oracle": self.oracle.describe()} | self.other_records

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings that the suite stores with this run."""
        radius = self.options.radius
        resolved = {"budget": self.seconds, "radius_text": (radius and radius.text) or None}
        settings = self.fixed_settings | self.options.recorded() | resolved | self.other_settings
        return settings | package_versions()
