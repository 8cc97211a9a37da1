"""What a PyTorch Dataset or DataLoader shows about its items before they are read."""

from typing import Any

from torch.utils import data

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def is_indexed(source: Any) -> bool:
    return isinstance(source, data.Dataset) and not isinstance(source, data.IterableDataset)


def yields_batches(source: Any) -> bool | None:
    """Return whether the items are batches, or None if that depends on the first item."""
    if isinstance(source, data.DataLoader):
        batched = source.batch_sampler is not None or isinstance(source.sampler, data.BatchSampler)
        return batched or None
    return False if is_indexed(source) else None


def announced_length(source: Any) -> int:
    """Return the number of items that the source announces, or 0."""
    try:
        return len(source)
    except Exception:
        return 0


def order_notes(source: Any) -> list[str]:
    if not isinstance(source, data.DataLoader):
        return []
    notes = []
    outer = source.sampler if source.batch_sampler is None else source.batch_sampler
    sampler = getattr(outer, "sampler", outer)
    if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True:
        notes.append("The DataLoader shuffles, so rows are numbered in the order they were read.")
    if getattr(outer, "drop_last", False):
        notes.append("The DataLoader has drop_last set, so an incomplete last batch is left out.")
    return notes
