"""Working out a figure about a suite's cases only once, since a report asks for it many times."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

AnySuite = TypeVar("AnySuite")
Figure = TypeVar("Figure")


def remembered(work_out: Callable[[AnySuite], Figure]) -> Callable[[AnySuite], Figure]:
    """Decorate a function of a suite. Each caller gets its own shallow copy of the result.

    The result is worked out again for a view of the suite, and once its `cases` are replaced.
    """
    known: WeakKeyDictionary[Any, tuple[object, Figure]] = WeakKeyDictionary()

    @wraps(work_out)
    def recall(suite: Any) -> Figure:
        if suite not in known or known[suite][0] is not suite.cases:
            known[suite] = suite.cases, work_out(suite)
        return copy.copy(known[suite][1])

    return recall
