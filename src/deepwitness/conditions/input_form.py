"""`InputForm`: what conditions must know about a data set, in a form that a suite can store."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from deepwitness.conditions.condition import UnsuitedError
from deepwitness.conditions.feature_statistics import FeatureStatistics
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.features import Features
from deepwitness.core.images import ImageLayout, image_layout
from deepwitness.core.text import AUDIO, LAST_CHARACTER
from deepwitness.data.dataset import Dataset

PICTURES, TABLES, SERIES, TEXTS, OTHER = "pictures", "tables", "series", "texts", "other arrays"
WHITE = 255
"""Conditions see a picture's values on the scale from 0 to this."""
_CENTRED_WHITES = (0.5, 1, 127, 127.5, 128)
"""Pixels that are only shifted and scaled run from about minus one of these to it."""
_PROBES = 8


@dataclass(frozen=True)
class InputForm:
    kind: str
    """This is `PICTURES`, `TABLES`, `SERIES`, `AUDIO`, `TEXTS` or `OTHER`."""
    shape: Shape
    low: Array
    """The lower end of the valid range: a scalar, or a value per feature."""
    high: Array
    levels: int | None = None
    """The number of grid points per unit, or None for continuous data."""
    features: Features = field(default_factory=Features)
    channels_last: bool | None = None
    bgr: bool = False
    black_and_white: tuple[float, float] | None = None
    """A picture's values for black and for white, or None if they are not known."""
    channel_axis: int | None = None
    """In a series, this axis of one input counts the channels."""
    rate: int | None = None
    """Audio has this many samples in a second."""
    statistics: FeatureStatistics | None = None
    """Tables and series have these."""

    @classmethod
    def of(cls, data: Dataset, bgr: bool = False) -> Self:
        """Return the form of a data set, whose pictures may have their colours in `bgr` order."""
        if data.is_text:
            return cls(TEXTS, data.shape, np.array(0), np.array(LAST_CHARACTER))
        kind, (low, high) = _kind(data), data.required_range()
        return cls(
            kind,
            data.shape,
            low,
            high,
            data.levels,
            data.features,
            data.channels_last,
            bgr,
            _black_and_white(data) if kind == PICTURES else None,
            data.channel_axis,
            data.rate,
            FeatureStatistics.of(data) if kind in (TABLES, SERIES) else None,
        )

    @property
    def layout(self) -> ImageLayout:
        layout = image_layout(self.shape, self.channels_last)
        assert layout is not None
        return layout

    @cached_property
    def flat_range(self) -> tuple[Array, Array]:
        """Return the valid range of a flattened input."""
        return self.low.ravel(), self.high.ravel()

    @cached_property
    def integer_ranges(self) -> tuple[Array, Array, Array]:
        """Return the flat indices of the integer features, and their least and greatest values."""
        columns = np.array(self.features.integer, dtype=int)
        low, high = (np.broadcast_to(side, self.shape).ravel() for side in (self.low, self.high))
        return columns, np.ceil(low[columns]), np.floor(high[columns])

    @cached_property
    def may_change(self) -> Array:
        """Return which flat features are free. A gap mark is frozen only for attacks."""
        free = np.ones(np.prod(self.shape), dtype=bool)
        free[list(self.features.frozen)] = False
        free[self.statistics.gap_marks if self.statistics else []] = True
        return free

    def require(self, *kinds: str) -> None:
        """Refuse a condition unless the inputs are of one of these kinds."""
        if self.kind not in kinds:
            listed = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
            objection = f"is for {listed}, and the data is read as {self.kind}."
            if PICTURES in kinds and self.kind == TABLES and image_layout(self.shape):
                objection += "\nIf each row is a picture, give them as an array with its --range."
            raise UnsuitedError(objection)

    def require_pixels(self) -> None:
        """Refuse a condition unless the inputs are pictures whose black and white are known."""
        self.require(PICTURES)
        if self.black_and_white is None:
            raise UnsuitedError(
                f"must know black and white, but the pictures' range, {self.low:g} to "
                f"{self.high:g}, looks normalised.\nGive the pixels themselves, and pass the "
                "model's normalisation as --mean and --std."
            )

    def describe(self) -> dict[str, Any]:
        """Return the form as JSON, but for the range, the grid and the constraints on features.

        A region's description holds those.
        """
        optional = {
            "bgr": self.bgr,
            "black_and_white": self.black_and_white and list(self.black_and_white),
            "rate": self.rate,
            "statistics": self.statistics and self.statistics.describe(),
        }
        described = {"kind": self.kind, "shape": list(self.shape)}
        if self.channel_axis is not None:
            described["channel_axis"] = self.channel_axis  # type: ignore[assignment]
        return described | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_description(cls, region: dict[str, Any]) -> Self:
        """Return the form that a stored region has under the key `inputs`."""
        stored = region["inputs"]
        ends, statistics = stored.get("black_and_white"), stored.get("statistics")
        return cls(
            stored["kind"],
            tuple(stored["shape"]),
            np.array(region["low"]),
            np.array(region["high"]),
            region["levels"],
            Features.from_description(region),
            region.get("channels_last"),
            stored.get("bgr", False),
            ends and (ends[0], ends[1]),
            stored.get("channel_axis"),
            stored.get("rate"),
            statistics and FeatureStatistics.from_description(statistics),
        )


def _kind(data: Dataset) -> str:
    if data.rate:
        return AUDIO
    if data.channel_axis is not None:
        return SERIES
    has_own_ranges = data.range is not None and data.range[0].ndim > 0
    is_table = data.columns or data.features or has_own_ranges
    if not is_table and image_layout(data.shape, data.channels_last):
        return PICTURES
    return TABLES if len(data.shape) == 1 else OTHER


def _black_and_white(data: Dataset) -> tuple[float, float] | None:
    """Return the values of black and white. Standardised pixels do not show them."""
    low, high = map(float, data.required_range())
    if data.raw.dtype == np.uint8:
        return 0.0, min(high, WHITE / data.divisor)
    is_centred = high in _CENTRED_WHITES and -low in _CENTRED_WHITES and high + low >= -1
    return (low, high) if low == 0 or is_centred or has_eight_bits(data, low, high) else None


def has_eight_bits(data: Dataset, black: float, white: float) -> bool:
    """Return whether the first pictures take only the 256 values from black to white."""
    pixels = (data.batch(0, _PROBES).numpy() - black) * (WHITE / (white - black))
    return bool(np.abs(pixels - pixels.round()).max() < 0.05)
