"""Reading PyTorch's Datasets and DataLoaders, and iterators of batches.

They are read once, into a temporary file, so that every pass sees the same inputs in the same order
despite shuffling and random augmentation.

A search varies one input of a model. If the model takes others, they are the *context*.
"""

import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from deepwitness.core.arrays import Array, NamedArrays, shape_text
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.images import MAX_CHANNELS
from deepwitness.data.annotations.in_memory import is_map, picture_label, picture_labels
from deepwitness.data.annotations.picture_labels import PictureLabel
from deepwitness.data.loader_kinds import announced_length, is_indexed, order_notes, yields_batches
from deepwitness.data.named_inputs import (
    LABEL_KEYS,
    Keys,
    choose_keys,
    context_array,
    exact_array,
    require_row_for_each,
    types_in,
)
from deepwitness.data.pictures.pixels import (
    ImageChecker,
    explaining_errors,
    to_pixels,
    upright_size,
)
from deepwitness.data.pictures.placement import Placement, placements_of
from deepwitness.data.read_options import Reading
from deepwitness.data.rows import Rows, chunks, spool

ENDLESS_ROWS = 1_000_000
ENDLESS_BYTES = 2**32
"""A source without a length counts as endless beyond either of these, unless `first` is set."""

_INPUT_KEYS = ("x", "input", "inputs", "pixel_values", "image", "images", "img", "features", "data")


def is_loader(source: Any) -> bool:
    loads = isinstance(source, data.Dataset | data.DataLoader | Iterator)
    return loads and not isinstance(source, io.IOBase)


class Loaded(NamedTuple):
    """What has been read from a source of arrays. The labels are as they were given."""

    rows: Rows
    labels: Rows | list[PictureLabel] | None
    context: NamedArrays
    notes: list[str]
    placements: Sequence[Placement] = ()
    """These say where each picture lies, if it has been resized for a model of boxes or masks."""


def read_loader(source: Any, options: Reading, first: int | None = None) -> Loaded:
    """Read up to `first` inputs."""
    reader = _Reader(source, options)
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)):
        batches = reader.batches(first)
        if (head := next(batches, None)) is None:
            raise InputError(f"{reader.name} is empty.\nGive at least one input.")
        rows = spool(itertools.chain([head], batches), head.shape[1:], head.dtype)
    if reader.only_images and reader.checker.channels != rows.shape[-1]:
        # Only now is it known that all images are grey.
        grey = (chunk[..., :1] for _, chunk in chunks(rows))
        rows = spool(grey, (*head.shape[1:3], 1), head.dtype)
    labels = np.concatenate(reader.labels) if reader.labels else None
    context = {name: np.concatenate(batches) for name, batches in reader.context.items()}
    notes = [*order_notes(source), *reader.notes, *reader.checker.notes]
    sizes = reader.picture_sizes[: len(rows)]
    placements = placements_of(sizes, reader.target) if sizes and reader.target.spatial else ()
    return Loaded(rows, reader.picture_labels[: len(rows)] or labels, context, notes, placements)


class _Reader:
    """Turns the items of a source into batches of arrays that all have the same form."""

    def __init__(self, source: Any, options: Reading) -> None:
        self._source, self.target, self._name_inputs = source, options.target, options.name_inputs
        self._keys: dict[tuple[Any, ...], Keys] = {}
        """For each tuple of an item's keys, which of them hold the input, context and label."""
        self._row = 0
        self._first_form = ""
        self._batched = yields_batches(source)
        self.name = f"the {type(source).__name__}"
        self.checker = ImageChecker(options.target)
        self.only_images = True
        self.labels: list[Array] = []
        self.picture_labels: list[PictureLabel] = []
        """Boxes and masks are held here, and not in `labels`."""
        self.picture_sizes: list[tuple[int, int]] = []
        self.context: dict[str, list[Array]] = {}
        self.notes: list[str] = []

    def batches(self, first: int | None) -> Iterator[Array]:
        """Yield the inputs in batches that are alike, and collect their labels and context."""
        room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        announced_items = announced_length(self._source)
        size = 0
        for count, item in enumerate(self._items(), 1):
            inputs, labels, context = self._batch(item)
            keep = len(inputs) if first is None else min(len(inputs), first - self._row)
            if keep:
                self._check_alike(inputs, labels, context)
                for name, values in context.items():
                    self.context.setdefault(name, []).append(values[:keep])
                if labels is not None and (maps := self._maps(labels[:keep])):
                    self.picture_labels += maps
                elif labels is not None:
                    self.labels.append(labels[:keep].copy())  # The source may reuse its buffer.
                self._row += keep
                size += inputs[:keep].nbytes
                if size > room:
                    raise InputError(
                        f"{self._row:,} rows of {self.name} take half the free space for temporary "
                        "files.\nPass first= to read fewer, or set TMPDIR to a larger disk."
                    )
                yield inputs[:keep]
            if self._row == first:
                return
            is_long = first is None and (self._row > ENDLESS_ROWS or size > ENDLESS_BYTES)
            yields_nothing = count - self._row > ENDLESS_ROWS
            if count > announced_items and (is_long or yields_nothing):
                raise InputError(
                    f"{self.name} has not ended after {self._row:,} rows, and may be endless.\n"
                    "Pass first= with the number of inputs to read."
                )

    def _check_alike(self, inputs: Array, labels: Array | None, context: NamedArrays) -> None:
        form = _describe_rows(inputs, labels, context)
        self._first_form = self._first_form or form
        if form != self._first_form:
            cause = f"has {form}, but row 0 has {self._first_form}"
            raise self._error(cause, "Make all rows alike.")

    def _items(self) -> Iterator[Any]:
        source = self._source
        try:
            if is_indexed(source) and hasattr(source, "__len__"):
                # Iterating would take an IndexError for the end, and may never get one.
                for row in range(len(source)):
                    yield source[row]
            else:
                # Not `yield from`, which would close the caller's generator when we stop early.
                for item in source:  # noqa: UP028
                    yield item
        except (Exception, SystemExit) as error:
            where = "it" if is_indexed(source) else "it or the batch that starts there"
            raise self._error(
                f"cannot be read: {where} raises {type(error).__name__} ({first_line(error)})",
                "Check that a plain loop over the data works.",
            ) from error

    def _batch(self, item: Any) -> tuple[Array, Array | None, NamedArrays]:
        """Return an item as a batch of inputs, labels and context, even if it holds only one."""
        raw_inputs, label, context = self._split(item)
        if isinstance(label, list | tuple) and label and isinstance(label[0], Mapping):
            # Torchvision's detectors take a batch as a list of pictures and a list of dictionaries.
            self.picture_labels += picture_labels(label, self.name, self._row) or []
            raw_inputs, label, self._batched = self._stacked(raw_inputs), None, True
        elif (spatial := self._picture_label(raw_inputs, label)) is not None:
            self.picture_labels.append(spatial)
            label, self._batched = None, False
        labels = None if label is None else self._array(label, "label", "fiubUS")
        if is_picture := isinstance(raw_inputs, Image.Image):
            name = f"row {self._row} of {self.name}"
            with explaining_errors(name):
                raw_inputs.load()
                self.checker.add(name, raw_inputs)
                self.picture_sizes.append(upright_size(raw_inputs))
                inputs = to_pixels(name, raw_inputs, self.target)
        else:
            inputs, self.only_images = self._array(raw_inputs, "input", "fiub"), False
            if self._batched is None:
                self._batched = self._looks_batched(inputs, labels)
        if is_picture or not self._batched:
            context = {name: values[None] for name, values in context.items()}
            return inputs[None], None if labels is None else labels[None], context
        if not inputs.ndim or (labels is not None and labels.shape[:1] != inputs.shape[:1]):
            and_labels = (
                "" if labels is None else f" and labels of shape {shape_text(labels.shape)}"
            )
            raise self._error(
                f"starts a batch with inputs of shape {shape_text(inputs.shape)}{and_labels}",
                "The first axis of each must count the inputs.",
            )
        require_row_for_each(context, len(inputs), f"the batch at row {self._row} of {self.name}")
        return inputs, labels, context

    def _picture_label(self, inputs: Any, label: Any) -> PictureLabel | None:
        """Return one input's boxes, or the mask of a picture that has yet to be resized."""
        is_picture = isinstance(inputs, Image.Image)
        if label is None or not (is_picture or isinstance(label, Mapping)):
            return None
        spatial = picture_label(label, f"row {self._row} of {self.name}")
        if spatial is None or self.target.spatial:
            return spatial
        # Floats may be the target of a regression, whose pictures are cropped by default.
        if isinstance(label, Mapping) or exact_array(label).dtype.kind != "f":
            self.target = replace(self.target, spatial=True)
            self.checker = ImageChecker(self.target)
        return spatial

    def _maps(self, labels: Array) -> list[PictureLabel] | None:
        """Return a batch of labels compressed, if they are as large as masks."""
        is_large = is_map(labels.shape[1:])
        return picture_labels(list(labels), self.name, self._row) if is_large else None

    def _stacked(self, inputs: Any) -> Any:
        """Return a list of pictures as one batch."""
        if not isinstance(inputs, list | tuple):
            return inputs
        pictures = [self._array(picture, "input", "fiub") for picture in inputs]
        if len({picture.shape for picture in pictures}) > 1:
            remedy = "Give them one size, or give the folder of their files, which are resized."
            raise self._error("starts a batch of pictures of different sizes", remedy)
        return np.stack(pictures)

    def _looks_batched(self, inputs: Array, labels: Array | None) -> bool:
        """Guess from the shapes of the first item whether the source yields batches."""
        if isinstance(self._source, Iterator) and not isinstance(self._source, data.Dataset):
            return labels is None or labels.ndim > 0
        if labels is None:
            batched = inputs.ndim == 4
        else:
            # A one-hot label may be as long as an image has channels or lines.
            image = inputs.ndim == 3 and min(inputs.shape[::2]) <= MAX_CHANNELS
            batched = inputs.ndim > 1 and labels.shape[:1] == inputs.shape[:1] and not image
        if batched:
            self.notes.append(
                f"The items of {self.name} are read as batches, since the first has shape "
                f"{shape_text(inputs.shape)}."
            )
        return batched

    def _split(self, item: Any) -> tuple[Any, Any, NamedArrays]:
        """Return an item's input, label and context.

        An item is an input or a mapping, either alone or in a pair with its label.
        """
        label = None
        if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
            item, label = item[0], item[1] if len(item) > 1 else None
        if not isinstance(item, Mapping):
            return item, label, {}
        where = f"row {self._row} of {self.name}"
        if (keys := self._keys.get(names := tuple(item))) is None:
            keys = choose_keys(types_in(item), self._name_inputs, where, _INPUT_KEYS, LABEL_KEYS)
            self._keys[names] = keys
        if keys.varied is None:
            raise self._error(
                f"has the keys {', '.join(map(str, item))}, and none names an input",
                f"Name it one of {', '.join(_INPUT_KEYS)}, or give (input, label) pairs.",
            )
        if label is None and keys.labels is not None:
            label = item[keys.labels]
        context = {name: context_array(item[name], name, where) for name in keys.context}
        return item[keys.varied], label, context

    def _array(self, value: Any, role: str, kinds: str) -> Array:
        """Convert an item's input or label to an array with one of these NumPy `kinds` of type."""
        remedy = f"Give each {role} as one tensor or array."
        if role == "input":
            remedy += " For a model of several, give a mapping from their names to their values."
        # A DataLoader turns lists into a tensor per element, which would stack transposed.
        if isinstance(value, tuple | list) and any(isinstance(entry, Tensor) for entry in value):
            raise self._error(f"has several tensors as its {role}", remedy)
        try:
            if isinstance(value, Tensor):
                narrow = value.is_floating_point() and value.element_size() < 4
                value = (value.float() if narrow else value).numpy(force=True)
            array = np.asarray(value)
            if array.dtype == object:  # As pandas keeps text, and rows of mixed numbers.
                array = np.array(array.tolist())
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._error(f"has an unusable {role} ({first_line(error)})", remedy) from None
        if array.dtype.kind not in kinds:
            kind = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
            raise self._error(f"has an unusable {role}, of type {kind}", remedy)
        return array

    def _error(self, cause: str, remedy: str) -> InputError:
        return InputError(f"row {self._row} of {self.name} (counting from 0) {cause}.\n{remedy}")


def _describe_rows(inputs: Array, labels: Array | None, context: NamedArrays) -> str:
    """Return in words what all rows must have in common."""
    form = f"a {shape_text(inputs.shape[1:])} input of {inputs.dtype.type.__name__}"
    for name, values in context.items():
        form += f", a {shape_text(values.shape[1:])} {name} of {values.dtype.type.__name__}"
    if labels is None:
        return f"{form} and no label"
    kind = "text" if labels.dtype.kind in "US" else "numeric"
    return f"{form} and a {kind} label ({shape_text(labels.shape[1:])})"
