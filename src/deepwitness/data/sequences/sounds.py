"""Reading WAV files as samples from -1 to 1."""

import io
import re
import warnings
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.folders.label_file import FileKind
from deepwitness.data.read_options import Reading
from deepwitness.data.sequences.padding import Sequences, list_sequence_files

SOUNDS = FileKind("audio file", "WAV", re.compile(r"\.wav$", re.IGNORECASE))
LEVELS = 2**15
"""Samples of 16 bits are multiples of `1 / LEVELS`."""
UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a WAV file to a pipe cannot know its size, and states at least this."""


def read_sounds(source: object, options: Reading) -> Sequences | None:
    """Return the recordings in a WAV file or a folder, or None if it holds something else."""
    if (files := list_sequence_files(source, options, SOUNDS)) is None:
        return None
    listing, labels = files
    rate = options.rate
    rate_origin = "the model takes" if rate else f"{listing.files[0]} has"
    rows, has_channels = [], False
    for file in listing.files:
        file_rate, samples = _read_wav(listing.folder / file)
        rate = rate or file_rate
        if file_rate != rate:
            raise InputError(
                f"{listing.folder / file} has a sample rate of {file_rate:,} Hz, but {rate_origin} "
                f"{rate:,} Hz.\nResample it, as with: ffmpeg -i in.wav -ar {rate} out.wav"
            )
        rows.append(samples.mean(1) if samples.ndim > 1 else samples)
        has_channels |= samples.ndim > 1
    on_grid = all(not (row * LEVELS % 1).any() and row.max() < 1 for row in rows)
    notes = [*listing.notes, f"The audio has {rate:,} samples in a second, from -1 to 1."]
    if has_channels:
        notes.append("Channels are mixed to one.")
    levels = LEVELS if on_grid else None
    return Sequences(str(source), rows, labels, notes, listing.files, rate, levels)


def _read_wav(file: Path) -> tuple[int, Array]:
    """Return the sample rate, and the samples with shape (samples,) or (samples, channels)."""
    from scipy.io import wavfile

    try:
        content = _with_sizes(file.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            if int.from_bytes(content[4:8], "little") < UNKNOWN_SIZE:
                warnings.filterwarnings("error", "Reached EOF")  # The file was cut short.
            rate, samples = wavfile.read(io.BytesIO(content))
    except Exception as error:  # A damaged header leads to errors of many kinds.
        raise InputError(f"{file} cannot be read as a WAV file ({first_line(error)}).") from None
    if not samples.size:
        raise InputError(
            f"the header of {file} says that it holds no samples.\n"
            "Write it again, as with: ffmpeg -ignore_length 1 -i in.wav out.wav"
        )
    if samples.dtype.kind != "f":
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (1 if samples.dtype.kind == "u" else 0)
    if not samples.any():
        raise InputError(f"{file} is silent.\nRemove it.")
    if not (abs(samples) <= 1).all():
        raise InputError(f"{file} has samples beyond -1 to 1.\nScale it.")
    return rate, samples.astype(np.float32)


def _with_sizes(content: bytes) -> bytes:
    """Fill in the sizes of a header that was written before its samples, and never updated."""
    header, empty_chunk, samples = content.partition(b"data\0\0\0\0")
    stated_size = int.from_bytes(content[4:8], "little")
    if not empty_chunk or not header.startswith(b"RIFF") or stated_size not in (0, len(header)):
        return content
    file_size, data_size = (size.to_bytes(4, "little") for size in (len(content) - 8, len(samples)))
    return b"RIFF" + file_size + header[8:] + b"data" + data_size + samples
