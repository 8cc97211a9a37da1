"""Finding which of a model's outputs belongs to each category of the labels.

A *category* is a class under the number that the labels give it. A *numbering* maps categories to
outputs. Names decide where both sides have them. Otherwise the counts may allow several
numberings, among which the model's answers have to choose.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from deepwitness.core.errors import InputError
from deepwitness.data.annotations.picture_labels import Categories
from deepwitness.data.annotations.public_classes import (
    BACKGROUND,
    COCO,
    COCO_BY_ID,
    COCO_IDS,
    ORDERS,
    object_key,
)
from deepwitness.data.label_names import ASK_FOR_CLASSES, are_numbered_names, places
from deepwitness.data.tables.sheet import listed

FEWEST_TO_SHIFT = 5
"""With fewer categories, a model that always gives one class could seem to follow a shift."""


class Numbering(NamedTuple):
    outputs: dict[int, int]
    """The output of each category."""
    class_names: list[str]
    """The names of all outputs, or none."""
    meaning: str = ""
    """What the outputs are taken to be, unless that goes without saying."""

    @property
    def notes(self) -> list[str]:
        note = f"The model's classes are taken to be {self.meaning}; --classes names them."
        return [note] if self.meaning else []


class UnclearNumberingError(InputError):
    """Several numberings fit. With `has_default`, the first holds unless another is better."""

    def __init__(self, origin: str, numberings: list[Numbering], has_default: bool) -> None:
        self.numberings, self.has_default = numberings, has_default
        meanings = "; or ".join(numbering.meaning for numbering in numberings[:3])
        super().__init__(
            f"it is not clear which of the model's classes the categories of {origin} are, and "
            f"its answers do not show it. Its classes could be {meanings}.\n{ASK_FOR_CLASSES} If "
            "the model finds nothing, check --range, --mean, --std and --channels."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling would call `__init__` with the message alone, so it becomes an `InputError`.
        return InputError, self.args


def find_numbering(
    categories: Categories,
    used: Collection[int],
    classes: int | None,
    known: Sequence[str],
    ignore_index: int | None = None,
) -> Numbering:
    """Return the output of each `used` category, for a model with these `known` class names.

    `classes` is its number of classes, if that is known. Only masks have an `ignore_index`.
    """
    if classes is None and ignore_index is None and known and not are_numbered_names(known):
        return _for_listed_boxes(categories, used, known)
    classes = classes or len(known) or None
    known = [] if are_numbered_names(known) else known
    if categories.names and (unlisted := set(used) - set(categories.names)):
        raise InputError(
            f"the labels use the class {min(unlisted)}, which is not among the "
            f"{len(categories.names)} that {categories.origin} lists.\nAdd it there, or correct "
            "the labels. If it marks unlabelled pixels in a mask, pass it as --ignore-index."
        )
    if categories.names and known:
        return _by_name(categories, used, known)
    if categories.names:
        options, has_default = _for_nameless_model(categories, used, classes)
    else:
        options, has_default = _for_numbers(categories, used, classes, known, ignore_index), True
    return _only_one(options, used, categories.origin, has_default)


def _only_one(
    options: list[Numbering], used: Collection[int], origin: str, has_default: bool
) -> Numbering:
    """Return the first numbering, unless another one differs from it on a `used` category."""
    distinct: dict[tuple[int, ...], Numbering] = {}
    for option in options:
        distinct.setdefault(tuple(option.outputs[category] for category in used), option)
    if len(distinct) > 1:
        raise UnclearNumberingError(origin, list(distinct.values()), has_default)
    return options[0]


def _for_listed_boxes(
    categories: Categories, used: Collection[int], known: Sequence[str]
) -> Numbering:
    """Return the numbering for a model that gives labels, which need not be indices of the names.

    Nothing in such a model's shapes shows that its labels start at 1, or are COCO's ids.
    """
    try:
        options = [find_numbering(categories, used, len(known), known)]
    except UnclearNumberingError as unclear:
        options = unclear.numberings
    outputs, keys = options[0].outputs, list(map(object_key, known))
    if BACKGROUND not in keys:
        shifted = {category: output + 1 for category, output in outputs.items()}
        meaning = "the background and then the named classes"
        options.append(Numbering(shifted, [BACKGROUND, *known], meaning))
    if keys == list(map(object_key, COCO)):
        ids = {category: COCO_IDS[output] for category, output in outputs.items()}
        options.append(Numbering(ids, COCO_BY_ID, "COCO's ids"))
    return _only_one(options, used, categories.origin, has_default=True)


def require_name_for_each(known: Sequence[str], classes: int | None) -> None:
    """Refuse a list of class names that is longer or shorter than the model's."""
    if known and classes not in (None, len(known)):
        raise InputError(
            f"--classes lists {len(known)} names, but the model has {classes} classes.\n"
            "List them all, in the order of the model's outputs."
        )


def outputs_by_name(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return each name's index among the `known` ones, or None if it matches none or several."""
    by_key: dict[str, int | None] = {}
    for index, key in enumerate(map(object_key, known)):
        by_key[key] = None if key in by_key else index
    return [
        by_key.get(object_key(name)) if index is None else index
        for name, index in zip(names, places(list(names), known), strict=True)
    ]


def _matched(categories: Categories, known: Sequence[str]) -> dict[int, int]:
    found = outputs_by_name(list(categories.names.values()), known)
    pairs = zip(categories.names, found, strict=True)
    return {category: output for category, output in pairs if output is not None}


def _by_name(categories: Categories, used: Collection[int], known: Sequence[str]) -> Numbering:
    outputs = _matched(categories, known)
    if unmatched := [repr(categories.names[number]) for number in used if number not in outputs]:
        raise InputError(
            f"{categories.origin} has classes that are not among the model's, or fit several of "
            f"them: {listed(unmatched)}. The model has {listed(known)}.\nRemove those labels, or "
            "list the model's classes with --classes, spelled as in the labels."
        )
    return Numbering(outputs, list(known))


def _for_nameless_model(
    categories: Categories, used: Collection[int], classes: int | None
) -> tuple[list[Numbering], bool]:
    """Return the numberings that the counts allow, and whether the first is the default."""
    numbers, origin = sorted(categories.names), categories.origin
    options = []

    def add(outputs: Sequence[int], meaning: str) -> None:
        by_output = dict(zip(outputs, map(categories.names.get, numbers), strict=True))
        count = classes or outputs[-1] + 1
        names = [by_output.get(output) or str(output) for output in range(count)]
        options.append(Numbering(dict(zip(numbers, outputs, strict=True)), names, meaning))

    if categories.numbers != "arbitrary" or len(numbers) == 1:
        has_gaps = categories.numbers == "outputs" and numbers[-1] >= len(numbers)
        fits = classes is None or classes == numbers[-1] + 1 or (has_gaps and classes > numbers[-1])
        if fits and 0 <= numbers[0] <= numbers[-1] < 2**16:
            add(numbers, f"those of {origin}, under its own numbers")
        has_default = bool(options) and categories.numbers in ("outputs", "positions")
        if classes in (None, len(numbers), len(numbers) + 1):
            add(range(len(numbers)), f"those of {origin}, in its order and numbered from 0")
        if classes in (None, len(numbers) + 1):
            add(range(1, len(numbers) + 1), f"the background and then those of {origin}")
    else:
        has_default = False
    for meaning, order in ORDERS.items():
        outputs = _matched(categories, order) if classes in (None, len(order)) else {}
        if outputs and len(outputs) >= len(numbers) - 1 and outputs.keys() >= set(used):
            options.append(Numbering(outputs, order, meaning))
    if not options:
        raise _count_error(categories, classes)
    return options, has_default


def _for_numbers(
    categories: Categories,
    used: Collection[int],
    classes: int | None,
    known: Sequence[str],
    ignore_index: int | None,
) -> list[Numbering]:
    """Return the numberings of labels that have no names, with the default first."""

    def shifted(by: int, meaning: str = "") -> Numbering:
        return Numbering({number: number + by for number in used}, list(known), meaning)

    options = [shifted(0)]
    starts_with_background = bool(known) and object_key(known[0]) == BACKGROUND
    if ignore_index is None:
        is_yolo = categories.numbers == "positions"
        has_ids = _are_coco_ids(known)
        if starts_with_background or classes is None:
            after_background = shifted(1, "the background and then the labels' classes")
            options.insert(0 if is_yolo and starts_with_background else 1, after_background)
        if has_ids or (not known and classes in (None, len(COCO_BY_ID))):
            meaning = "COCO's ids, and the labels to number COCO's 80 classes from 0"
            to_ids = Numbering(dict(enumerate(COCO_IDS)), list(known or COCO_BY_ID), meaning)
            options.insert(0 if is_yolo and has_ids else len(options), to_ids)
        if classes == len(COCO) and not is_yolo:
            from_ids = {number: index for index, number in enumerate(COCO_IDS)}
            meaning = "COCO's 80 classes, and the labels to be COCO's ids"
            options.append(Numbering(from_ids, list(known or COCO), meaning))
    elif ignore_index == 0 and not starts_with_background:
        # ADE20K and its like keep 0 for unlabelled pixels, and their models have no output for it.
        reduced = shifted(-1, "the masks' values less 1, since 0 is ignored")
        if classes in used:
            options = [reduced]
        elif len(used) >= FEWEST_TO_SHIFT:
            options.append(reduced)
    if beyond := _without_output(options[0], used, classes):
        hint = " If it marks unlabelled pixels, pass it as --ignore-index."
        raise InputError(
            f"{categories.origin} has the class {max(beyond)}, but the model has {classes} "
            f"classes.\nNumber the classes from 0, in the order of the model's outputs."
            f"{'' if ignore_index is None else hint}"
        )
    return [option for option in options if not _without_output(option, used, classes)]


def _without_output(numbering: Numbering, used: Collection[int], classes: int | None) -> list[int]:
    outputs = range(classes or 2**31)
    return [number for number in used if numbering.outputs.get(number, -1) not in outputs]


def _are_coco_ids(known: Sequence[str]) -> bool:
    return len(known) >= len(COCO_BY_ID) and all(
        object_key(known[number]) == object_key(COCO_BY_ID[number]) for number in COCO_IDS
    )


def _count_error(categories: Categories, classes: int | None) -> InputError:
    names = list(categories.names.values())
    finding = f"{categories.origin} has {len(names)} classes ({listed(names)})"
    if categories.numbers == "arbitrary":
        finding += " in no particular order, and the model does not name its own"
    else:
        finding += f", but the model has {classes}, and does not name them"
    return InputError(f"{finding}.\n{ASK_FOR_CLASSES}")
