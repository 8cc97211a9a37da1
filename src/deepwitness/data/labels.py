"""Turning labels, however they are stored, into class indices or regression targets."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.tables.columns import plain
from deepwitness.data.tables.sheet import counted


@dataclass(frozen=True)
class Labels:
    """Labels as the user gave them. What they mean depends on the model."""

    origin: str
    """This names the labels' source in messages."""
    values: Array
    """Numbers are float64, shape (inputs, columns). Text has shape (inputs, 1)."""
    names: tuple[str, ...] = ()
    """These are all text labels, sorted, also those of rows that are not used."""
    numerals: tuple[str, ...] = ()
    """These are the names of class folders that are numbers, as they are written."""

    @classmethod
    def of(cls, labels: Array, inputs: int, origin: str, names: Sequence[str] = ()) -> Self:
        """Check that each input has a label, and convert text that holds only numbers."""
        labels = np.atleast_1d(labels)
        if len(labels) != inputs:
            raise InputError(
                f"there are {inputs:,} inputs, but {origin} has {len(labels):,} labels.\n"
                "Give one label for each input; the first axis counts the inputs."
            )
        rows = labels.reshape(inputs, -1)
        if rows.dtype.kind in "fiub":
            return cls(origin, rows.astype(np.float64))
        if rows.dtype.kind not in "USO" or not rows.size:
            raise InputError(f"the labels of {origin} are neither numbers nor text.")
        if rows.dtype.kind == "S":
            rows = np.strings.decode(rows, errors="replace")
        text = np.strings.strip(rows.astype(str))
        distinct = {*names, *np.unique(text).tolist()}
        if all(map(is_number, distinct)):
            return cls(origin, text.astype(np.float64), numerals=tuple(names))
        if rows.shape[1] > 1:
            raise InputError(f"{origin} has several labels for each input.\nGive one.")
        return cls(origin, text, tuple(sorted(set(map(_composed, distinct)))))

    def first(self, count: int | None) -> Self:
        return replace(self, values=self.values[:count])

    def targets(self, outputs: int) -> Array:
        """Return the labels as the targets of a regression, shape (inputs, outputs)."""
        if self.names or self.values.shape[1] != outputs:
            raise InputError(
                f"the labels of {self.origin} are not {counted(outputs, 'number')} for each "
                "input, as the model's outputs are.\nLeave out the labels, or --tolerance."
            )
        self._require(np.isfinite(self.values).all(1), "not finite", "Mend or remove it.")
        return self.values

    def class_indices(
        self, classes: int | None, known: Sequence[str] = (), binding: bool = False
    ) -> tuple[Array, list[str], list[str]]:
        """Return each input's class index, the names of the classes, and notes.

        `classes` is the model's number of classes, if that is known. `known` are class names in the
        order of its outputs: the model's own, or the user's if `binding` is set.
        """
        if self.values.shape[1] > 1:
            valid = np.isin(self.values, (0, 1)).all(1) & (self.values.sum(1) == 1)
            self._require(valid, "neither a class index nor one-hot", _ASK_FOR_INDICES)
            return self.values.argmax(1), list(known), []
        distinct, inverse = np.unique(self.values[:, 0], return_inverse=True)
        matches = _matches([str(label) for label in distinct.tolist()], known)
        if all(len(match) == 1 for match in matches):
            return np.array([match[0] for match in matches])[inverse], list(known), []
        numbered = all(map(is_number, known))
        model_fixes_order = not are_numbered_names(known) and (bool(self.names) or numbered)
        if model_fixes_order or (binding and self.names):
            valid = np.array([len(match) == 1 for match in matches])[inverse]
            if candidates := matches[inverse[valid.argmin()]]:
                meanings = " or ".join(f"class {index} ({known[index]})" for index in candidates)
                fault = f"ambiguous: it could mean {meanings}"
            else:
                listed = ", ".join(known[:8]) + (", ..." if len(known) > 8 else "")
                fault = f"not among the model's classes ({listed})"
            self._require(valid, fault, _ASK_FOR_CLASSES)
        if not self.names:
            indices = self.values[:, 0]
            valid = (indices >= 0) & (indices < 2**31) & (indices == indices.round())
            self._require(valid, "neither a class index nor one-hot", _ASK_FOR_INDICES)
            return indices.astype(np.int64), list(known), []
        return self._alphabetical_indices(classes)

    def _alphabetical_indices(self, classes: int | None) -> tuple[Array, list[str], list[str]]:
        names = self._sorted_names(classes)
        if classes not in (None, len(names)):
            raise InputError(
                f"{self.origin} has {len(names)} different labels, which are not numbers, but the "
                f"model has {classes} classes, so their order among its outputs is not known.\n"
                f"{_ASK_FOR_CLASSES}"
            )
        order = ", ".join(f"{name} is {index}" for index, name in enumerate(names[:4]))
        if len(names) > 4:
            order += ", ..."
        note = f"Labels are numbered in sorted order: {order}; --classes gives another order."
        return self.indices_in(names), names, [note]

    def usual_orders(self, classes: int | None) -> list[list[str]]:
        """Return the different orders in which a model may have these labels, the default first.

        `classes` is the model's number of classes, if that is known.
        """
        orders: list[list[str]] = []
        if self.names:
            names = self._sorted_names(classes)
            if classes in (None, len(names)):
                keys = _composed, _decomposed, _natural
                orders = [names, *(sorted(names, key=key) for key in keys)]
        elif self.numerals:
            indices = [str(index) for index in range(classes or len(self.numerals))]
            if set(self.numerals) <= set(indices):
                orders = [indices, sorted(indices)]
        return [list(order) for order in dict.fromkeys(map(tuple, orders))]

    def indices_in(self, names: Sequence[str]) -> Array:
        """Return the index of each input's label among `names`, which must list every label."""
        distinct, inverse = np.unique(self.values[:, 0], return_inverse=True)
        indices: Array = np.array(places([str(label) for label in distinct.tolist()], names))
        return indices.take(inverse)

    def _sorted_names(self, classes: int | None) -> list[str]:
        """Return one spelling of each label, in alphabetical order whatever their case."""
        names = list(self.names)
        if len(names) != classes:  # Unless the model has a class for each of `a` and `A`.
            names = list({class_key(name): name for name in reversed(names)}.values())
        return sorted(names, key=lambda name: (name.casefold(), name))

    def _require(self, valid: Any, fault: str, remedy: str) -> None:
        """Refuse the first row that is not `valid`."""
        if not valid.all():
            row = int(valid.argmin())
            shown = [
                f"{value:g}" if isinstance(value, float) else repr(value)
                for value in self.values[row, :12].tolist()
            ]
            raise InputError(
                f"the label in row {row} of {self.origin} is {' '.join(shown)}, which is {fault}.\n"
                f"{remedy}"
            )


_WORDNET_ID = re.compile(r"(n\d{8})[,:\s]\s*(.+)")
_ASK_FOR_CLASSES = (
    "List all classes with --classes, in the order of the model's outputs: as a,b,c, or in a file "
    "with one class a line."
)
_ASK_FOR_INDICES = (
    "Number the classes from 0, list them with --classes, or for a regression pass --tolerance."
)


def is_number(text: str) -> bool:
    return "_" not in text and _parse_number(text) is not None


def class_key(name: str) -> str:
    """Return what two spellings of one label have in common, such as `>50K.` and ` >50k`."""
    text = plain(unicodedata.normalize("NFKC", name)).removesuffix(".")
    number = _parse_number({"true": "1", "false": "0"}.get(text, text))
    return text if number is None else repr(number)


def _parse_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def places(labels: list[str], names: Sequence[str]) -> list[int | None]:
    """Return each label's index among the names, or None if it matches none or several."""
    return [match[0] if len(match) == 1 else None for match in _matches(labels, names)]


def _matches(labels: list[str], names: Sequence[str]) -> list[list[int]]:
    """Return for each label the indices of the names that it matches most closely.

    A name may start with a WordNet id and list synonyms, as in `n01440764 tench, Tinca tinca`. A
    match in the same case is closer than one in another, since ImageNet has both `Cardigan`, a dog,
    and `cardigan`. After that, a first name is closer than a later synonym.
    """
    whole, first, later = zip(*map(_aliases, names), strict=True) if names else ((), (), ())
    levels = [
        (key, _index_by_key(key, aliases))
        for key, aliases in (
            (_composed, whole),
            (_composed, first),
            (_composed, later),
            (class_key, first),
            (class_key, later),
        )
    ]
    return [
        next((sorted(index[key(label)]) for key, index in levels if key(label) in index), [])
        for label in labels
    ]


def _aliases(name: str) -> tuple[list[str], list[str], list[str]]:
    """Return three lists of a name's spellings, from the closest match to the loosest.

    They are the whole name with and without its id, those and the first synonym, and the other
    synonyms.
    """
    with_id = _WORDNET_ID.fullmatch(name)
    whole = [name, *with_id.groups()] if with_id else [name]
    first, *later = whole[-1].split(", ")
    return whole, [*whole, first], later


def _index_by_key(key: Callable[[str], str], aliases: Iterable[list[str]]) -> dict[str, set[int]]:
    by_key: dict[str, set[int]] = {}
    for index, spellings in enumerate(aliases):
        for spelling in spellings:
            by_key.setdefault(key(spelling), set()).add(index)
    return by_key


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _decomposed(name: str) -> str:
    """Return the name as macOS stores it, with each accent after its letter."""
    return unicodedata.normalize("NFD", name)


def _natural(name: str) -> list[str | int]:
    """Return a key that sorts `class2` before `class10`."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]


def are_numbered_names(names: Sequence[str]) -> bool:
    """Return whether the names only number the outputs, as `0` or `LABEL_0` do."""
    return all(
        class_key(re.sub(r"^LABEL_", "", name)) == class_key(str(index))
        for index, name in enumerate(names)
    )
