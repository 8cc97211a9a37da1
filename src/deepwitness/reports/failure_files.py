"""A suite's failures as a CSV file, or as a folder of PNG, WAV or text files."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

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
    exact = True
    for case in suite.failures:
        for name, values in zip(("seed", "test"), suite.inputs([case.seed, case.id]), strict=True):
            exact &= _save(suite, values, target / f"{case.id}-{name}")
    _write_table(suite, target / INDEX, with_values=False)
    doubt = "file cannot hold these inputs exactly, so it may not fail. An .npz can."
    return [] if exact else [f"Warning: a {'WAV' if medium else 'PNG'} {doubt}"]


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
    full_size(image, suite.data["range"]).save(stem.with_suffix(".png"))
    grids = ((own["levels"] or 0) * np.subtract(high, low) for own in suite.regions.values())
    return image.size == values.size and all(np.all(own == 255) for own in grids)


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
