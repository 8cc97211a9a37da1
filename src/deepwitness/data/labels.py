"""Turning labels, however they are stored, into the form that a task needs.

A *map* is a label with several axes: a mask, or the target of a regression. A *category* is a class
under the number that boxes or masks give it, and a *numbering* maps those to the model's outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from deepwitness.core.answers import object_array
from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.task_fitting import ReadLabels
from deepwitness.data.annotations.fitting import FindNumbering, fit_boxes, fit_masks
from deepwitness.data.annotations.in_memory import is_map, maps_in
from deepwitness.data.annotations.numbering import Numbering, find_numbering, require_name_for_each
from deepwitness.data.annotations.picture_labels import Categories, LabelledBoxes, PictureLabel
from deepwitness.data.label_names import (
    ASK_FOR_CLASSES,
    are_numbered_names,
    class_key,
    closest_names,
    composed,
    decomposed,
    is_number,
    natural_key,
    places,
)
from deepwitness.data.label_sets import sets_from_columns, sets_from_names
from deepwitness.data.pictures.placement import Placement
from deepwitness.data.rows import Rows
from deepwitness.data.tables.sheet import counted

Form: TypeAlias = Literal["boxes", "masks", "maps", "sets", "rows"]
_FORM_WORDS = {
    "boxes": "boxes",
    "masks": "masks",
    "maps": "maps of numbers",
    "sets": "sets of classes",
    "rows": "classes or numbers",
}
_ASK_FOR_SETS = "Give each input one class, or pass --task multilabel."
_ASK_FOR_INDICES = (
    "Number the classes from 0, list them with --classes, or for a regression pass --tolerance."
)


@dataclass(frozen=True)
class Labels:
    """Labels as the user gave them. What they mean depends on the model."""

    origin: str
    """This names the labels' source in messages."""
    values: Array
    """Numbers are float64, shape (inputs, columns). Text has shape (inputs, 1), and so have
    boxes and maps, each of which is a `PictureLabel`."""
    names: tuple[str, ...] = ()
    """These are all text labels, sorted, also those of rows that are not used."""
    numerals: tuple[str, ...] = ()
    """These are the names of class folders that are numbers, as they are written."""
    columns: tuple[str, ...] = ()
    """These name the columns of `values`, if those come from a table."""
    columns_are_guessed: bool = False
    """This is set if a label file has several columns of zeros and ones, and none was chosen."""
    are_joined: bool = False
    """This is set if each text is known to join the names of several labels."""
    categories: Categories = field(default_factory=Categories)
    numbering: Numbering | None = None
    """This is set once the model's answers have chosen among several numberings."""

    @classmethod
    def of(cls, labels: Rows, inputs: int, origin: str, names: Sequence[str] = ()) -> Self:
        """Check that each input has a label, and convert text that holds only numbers."""
        if is_map(labels.shape[1:]) and labels.dtype.kind in "fiub":
            return cls.of_pictures(maps_in(labels, origin), inputs, origin)
        rows = labels[:] if labels.shape else np.asarray(labels)[None]
        _require_count(len(rows), inputs, origin)
        rows = rows.reshape(inputs, -1)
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
            word = min(label for label in distinct if not is_number(label))
            raise InputError(
                f"{origin} has several labels for each input, and {word!r} is no number.\n"
                "Give one label, or a 0 or a 1 for each class."
            )
        return cls(origin, text, tuple(sorted(set(map(composed, distinct)))))

    @classmethod
    def of_pictures(
        cls,
        labels: Sequence[PictureLabel],
        inputs: int,
        origin: str,
        categories: Categories | None = None,
    ) -> Self:
        """Return the boxes or the map of each picture."""
        _require_count(len(labels), inputs, origin)
        values = object_array(labels)[:, None]
        return cls(origin, values, categories=categories or Categories(origin=origin))

    @property
    def is_spatial(self) -> bool:
        """Return whether the labels are boxes or maps, which have a place in the picture."""
        return bool(self.values.dtype == object)

    @property
    def form(self) -> Form:
        """Return what the labels look like. Zeros and ones are `sets` unless they are one-hot."""
        if self.are_joined:
            return "sets"
        if not self.is_spatial:
            has_columns = self.values.shape[1] > 1 and np.isin(self.values, (0, 1)).all()
            return "sets" if has_columns and (self.values.sum(1) != 1).any() else "rows"
        if isinstance(first := self.values[0, 0], LabelledBoxes):
            return "boxes"
        values = first.read()
        return "masks" if values.dtype.kind != "f" or (values == values.round()).all() else "maps"

    def first(self, count: int | None) -> Self:
        return replace(self, values=self.values[:count])

    def placed(self, placements: Sequence[Placement]) -> Self:
        """Return the labels of pictures that lie so, unless it is already known where they lie."""
        if not self.is_spatial or self.values[0, 0].placement is not None:
            return self
        pairs = zip(self.values[:, 0], placements, strict=True)
        labels = object_array(replace(label, placement=placement) for label, placement in pairs)
        return replace(self, values=labels[:, None])

    def objects(self, classes: int | None, known: Sequence[str]) -> ReadLabels:
        """Return a `Detections` for each picture."""
        if self.form != "boxes":
            remedy = "Give a COCO JSON file, or a folder of YOLO or Pascal VOC files, as --labels."
            raise self._form_error("a detector needs boxes", remedy)
        return fit_boxes(self.values[:, 0].tolist(), self._numbering(classes, known))

    def masks(self, classes: int | None, known: Sequence[str], ignore_index: int) -> ReadLabels:
        """Return a `Mask` for each picture, in which the `ignore_index` has become `IGNORED`."""
        remedy = "Give a folder of PNG masks as --labels, or class indices of shape (N, H, W)."
        if self.form not in ("masks", "maps"):
            raise self._form_error("a segmenter needs masks", remedy)
        if len(shape := self.values[0, 0].read().shape) > 2:
            raise InputError(
                f"the masks of {self.origin} have the shape {shape_text(shape)}, with several "
                f"values for each pixel.\n{remedy} For one-hot masks, take the argmax."
            )
        numbering = self._numbering(classes, known, ignore_index)
        return fit_masks(self.values[:, 0].tolist(), classes, ignore_index, numbering)

    def label_sets(self, classes: int, known: Sequence[str]) -> ReadLabels:
        """Return zeros and ones of shape (inputs, classes), as float64."""
        require_name_for_each(known, classes)
        remedy = "Give a 0 or a 1 for each class, or names that are joined as in cat;dog."
        if self.is_spatial:
            raise self._form_error("a multi-label model needs sets of classes", remedy)
        # A lone column of numbers holds indices, unless it is named after one of the classes.
        is_one_class = any(index is not None for index in places(list(self.columns), known))
        are_indices = self.values.shape[1] == 1 < classes and (
            are_numbered_names(known) or not is_one_class
        )
        if self.values.dtype.kind == "U" or are_indices:
            cells = [_label_text(label) for label in self.values[:, 0].tolist()]
            return sets_from_names(cells, self.names, classes, known, self.origin)
        self._require(np.isin(self.values, (0, 1)).all(1), "not zeros and ones", remedy)
        return sets_from_columns(self.values, self.columns, classes, known, self.origin)

    def identities(self) -> ReadLabels:
        """Return a number for each input, which those with the same label share."""
        remedy = "Give each input one name or number, which the inputs that match it share."
        if self.is_spatial:
            raise self._form_error("embeddings need one label for each input", remedy)
        if self.names:
            names = self._sorted_names(None)
            return ReadLabels(self.indices_in(names), names, [])
        if self.values.shape[1] > 1:
            return ReadLabels(self.class_indices(None)[0], list(self.columns), [])
        self._require(np.isfinite(self.values[:, 0]), "not finite", remedy)
        distinct, inverse = np.unique(self.values[:, 0], return_inverse=True)
        return ReadLabels(inverse, [_label_text(label) for label in distinct.tolist()], [])

    def targets(self, outputs: int) -> Array:
        """Return the labels as the targets of a regression, shape (inputs, outputs)."""
        if self.form in ("masks", "maps"):
            maps = [label.read().ravel() for label in self.values[:, 0]]
            if len({len(values) for values in maps}) == 1:
                return replace(self, values=np.array(maps, np.float64)).targets(outputs)
        if self.names or self.is_spatial or self.values.shape[1] != outputs:
            raise InputError(
                f"the labels of {self.origin} are not {counted(outputs, 'number')} for each "
                "input, as the model's outputs are.\nLeave out the labels, or --tolerance. If they "
                "are a segmenter's masks, pass --task segmentation."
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
        if self.is_spatial or self.are_joined:
            raise self._form_error("a classifier needs classes", "Give each input one class.")
        if self.values.shape[1] > 1:
            valid = np.isin(self.values, (0, 1)).all(1) & (self.values.sum(1) == 1)
            remedy = _ASK_FOR_SETS if self.form == "sets" else _ASK_FOR_INDICES
            self._require(valid, "neither a class index nor one-hot", remedy)
            return self.values.argmax(1), list(known), []
        distinct, inverse = np.unique(self.values[:, 0], return_inverse=True)
        matches = closest_names([str(label) for label in distinct.tolist()], known)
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
            self._require(valid, fault, ASK_FOR_CLASSES)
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
                f"{ASK_FOR_CLASSES} If a label joins several names, pass --task multilabel."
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
                keys = composed, decomposed, natural_key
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

    def _numbering(
        self, classes: int | None, known: Sequence[str], ignore_index: int | None = None
    ) -> FindNumbering:
        require_name_for_each(known, classes)
        if (chosen := self.numbering) is not None:
            return lambda used: chosen
        return partial(
            find_numbering, self.categories, classes=classes, known=known, ignore_index=ignore_index
        )

    def _form_error(self, need: str, remedy: str) -> InputError:
        return InputError(
            f"the labels of {self.origin} are {_FORM_WORDS[self.form]}, but {need}.\n"
            f"{remedy} Or pass another --task."
        )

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


def _require_count(labels: int, inputs: int, origin: str) -> None:
    if labels != inputs:
        raise InputError(
            f"there are {inputs:,} inputs, but {origin} has {labels:,} labels.\n"
            "Give one label for each input; the first axis counts the inputs."
        )


def _label_text(label: float | str) -> str:
    return label if isinstance(label, str) else f"{label:.17g}"
