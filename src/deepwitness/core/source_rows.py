"""From an input's place in a run to its row in the user's data."""

from collections.abc import Mapping
from typing import Any


def source_row(data: Mapping[str, Any], index: int) -> int:
    """Return the row that is reported for an input. `data` is a suite's record of its data.

    The two differ where `--first` has taken inputs from all of data that is sorted by label.
    """
    rows = data.get("source_rows") or ()
    return int(rows[index]) if index < len(rows) else index
