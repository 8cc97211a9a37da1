"""The class of each pixel of one picture, as a segmenter has predicted it or as it is labelled."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.class_names import class_name
from deepwitness.core.limits import PIXELS

IGNORED = -1
"""The class of a pixel that has no label, and so counts for nothing."""
MOST_CLASSES = 2**15
_STORED_TYPE = np.dtype("<i2")


@dataclass(frozen=True, eq=False)
class Mask:
    """A class for each pixel. It is held compressed, since a suite has many. Make it with `of`."""

    height: int
    width: int
    compressed: bytes

    @classmethod
    def of(cls, classes: Array) -> Self:
        """Return the mask for class indices of shape (height, width), which may be `IGNORED`."""
        height, width = classes.shape
        return cls(height, width, zlib.compress(classes.astype(_STORED_TYPE).tobytes(), level=1))

    @property
    def classes(self) -> Array:
        """Return the class indices as a read-only array of shape (height, width)."""
        size = self.height * self.width * _STORED_TYPE.itemsize
        content = zlib.decompressobj().decompress(self.compressed, size)
        return np.frombuffer(content, _STORED_TYPE).reshape(self.height, self.width)

    def text(self, class_names: Sequence[str]) -> str:
        """Return the commonest classes with their shares, such as `road 61%, car 12%`."""
        classes = self.classes
        counts = np.bincount(classes[classes != IGNORED])
        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        shares = counts / max(counts.sum(), 1)
        listed = [
            f"{class_name(index, class_names)} {_percent(shares[index])}" for index in present[:3]
        ]
        return ", ".join([*listed, "..."] if len(present) > 3 else listed) or "no labelled pixel"

    def to_json(self) -> dict[str, Any]:
        content = base64.b64encode(self.compressed).decode()
        return {"height": self.height, "width": self.width, "mask": content}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        height, width = int(record["height"]), int(record["width"])
        if min(height, width) < 1 or height * width > PIXELS:
            raise ValueError(f"a mask cannot have {height} by {width} pixels")
        return cls(height, width, base64.b64decode(record["mask"], validate=True))

    def __eq__(self, other: object) -> bool:
        # Two builds of zlib may compress the same pixels differently.
        return isinstance(other, Mask) and (
            vars(self) == vars(other) or np.array_equal(self.classes, other.classes)
        )

    def __hash__(self) -> int:
        return hash((self.height, self.width))


def _percent(share: float) -> str:
    """Return a share in whole percent, which is never rounded to none or to all."""
    if share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"
