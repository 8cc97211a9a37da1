"""Deciding whether a suite refers to its seeds, and reading their data again when it does.

Such a suite holds only a digest of each seed that no test or covered requirement depends on. Its
*origin* lists the data sets that those seeds come from: where each was, and how it was read. A run
has one, and `combine` joins the lists.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.core.errors import InputError, first_line
from deepwitness.core.given_functions import names_function
from deepwitness.data.dataset import Dataset
from deepwitness.data.sources import load_data
from deepwitness.models.loader import sample_count
from deepwitness.models.source import Source
from deepwitness.options.commands import SessionOptions, SetupOptions
from deepwitness.options.mutation import MutateOptions
from deepwitness.preparation.data_reading import read_data
from deepwitness.preparation.task_inference import with_stated_task
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import Writer
from deepwitness.tasks import TASKS
from deepwitness.tasks.choice import label_form

MOST_STORED_VALUES = 2**26
"""A suite holds every seed whole up to this many values in all, or 64 MiB of 8-bit pictures."""
MOST_STORED_WITHOUT_PATH = 2**29
"""This limit applies to data that is a Python object, since the suite cannot find that again."""
REFERS_TO_SEEDS = (
    "The data is large, so the suite holds only the seeds that have a test or add coverage. "
    "Replaying the others, and proofs about them, needs the data; --store-seeds stores all."
)
_READING_OPTIONS = (
    *("first", "label", "ignore", "one_hot", "range", "size", "resize", "channels"),
    *("input", "tolerance", "task", "boxes"),
)
"""These options decide the inputs' values. A suite may set no others, since some load code."""

Record = dict[str, Any]
"""An entry of the origin, which describes one data set."""


def add_origin(
    description: dict[str, Any], options: SessionOptions | MutateOptions, data: Dataset
) -> None:
    """Add the origin and a note to a suite's record of the set-up, unless it holds its seeds."""
    most = MOST_STORED_VALUES if _path(options.data) else MOST_STORED_WITHOUT_PATH
    if options.store_seeds or data.is_text or len(data) * math.prod(data.shape) <= most:
        return
    given = {name: getattr(options, name) for name in _READING_OPTIONS}
    plain = {name: np.asarray(value).tolist() for name, value in given.items() if _is_plain(value)}
    record = {
        "data": _path(options.data),
        "labels": _path(options.labels),
        "train": data.train_location,
        "options": plain,
        "divisor": data.divisor,
        "range": data.range and [side.tolist() for side in data.range],
    }
    description["data"]["origin"] = [record]
    description["notes"].append(REFERS_TO_SEEDS)


def link_to_data(writer: Writer, description: dict[str, Any], data: Dataset) -> None:
    """Let a writer read the seeds again, and store them as digests if the suite has an origin."""
    writer.seed_source = lambda rows: data.rows(rows).numpy()
    if "origin" in description["data"]:
        # A replay sets the model up on the first seeds.
        writer.first_referred_row = sample_count(data.shape)


def supply_seeds(suite: Suite, source: Source, data: Any = None) -> str | None:
    """Give a suite the seeds that it refers to, from `data` and then from where they were.

    Return why some are still absent, if any are. Data that the user has given must have some.
    """
    origin: list[Record] = suite.data.get("origin") or []
    reasons = []
    if data is not None and (wanted := len(suite.absent)):
        name = data if _path(data) else "the data"
        problems = [_supply(suite, source, record, data) for record in origin]
        if len(suite.absent) == wanted:
            raise next(filter(None, problems), None) or InputError(
                f"none of the seeds that {suite.file} refers to is in {name}.\n"
                "Pass the unchanged data of the run as --data."
            )
        reasons.append(f"they are not in {name}")
    for record in origin:
        if (location := record["data"]) is None:
            reasons.append("the data was a Python object")
        elif not _is_readable(location):
            reasons.append(f"the data is no longer at {location}")
        elif error := _supply(suite, source, record, location):
            cause = first_line(error).rstrip(".")
            reasons.append(f"{location} cannot be read as it was then ({cause})")
    if not suite.absent:
        return None
    locations = " or ".join(dict.fromkeys(str(record["data"]) for record in origin))
    return reasons[0] if reasons else f"they are no longer in {locations or 'the data'}"


def _supply(suite: Suite, source: Source, record: Record, data: Any) -> InputError | None:
    """Look for the absent seeds in the data, and return the error that has ended that, if any."""
    try:
        for inputs in _readings(suite, source, record, data):
            suite.supply(inputs)
    except InputError as error:
        return error
    return None


def _readings(suite: Suite, source: Source, record: Record, data: Any) -> Iterator[Tensor]:
    """While seeds are absent, yield the inputs that the run took, and then all of the data's."""
    options = _recorded_options(suite, source, record, data)
    for first in dict.fromkeys([options.first, None]):
        if not suite.absent:
            return
        _, reading, found = read_data(replace(options, first=first), source, None)
        shape = tuple(suite.data["shape"])
        if found.files and not found.medium and found.shape != shape:
            # The run has read colour as grey, say, since the model took nothing else.
            target = replace(reading.target, channels=shape[-1])
            found = load_data(data, replace(reading, target=target))
        low, high = record["range"] or (-np.inf, np.inf)
        valid_range = np.array(low), np.array(high)
        yield replace(found, divisor=record["divisor"], range=valid_range).inputs()


def _recorded_options(suite: Suite, source: Source, record: Record, data: Any) -> SetupOptions:
    """Return the options with which the run read its data, except any that name code."""
    recorded = {
        name: value for name, value in record["options"].items() if name in _READING_OPTIONS
    }
    if not TASKS.is_built_in(str(recorded.get("task"))):
        recorded.pop("task", None)
    if names_function(recorded.get("boxes")):
        del recorded["boxes"]
    # The task decides how pictures are fitted, and the labels that settled it may be gone.
    if suite.built_in_task and label_form(task := suite.task_record["name"]) in ("boxes", "masks"):
        recorded["task"] = task
    paths = {name: record[name] for name in ("labels", "train") if _is_readable(record[name])}
    if record["labels"] and "labels" not in paths:
        recorded.pop("label", None)  # It names a column of that file.
    return with_stated_task(SetupOptions(model=source, data=data, **paths, **recorded), source)


def _is_readable(location: Any) -> bool:
    """Return whether a suite names a file or a folder that is open to us, and no device or pipe."""
    # Unlike pathlib's, these functions do not raise an error for another user's folder.
    return isinstance(location, str) and (os.path.isfile(location) or os.path.isdir(location))  # noqa: PTH112, PTH113


def _path(source: Any) -> str | None:
    return str(Path(source).resolve()) if isinstance(source, str | os.PathLike) else None


def _is_plain(value: Any) -> bool:
    """Return whether a value is a number or a text, or a list of them."""
    return value is not None and np.asarray(value).dtype.kind in "fiuU"
