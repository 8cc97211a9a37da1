"""Showing a changed text as its differences, and a recording as a WAV file."""

import base64
import io
import re
import wave
from difflib import SequenceMatcher

from deepwitness.core.arrays import Array
from deepwitness.core.audio import recording

CONTEXT = 300
"""This many characters are shown on each side of a change."""
LONG_TEXT = 2000
"""A text with more words and spaces than this is compared faster, and less exactly."""


def passages(seed: str, test: str) -> list[tuple[str, str]]:
    """Return the difference of two texts as pairs of a tag (`span`, `del` or `ins`) and text."""
    before, after = re.findall(r"\w+|\W", seed), re.findall(r"\w+|\W", test)
    matcher = SequenceMatcher(None, before, after, autojunk=len(before) > LONG_TEXT)
    tagged = []
    for operation, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        old, new = "".join(before[old_start:old_stop]), "".join(after[new_start:new_stop])
        if operation != "equal":
            tagged += [(tag, text) for tag, text in (("del", old), ("ins", new)) if text]
        elif len(old) < 3 * CONTEXT:
            tagged.append(("span", old))
        else:
            tagged.append(("span", f"{old[:CONTEXT]} ... {old[-CONTEXT:]}"))
    return tagged


def wav(samples: Array, rate: int) -> bytes:
    """Return a 16-bit WAV file of the recording, without its padding."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        levels = (recording(samples) * 2**15).round().clip(-(2**15), 2**15 - 1)
        file.writeframes(levels.astype("<i2").tobytes())
    return buffer.getvalue()


def sound(samples: Array, rate: int) -> str:
    """Return a recording as a data URL."""
    return "data:audio/wav;base64," + base64.b64encode(wav(samples, rate)).decode()
