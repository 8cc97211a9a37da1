"""What the functions of `deepwitness.code` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepwitness.core.results import Coverage, Result


@dataclass(frozen=True, kw_only=True)
class Finding:
    case: int
    call: str
    """Or the command."""
    kind: str
    """`exception`, `assertion`, `postcondition`, `relation`, `reference`, `exit`, `hang` or
    `crash`."""
    message: str
    line: int | None


@dataclass(frozen=True, kw_only=True)
class CodeResult(Result):
    criteria: dict[str, Coverage]
    """Their `layers` are functions, as `file.py:name`."""
    tests: int
    failures: int
    """The different ones: by kind, exception and line."""
    findings: list[Finding]
    stop_reason: str
    steps: int
    search_seconds: float
    passed: bool
    missed_gates: list[str]
    undecided_gates: list[str] = field(default_factory=list)
    """The gates that unfinished work leaves open, each with the reason."""
    notes: list[str]
    suite: Path
    report: Path
    test_file: Path | None
    """The generated tests, for pytest."""


@dataclass(frozen=True, kw_only=True)
class Mutant:
    file: str
    function: str
    line: int
    change: str
    state: str
    """`killed` by the user's tests, `survived`, or `equivalent`, which is proved."""
    test: str | None
    """A generated call that kills a survivor."""


@dataclass(frozen=True, kw_only=True)
class MutateResult(CodeResult):
    """Under the criterion `mutants`, covered means killed, and unreachable means equivalent."""

    killed: int
    survived: int
    equivalent: int
    mutants: list[Mutant]


@dataclass(frozen=True, kw_only=True)
class Requirement:
    text: str
    state: str
    """`covered`, `unreachable` or `open`."""
    ways: list[Any]
    """Up to 1,000 that meet it: paths, or lists of one or two assignments."""


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    requirements: list[Requirement]
    tests: list[Any]
    """Paths, as lists of nodes; or assignments, from each clause's text to its truth."""


@dataclass(frozen=True, kw_only=True)
class TranslateResult(Result):
    file: Path
    function: str
    inputs: int
    neurons: int
