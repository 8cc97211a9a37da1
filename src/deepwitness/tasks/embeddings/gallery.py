"""The gallery of an embedding model: its embeddings of all inputs of the data.

Inputs that count as the same neighbour form a *group*. With labels, those are the inputs of one
label. Without labels each input is a group of its own, together with its duplicates.
"""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError

MOST_SIMILARITIES = 2**21
"""So many similarities are held at once, however large the gallery is."""
DUPLICATE = 1 - 1e-10
"""Two embeddings of this similarity differ only by the rounding of float32."""
SAME_MODEL = 1 - 1e-6
"""Two runs of one model on one input give embeddings of at least this similarity."""
_STORED_TYPE = np.dtype("<f4")


@dataclass(frozen=True, eq=False)
class Gallery:
    embeddings: Array
    """The model's outputs as they are, shape (inputs, width)."""
    groups: Array
    """The group of each input, numbered from 0."""
    is_labelled: bool
    names: Sequence[str] = ()
    """What a report calls each input, if not by its row."""
    original: "Gallery | None" = None
    """For a second model, the first one's gallery."""
    _on_device: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def unlabelled(cls, embeddings: Array) -> Self:
        """Return a gallery in which each group has the number of its first row."""
        gallery = cls(embeddings, np.arange(len(embeddings)), is_labelled=False)
        for rows, similarities in gallery.blocks(embeddings):
            is_duplicate = similarities >= DUPLICATE
            has_direction = is_duplicate.any(1)
            gallery.groups[rows][has_direction] = is_duplicate.argmax(1)[has_direction]
        return cls(embeddings, gallery.groups, is_labelled=False)

    def __len__(self) -> int:
        return len(self.groups)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached values, which may be on this process's device."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"_on_device": {}}

    @cached_property
    def group_sizes(self) -> Array:
        return np.bincount(self.groups)

    @cached_property
    def spread(self) -> float:
        """Return the usual distance of an entry from their mean, once all have unit length."""
        directions, _ = self.on(torch.device("cpu"))
        return float(directions.var(0, correction=0).sum().sqrt())

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the embeddings at unit length, and their groups, as tensors on a device."""
        if device not in self._on_device:
            directions = unit_length(torch.tensor(self.embeddings))
            self._on_device[device] = directions.to(device), torch.tensor(self.groups).to(device)
        return self._on_device[device]

    def similarities(self, embeddings: Tensor) -> Tensor:
        """Return the cosine similarity of each embedding to each entry, shape (N, entries)."""
        directions, _ = self.on(embeddings.device)
        return unit_length(embeddings) @ directions.T

    def slices(self, count: int) -> Iterator[slice]:
        """Split so many embeddings into parts whose similarities fit into memory."""
        size = max(MOST_SIMILARITIES // len(self), 1)
        return (slice(start, start + size) for start in range(0, count, size))

    def blocks(self, embeddings: Array) -> Iterator[tuple[slice, Array]]:
        """Yield some rows of `embeddings` at a time, with their similarities."""
        for rows in self.slices(len(embeddings)):
            yield rows, self.similarities(torch.tensor(embeddings[rows])).numpy()

    def name(self, row: int) -> str:
        return self.names[row] if self.names else f"row {row}"

    def rows_of(self, embeddings: Array) -> Array:
        """Return the entry of each seed, given its embedding. Duplicates may get the same one."""
        return np.concatenate([block.argmax(1) for _, block in self.blocks(embeddings)])

    def is_like(self, other: "Gallery") -> bool:
        """Return whether two galleries are equal, apart from the rounding of the embeddings."""
        if self.embeddings.shape != other.embeddings.shape or self.is_labelled != other.is_labelled:
            return False
        ours, theirs = (gallery.on(torch.device("cpu"))[0] for gallery in (self, other))
        are_near = (ours - theirs).square().sum(1) <= 2 * (1 - SAME_MODEL)
        return bool(are_near.all()) and np.array_equal(self.groups, other.groups)

    def to_json(self) -> dict[str, Any]:
        content = base64.b64encode(self.embeddings.astype(_STORED_TYPE).tobytes()).decode()
        return {
            "embeddings": content,
            "groups": self.groups.tolist(),
            "labelled": self.is_labelled,
            "names": list(self.names),
            "original": None if self.original is None else self.original.to_json(),
        }

    @classmethod
    def from_json(cls, record: Any) -> Self:
        try:
            groups = np.array(record["groups"], dtype=np.int64)
            values = np.frombuffer(base64.b64decode(record["embeddings"]), _STORED_TYPE)
            original = None if record["original"] is None else cls.from_json(record["original"])
            embeddings = values.reshape(len(groups), -1)
            return cls(embeddings, groups, bool(record["labelled"]), record["names"], original)
        except (KeyError, TypeError, ValueError):
            raise InputError(
                "the gallery of the embedding task cannot be read.\n"
                "It is made from the data, so leave it out of --task, or make the suite again."
            ) from None


def unit_length(embeddings: Tensor) -> Tensor:
    """Return the rows at length 1, in float64. A row of zeros stays as it is."""
    return functional.normalize(embeddings.double(), dim=1, eps=1e-100)
