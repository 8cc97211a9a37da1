"""Exporting a suite's failures as a CSV file, or as a folder of PNG, WAV or text files."""

import csv
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deepwitness.core.arrays import Array
from deepwitness.core.audio import recording
from deepwitness.core.errors import InputError
from deepwitness.core.task import DescribedTask
from deepwitness.core.text import TEXT, decode
from deepwitness.data.tables.columns import Column, spans, stored_columns
from deepwitness.reports import wording
from deepwitness.reports.exported_labels import write_labels
from deepwitness.reports.files import replacing
from deepwitness.reports.media import passages, wav
from deepwitness.reports.patch_picture import write_any_patch
from deepwitness.reports.pictures import as_image, full_size, in_rgb
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

HEADS = ["case", "seed", "expected", "observed", "method", "distance"]
INDEX = "failures.csv"
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "\n"


def export(suite: Suite, target: Path) -> list[str]:
    """Write the failures to a `.csv` file or into a folder, and return notes for the user."""
    image = as_image(np.zeros(suite.data["shape"]))
    has_pictures = image is not None and not suite.data.get("columns")
    medium = suite.data.get("medium")
    if target.suffix == ".csv":
        _write_table(suite, target, with_values=medium == TEXT or not (has_pictures or medium))
        return []
    if target.suffix and not target.is_dir():
        raise InputError(
            f"{target} is in no format that export writes.\n"
            "Give a file that ends in .npz or .csv, or a folder for PNG files."
        )
    if not has_pictures and not medium:
        raise InputError("the suite's inputs are not pictures.\nExport them to a .csv file.")
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder.\nChoose another name.")
    target.mkdir(parents=True, exist_ok=True)
    all_exact, expected = True, {}
    for case in suite.failures:
        expected[f"{case.id}-seed.png"] = case.expected
        expected[f"{case.id}-test.png"] = case.wanted
        for name, values in zip(("seed", "test"), suite.inputs([case.seed, case.id]), strict=True):
            stem = target / f"{case.id}-{name}"
            if not _save(suite, values, stem):
                np.save(stem.with_suffix(".npy"), values)
                all_exact = False
    _write_table(suite, target / INDEX, with_values=False)
    write_any_patch(suite, target)
    notes = write_labels(suite, target, expected)
    if not all_exact:
        notes.append(
            f"A {'WAV' if medium else 'PNG'} file rounds these inputs, so it only shows them. "
            "The .npy file beside it holds the input that was tested."
        )
    return notes if medium else notes + _processor_notes(suite)


def _border(suite: Suite) -> list[int] | None:
    """Return the border with which the suite's pictures pass the image processor unchanged."""
    processor, image = suite.model.get("processor"), as_image(np.zeros(suite.data["shape"]))
    if not processor or image is None or list(image.shape) != [*processor["size"], 3]:
        return None
    return None if processor["border"] is None else list(processor["border"])


def _processor_notes(suite: Suite) -> list[str]:
    """Return how to give the pictures to a model with a processor, so that they still fail."""
    if suite.model["kind"] != "huggingface" and not suite.model.get("processor"):
        return []
    if (border := _border(suite)) is None:
        return [
            "The pictures are already resized and cropped. Give them to the model's image "
            "processor with do_resize=False and do_center_crop=False."
        ]
    note = "Each picture has a border, which the model's image processor crops off again."
    return [note] if any(border) else []


def _save(suite: Suite, values: Array, stem: Path) -> bool:
    """Write an input as a picture, sound or text, and return whether that holds it exactly."""
    if rate := suite.data.get("rate"):
        stem.with_suffix(".wav").write_bytes(wav(values, rate))
        return not (recording(values) * 2**15 % 1).any()
    if suite.data.get("medium") == TEXT:
        stem.with_suffix(".txt").write_bytes(decode(values[None])[0].encode(errors="surrogatepass"))
        return True
    image = as_image(values)
    assert image is not None
    low, high = suite.data["range"] or (0, 0)
    # A region's `levels` is the number of steps per unit of the data, if its values are quantised.
    grids = [region["levels"] or 0 for region in suite.regions.values()]
    has_16_bits = set(grids) == {1} and np.min(low) >= 0 and 255 < np.max(high) < 2**16
    if image.ndim == 2 and has_16_bits:  # Whole numbers beyond 255, as in a medical scan.
        Image.fromarray(image.round().astype(np.uint16)).save(stem.with_suffix(".png"))
        return image.size == values.size
    picture = full_size(in_rgb(image, suite.model), suite.data["range"])
    if border := _border(suite):
        margins = [border[:2], border[2:], [0, 0]]
        picture = Image.fromarray(np.pad(np.asarray(picture), margins, mode="edge"))
    picture.save(stem.with_suffix(".png"))
    has_8_bits = all(np.all(levels * np.subtract(high, low) == 255) for levels in grids)
    return image.size == values.size and has_8_bits


def _write_table(suite: Suite, file: Path, with_values: bool) -> None:
    """Write a row for each failure, `with_values` of all its features or with its whole text."""
    opening = ",".join(HEADS).encode("utf-8-sig")
    if file.is_file() and not (file.read_bytes() or opening).startswith(opening):
        raise InputError(f"{file} holds data that is not an earlier export.\nChoose another name.")
    heads = HEADS
    columns: tuple[Column, ...] = ()
    if with_values:
        numbered = (Column(f"x{index}", index) for index in range(math.prod(suite.data["shape"])))
        is_text = suite.data.get("medium") == TEXT
        columns = (Column("text", 0),) if is_text else stored_columns(suite.data) or tuple(numbered)
        heads = [*HEADS, "changed", *(column.name for column in columns)]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_without_formula, heads))
    writer.writerows(map(_without_formula, _cells(suite, case, columns)) for case in suite.failures)
    with replacing(file) as stream:
        # Without the byte order mark, Excel would not read it as UTF-8.
        stream.write(text.getvalue().encode("utf-8-sig", errors="replace"))


def _cells(suite: Suite, case: Case, columns: tuple[Column, ...]) -> list[Any]:
    cells: list[Any] = [case.id, wording.origin(suite, case).removeprefix("row ")]
    has_numbers = not isinstance(suite.built_in_task, DescribedTask)
    texts = wording.answers(suite, case)
    for answer, text in zip((case.wanted, case.observed), texts, strict=True):
        if has_numbers and isinstance(answer, tuple) and len(answer) == 1:
            cells.append(answer[0])
        else:
            cells.append(text)
    cells += [case.generator, float(f"{case.distance:.6g}")]
    if not columns:
        return cells
    inputs = suite.inputs([case.seed, case.id])
    if suite.data.get("medium") == TEXT:
        seed, test = decode(inputs)
        replaced = [text for tag, text in passages(seed, test) if tag == "del"]
        return [*cells, ", ".join(replaced), test]
    before, after = _values(inputs[0].ravel(), columns), _values(inputs[1].ravel(), columns)
    changed = [c.name for c, old, new in zip(columns, before, after, strict=True) if old != new]
    return [*cells, ", ".join(changed), *after]


def _values(features: Array, columns: tuple[Column, ...]) -> list[Any]:
    """Return each column's cell as it would stand in the user's table."""
    return [c.cell(features[span]) for c, span in zip(columns, spans(columns), strict=True)]


def _without_formula(cell: Any) -> str:
    """Return a cell, behind an apostrophe if a spreadsheet would take its text for a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else str(cell)
