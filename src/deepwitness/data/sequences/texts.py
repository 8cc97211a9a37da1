"""Reading texts from a list, a table's column, a file's lines, or a folder with a file for each."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.core.text import encode
from deepwitness.data.folders.label_file import FileKind
from deepwitness.data.folders.listing import Listing
from deepwitness.data.labels import Labels
from deepwitness.data.read_options import Reading
from deepwitness.data.sequences.padding import Sequences, list_sequence_files
from deepwitness.data.tables.columns import find_column
from deepwitness.data.tables.formats import PARQUET_SIGNATURE, is_table, text_columns
from deepwitness.data.text_files import encoding_notes, find_encoding, first_bytes, read_lines

TEXT_FILES = FileKind("input file", ".txt or .py", re.compile(r"(?<!labels)\.(py|txt)$", re.I))
_THREE_WORDS = re.compile(rb"[A-Za-z] +[A-Za-z']+ +[A-Za-z]")


def read_texts(source: Any, options: Reading) -> Sequences | None:
    """Return the texts in a source, or None if it holds something else.

    A table counts as texts if the model takes them, or if it may and the table holds only prose.
    """
    is_list = np.ndim(source) == 1 if hasattr(source, "shape") else isinstance(source, list | tuple)
    if is_list and len(source) and all(isinstance(text, str) for text in source):
        return _encoded("the data", list(source), None)
    if options.text is False:
        return None
    is_file_of_texts = isinstance(source, Path) and not source.is_dir() and source.suffix != ".py"
    if not is_file_of_texts and (files := list_sequence_files(source, options, TEXT_FILES)):
        return _from_files(str(source), *files)
    if (is_table(source) or hasattr(source, "iloc")) and (options.text or _may_be_prose(source)):
        texts = _from_lines(source) or _from_table(source, options)
        if texts and isinstance(source, Path):
            texts.notes.extend(encoding_notes(source))
        return texts
    if options.text:
        is_missing = isinstance(source, Path) and not source.exists()
        fault = f"{source} does not exist" if is_missing else "the data holds no texts"
        raise InputError(f"{fault}.\nGive a table, a .txt file, or a folder of .txt or .py files.")
    return None


def _from_files(name: str, listing: Listing, labels: Labels | None) -> Sequences:
    texts, notes, not_utf8 = [], list(listing.notes), []
    for file in listing.files:
        path = listing.folder / file
        encoding = find_encoding(path)
        texts.append("".join(read_lines(path, encoding)))
        not_utf8 += encoding_notes(path, encoding)
    notes += not_utf8[:1]
    if len(not_utf8) > 1:
        notes.append(f"In all, {len(not_utf8):,} files were read that way.")
    rows = [row for row, text in enumerate(texts) if text.strip()] or [0]
    if len(rows) < len(texts):
        notes.append(f"Empty files are left out: {len(texts) - len(rows)}.")
    labels = labels and replace(labels, values=labels.values[rows])
    files = [listing.files[row] for row in rows]
    return _encoded(name, [texts[row] for row in rows], labels, notes, files)


def _may_be_prose(source: Any) -> bool:
    """Return whether a table may hold prose, judging by its first lines.

    Over a third of them must have three words in a row. Parquet is binary, so it always may.
    """
    start = first_bytes(source) if isinstance(source, Path) else source.head(50).to_csv().encode()
    lines = start.splitlines()[:50]
    prose_lines = sum(bool(_THREE_WORDS.search(line)) for line in lines)
    return start.startswith(PARQUET_SIGNATURE) or 3 * prose_lines > len(lines)


def _from_lines(source: Any) -> Sequences | None:
    """Return the lines of a .txt file as texts, unless tabs make a table of it."""
    if not isinstance(source, Path) or source.suffix.lower() != ".txt":
        return None
    lines = [line.strip() for line in read_lines(source) if line.strip()]
    return None if all("\t" in line for line in lines) else _encoded(str(source), lines, None)


def _from_table(source: Any, options: Reading) -> Sequences | None:
    """Return the texts in the one column that is neither the label nor ignored.

    If two are left and no labels are given, the one with the shorter cells holds the labels.
    """
    name = str(source) if isinstance(source, Path) else "the DataFrame"
    label_name = options.label_column if options.labels is None else None
    names, columns = text_columns(source, label_name, verbatim=True)
    labelled = [find_column(entry, names, "--label") for entry in options.label if label_name]
    left_out = {*labelled, *(find_column(entry, names, "--ignore") for entry in options.ignore)}
    candidates = [index for index in range(len(names)) if index not in left_out]
    candidates.sort(key=lambda index: -fmean(map(len, columns[index] or [""])))
    notes = []
    if len(candidates) == 2 and not labelled and options.labels is None:
        labelled = [candidates.pop()]
        notes.append(f"The labels are in column {names[labelled[0]]}; --ignore leaves it out.")
    if len(candidates) != 1:
        if options.text is None:
            return None
        raise InputError(
            f"{name} has {len(candidates)} columns that could be the text.\n"
            "Name the labels' column with --label, and the others with --ignore."
        )
    texts = columns[candidates[0]]
    if options.text is None and fmean(text.count(" ") for text in texts) < 1:
        return None
    if not labelled:
        return _encoded(name, texts, None, notes)
    labels = Labels.of(np.array([columns[index] for index in labelled]).T, len(texts), name)
    labels = replace(labels, columns=tuple(names[index] for index in labelled))
    return _encoded(name, texts, labels, notes)


def _encoded(
    name: str,
    texts: list[str],
    labels: Labels | None,
    notes: Sequence[str] = (),
    files: Sequence[str] = (),
) -> Sequences:
    """Return texts as rows of code points. NUL is refused, since zeros pad the rows."""
    for row, text in enumerate(texts or [""]):
        if not text.strip() or "\0" in text:
            fault = "holds a NUL character" if "\0" in text else "is empty"
            where = files[row] if files else f"row {row}"
            raise InputError(f"{where} of {name} {fault}.\nRemove it.")
    rows = [encode([text], len(text))[0] for text in texts]
    return Sequences(name, rows, labels, list(notes), list(files))
