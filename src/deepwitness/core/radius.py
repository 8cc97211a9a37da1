"""The radius of a region, as the user gave it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Radius:
    """A distance in the data's own units, or a share such as `5%` or `30dB`."""

    amount: float
    relative: bool = False
    """Whether `amount` is a share: of a feature's range, a text's words or a recording's level."""
    text: str = ""
    """The user's own spelling, such as `8/255`."""

    @property
    def in_decibels(self) -> bool:
        return self.text.lower().endswith("db")


UNLIMITED = Radius(math.inf)
