"""The objects in one picture, as a detector has found them or as they are labelled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.class_names import class_name


@dataclass(frozen=True, eq=False)
class Detections:
    """Boxes with their classes. Make them with `of`."""

    boxes: Array
    """Shape (K, 4): x1, y1, x2 and y2, as fractions of the picture that the model gets."""
    classes: Array
    scores: Array
    """A labelled object has the score 1."""
    ignored: Array
    """Whether a labelled box need not be found, as a crowd in COCO. Finding it is no error."""

    @classmethod
    def of(cls, boxes: Any, classes: Any, scores: Any = 1.0, ignored: Any = False) -> Self:
        corners = np.array(boxes, dtype=np.float64).reshape(-1, 4)
        return cls(
            corners,
            np.full(len(corners), classes, dtype=np.int64),
            np.full(len(corners), scores, dtype=np.float64),
            np.full(len(corners), ignored, dtype=bool),
        )

    @property
    def count(self) -> int:
        # With `__len__`, NumPy would unpack these objects when it makes an array of them.
        return len(self.boxes)

    def only(self, rows: Array) -> Self:
        """Return the objects with these indices, or those that a mask selects."""
        return self.of(self.boxes[rows], self.classes[rows], self.scores[rows], self.ignored[rows])

    def text(self, class_names: Sequence[str]) -> str:
        """Return the commonest classes with their counts, such as `2 person, 1 dog`."""
        counts = Counter(sorted(self.classes[~self.ignored].tolist())).most_common()
        listed = [f"{count} {class_name(index, class_names)}" for index, count in counts[:4]]
        return ", ".join([*listed, "..."] if len(counts) > 4 else listed) or "no object"

    def to_json(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls.of(record["boxes"], record["classes"], record["scores"], record["ignored"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Detections) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[bytes, ...]:
        return tuple(values.tobytes() for values in vars(self).values())
