"""Deciding whether a column holds numbers or categories, and which category each spelling means.

Spellings that differ only in case, padding or Unicode form are one category. A `Profile` holds
what a first pass found in a column: its counts of each kind of cell, and of each spelling.
"""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from deepwitness.core.errors import InputError
from deepwitness.data.tables.cells import NUMBERS, TEXTS, CellKind, cell_kind, to_numbers
from deepwitness.data.tables.columns import MISSING
from deepwitness.data.tables.profiles import MAX_CATEGORIES, Profile
from deepwitness.data.tables.sheet import listed, quoted

MAX_INFERRED_CATEGORIES = 1000
"""A column with more values is taken for ids or free text, unless `--one-hot` names it."""

_NO_LABEL = ("na", "n/a", "nan", "<na>", "null")
_INVISIBLE = re.compile("[\0\ufeff\u200b]")


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]
    codes: dict[str, int]
    """This maps each spelling in the data to the index of its name."""
    notes: list[str]


def find_categories(profiles: Sequence[Profile]) -> Categories | None:
    """Return the categories of one column, or None if it holds numbers.

    There is a profile for each table that has the column, and the training table's comes first.
    """
    reference = profiles[0]
    numbers = sum(profile.count(NUMBERS) for profile in profiles)
    texts = sum(profile.count(TEXTS) for profile in profiles)
    if not reference.count(NUMBERS | TEXTS) and not reference.one_hot:
        remedy = (
            "Fill it in, or leave --label out" if reference.is_label else _ignore_remedy(reference)
        )
        raise InputError(f"{reference.location} has no values.\n{remedy}.")
    if numbers and (not reference.one_hot or (reference.is_label and not texts)):
        for profile in profiles:
            _refuse_mixture(profile, mostly_numbers=numbers >= texts)
        return None
    for profile in profiles:
        _refuse_missing_labels(profile)
        _refuse_broken_cells(profile)
    _refuse_amounts(reference)
    if not reference.is_label:
        _refuse_ids(reference)
    return _merge_spellings(profiles, numeric=not texts)


def looks_like_ids(profile: Profile) -> bool:
    """Return whether a column of text has too many different values to be taken for categories."""
    distinct, rows = len(profile.spellings), profile.kinds.total()
    rarely_repeat = distinct == rows >= 8 or distinct > max(rows // 2, 20)
    return not profile.one_hot and (rarely_repeat or distinct > MAX_INFERRED_CATEGORIES)


def _refuse_mixture(profile: Profile, mostly_numbers: bool) -> None:
    """Refuse the first cell that is no number among numbers, or the first number among text."""
    cell = profile.first(set(CellKind) - NUMBERS if mostly_numbers else NUMBERS)
    if cell is None:
        return
    if profile.is_label and cell_kind(cell.text) not in TEXTS | NUMBERS:
        remedy = "Give the row a label, or delete it."
    elif cell_kind(cell.text) is CellKind.GAP:
        remedy = "Fill in the value or delete the row: a test's inputs are all numbers."
    else:
        remedy = (
            f"Correct the cell or delete the row. {profile.one_hot_remedy} if it holds categories."
        )
    raise InputError(f"{cell}, in a column of {'numbers' if mostly_numbers else 'text'}.\n{remedy}")


def _refuse_missing_labels(profile: Profile) -> None:
    if not profile.is_label:
        return
    if cell := profile.first([CellKind.GAP]):
        raise InputError(f"{cell}, so the row has no label.\nGive the row a label, or delete it.")
    for text, line in profile.first_lines.items():
        if text.lower() in _NO_LABEL and not profile.one_hot:
            raise InputError(
                f"{profile.cell(line, text)}, which usually means that the row has no label.\n"
                f"Give the row a label, or delete it. {profile.one_hot_remedy} if that is a class."
            )


def _refuse_broken_cells(profile: Profile) -> None:
    if not profile.one_hot and (cell := profile.first([CellKind.BROKEN])):
        cause = "an unbalanced quotation mark" if '"' in cell.text else "a spreadsheet's error"
        raise InputError(
            f"{cell}, which has {cause}.\n"
            f"Correct the cell. {profile.one_hot_remedy} if it is right."
        )


def _refuse_amounts(profile: Profile) -> None:
    """Refuse text such as `12 kg` or a date, whose size would be lost in a category."""
    amounts = (CellKind.QUANTITY, CellKind.DATE)
    cell = profile.first(amounts)
    if cell and not profile.one_hot and profile.count(amounts) * 2 > profile.count(TEXTS):
        is_date = cell_kind(cell.text) is CellKind.DATE
        content = "dates or times" if is_date else "numbers with units or signs"
        raise InputError(
            f"{cell}: the column has {content}.\nWrite them as the plain numbers that the model "
            f"takes. {profile.one_hot_remedy} if they are categories, or --ignore to leave them "
            "out."
        )


def _refuse_ids(profile: Profile) -> None:
    distinct, rows = len(profile.spellings), profile.kinds.total()
    if distinct > MAX_CATEGORIES:
        raise InputError(
            f"{profile.location} has more than {MAX_CATEGORIES:,} different values, which is the "
            f"limit for categories.\n{_ignore_remedy(profile)}."
        )
    if looks_like_ids(profile):
        raise InputError(
            f"{profile.location} has {distinct:,} different values in {rows:,} rows, such as "
            f"{quoted(next(iter(profile.spellings)))}, so it looks like ids or free text.\n"
            f"{_ignore_remedy(profile)}. {profile.one_hot_remedy} if it holds categories."
        )


def _merge_spellings(profiles: Sequence[Profile], numeric: bool) -> Categories:
    """Name each category by its most common spelling, and sort the names."""
    reference = profiles[0]
    name_by_key: dict[str, str] = {}
    name_by_spelling: dict[str, str] = {}
    merged: dict[str, str] = {}
    for profile in profiles:
        for spelling, _ in profile.spellings.most_common():
            name = _cleaned(spelling, profile, numeric)
            key = name
            if not reference.one_hot:
                key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
            if key not in name_by_key and profile is not reference and not reference.is_label:
                raise InputError(
                    f"{profile.cell(profile.first_lines[spelling], spelling)}, a category that "
                    f"{reference.sheet.name} lacks.\nCorrect the cell or delete the row. "
                    f"The categories are: {listed(sorted(name_by_key.values()))}."
                )
            name_by_spelling[spelling] = name_by_key.setdefault(key, name)
            if name_by_key[key] != name:
                merged[name] = name_by_key[key]

    def order(name: str) -> tuple[int, float, str]:
        is_number = numeric and cell_kind(name) in NUMBERS
        return (0, to_numbers([name], ".")[0], name) if is_number else (1, 0, name)

    names = tuple(sorted(name_by_key.values(), key=order))
    code_by_name = {name: code for code, name in enumerate(names)}
    codes = {spelling: code_by_name[name] for spelling, name in name_by_spelling.items()}
    pairs = [f"{quoted(name)} as {quoted(usual)}" for name, usual in merged.items()]
    notes = [f"Column {reference.name!r} reads {listed(pairs)}."] if pairs else []
    return Categories(names, codes, notes)


def _cleaned(spelling: str, profile: Profile, numeric: bool) -> str:
    """Return a spelling without what cannot be seen, and a label without its final full stop."""
    other_notation = CellKind.COMMA if profile.decimal_mark == "." else CellKind.POINT
    if numeric and cell_kind(spelling) in NUMBERS - {other_notation}:
        # 2 and 2.0 are one category, and so are 0 and -0.
        return repr(float(to_numbers([spelling], profile.decimal_mark)[0]) + 0.0).removesuffix(".0")
    name = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", spelling)).split())
    if profile.is_label:
        name = name.removesuffix(".").rstrip() or name
    return name or MISSING


def _ignore_remedy(profile: Profile) -> str:
    return f"Leave it out with --ignore {shlex.quote(profile.name)}"
