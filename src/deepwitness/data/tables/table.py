"""Reading a table as rows of features and their labels.

The *reference* table decides the columns, their order and their categories. It is the training
table if there is one, and otherwise the data itself. A `Sheet` holds a table's raw cells, and a
`Profile` what a first pass found in one column. An *estimator* is a scikit-learn model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.rows import Rows
from deepwitness.data.tables.categories import Categories, find_categories
from deepwitness.data.tables.columns import Column, find_column
from deepwitness.data.tables.encoder import Encoder
from deepwitness.data.tables.estimator_columns import EstimatorColumns
from deepwitness.data.tables.estimator_inputs import EstimatorInputs
from deepwitness.data.tables.formats import open_sheet
from deepwitness.data.tables.profiles import Profile, Profiles, fill_profiles
from deepwitness.data.tables.roles import Roles, find_roles
from deepwitness.data.tables.sheet import Sheet, listed


@dataclass(frozen=True)
class Table:
    name: str
    rows: Rows
    """The features are float32, shape (inputs, features)."""
    columns: tuple[Column, ...]
    """These columns of the reference table became features."""
    labels: Array | None
    """Numbers are float64, shape (inputs,) or (inputs, labels). Text has shape (inputs,)."""
    label_names: tuple[str, ...]
    """These are the text labels of the data and of the training table, sorted."""
    low: Array
    high: Array
    """These are each feature's extremes over both tables. A category has 0 and 1."""
    whole: Array
    """This marks the numeric features that hold only whole numbers in both tables."""
    notes: list[str]
    training: "Table | None" = None
    """For an estimator, this is the training table with the same features."""
    label_columns: tuple[str, ...] = ()
    """These name the columns of the labels, if the table has a header."""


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

    Columns are given by name or by index. For an `estimator` that takes the columns themselves, the
    cells are those that pandas reads, with their missing values.
    """
    reference = data = open_sheet(source, [*label, *ignore])
    if train is not None:
        reference = open_sheet(train, [*label, *ignore], "the training DataFrame")
        names = [data.names[index] for index in data.data_columns]
        if data.has_names and not reference.has_names and len(names) == len(reference.names):
            reference = replace(reference, names=names)
    roles = find_roles(reference, data, label, ignore, categorical)
    notes = [*reference.notes, *data.notes, *roles.notes]
    used = roles.features + roles.labels
    tables = [_profile(data, roles.in_data, roles, notes)]
    if reference is not data:
        tables.insert(0, _profile(reference, {index: index for index in used}, roles, notes))
    positions = estimator and estimator.positions([reference.names[i] for i in roles.features])
    categories = {}
    for index in roles.labels if positions else used:
        if column := find_categories([table[index] for table in tables if index in table]):
            categories[index] = column
            notes += column.notes
    label_names = _label_names(reference, roles, categories)
    if estimator and positions:
        by_column = dict(zip(roles.features, positions, strict=True))
        features = EstimatorColumns(tables, by_column, estimator)
        table = _estimator_table(tables, features, roles, categories, label_names, notes)
    else:
        table = _encoded_table(tables, reference, roles, categories, label_names, notes)
    label_columns = tuple(reference.names[index] for index in roles.labels if reference.has_names)
    return replace(table, notes=list(dict.fromkeys(table.notes)), label_columns=label_columns)


def read_one_column(source: object, name: str, other_names: Sequence[str]) -> Table:
    """Read the column that `--sensitive` names. `other_names` help to find the header."""
    sheet = open_sheet(source, [name, *other_names])
    index = find_column(name, sheet.names, "--sensitive")
    profiles = {index: Profile(sheet, index, one_hot=False, is_label=False)}
    notes = fill_profiles(sheet, profiles)
    categories = find_categories([profiles[index]])
    column = Column(sheet.names[index], index, categories.names if categories else ())
    encoder = Encoder([column], (), {index: categories} if categories else {})
    rows, _ = encoder.encode(profiles)
    return Table(
        sheet.name, rows, (column,), None, (), encoder.low, encoder.high, encoder.whole, notes
    )


def _profile(sheet: Sheet, indices: Mapping[int, int], roles: Roles, notes: list[str]) -> Profiles:
    """Profile a sheet, and add to `notes`. `indices` maps the reference's columns to its own."""
    profiles = {
        key: Profile(sheet, index, one_hot=key in roles.one_hot, is_label=key in roles.labels)
        for key, index in indices.items()
    }
    notes += fill_profiles(sheet, {profile.index: profile for profile in profiles.values()})
    return profiles


def _label_names(
    reference: Sheet, roles: Roles, categories: Mapping[int, Categories]
) -> tuple[str, ...]:
    text_labels = [index for index in roles.labels if index in categories]
    if text_labels and len(roles.labels) > 1:
        raise InputError(
            f"{reference.name}, column {reference.names[text_labels[0]]!r} holds text, but several "
            "labels must all be numbers.\nGive one --label for a classifier."
        )
    return categories[text_labels[0]].names if text_labels else ()


def _encoded_table(
    tables: Sequence[Profiles],
    reference: Sheet,
    roles: Roles,
    categories: Mapping[int, Categories],
    label_names: tuple[str, ...],
    notes: list[str],
) -> Table:
    """Return the last of `tables`, which is the data, with its text encoded as one-hot features."""
    columns = tuple(
        Column(reference.names[i], i, categories[i].names if i in categories else ())
        for i in roles.features
    )
    encoder = Encoder(columns, roles.labels, categories)
    if len(tables) > 1:
        encoder.widen_extremes(tables[0])
    rows, labels = encoder.encode(tables[-1])
    if encoded := [column.name for column in columns if column.categories]:
        notes.append(
            f"Each category is a feature in {'columns' if len(encoded) > 1 else 'column'} "
            f"{listed(encoded)}, which makes {encoder.width:,} features in all."
        )
    name = next(iter(tables[-1].values())).sheet.name
    return Table(
        name, rows, columns, labels, label_names, encoder.low, encoder.high, encoder.whole, notes
    )


def _estimator_table(
    tables: Sequence[Profiles],
    features: EstimatorColumns,
    roles: Roles,
    categories: Mapping[int, Categories],
    label_names: tuple[str, ...],
    notes: list[str],
) -> Table:
    """Return the last of `tables`, with the one before it, if any, as its training table."""
    result: Table | None = None
    for number, profiles in enumerate(tables):
        labels = {index: profiles[index] for index in roles.labels if index in profiles}
        result = Table(
            name=next(iter(profiles.values())).sheet.name,
            rows=features.rows(number),
            columns=features.columns,
            labels=Encoder((), roles.labels, categories).encode(labels)[1] if labels else None,
            label_names=label_names,
            low=features.low,
            high=features.high,
            whole=features.whole,
            notes=list(dict.fromkeys(notes + features.notes)),
            training=result,
        )
    assert result is not None
    return result
