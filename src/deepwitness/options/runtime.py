"""The options that say where a command runs, where it writes, and when it passes.

A *gate* is a threshold that makes the command exit with an error if it is missed. `pyproject.toml`
may set the options marked `project`, and a suite stores those marked `recorded`.
"""

from dataclasses import dataclass
from typing import Annotated

from deepwitness.core.errors import InputError
from deepwitness.options import kinds
from deepwitness.options.declaration import Option, Options, Section
from deepwitness.options.values import PathLike


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    section = Section.MACHINES
    device: Annotated[
        str,
        Option(
            "NAME", "Where the model runs: auto, cpu, cuda or mps.", project=True, recorded=True
        ),
    ] = "cpu"


@dataclass(frozen=True, kw_only=True)
class MachineOptions(DeviceOptions):
    section = Section.MACHINES
    workers: Annotated[
        int | None,
        Option(
            "N", "Start N local Dask workers.", kinds.integer(least=1), project=True, recorded=True
        ),
    ] = None
    scheduler: Annotated[
        str | None, Option("ADDRESS", "Use the workers of this Dask scheduler.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers is not None and self.scheduler is not None:
            raise InputError(
                "--workers starts a cluster, and --scheduler names one.\nPass only one."
            )
        if not isinstance(self.scheduler, str | None) or self.scheduler == "":
            raise InputError(
                f"--scheduler takes an address such as tcp://HOST:PORT, not {self.scheduler!r}."
            )

    @property
    def uses_workers(self) -> bool:
        return self.workers is not None or self.scheduler is not None


@dataclass(frozen=True, kw_only=True)
class SeedStorageOptions(Options):
    section = Section.OUTPUT
    store_seeds: Annotated[
        bool,
        Option("", "Store every seed, even of large data.", kinds.SWITCH, project=True),
    ] = False


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    out: Annotated[
        PathLike | None,
        Option(
            "DIR",
            "The folder for the results. By default, a new one in deepwitness-runs.",
            common=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(OutputOptions):
    section = Section.OUTPUT
    resume: Annotated[bool, Option("", "Continue the run in --out.", kinds.SWITCH)] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the suite to continue.")


def _gate(metavar: str, help: str, kind: kinds.Kind = kinds.PERCENTAGE) -> Option:
    return Option(metavar, help, kind, project=True, recorded=True)


@dataclass(frozen=True, kw_only=True)
class CoverageGate(Options):
    section = Section.GATES
    fail_under: Annotated[
        float | None,
        _gate("PERCENT", "Fail if coverage, without the unreachable requirements, is below this."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FailureGate(Options):
    section = Section.GATES
    max_failures: Annotated[
        int | None, _gate("N", "Fail if more than N tests fail.", kinds.integer())
    ] = None


@dataclass(frozen=True, kw_only=True)
class AccuracyGate(Options):
    section = Section.GATES
    min_accuracy: Annotated[
        float | None, _gate("PERCENT", "Fail if the accuracy on the clean inputs is below this.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class StressGate(Options):
    section = Section.GATES
    min_stressed: Annotated[
        float | None,
        _gate("PERCENT", "Fail if the main metric's mean over all conditions is below this."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class GateOptions(AccuracyGate, FailureGate, CoverageGate):
    section = Section.GATES
    min_robust: Annotated[
        float | None, _gate("PERCENT", "Fail if the robust accuracy is below this.")
    ] = None
