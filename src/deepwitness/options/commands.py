"""The options that all sessions share, and those of the commands that search for failures.

The docstring of each command's class is its line in `deepwitness --help`. Each field is one option.
`pyproject.toml` may set those marked `project`, and a suite stores those marked `recorded`.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from deepwitness.options import kinds
from deepwitness.options.declaration import Option, Options, Section
from deepwitness.options.inputs import (
    ConstraintOptions,
    InputOptions,
    OptionalData,
    TrainingDataOptions,
)
from deepwitness.options.runtime import (
    AccuracyGate,
    FailureGate,
    GateOptions,
    MachineOptions,
    OutputOptions,
    ResumeOptions,
    SeedStorageOptions,
    StressGate,
)
from deepwitness.options.search import (
    DEFAULT_CRITERION,
    ConditionOptions,
    CoverageOptions,
    LimitOptions,
    NeuronOptions,
    PatchOptions,
    RegionOptions,
    TextOptions,
    UserObjectOptions,
)
from deepwitness.options.values import Columns, Names


@dataclass(frozen=True, kw_only=True)
class SetupOptions(
    ResumeOptions,
    MachineOptions,
    TextOptions,
    NeuronOptions,
    ConstraintOptions,
    TrainingDataOptions,
    InputOptions,
):
    """Everything that loading a model and its data depends on. No command offers all of it."""

    data: OptionalData = None


@dataclass(frozen=True, kw_only=True)
class SessionOptions(
    SeedStorageOptions,
    ResumeOptions,
    MachineOptions,
    LimitOptions,
    ConstraintOptions,
    TrainingDataOptions,
    RegionOptions,
):
    """The options of every command that works in the regions around seeds."""


@dataclass(frozen=True, kw_only=True)
class SearchOptions(GateOptions, CoverageOptions, SessionOptions, PatchOptions):
    """The options that `test`, `attack` and `audit` share."""

    @property
    def asks_for_coverage(self) -> bool:
        """Return whether a model without neurons must be refused, and not merely attacked."""
        return self.criterion != DEFAULT_CRITERION or self.fail_under is not None


@dataclass(frozen=True, kw_only=True)
class _OracleOptions(UserObjectOptions):
    section = Section.FAILURES
    oracle: Annotated[
        str, Option("NAME", "The rule by which a test fails.", project=True, recorded=True)
    ] = "robustness"
    validity: Annotated[
        str | None,
        Option(
            "NAME",
            "Also count the tests that resemble --train: lof, vae or deeproad.",
            project=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TestOptions(_OracleOptions, TextOptions, ConditionOptions, SearchOptions):
    """Generate tests that close coverage, and find inputs that fail."""

    __test__ = False  # Otherwise pytest would collect this class, because of its name.
    section = Section.SEARCH
    latent: Annotated[
        float | None,
        Option(
            "RADIUS", "Search around each seed's latent code, in place of --eps.", kinds.number()
        ),
    ] = None
    scene: Annotated[
        Any, Option("DATA", "Pictures of another scene, into which the seeds are translated.")
    ] = None
    generator: Annotated[
        str, Option("NAME", "The method that makes the tests.", project=True, recorded=True)
    ] = "auto"
    until: Annotated[
        Names | None,
        Option(
            "AIMS", "Stop at coverage=95, certified=80 or radius=2/255.", kinds.LIST, project=True
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _AttackChoice(TextOptions, SearchOptions):
    section = Section.SEARCH
    attack: Annotated[
        Names,
        Option(
            "NAMES",
            "The attacks, which run in turn. `deepwitness list` shows them all.",
            kinds.LIST,
            project=True,
        ),
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class _StressChoice(StressGate):
    section = Section.CONDITIONS
    conditions: Annotated[
        Names | None,
        Option(
            "NAMES",
            "The natural conditions, by name or group: fog,defocus, imagenet-c, camera, geometry, "
            "all or none.",
            kinds.LIST,
        ),
    ] = None
    by: Annotated[
        Columns | None,
        Option(
            "COLUMNS",
            "Give error rates by the groups of these columns. FILE:COLUMN names one elsewhere.",
            kinds.LIST,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class AuditOptions(_StressChoice, _AttackChoice):
    """Check the set-up, attack, prove, generate tests and stress, for one report."""


@dataclass(frozen=True, kw_only=True)
class StressOptions(
    _StressChoice,
    AccuracyGate,
    FailureGate,
    ResumeOptions,
    MachineOptions,
    LimitOptions,
    ConstraintOptions,
    TrainingDataOptions,
    InputOptions,
):
    """Measure the model under natural conditions, such as fog or noise, by severity and group."""


@dataclass(frozen=True, kw_only=True)
class AttackOptions(_AttackChoice):
    """Attack each input, and measure robust accuracy."""

    section = Section.SEARCH
    target: Annotated[
        str | int | None,
        Option("CLASS", "The wrong class to aim at: a name, an index, random or least-likely."),
    ] = None
    queries: Annotated[
        int | None,
        Option("N", "Run the model at most N times for each input.", kinds.integer(), project=True),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DemoOptions(OutputOptions, LimitOptions):
    """Test a small CNN on the Fashion-MNIST images that come with the package."""


@dataclass(frozen=True, kw_only=True)
class ListOptions(Options):
    """List the criteria, generators, attacks, oracles, filters and risks, with their parameters."""
