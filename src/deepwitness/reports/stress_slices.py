"""The error rates of groups of inputs, such as classes, with their confidence intervals.

The changed copies of one input are not independent, so each input is one trial, whose result is its
mean error. No quantity from 0 to 1 varies more than a yes or no with the same mean. So Wilson's
interval for that many trials errs on the wide side.
"""

from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.rates import apart, rate_of, wilson
from deepwitness.core.risk_results import Rate
from deepwitness.core.stress_results import Slice
from deepwitness.suite.reader import Suite
from deepwitness.suite.stress_record import GROUPS, StressRecord

FEWEST_FOR_WEAK = 10
"""A smaller group is never called weak, since its interval is too rough for that."""


def overall_slice(record: StressRecord) -> Slice:
    return _Rates(record).slice_of("all", np.arange(len(record.clean_errors)), groups=1)


def slices_by_column(suite: Suite, record: StressRecord) -> dict[str, list[Slice]]:
    """Return the groups of each grouping, with the weakest first."""
    members, rates, slices = suite.learned([GROUPS]), _Rates(record), {}
    for grouping in record.plan["groupings"]:
        column, names = grouping["column"], grouping["names"]
        rows, groups = members[grouping["key"]]
        by_group = np.split(rows[np.argsort(groups)], np.bincount(groups).cumsum()[:-1])
        metrics = (record.figures or {}).get("groups", {}).get(column, {})
        found = [
            rates.slice_of(name, in_group, len(names), metrics.get(str(index)))
            for index, (name, in_group) in enumerate(zip(names, by_group, strict=True))
        ]
        slices[column] = sorted(found, key=_weakness, reverse=True)
    return slices


def _weakness(group: Slice) -> tuple[bool, float, float]:
    """Rank by the interval's lower end, so that a tiny group does not lead by chance."""
    return group.weak, group.stressed.low if group.stressed else -1, group.clean.low


class _Rates:
    def __init__(self, record: StressRecord) -> None:
        self._record = record
        self._stressed = record.errors.mean(1) if len(record.rows) else np.zeros(0)
        self._positions = np.full(len(record.clean_errors), -1)
        """For each input, its index among those that were run under the conditions, or -1."""
        self._positions[record.rows] = np.arange(len(record.rows))

    def slice_of(self, name: str, rows: Array, groups: int, metrics: Any = None) -> Slice:
        """Return the rates of these rows, which are one of this many `groups`."""
        record, run = self._record, self._positions[rows]
        run = run[run >= 0]
        by_condition = record.errors[run].mean(0).tolist() if len(run) else []
        clean_metric, stressed_metric = metrics or (None, None)
        return Slice(
            group=name,
            inputs=len(rows),
            clean=rate_of("clean", record.clean_errors[rows]),
            stressed=rate_of("stressed", self._stressed[run]) if len(run) else None,
            conditions=dict(zip(record.conditions, by_condition, strict=False)),
            weak=_is_worse(self._stressed, run, groups),
            weak_when_clean=_is_worse(record.clean_errors, rows, groups),
            clean_metric=clean_metric,
            stressed_metric=stressed_metric,
        )


def _is_worse(errors: Array, members: Array, groups: int) -> bool:
    """Return whether the members do worse than the rest, at 95 % for all `groups` together."""
    others = len(errors) - len(members)
    if min(len(members), others) < FEWEST_FOR_WEAK:
        return False
    own = rate_of("group", errors[members], together=groups)
    share = min(max(float(errors.sum() - errors[members].sum()) / others, 0.0), 1.0)
    low, high = wilson(share, others, together=groups)
    rest = Rate(name="rest", value=share, low=low, high=high, count=others)
    return own.value > rest.value and apart(own, rest)[1] > 0
