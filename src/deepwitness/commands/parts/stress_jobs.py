"""Checking and planning a run under natural conditions, for `stress` and `audit`."""

from collections.abc import Sequence

from deepwitness.conditions.choice import check_names
from deepwitness.core.errors import InputError
from deepwitness.data.group_columns import read_grouping
from deepwitness.data.groups import MOST_GROUPS, Grouping, combined
from deepwitness.options.commands import StressOptions
from deepwitness.options.values import parse_columns, parse_names
from deepwitness.preparation.setup import Setup

NONE = "none"


def named_conditions(options: StressOptions) -> Sequence[str] | None:
    """Return the names of `--conditions`, or None for `none`. It needs no model to refuse one."""
    names = parse_names(options.conditions)
    if NONE not in map(str.lower, names):
        return check_names(names)
    if len(names) > 1:
        raise InputError("--conditions names none together with others.\nPass one or the other.")
    if options.min_stressed is not None:
        raise InputError(
            "--min-stressed is about the conditions, but --conditions is none.\nLeave one out."
        )
    return None


def read_columns(options: StressOptions, setup: Setup) -> tuple[list[Grouping], list[str]]:
    """Return the groups of each column of `--by`, then those of all together, and notes."""
    known_names = [*parse_columns(options.label), *parse_columns(options.ignore)]
    found = (
        read_grouping(query, setup.data, options.data, options.labels, known_names)
        for query in parse_columns(options.by)
    )
    columns = list({grouping.column: grouping for grouping in found}.values())
    if len(columns) < 2:
        return columns, []
    together = combined(columns)
    if len(together.names) <= MOST_GROUPS:
        return [*columns, together], []
    note = f"The columns of --by have more than {MOST_GROUPS:,} combinations, which are left out."
    return columns, [note]
