"""How much memory the process may still take, and recognising that it has run out."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from deepwitness.core.errors import InputError

MOST_HALVINGS = 9
"""No batch has more than 512 rows, so after this many halvings every batch has one."""
_PHRASES = (
    *("can't allocate memory", "Failed to allocate memory", "bad_alloc"),  # The CPU.
    *("out of memory", "Invalid buffer size"),  # CUDA's driver, and MPS.
    *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS, cuDNN and their siblings.
    "unable to find an engine",  # No algorithm of cuDNN has room for its workspace.
)
"""Only PyTorch's own allocator for CUDA has a class of error. The others say one of these."""
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For versions 2 and 1 of Linux's control groups, by their controller: the files with a group's
limit and usage, and the name in `memory.stat` of the cached files that the system would drop."""


class TooLittleMemoryError(InputError):
    """Memory has run out even for one input at a time."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"the {place} has too little memory for one input of the model.\n"
            "Free some, or pass another --device."
        )


def lacks_memory(error: BaseException) -> bool:
    """Return whether an error, or its cause, says that memory has run out."""
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError | TooLittleMemoryError)
        or any(phrase in str(error) for phrase in _PHRASES)
        or (error.__cause__ is not None and lacks_memory(error.__cause__))
    )


def free_bytes(root: Path = Path("/")) -> float:
    """Return the host's free memory, within any container's limit. It is known only on Linux.

    There a process that takes more is killed, without an error from which it could recover.
    """
    free = [math.inf]
    with suppress(OSError, KeyError, ValueError):
        free.append(1024 * _figures(root / "proc/meminfo")["MemAvailable:"])
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _GROUP_FILES:
                free += _free_in_groups(root / "sys/fs/cgroup", controller, Path(group))
    return max(min(free), 0)


def _free_in_groups(mount: Path, controller: str, group: Path) -> Iterator[int]:
    """Yield the free bytes of this control group and of each above it, if it has a limit."""
    limit_file, usage_file, cached = _GROUP_FILES[controller]
    for each in (group, *group.parents):
        folder = mount / controller / each.relative_to("/")
        # A container sees only its own groups, and a group without a limit says "max".
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            yield limit - usage + _figures(folder / "memory.stat").get(cached, 0)


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
