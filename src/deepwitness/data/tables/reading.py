"""Reading a table: CSV, TSV and other delimited text, Parquet, or a pandas DataFrame."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.columns import Column, find
from deepwitness.data.estimator_inputs import EstimatorInputs
from deepwitness.data.rows import Rows, spool
from deepwitness.data.tables.categories import Categories, find_categories
from deepwitness.data.tables.cells import is_image_name
from deepwitness.data.tables.delimited import delimited_sheet
from deepwitness.data.tables.encoding import Encoder
from deepwitness.data.tables.estimator_columns import EstimatorColumns
from deepwitness.data.tables.frames import frame_sheet, parquet_sheet
from deepwitness.data.tables.roles import Roles, find_roles
from deepwitness.data.tables.sheet import Sheet, as_text, listed
from deepwitness.data.tables.survey import Profile, survey
from deepwitness.data.tables.text import head, is_text

_PARQUET = b"PAR1"


@dataclass(frozen=True)
class Table:
    name: str
    rows: Rows
    """float32, (inputs, features)."""
    columns: tuple[Column, ...]
    """Those that became features, with the training table's order and places if there is one."""
    labels: Array | None
    """float64 (inputs,) or (inputs, k) for numbers, else text (inputs,)."""
    label_names: tuple[str, ...]
    """For text labels, all that the data and the training table have, sorted."""
    low: Array
    high: Array
    """float64 (features,): extremes over both tables; 0 and 1 for categories."""
    whole: Array
    """bool (features,): numeric columns that hold only whole numbers, in both tables."""
    notes: list[str]
    training: "Table | None" = None
    """For an estimator: the training table, with the same features."""


def is_table(path: Path) -> bool:
    """Whether `read_table` is the reader for a file, if only to say what is wrong with it."""
    try:
        start = head(path) if path.is_file() else b""
    except (OSError, ValueError):
        return False
    if not start or is_image_name(path.name):
        return False
    return start.startswith(_PARQUET) or _is_workbook(path, start) or is_text(start)


def text_columns(
    path: Path, hint: str | None = None, verbatim: bool = False
) -> tuple[list[str], list[list[str]]]:
    """The names and the cells of a small table's columns. `hint` is the name of one of them.
    `verbatim` keeps the blanks and line ends within a cell."""
    sheet = _open(path, [hint] if hint else [], verbatim=verbatim)
    columns: dict[int, list[str]] = {place: [] for place in range(len(sheet.names))}
    for _, chunk in sheet.chunks(list(columns)):
        for place, column in columns.items():
            column += as_text(chunk[place])
    # An index that only counts the rows would pass for labels. One of file names is needed.
    for place in columns.keys() - sheet.places:
        if len(columns) > 1 and all(map(str.isdecimal, columns[place])):
            del columns[place]
    return [sheet.names[place] for place in columns], list(columns.values())


def read_table(
    source: object,
    *,
    label: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    train: object = None,
    estimator: EstimatorInputs | None = None,
) -> Table:
    """Read a file or a DataFrame, with a text column as one feature of 0 or 1 per category.

    Columns are given by name or by index. With `train`, the table that the model learnt from,
    they are that table's, and so are their order and their categories. For an `estimator` that
    takes the columns themselves, the cells are those that pandas reads, gaps included.
    """
    lead = data = _open(source, [*label, *ignore])
    if train is not None:
        lead = _open(train, [*label, *ignore], "the training DataFrame")
        if data.named and not lead.named and len(data.places) == len(lead.names):
            lead = replace(lead, names=[data.names[place] for place in data.places])
    roles = find_roles(lead, data, label, ignore, categorical)
    notes = [*lead.notes, *data.notes, *roles.notes]

    places = roles.features + roles.labels
    tables = [_survey(data, roles.in_data, roles, notes)]
    if lead is not data:
        tables.insert(0, _survey(lead, {place: place for place in places}, roles, notes))
    positions = estimator and estimator.positions([lead.names[at] for at in roles.features])
    categories = {}
    for place in roles.labels if positions else places:
        if found := find_categories([table[place] for table in tables if place in table]):
            categories[place] = found
            notes += found.notes
    text_labels = [place for place in roles.labels if place in categories]
    if text_labels and len(roles.labels) > 1:
        raise InputError(
            f"{lead.name}, column {lead.names[text_labels[0]]!r} holds text, but several labels "
            "must all be numbers.\nGive one --label for a classifier."
        )
    label_names = categories[text_labels[0]].names if text_labels else ()

    if estimator and positions:
        own = EstimatorColumns(tables, dict(zip(roles.features, positions, strict=True)), estimator)
        notes = list(dict.fromkeys(notes + own.notes))
        *training, read = (
            Table(
                name=next(iter(table.values())).sheet.name,
                rows=own.rows(index),
                columns=own.columns,
                labels=_labels(table, roles, categories),
                label_names=label_names,
                low=own.low,
                high=own.high,
                whole=own.whole,
                notes=notes,
            )
            for index, table in enumerate(tables)
        )
        return replace(read, training=training[0] if training else None)

    columns = tuple(
        Column(lead.names[place], place, categories[place].names if place in categories else ())
        for place in roles.features
    )
    encoder = Encoder(columns, roles.labels, categories)
    if lead is not data:
        encoder.measure(tables[0])
    rows = spool(encoder.encode(tables[-1]), (encoder.width,), np.dtype(np.float32))
    if encoded := [column.name for column in columns if column.categories]:
        notes.append(
            f"Each category is a feature in column{'s' * (len(encoded) > 1)} {listed(encoded)}, "
            f"which makes {encoder.width:,} features in all."
        )
    return Table(
        name=data.name,
        rows=rows,
        columns=columns,
        labels=encoder.labels(),
        label_names=label_names,
        low=encoder.low,
        high=encoder.high,
        whole=encoder.whole,
        notes=list(dict.fromkeys(notes)),
    )


def read_one_column(source: object, name: str, hints: Sequence[str]) -> Table:
    """Read the column that a user names. `hints` are the names of others, to find the header."""
    sheet = _open(source, [name, *hints])
    place = find(name, sheet.names, "--sensitive")
    profile = Profile(sheet, place, one_hot=False, is_label=False)
    notes = survey(sheet, {place: profile})
    found = find_categories([profile])
    column = Column(sheet.names[place], place, found.names if found else ())
    encoder = Encoder([column], (), {place: found} if found else {})
    rows = spool(encoder.encode({place: profile}), (encoder.width,), np.dtype(np.float32))
    return Table(
        sheet.name, rows, (column,), None, (), encoder.low, encoder.high, encoder.whole, notes
    )


def _labels(
    table: Mapping[int, Profile], roles: Roles, categories: Mapping[int, Categories]
) -> Array | None:
    """Read only the labels of a table."""
    encoder = Encoder((), roles.labels, categories)
    if profiles := {place: table[place] for place in roles.labels if place in table}:
        deque(encoder.encode(profiles), maxlen=0)
    return encoder.labels()


def _survey(
    sheet: Sheet, places: dict[int, int], roles: Roles, notes: list[str]
) -> dict[int, Profile]:
    """The profiles of a sheet's columns, keyed as `places` is by the leading table's places."""
    profiles = {
        key: Profile(sheet, place, key in roles.one_hot, key in roles.labels)
        for key, place in places.items()
    }
    notes += survey(sheet, {profile.place: profile for profile in profiles.values()})
    return profiles


def _open(
    source: object, hints: Collection[str], name: str = "the DataFrame", verbatim: bool = False
) -> Sheet:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return frame_sheet(source, name, verbatim)
    if not isinstance(source, Path):
        raise InputError(
            f"an object of type {type(source).__name__} is not a table.\n"
            "Give a CSV, TSV or Parquet file, or a pandas DataFrame."
        )
    start = head(source)
    if start.startswith(_PARQUET):
        return parquet_sheet(source, verbatim)
    if _is_workbook(source, start):
        raise InputError(
            f"{source} is a spreadsheet's workbook, which deepwitness does not read.\n"
            'Save the sheet as "CSV UTF-8".'
        )
    if not is_text(start):
        raise InputError(
            f"{source} is neither text nor Parquet.\nSave the table as CSV in UTF-8, or as Parquet."
        )
    return delimited_sheet(source, hints, verbatim)


def _is_workbook(path: Path, start: bytes) -> bool:
    named = path.suffix.lower() in (".xlsx", ".xlsm", ".ods")
    zipped = start.startswith(b"PK\x03\x04") and (named or b"[Content_Types].xml" in start)
    return zipped or start.startswith(b"\xd0\xcf\x11\xe0")
