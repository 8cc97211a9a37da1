"""A set of requirement ids that takes one bit for each."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy

MANY_IDS = 2**16
"""More ids than this are added faster, and in less memory, through a mask of the whole set."""


class Bits:
    """A bit set in which id `i` is bit `i % 8` of byte `i // 8`. It grows when a larger id is
    added.

    Once it is asked about ids on an accelerator, it keeps a copy of its bytes there, so that a
    criterion can leave out what is covered without bringing anything back to the host.
    """

    def __init__(self, size: int = 0, packed: Array | None = None) -> None:
        self.size = size
        self.packed = np.zeros(-(-size // 8), dtype=np.uint8) if packed is None else packed
        self._on_device: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size, self.packed)

    @classmethod
    def of(cls, ids: Array, size: int = 0) -> Self:
        """Return the set that holds these ids."""
        bits = cls(size)
        bits.add(ids)
        return bits

    def __getitem__(self, ids: Array) -> Array:
        """Return for each id whether it is in the set."""
        return np.asarray(self.packed[ids >> 3] >> (ids & 7).astype(np.uint8) & 1).view(bool)

    def contains(self, ids: Tensor) -> Tensor:
        """Return for each id whether it is in the set, on the device of the ids."""
        return (self._bytes_on(ids.device)[ids >> 3] >> (ids & 7).byte() & 1).bool()

    def add_on_device(self, ids: Tensor, is_new: Tensor) -> None:
        """Add the ids that are marked as new to the device's copy, without waiting for the device.

        They must be distinct and not yet in the set. The set itself has them after `fetch`.
        """
        bits = is_new.byte() << (ids & 7).byte()
        # PyTorch has no scatter with "or", but a sum of distinct bits is the same.
        self._bytes_on(ids.device).index_add_(0, ids.clamp(min=0).flatten() >> 3, bits.flatten())

    def fetch(self) -> None:
        """Take over what `add_on_device` has added."""
        assert self._on_device is not None
        self.packed = to_numpy(self._on_device)

    def _bytes_on(self, device: torch.device) -> Tensor:
        if self._on_device is None or self._on_device.device != device:
            self._on_device = torch.tensor(self.packed, device=device)
        return self._on_device

    def changed(self) -> None:
        """Drop the copy on the device, after `packed` has been written to directly."""
        self._on_device = None

    def __or__(self, other: "Bits") -> "Bits":
        size = max(self.size, other.size)
        return Bits(size, self._padded(size) | other._padded(size))

    def __and__(self, other: "Bits") -> "Bits":
        return Bits(self.size, self.packed & other._padded(self.size))

    def __sub__(self, other: "Bits") -> "Bits":
        return Bits(self.size, self.packed & ~other._padded(self.size))

    def add(self, ids: Array) -> None:
        if len(ids) and (size := int(ids.max()) + 1) > self.size:
            self.size, self.packed = size, self._padded(size)
            self.changed()
        if len(ids) > max(len(self.packed), MANY_IDS):
            mask = np.zeros(self.size, dtype=bool)
            mask[ids] = True
            self.packed |= np.packbits(mask, bitorder="little")
            self.changed()
            return
        np.bitwise_or.at(self.packed, ids >> 3, np.uint8(1) << (ids & 7).astype(np.uint8))
        if (copy := self._on_device) is not None and len(ids):
            touched = np.unique(ids >> 3)
            copy[touched] = torch.as_tensor(self.packed[touched], device=copy.device)

    def mask(self, start: int = 0, stop: int | None = None) -> Array:
        """Return for each id from `start` to `stop` whether it is in the set."""
        stop = self.size if stop is None else stop
        bits = np.unpackbits(self.packed[start >> 3 : -(-stop // 8)], bitorder="little")
        return bits[start & 7 :][: stop - start].view(bool)

    def count(self, start: int = 0, stop: int | None = None) -> int:
        """Return how many of the ids from `start` to `stop` are in the set."""
        stop = self.size if stop is None else stop
        # Whole words are counted as they are, and the two ragged ends bit by bit.
        first, last = min(-(-start // 64) * 64, stop), max(stop // 64 * 64, start)
        if first >= last:
            return int(self.mask(start, stop).sum())
        words = self.packed[first >> 3 : last >> 3].view(np.uint64)
        ends = self.mask(start, first).sum() + self.mask(last, stop).sum()
        return int(np.bitwise_count(words).sum(dtype=np.int64) + ends)

    def first_absent(self, start: int, stop: int, most: int) -> Array:
        """Return up to `most` of the lowest ids from `start` to `stop` that are not in the set."""
        absent = np.zeros(0, dtype=np.int64)
        while start < stop and len(absent) < most:
            present = self.mask(start, min(start + 2**16, stop))
            absent = np.append(absent, start + np.flatnonzero(~present))
            start += len(present)
        return absent[:most]

    def _padded(self, size: int) -> Array:
        length = -(-size // 8)
        missing = length - len(self.packed)
        return np.pad(self.packed, (0, missing)) if missing > 0 else self.packed[:length]
