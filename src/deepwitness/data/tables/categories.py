"""Whether a column holds numbers or categories, and which category each spelling stands for."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from deepwitness.core.errors import InputError
from deepwitness.data.columns import MISSING
from deepwitness.data.tables.cells import NUMBERS, TEXTS, Kind, kind, to_numbers
from deepwitness.data.tables.sheet import listed, quoted
from deepwitness.data.tables.survey import CATEGORIES, Profile

_UNASKED_CATEGORIES = 1000
_NO_LABEL = ("na", "n/a", "nan", "<na>", "null")
_INVISIBLE = re.compile("[\0\ufeff\u200b]")


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]
    codes: dict[str, int]
    """For each spelling in the data, the index of its name."""
    notes: list[str]


def find_categories(profiles: Sequence[Profile]) -> Categories | None:
    """Of one column, or None if it holds numbers. The training table's profile comes first."""
    lead = profiles[0]
    numbers = sum(profile.count(NUMBERS) for profile in profiles)
    texts = sum(profile.count(TEXTS) for profile in profiles)
    if not lead.count(NUMBERS | TEXTS) and not lead.one_hot:
        raise InputError(
            f"{_column(lead)} has no values.\n"
            + ("Fill it in, or leave --label out." if lead.is_label else f"{_ignore(lead)}.")
        )
    if numbers and (not lead.one_hot or (lead.is_label and not texts)):
        _check_numbers(profiles, mostly=numbers >= texts)
        return None
    for profile in profiles:
        _check_text(profile)
    _check_meaning(lead)
    if not lead.is_label:
        _check_count(lead)
    return _collect(profiles, numeric=not texts)


def _check_numbers(profiles: Sequence[Profile], mostly: bool) -> None:
    for profile in profiles:
        if cell := profile.first(set(Kind) - NUMBERS if mostly else NUMBERS):
            among = "numbers" if mostly else "text"
            mend = (
                f"Correct the cell or delete the row. {_one_hot(profile)} if it holds categories."
            )
            if profile.is_label and kind(cell.text) not in TEXTS | NUMBERS:
                mend = "Give the row a label, or delete it."
            elif kind(cell.text) is Kind.GAP:
                mend = "Fill in the value or delete the row: a test's inputs are all numbers."
            raise InputError(f"{cell}, in a column of {among}.\n{mend}")


def _check_text(profile: Profile) -> None:
    if profile.is_label and (cell := profile.first([Kind.GAP])):
        raise InputError(f"{cell}, so the row has no label.\nGive the row a label, or delete it.")
    if profile.one_hot:
        return
    for text, line in profile.lines.items() if profile.is_label else ():
        if text.lower() in _NO_LABEL:
            raise InputError(
                f"{profile.cell(line, text)}, which usually means that the row has no label.\n"
                f"Give the row a label, or delete it. {_one_hot(profile)} if that is a class."
            )
    if cell := profile.first([Kind.FAULT]):
        cause = "an unbalanced quotation mark" if '"' in cell.text else "a spreadsheet's error"
        raise InputError(
            f"{cell}, which has {cause}.\nCorrect the cell. {_one_hot(profile)} if it is right."
        )


def _check_meaning(profile: Profile) -> None:
    """Refuse text that stands for amounts, which categories would lose."""
    amounts = (Kind.QUANTITY, Kind.DATE)
    cell = profile.first(amounts)
    if cell and not profile.one_hot and profile.count(amounts) * 2 > profile.count(TEXTS):
        what = "dates or times" if kind(cell.text) is Kind.DATE else "numbers with units or signs"
        raise InputError(
            f"{cell}: the column has {what}.\nWrite them as the plain numbers that the model "
            f"takes. {_one_hot(profile)} if they are categories, or --ignore to leave them out."
        )


def looks_like_ids(profile: Profile) -> bool:
    """Return whether a column of text has too many different values to be taken for categories."""
    distinct, rows = len(profile.spellings), profile.kinds.total()
    rare = distinct == rows >= 8 or distinct > max(rows // 2, 20)
    return not profile.one_hot and (rare or distinct > _UNASKED_CATEGORIES)


def _check_count(profile: Profile) -> None:
    distinct, rows = len(profile.spellings), profile.kinds.total()
    if distinct > CATEGORIES:
        raise InputError(
            f"{_column(profile)} has more than {CATEGORIES:,} different values, which is the limit "
            f"for categories.\n{_ignore(profile)}."
        )
    if looks_like_ids(profile):
        raise InputError(
            f"{_column(profile)} has {distinct:,} different values in {rows:,} rows, such as "
            f"{quoted(next(iter(profile.spellings)))}, so it looks like ids or free text.\n"
            f"{_ignore(profile)}. {_one_hot(profile)} if it holds categories."
        )


def _collect(profiles: Sequence[Profile], numeric: bool) -> Categories:
    lead, names, merged = profiles[0], dict[str, str](), dict[str, str]()
    meant = {}
    for profile in profiles:
        for spelling, _ in profile.spellings.most_common():
            name = _name(spelling, profile, numeric)
            key = name if lead.one_hot else _key(name)
            if key not in names and profile is not lead and not lead.is_label:
                raise InputError(
                    f"{profile.cell(profile.lines[spelling], spelling)}, a category that "
                    f"{lead.sheet.name} lacks.\nCorrect the cell or delete the row. "
                    f"The categories are: {listed(sorted(names.values()))}."
                )
            meant[spelling] = names.setdefault(key, name)
            if meant[spelling] != name:
                merged[name] = meant[spelling]

    def order(name: str) -> tuple[int, float, str]:
        is_number = numeric and kind(name) in NUMBERS
        return (0, to_numbers([name], ".")[0], name) if is_number else (1, 0, name)

    ordered = tuple(sorted(names.values(), key=order))
    codes = {name: code for code, name in enumerate(ordered)}
    pairs = [f"{quoted(name)} as {quoted(usual)}" for name, usual in merged.items()]
    notes = [f"Column {lead.sheet.names[lead.place]!r} reads {listed(pairs)}."] if pairs else []
    return Categories(ordered, {spelling: codes[name] for spelling, name in meant.items()}, notes)


def _name(spelling: str, profile: Profile, numeric: bool) -> str:
    other_notation = Kind.COMMA if profile.mark == "." else Kind.POINT
    if numeric and kind(spelling) in NUMBERS - {other_notation}:
        # 2 and 2.0 are one category, and so are 0 and -0.
        return repr(float(to_numbers([spelling], profile.mark)[0]) + 0.0).removesuffix(".0")
    name = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", spelling)).split())
    return (name.removesuffix(".").rstrip() or name if profile.is_label else name) or MISSING


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def _column(profile: Profile) -> str:
    return f"{profile.sheet.name}, column {profile.sheet.names[profile.place]!r}"


def _ignore(profile: Profile) -> str:
    return f"Leave it out with --ignore {shlex.quote(profile.sheet.names[profile.place])}"


def _one_hot(profile: Profile) -> str:
    return f"Pass --one-hot {shlex.quote(profile.sheet.names[profile.place])}"
