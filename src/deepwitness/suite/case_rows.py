"""Turning cases into the rows of a suite's tables. A worker can do that for the suite's writer."""

import json
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Self

from deepwitness.core.answers import Answer, answer_json
from deepwitness.core.arrays import NamedArrays
from deepwitness.suite.codec import encode_named
from deepwitness.suite.records import Case

_PLAIN_COLUMNS = "id", "seed", "parent", "region", "data_row", "generator", "oracle", "distance"
CASE_COLUMNS = *_PLAIN_COLUMNS, "verdict", "expected", "observed", "details", "encoding", "input"
_plain_columns = attrgetter(*_PLAIN_COLUMNS)


class CaseRows(NamedTuple):
    """What some cases add to each of three tables."""

    cases: list[tuple[Any, ...]]
    """Each has the `CASE_COLUMNS`."""
    contexts: list[tuple[int, str, bytes]]
    outputs: list[tuple[int, str, bytes]]

    @classmethod
    def of(
        cls,
        cases: Sequence[Case],
        inputs: Iterable[tuple[str, bytes]],
        context: NamedArrays | None = None,
        outputs: Sequence[NamedArrays] = (),
    ) -> Self:
        """`inputs` has the name of each input's encoding, and its bytes. Only a seed keeps its row
        of the `context`."""
        case_rows = [
            (
                *_plain_columns(case),
                str(case.verdict),
                as_json(case.expected),
                as_json(case.observed),
                as_json(case.details),
                *encoded,
            )
            for case, encoded in zip(cases, inputs, strict=True)
        ]
        context_rows = [
            (case.id, *encode_named({name: values[row] for name, values in context.items()}))
            for row, case in enumerate(cases)
            if context and case.seed == case.id
        ]
        with_outputs = zip(cases, outputs, strict=True) if outputs else ()
        output_rows = [(case.id, *encode_named(named)) for case, named in with_outputs if named]
        return cls(case_rows, context_rows, output_rows)

    def extend(self, other: Self) -> None:
        for rows, further_rows in zip(self, other, strict=True):
            rows.extend(further_rows)


def as_json(value: Answer | dict[str, Any]) -> str:
    """Return a value as JSON, without the encoder's cost for a label or for empty details."""
    if isinstance(value, int) or value == {}:
        return str(value)
    return json.dumps(value, default=answer_json)
