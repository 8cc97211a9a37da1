"""A suite's failures as a CSV file, or as a folder of PNG, WAV or text files."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deepwitness.core.answers import answer_text
from deepwitness.core.arrays import Array
from deepwitness.core.audio import recording
from deepwitness.core.errors import InputError
from deepwitness.core.text import TEXT, decode
from deepwitness.data.columns import Column, spans, stored_columns
from deepwitness.reports import wording
from deepwitness.reports.files import replacing
from deepwitness.reports.media import passages, wav
from deepwitness.reports.pictures import as_image, full_size
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

HEADS = ["case", "seed", "expected", "observed", "method", "distance"]
INDEX = "failures.csv"


def export(suite: Suite, target: Path) -> list[str]:
    """Returns notes."""
    pictures = as_image(np.zeros(suite.data["shape"])) is not None and not suite.data.get("columns")
    medium = suite.data.get("medium")
    if target.suffix == ".csv":
        _write_table(suite, target, with_values=medium == TEXT or not (pictures or medium))
        return []
    if target.suffix and not target.is_dir():
        raise InputError(
            f"{target} is in no format that export writes.\n"
            "Give a file that ends in .npz or .csv, or a folder for PNG files."
        )
    if not pictures and not medium:
        raise InputError("the suite's inputs are not pictures.\nExport them to a .csv file.")
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder.\nChoose another name.")
    target.mkdir(parents=True, exist_ok=True)
    all_exact = True
    for case in suite.failures:
        for name, values in zip(("seed", "test"), suite.inputs([case.seed, case.id]), strict=True):
            stem = target / f"{case.id}-{name}"
            if not _save(suite, values, stem):
                np.save(stem.with_suffix(".npy"), values)
                all_exact = False
    _write_table(suite, target / INDEX, with_values=False)
    notes = []
    if not all_exact:
        notes.append(
            f"A {'WAV' if medium else 'PNG'} file rounds these inputs, so it only shows them. "
            "The .npy file beside it holds the input that was tested."
        )
    return notes if medium else notes + _processor_notes(suite)


def _border(suite: Suite) -> list[int] | None:
    """Return the border with which the suite's pictures pass the image processor unchanged."""
    processor, image = suite.model.get("processor"), as_image(np.zeros(suite.data["shape"]))
    fits = processor and image is not None and list(image.shape) == [*processor["size"], 3]
    return processor["border"] if processor and fits else None


def _processor_notes(suite: Suite) -> list[str]:
    if suite.model["kind"] != "huggingface":
        return []
    if (border := _border(suite)) is None:
        return [
            "The pictures are already resized and cropped. Give them to the model's image "
            "processor with do_resize=False and do_center_crop=False."
        ]
    note = "Each picture has a border, which the model's image processor crops off again."
    return [note] if any(border) else []


def _save(suite: Suite, values: Array, stem: Path) -> bool:
    """Whether the file holds it exactly."""
    if rate := suite.data.get("rate"):
        stem.with_suffix(".wav").write_bytes(wav(values, rate))
        return not (recording(values) * 2**15 % 1).any()
    if suite.data.get("medium") == TEXT:
        stem.with_suffix(".txt").write_bytes(decode(values[None])[0].encode(errors="surrogatepass"))
        return True
    image, (low, high) = as_image(values), suite.data["range"] or (0, 0)
    assert image is not None
    grids = [own["levels"] or 0 for own in suite.regions.values()]
    if image.ndim == 2 and set(grids) == {1} and np.min(low) >= 0 and 255 < np.max(high) < 2**16:
        Image.fromarray(image.round().astype(np.uint16)).save(stem.with_suffix(".png"))
        return image.size == values.size
    picture = full_size(image, suite.data["range"])
    if border := _border(suite):
        margins = [border[:2], border[2:], [0, 0]]
        picture = Image.fromarray(np.pad(np.asarray(picture), margins, mode="edge"))
    picture.save(stem.with_suffix(".png"))
    steps = (levels * np.subtract(high, low) for levels in grids)
    return image.size == values.size and all(np.all(own == 255) for own in steps)


def _write_table(suite: Suite, file: Path, with_values: bool) -> None:
    ours = ",".join(HEADS).encode("utf-8-sig")
    if file.is_file() and not (file.read_bytes() or ours).startswith(ours):
        raise InputError(f"{file} holds data that is not an earlier export.\nChoose another name.")
    numbered = (Column(f"x{index}", index) for index in range(int(np.prod(suite.data["shape"]))))
    columns = (stored_columns(suite.data) or tuple(numbered)) if with_values else ()
    if with_values and suite.data.get("medium") == TEXT:
        columns = (Column("text", 0),)
    heads = [*HEADS, *["changed"] * with_values, *(column.name for column in columns)]
    rows = [heads, *([*_cells(suite, case, columns)] for case in suite.failures)]
    csv.writer(text := io.StringIO()).writerows([[*map(_inert, row)] for row in rows])
    with replacing(file) as stream:
        # Without the mark, Excel would not read it as UTF-8.
        stream.write(text.getvalue().encode("utf-8-sig", errors="replace"))


def _cells(suite: Suite, case: Case, columns: tuple[Column, ...]) -> Iterator[Any]:
    names = suite.model.get("classes", [])
    yield from (case.id, wording.origin(suite, case).removeprefix("row "))
    for answer in (case.wanted, case.observed):
        yield (
            answer[0]
            if isinstance(answer, tuple) and len(answer) == 1
            else answer_text(answer, names)
        )
    yield from (case.generator, float(f"{case.distance:.6g}"))
    if columns and suite.data.get("medium") == TEXT:
        seed, test = decode(suite.inputs([case.seed, case.id]))
        yield from (", ".join(own for tag, own in passages(seed, test) if tag == "del"), test)
    elif columns:
        before, after = (
            _values(own.ravel(), columns) for own in suite.inputs([case.seed, case.id])
        )
        yield ", ".join(c.name for c, a, b in zip(columns, before, after, strict=True) if a != b)
        yield from after


def _values(features: Array, columns: tuple[Column, ...]) -> list[Any]:
    """A float32 prints with the digits that bring it back."""
    parts = zip(columns, (features[span] for span in spans(columns)), strict=True)
    return [column.cell(own) for column, own in parts]


def _inert(cell: Any) -> str:
    """A spreadsheet takes text behind an apostrophe for no formula."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{cell}" if risky else str(cell)
