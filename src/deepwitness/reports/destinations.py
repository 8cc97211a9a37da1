"""Choosing the folder for a run's suite and reports, without overwriting anything."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.options.runtime import ResumeOptions
from deepwitness.options.values import PathLike
from deepwitness.reports.documents import report_file
from deepwitness.reports.files import REPORT, check_replaceable
from deepwitness.suite.database import FILE_NAME
from deepwitness.suite.folders import holds_suite

RUNS = Path("deepwitness-runs")


def check_out(options: ResumeOptions) -> None:
    """Refuse an `--out` in which a command that has `--resume` would overwrite something."""
    if not options.resume:
        refuse_overwriting(options.out, "Pass --resume to continue it, or choose another --out.")
    check_reports(options.out)


def refuse_overwriting(out: PathLike | None, remedy: str = "Choose another --out.") -> None:
    """Refuse a folder for a new suite, if it holds a suite or something in its report's place."""
    if holds_suite(out):
        raise InputError(f"{out} holds a suite already.\n{remedy}")
    check_reports(out)


def check_reports(out: PathLike | None, further: Sequence[str] = ()) -> None:
    """Refuse a folder in which the HTML report, or a `further` one, would replace a user's file."""
    if out is None:
        return
    folder = Path(out)
    for file in (report_file(folder / FILE_NAME), *(folder / name for name in further)):
        check_replaceable(file, REPORT, "Move it, or choose another folder for the run.")


def out_folder(out: PathLike | None) -> Path:
    """Return the user's folder, or else make a new one that is named after the time."""
    if out is not None:
        return Path(out)
    stamp = datetime.now().astimezone().strftime("%Y-%m-%d-%H%M%S")
    folder, attempt = RUNS / stamp, 1
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:  # Another run began in the same second.
            attempt += 1
            folder = RUNS / f"{stamp}-{attempt}"
        except OSError as error:
            raise InputError(f"{folder} cannot be made: {error.strerror}.\nPass --out.") from None
        else:
            return folder
