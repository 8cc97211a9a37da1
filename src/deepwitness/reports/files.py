"""Writing an output file whole or not at all, and never over a file that we did not write.

A file of ours is recognised by its content, so one from an earlier release counts too. A command
calls `check_replaceable` before its work, and `replacing` checks again when the file is written.
"""

import itertools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from deepwitness.core.errors import InputError

OPENING_BYTES = 1024
"""The mark of each text format is within this many bytes of the file's start."""


@dataclass(frozen=True)
class FileKind:
    """A kind of file that deepwitness writes, with the test that recognises one."""

    name: str
    recognises: Callable[[Path], bool]


def _opens_with(file: Path, pattern: bytes) -> bool:
    with file.open("rb") as stream:
        # Git may have changed the line ends of a file that was committed.
        opening = stream.read(OPENING_BYTES).replace(b"\r\n", b"\n")
    return re.match(pattern, opening) is not None


def _is_report(file: Path) -> bool:
    html = rb'<!doctype html>\n(<.*>\n)*<link rel="icon" href="data:,">\n<title>deepwitness: '
    junit = rb'<\?xml .*\n<testsuites name="deepwitness"'
    markdown = rb"<!-- deepwitness -->\n"
    if _opens_with(file, rb"\s*(%b|%b|%b)" % (html, junit, markdown)):
        return True
    if not _opens_with(file, rb"\{"):
        return False
    return set(json.loads(file.read_bytes())) >= {"stop_reason", "notes", "suite", "report"}


def _is_export(file: Path) -> bool:
    if _opens_with(file, rb"\xef\xbb\xbfcase,seed,expected,observed,method,distance[,\n]"):
        return True
    with zipfile.ZipFile(file) as archive:
        return {"failed.npy", "seed_misclassified.npy"} <= set(archive.namelist())


def _is_result(file: Path) -> bool:
    counterexample = rb"\(\(X_0 |\w+ (real|float32|float64) \["
    return _opens_with(file, rb"(sat|unsat|timeout|unknown)\n\Z|sat\n(%b)" % counterexample)


REPORT = FileKind("report", _is_report)
EXPORT = FileKind("export", _is_export)
RESULT = FileKind("result", _is_result)
TEST_FILE = FileKind(
    "file of generated tests",
    lambda file: _opens_with(file, rb'"""Tests that deepwitness has generated'),
)
TRANSLATION = FileKind(
    "translation", lambda file: _opens_with(file, rb'"""A network that deepwitness has written out')
)
PICTURE = FileKind(
    "picture", lambda file: _opens_with(file, rb"(?s)\x89PNG.*tEXtSoftware\0deepwitness")
)
KINDS = REPORT, EXPORT, RESULT, TEST_FILE, TRANSLATION, PICTURE


def check_replaceable(
    file: Path, kind: FileKind | None = None, remedy: str = "Choose another name."
) -> None:
    """Refuse a path that holds anything but an empty file, or an earlier output of this kind.

    Without a `kind`, any output of deepwitness may be replaced.
    """
    if not os.path.lexists(file):
        return
    if not file.is_file():
        raise InputError(f"{file} exists, and is not a regular file.\n{remedy}")
    if file.stat().st_size == 0:
        return
    for candidate in KINDS if kind is None else [kind]:
        with suppress(OSError, ValueError, zipfile.BadZipFile):
            if candidate.recognises(file):
                return
    name = "output" if kind is None else kind.name
    raise InputError(
        f"{file} exists and is not an earlier {name}: deepwitness did not write it as one, and "
        f"will not replace it.\n{remedy}"
    )


def check_destination(file: Path, kind: FileKind | None = None) -> None:
    """Refuse a file that the user has named, if it could not be written after the work."""
    if not file.parent.is_dir():
        raise InputError(
            f"{file} cannot be written: its folder does not exist.\n"
            "Name a file in a folder that exists."
        )
    check_replaceable(file, kind)


def unused_name(file: Path) -> Path:
    """Return the path if nothing is there, or else the first free one of `name-2`, `name-3`..."""
    numbered = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([file], numbered) if not os.path.lexists(path))


@contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content becomes the file once the block has ended without an error."""
    draft = unused_name(file.with_name(f".{file.name}.{os.getpid()}"))
    try:
        with draft.open("xb") as stream:
            yield stream
        check_replaceable(file)
        draft.replace(file)
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
