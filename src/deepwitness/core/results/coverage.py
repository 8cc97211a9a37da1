"""The results of `cover` and `combine`, and what the results of all runs on data share."""

from dataclasses import dataclass, field
from pathlib import Path

from deepwitness.core.results.base import Result
from deepwitness.core.results.measures import Statistic


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The number of requirements in each state, so that `total == covered + unreachable + open`.

    A criterion that only counts has None for `total` and `open`.
    """

    total: int | None
    covered: int
    unreachable: int
    open: int | None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The sample of the neurons, or of the seeds' regions, that a criterion was measured on."""

    size: int
    population: int
    low: float
    high: float
    """`low` and `high` are a 95 % interval for the covered share of all requirements, from 0 to
    1. For regions, they are that share if none of the others is covered, and if all are."""
    unit: str = "neurons"
    """What was sampled: `neurons` or `regions`."""


@dataclass(frozen=True, kw_only=True)
class Coverage(Tally):
    """One criterion's requirements, in total and for each layer."""

    layers: dict[str, Tally]
    sample: Estimate | None = None
    missing: list[str] = field(default_factory=list, compare=False)
    """The first few open requirements of each layer, in words."""


@dataclass(frozen=True, kw_only=True)
class RunResult(Result):
    criteria: dict[str, Coverage]
    inputs: int
    """The number of inputs that the user gave, less those that were `not_run`."""
    not_run: int = 0
    """How many further inputs `--budget` left no time to run. No other figure counts them."""
    correct: int | None
    """How many of them the model gets right. It is None without labels, and for a detector or a
    segmenter, whose answers can be partly right."""
    metrics: dict[str, float] | None = None
    """The task's metrics on the unchanged inputs as fractions, with the main one first. It is None
    without labels."""
    tests: int
    """The number of stored cases, including the seeds."""
    stop_reason: str
    """`complete`, `budget`, `max-steps`, `queries`, `until`, `exhausted`, `interrupted`, `error`
    or `unfinished`."""
    passed: bool
    """Whether every gate is met, so that none is missed and none undecided."""
    missed_gates: list[str]
    undecided_gates: list[str] = field(default_factory=list)
    """The gates that unfinished work leaves open, each with the reason."""
    notes: list[str]
    suite: Path
    """The folder that holds the suite."""
    report: Path


@dataclass(frozen=True, kw_only=True)
class CoverResult(RunResult):
    """The coverage of an existing test set."""

    measures: dict[str, Statistic] = field(default_factory=dict)
    """The numbers about the whole test set that were asked for, such as `nlc`."""


@dataclass(frozen=True, kw_only=True)
class CombineResult(RunResult):
    """The state of a suite that was made from several."""

    measures: dict[str, Statistic] = field(default_factory=dict)
    failures: int
    distinct_failures: int
