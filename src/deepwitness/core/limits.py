"""Limits on the size of what a file may contain. Each lies far above real use, and the manual lists
them."""

from deepwitness.core.errors import InputError

UNPACKED_BYTES = 2**30
UNPACKED_RATIO = 100
"""A file may unpack to `UNPACKED_BYTES`, or to this many times its size if that is more."""
PIXELS = 100_000_000
"""The most pixels in one image file."""
NODES = 200_000
"""The most operators, layers or steps in one model."""
VALUES = 2**28
"""The most values in one tensor, for one input."""
NESTING = 32
"""The deepest nesting of models within models, and of graphs within graphs."""


def unpacked_limit(packed: int) -> int:
    return max(UNPACKED_BYTES, UNPACKED_RATIO * packed)


def check_unpacked(name: object, unpacked: int, packed: int) -> None:
    if unpacked > unpacked_limit(packed):
        raise InputError(
            f"{name} has {packed:,} bytes, and would unpack to {unpacked:,} or more. The limit is "
            f"1 GiB, or {UNPACKED_RATIO} times the file's size.\n"
            "If the file is sound, save it without compression."
        )


def check_nodes(name: object, nodes: int) -> None:
    _check(f"{name} has {nodes:,} operators", nodes, NODES)


def check_values(name: object, values: int) -> None:
    _check(f"{name} has a tensor of {values:,} values for one input", values, VALUES)


def check_nesting(name: object, depth: int) -> None:
    _check(f"{name} is nested {depth} or more levels deep", depth, NESTING)


def _check(finding: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InputError(f"{finding}, and the limit is {limit:,}.\nCheck that it is not damaged.")
