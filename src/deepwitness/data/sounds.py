"""WAV files, as samples from -1 to 1."""

import io
import re
import warnings
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.image_labels import FileKind
from deepwitness.data.reading import Reading
from deepwitness.data.sequences import Sequences, files_of

SOUNDS = FileKind("audio file", re.compile(r"\.wav$", re.IGNORECASE), "WAV")
LEVELS = 2**15
UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a WAV file to a pipe cannot know its size, and states at least this."""


def read_sounds(source: object, reading: Reading) -> Sequences | None:
    if (listed := files_of(source, reading, SOUNDS)) is None:
        return None
    (found, labels), rows, rate, mixed = listed, [], reading.rate, False
    whose = "the model takes" if rate else f"{found.files[0]} has"
    for file in found.files:
        own, samples = _read(found.folder / file)
        if own != (rate := rate or own):
            raise InputError(
                f"{found.folder / file} has a sample rate of {own:,} Hz, but {whose} {rate:,} Hz.\n"
                f"Resample it, as with: ffmpeg -i in.wav -ar {rate} out.wav"
            )
        rows.append(samples.mean(1) if samples.ndim > 1 else samples)
        mixed |= samples.ndim > 1
    on_grid = all(not (own * LEVELS % 1).any() and own.max() < 1 for own in rows)
    notes = [*found.notes, f"The audio has {rate:,} samples in a second, from -1 to 1."]
    if mixed:
        notes.append("Channels are mixed to one.")
    return Sequences(
        str(source), rows, labels, notes, found.files, rate, LEVELS if on_grid else None
    )


def _read(file: Path) -> tuple[int, Array]:
    from scipy.io import wavfile

    try:
        content = file.read_bytes()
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
        samples = samples / half - (samples.dtype.kind == "u")
    if not samples.any():
        raise InputError(f"{file} is silent.\nRemove it.")
    if not (abs(samples) <= 1).all():
        raise InputError(f"{file} has samples beyond -1 to 1.\nScale it.")
    return rate, samples.astype(np.float32)
