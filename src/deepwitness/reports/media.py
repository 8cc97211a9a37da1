"""Texts as their differences, and audio as WAV files."""

import base64
import io
import re
import wave
from difflib import SequenceMatcher

from deepwitness.core.arrays import Array
from deepwitness.core.audio import recording

CONTEXT = 300
"""Characters that are shown on each side of a change."""


def passages(seed: str, test: str) -> list[tuple[str, str]]:
    """Each with its HTML tag."""
    before, after = (re.findall(r"\w+|\W", own) for own in (seed, test))
    found = []
    for kind, a, b, c, d in SequenceMatcher(
        None, before, after, autojunk=len(before) > 2000
    ).get_opcodes():
        old, new = "".join(before[a:b]), "".join(after[c:d])
        if kind == "equal":
            found.append(
                ("span", old if len(old) < 3 * CONTEXT else f"{old[:CONTEXT]} ... {old[-CONTEXT:]}")
            )
        else:
            found += [(tag, own) for tag, own in (("del", old), ("ins", new)) if own]
    return found


def wav(samples: Array, rate: int) -> bytes:
    """Return a 16-bit WAV file of the recording, without its padding."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        whole = (recording(samples) * 2**15).round().clip(-(2**15), 2**15 - 1)
        file.writeframes(whole.astype("<i2").tobytes())
    return buffer.getvalue()


def sound(samples: Array, rate: int) -> str:
    return "data:audio/wav;base64," + base64.b64encode(wav(samples, rate)).decode()
