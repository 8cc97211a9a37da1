"""Reading the lines of a text file, which may be gzipped. chardet detects the encoding."""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from deepwitness.core.errors import InputError, first_line
from deepwitness.core.limits import check_unpacked

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
"""Editors and Excel write these. Among more code pages, a short file would be guessed wrongly."""
LINE_CHARACTERS = 2**24
"""This limits the length of one line, and so the memory that a file without line ends takes."""
_BLOCK_BYTES = 2**16
_GZIP = b"\x1f\x8b"
_BINARY_FORMATS = re.compile(
    rb"\x93NUMPY|\x80[\2-\5]|\0\0|PK\x03\x04|PAR1|%PDF|GIF8|\xff\xd8|P[1-7]\r?\n[#\d]"
)
_CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x19\x1c-\x1f]")


def read_lines(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """Yield the lines of a file, with every kind of line end turned into a line feed."""
    with _opened(path) as stream, io.TextIOWrapper(stream, encoding or find_encoding(path)) as text:
        size, characters = path.stat().st_size, 0
        while line := text.readline(LINE_CHARACTERS):
            if len(line) == LINE_CHARACTERS:
                raise InputError(
                    f"{path} has a line of {LINE_CHARACTERS:,} characters or more.\n"
                    "Check that it is a table, or save the inputs as .npy."
                )
            characters += len(line)
            check_unpacked(path, characters, size)
            yield line


def read_text(path: Path) -> str:
    """Return a whole file, whose lines may have any length, as those of a JSON file do."""
    with _opened(path) as stream, io.TextIOWrapper(stream, find_encoding(path)) as text:
        blocks, size = [], path.stat().st_size
        while block := text.read(_BLOCK_BYTES):
            blocks.append(block)
            check_unpacked(path, len(blocks) * _BLOCK_BYTES, size)
    return "".join(blocks)


def find_encoding(path: Path) -> str:
    """Return the encoding of a file. ASCII fits every one, so a leading run of it is skipped."""
    with _opened(path) as stream:
        while (block := stream.read(_BLOCK_BYTES)) and block.isascii():
            check_unpacked(path, stream.tell(), path.stat().st_size)
        return _detect(block + stream.read(_BLOCK_BYTES))


def encoding_notes(path: Path, encoding: str | None = None) -> list[str]:
    """Return a note if a file is read as Windows-1252, which other code pages look like too."""
    if (encoding or find_encoding(path)) != "cp1252" or not is_text(first_bytes(path)):
        return []
    return [f"{path.name} is not UTF-8, and was read as Windows-1252."]


def first_bytes(path: Path) -> bytes:
    """Return the first 4,096 bytes of a file, unpacked."""
    with _explaining_errors(path), path.open("rb") as file:
        start = file.read(4096)
        # Unlike GzipFile, this gives what there is of a truncated file.
        unpacker = zlib.decompressobj(zlib.MAX_WBITS + 16)  # The 16 selects gzip's header.
        return unpacker.decompress(start, 4096) if start[:2] == _GZIP else start


def is_text(start: bytes) -> bool:
    """Return whether a file's first bytes are text, with at most 2 % of control characters."""
    if _BINARY_FORMATS.match(start):
        return False
    text = start.decode(_detect(start), "replace")
    return len(_CONTROL_CHARACTERS.findall(text)) * 50 <= len(text)


def _detect(content: bytes) -> str:
    import chardet

    result = chardet.detect(content, include_encodings=ENCODINGS, compat_names=False)
    return result["encoding"] or "utf-8"  # It names none for binary content.


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    with _explaining_errors(path), path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.\nCheck the path of the file.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder.\nGive a CSV, TSV or Parquet file.") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is damaged, or in an unusual encoding, or in several ({first_line(error)}).\n"
            "Save it in UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from None
