"""A sign test of whether a model is more accurate with one preprocessing than with another."""

import math

from deepwitness.core.arrays import Array


def clearly_better(rival: Array, default: Array) -> bool:
    """Return whether `rival` beats `default`. Each says which of the same inputs are correct.

    The rival must win a sign test at two standard deviations, which takes five inputs or more.
    """
    wins, losses = int((rival & ~default).sum()), int((default & ~rival).sum())
    return wins - losses > 2 * math.sqrt(wins + losses)
