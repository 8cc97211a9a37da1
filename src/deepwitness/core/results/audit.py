"""The result of `audit`. An input is *broken* if a stored test near it fails."""

from dataclasses import dataclass

from deepwitness.core.results.attack import ClassMetric
from deepwitness.core.results.coverage import RunResult
from deepwitness.core.results.stress import StressResult


@dataclass(frozen=True, kw_only=True)
class ClassTally:
    """The results for the inputs of one class."""

    label: str
    inputs: int
    correct: int
    robust: int
    withstood: int
    proved: int
    unattacked: int = 0
    unknown: int = 0
    becomes: str | None
    """The wrong label that most of them get, or were driven to."""


@dataclass(frozen=True, kw_only=True)
class Clause:
    """Whether and how an audit has addressed one clause of ETSI TR 104 066."""

    number: str
    title: str
    run: bool
    finding: str
    """What was found, or why the clause was not run."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of an audit."""

    name: str
    """`seeds`, `attack`, `proofs` or `search`."""
    seconds: float
    stop_reason: str


@dataclass(frozen=True, kw_only=True)
class AuditResult(RunResult):
    """The coverage, attacks and proofs of one audit. A field that `AttackResult` also has means the
    same here."""

    correct: int
    metrics: dict[str, float]
    attacked_metrics: dict[str, float]
    fully_attacked: bool
    class_metrics: list[ClassMetric]
    robust: int
    withstood: int
    interval: list[float]
    proved: int
    unattacked: int
    unknown: int = 0
    radius: float
    curve: list[list[float]]
    """Each entry holds a radius, how many inputs have no stored failure within it, and how many are
    proved robust within it."""
    failures: int
    distinct_failures: int
    misclassified_seeds: list[int]
    classes: list[ClassTally]
    """The classes, with the weakest first. Only a classifier has them."""
    untested: list[str]
    clauses: list[Clause]
    stages: list[Stage]
    search_seconds: float
    """The time that all stages took together."""
    certified_pixel_accuracy: float | None = None
    """For a segmenter, the share of the labelled pixels that are right and proved to stay so."""
    stress: StressResult | None = None
    """The results under natural conditions, which no other figure of the audit includes."""
