"""What the commands share before and after their work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from deepwitness.api import options
from deepwitness.api.folders import check_reports, holds_suite, refuse_overwriting
from deepwitness.api.options import Names, Number
from deepwitness.api.preparing import Arguments
from deepwitness.campaign.criteria_setup import Measures, prepare_criteria
from deepwitness.campaign.regions import ball_around
from deepwitness.campaign.setup import Setup
from deepwitness.core import heap
from deepwitness.core.budget import Budget
from deepwitness.core.criterion import Criterion
from deepwitness.core.errors import InputError, ServerError
from deepwitness.core.region import Ball
from deepwitness.core.registry import Choice
from deepwitness.core.results import (
    Interrupted,
)
from deepwitness.core.user_function import UserCodeError
from deepwitness.criteria import CRITERIA
from deepwitness.reports.digest import Stored
from deepwitness.reports.files import unused_name
from deepwitness.reports.formats import write_report
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import StoredCriterion

Outcome = TypeVar("Outcome", bound=Stored)


def measures_for(criterion: Names, setup: Setup, eps: Number | None) -> Measures:
    """For a job without a search, whose only regions are those around the training inputs."""

    def regions() -> Ball:
        if eps is None or setup.data.train is None:
            raise InputError(
                "lipschitz has a requirement for the region of each seed.\nUse `test`; or for "
                "`cover`, pass the seeds as --train and the regions' radius as --eps."
            )
        return ball_around(setup.data.train(), *options.radius(eps))[0]

    return prepare_criteria(choose_criteria(criterion), setup, regions)


def choose_criteria(criterion: Names) -> list[Choice[Criterion]]:
    return CRITERIA.choose_all(options.names(criterion) or [""])


def check_gate(fail_under: float | None, criteria: Sequence[StoredCriterion]) -> None:
    if fail_under is not None and all(stored.groups is None for stored in criteria):
        raise InputError(
            "--fail-under is a share, but a plain count has no total.\n"
            "Add a criterion that has one, such as nc."
        )


def limits_and_gates(given: Arguments, seconds: float | None) -> dict[str, Any]:
    """As a run's settings. Without any limit, the budget is so many `seconds`."""
    unlimited = given["budget"] is None and given["max_steps"] is None
    return {
        "budget": options.optional_number(seconds if unlimited else given["budget"], "--budget"),
        "max_steps": options.whole(given["max_steps"], "--max-steps"),
        "random_seed": options.whole(given["random_seed"], "--random-seed") or 0,
        "fail_under": options.optional_number(given.get("fail_under"), "--fail-under", most=100),
        "max_failures": options.whole(given.get("max_failures"), "--max-failures"),
        "min_robust": options.optional_number(given.get("min_robust"), "--min-robust", most=100),
        "min_accuracy": min_accuracy(given),
        **{key: given[key] for key in ("device", "workers")},
    }


def min_accuracy(given: Arguments) -> float | None:
    return options.optional_number(given.get("min_accuracy"), "--min-accuracy", most=100)


def check_accuracy_gate(given: Arguments, setup: Setup) -> None:
    if given.get("min_accuracy") is not None and setup.labels is None:
        raise InputError(
            f"--min-accuracy needs labels, and {setup.data.name} has none.\n"
            "Give them in the data, or with --labels or --label."
        )


def budget_for(given: Arguments, settings: dict[str, Any]) -> Budget:
    """Return a run's budget, which knows whether its time limit is only the default."""
    budget = Budget(settings["budget"], settings["max_steps"])
    budget.is_default = given["budget"] is None
    return budget


def check_out(given: Arguments) -> None:
    """For a command that has `--resume`."""
    if given["resume"] and given["out"] is None:
        raise InputError("--resume needs --out, the folder of the suite to continue.")
    if not given["resume"]:
        refuse_overwriting(given["out"], "Pass --resume to continue it, or choose another --out.")
    check_reports(given["out"])


def resumes(given: Arguments) -> bool:
    return bool(given["resume"]) and holds_suite(given["out"])


def with_earlier_training(given: Arguments) -> Arguments:
    """A resumed suite stands for the training data that it was given."""
    if not resumes(given) or given["train"] is not None:
        return given
    with Suite(given["out"]) as suite:
        return {**given, "train": given["out"] if suite.had_training_data else None}


def conclude(
    folder: Path,
    summarise: Callable[[Suite], Outcome],
    terminal: Terminal,
    with_setup: bool = False,
    further: Sequence[str] = (),
) -> Outcome:
    """Read the finished suite back, write its report, and pass a Ctrl-C on."""
    heap.trim()
    with Suite(folder) as suite:
        result = summarise(suite)
        write_report(suite)
        for name in further:
            write_report(suite, folder / name)
    if with_setup:
        terminal.setup({"model": suite.model, "data": suite.data, "notes": suite.notes})
    terminal.run(result, further)
    if result.stop_reason in ("interrupted", "unfinished"):
        raise Interrupted(result)
    return result


@contextmanager
def keeping_the_suite(folder: Path) -> Iterator[None]:
    """Around a search. If the user's code or server ends it, write the report, and save any input
    at fault."""
    try:
        yield
    except (UserCodeError, ServerError) as error:
        if not holds_suite(folder):
            raise
        kept = f"The suite is kept in {folder}, and --resume continues it."
        if isinstance(error, UserCodeError):
            np.save(file := unused_name(folder / "error-input.npy"), error.culprit)
            kept = f"That input is in {file}. The suite is kept, and --resume continues it."
        with Suite(folder) as suite:
            write_report(suite)
        raise InputError(f"{error}\n{kept}") from error


def versions() -> dict[str, str]:
    return {package: version(package) for package in ("deepwitness", "torch", "onnxruntime")}
