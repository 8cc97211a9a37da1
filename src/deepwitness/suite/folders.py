"""Checking whether a folder holds a suite, and whether a run continues it."""

from pathlib import Path

from deepwitness.options.runtime import ResumeOptions
from deepwitness.options.values import PathLike
from deepwitness.suite.database import FILE_NAME


def holds_suite(folder: PathLike | None) -> bool:
    return folder is not None and Path(folder, FILE_NAME).exists()


def resumed_folder(options: ResumeOptions) -> Path | None:
    """Return the folder of the suite that `--resume` continues, or None if the run starts anew."""
    if options.out is None or not options.resume or not holds_suite(options.out):
        return None
    return Path(options.out)
