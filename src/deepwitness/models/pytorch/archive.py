"""Tells PyTorch's file formats apart by their content, and checks their zip container."""

import zipfile
from pathlib import Path
from typing import Literal

from deepwitness.core import limits
from deepwitness.core.errors import InputError

Kind = Literal["program", "script", "torch", "safetensors"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""This number starts the pickle that `torch.save` wrote before it used zip files."""
_ZIP_MAGIC = b"PK\x03\x04"
_DOS_FOLDER = 0x10
_DESCRIPTIONS: dict[Kind, str] = {
    "program": "an exported program (torch.export.save)",
    "script": "TorchScript (torch.jit.save)",
    "torch": "a checkpoint (torch.save)",
    "safetensors": "a safetensors file",
}


def archive_kind(path: Path) -> Kind | None:
    """Return a file's format, or None if it is unknown or too damaged. No code is run."""
    try:
        return _kind(path) if path.is_file() else None
    except Exception:  # Damaged bytes can make `zipfile` raise anything.
        return None


def check_archive(path: Path, *expected: Kind) -> Kind:
    """Return a file's format, or refuse a file that is damaged, too large or of another format."""
    kind = _kind(path)
    if kind is None or kind not in expected:
        wanted = " or ".join(_DESCRIPTIONS[expected_kind] for expected_kind in expected)
        if kind is None:
            raise InputError(f"{path} is not {wanted}.\nCheck the path, or save the file again.")
        remedy = "as the model" if kind in ("program", "script") else "with --weights"
        raise InputError(f"{path} is {_DESCRIPTIONS[kind]}, not {wanted}.\nGive it {remedy}.")
    if _head(path).startswith(_ZIP_MAGIC):
        _check_zip(path)
    return kind


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _kind(path: Path) -> Kind | None:
    head = _head(path)
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head:
        return "torch"
    if head[4:9] == b"\0\0\0\0{":  # The end of a 64-bit length, and the start of a JSON header.
        return "safetensors"
    if not head.startswith(_ZIP_MAGIC):
        return None
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}  # PyTorch puts them all in one folder.
    if "archive_format" in inner or "serialized_exported_program.json" in names:
        return "program"
    if any(name.startswith("data/aotinductor/") for name in (*names, *inner)):
        return "program"
    if "data.pkl" in inner:
        return "script" if "constants.pkl" in inner else "torch"
    return None


def _check_zip(path: Path) -> None:
    """Verify the checksums, which PyTorch ignores, so that it would load damaged weights."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.check_unpacked(path, sum(m.file_size for m in members), path.stat().st_size)
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile(f"{member.filename} has an unknown compression")
            if member.file_size and member.external_attr & _DOS_FOLDER:
                # PyTorch would skip it, and leave its tensor uninitialised.
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
            if member.CRC:  # PyTorch can be told to write none. Reading to the end verifies it.
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass
