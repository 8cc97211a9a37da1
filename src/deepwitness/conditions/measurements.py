"""The natural faults of tables, series and audio.

A table's input is a row of features, a series has shape (steps, channels), and a recording is its
samples without the padding. `SD` stands for a feature's standard deviation in the data. A fault may
leave the range or the grid, and change frozen features, since its result is then made valid.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.random import RandomState

from deepwitness.conditions import CONDITIONS, audio
from deepwitness.conditions.condition import EITHER_WAY, Condition, Stage, UnsuitedError, percent
from deepwitness.conditions.input_form import SERIES, TABLES, InputForm
from deepwitness.core.arrays import Array
from deepwitness.core.text import AUDIO

OUTLIER_SIZE = 4
"""An outlier is this many standard deviations from the true value."""


@dataclass(frozen=True)
class _Columns:
    """The columns of a table, or the channels of a series, that a fault may change."""

    form: InputForm

    @cached_property
    def medians(self) -> Array:
        assert self.form.statistics is not None
        return np.array(self.form.statistics.medians)

    @cached_property
    def spreads(self) -> Array:
        """Return each feature's standard deviation, or 0 if it is frozen or not a number."""
        form = self.form
        assert form.statistics is not None
        spreads = np.array(form.statistics.spreads)
        spreads[[*self.frozen, *form.features.categorical, *form.statistics.gap_marks]] = 0
        return spreads

    @cached_property
    def frozen(self) -> set[int]:
        form, frozen = self.form, np.array(self.form.features.frozen, dtype=int)
        if form.channel_axis is not None:
            frozen = np.unravel_index(frozen, form.shape)[form.channel_axis]
        return set(frozen.tolist())

    @cached_property
    def categories(self) -> list[list[int]]:
        """Return the one-hot groups of which no feature is frozen."""
        return [list(group) for group in self.form.features.one_hot if not {*group} & self.frozen]

    @cached_property
    def cells(self) -> Array:
        """Return for each feature the first feature of its column, or -1 if that is frozen."""
        assert self.form.statistics is not None
        cells = np.arange(len(self.medians))
        cells[[*self.frozen, *self.form.features.categorical]] = -1
        for group in self.categories:
            cells[group] = group[0]
        for mark in self.form.statistics.gap_marks:
            cells[mark] = cells[mark - 1]
        return cells

    def present(self, values: Array) -> Array:
        """Return each feature's spread in this input, which is 0 where its number is missing."""
        assert self.form.statistics is not None
        spreads = self.spreads.copy()
        for mark in self.form.statistics.gap_marks:
            if values[mark]:
                spreads[mark - 1] = 0
        return spreads


NumericFault = Callable[[_Columns, Array, float, RandomState], Array]


def _of_numbers(
    form: InputForm,
    stage: Stage,
    strengths: tuple[float, ...],
    words: Callable[[float], str],
    fault: NumericFault,
) -> Condition:
    columns = _Columns(form)
    if not columns.spreads.any():
        raise UnsuitedError("changes numbers, and each of the data's is frozen or constant.")
    return Condition(stage, strengths, words, partial(fault, columns))


def _of_values(share: float) -> str:
    return f"{percent(share)} of values"


@CONDITIONS.register("noise")
def noise(form: InputForm) -> Condition:
    """Adds Gaussian noise to the numbers of a table or a series, or to audio."""
    form.require(TABLES, SERIES, AUDIO)
    if form.kind == AUDIO:
        return audio.white_noise()

    def noisy(columns: _Columns, values: Array, sigma: float, rng: RandomState) -> Array:
        return values + sigma * columns.present(values) * rng.normal(size=values.shape)

    sigmas = 0, 0.05, 0.1, 0.2, 0.35, 0.5
    return _of_numbers(form, Stage.SENSOR, sigmas, "sigma {:.3g} SD".format, noisy)


@CONDITIONS.register("drift")
def drift(form: InputForm) -> Condition:
    """Shifts each number of a table up or down. In a series or audio, the shift grows with time."""
    form.require(TABLES, SERIES, AUDIO)
    if form.kind == AUDIO:
        return audio.drifting_offset()

    def drifted(columns: _Columns, values: Array, size: float, rng: RandomState) -> Array:
        shifts = size * columns.present(values) * (2 * rng.randint(2, size=values.shape[-1]) - 1)
        if form.kind == SERIES:
            shifts = shifts * np.linspace(0, 1, len(values) + 1)[1:, None]
        return np.asarray(values + shifts)

    sizes = 0, 0.1, 0.2, 0.4, 0.7, 1
    condition = _of_numbers(form, Stage.SCENE, sizes, "{:.3g} SD".format, drifted)
    return replace(condition, directions=EITHER_WAY)


@CONDITIONS.register("clipping")
def clipping(form: InputForm) -> Condition:
    """Cuts off the values that are far from a feature's median, or the peaks of audio."""
    form.require(TABLES, SERIES, AUDIO)
    if form.kind == AUDIO:
        return audio.clipped_peaks()

    def clipped(columns: _Columns, values: Array, tightness: float, _: RandomState) -> Array:
        reach = columns.present(values) / tightness
        limited = values.clip(columns.medians - reach, columns.medians + reach)
        return np.where(reach > 0, limited, values)

    # The strength is one over the limit, since the limit at severity 0 is infinite.
    tightness = tuple(1 / limit for limit in (math.inf, 3, 2, 1.5, 1, 0.5))
    return _of_numbers(form, Stage.SENSOR, tightness, lambda t: f"beyond {1 / t:.3g} SD", clipped)


@CONDITIONS.register("outliers")
def outliers(form: InputForm) -> Condition:
    """Moves some numbers of a table or a series by four standard deviations."""
    form.require(TABLES, SERIES)

    def spiked(columns: _Columns, values: Array, share: float, rng: RandomState) -> Array:
        chance, side = rng.random_sample((2, *values.shape))
        jumps = OUTLIER_SIZE * columns.present(values) * np.where(side < 0.5, -1, 1)
        return np.asarray(values + jumps * (chance < share))

    return _of_numbers(form, Stage.SENSOR, (0, 0.01, 0.02, 0.05, 0.1, 0.2), _of_values, spiked)


@CONDITIONS.register("rounding")
def rounding(form: InputForm) -> Condition:
    """Records the numbers of a table or a series in coarse steps."""
    form.require(TABLES, SERIES)

    def rounded(columns: _Columns, values: Array, size: float, _: RandomState) -> Array:
        steps = size * columns.present(values)
        counts = ((values - columns.medians) / np.where(steps > 0, steps, 1)).round()
        return np.where(steps > 0, columns.medians + counts * steps, values)

    sizes = 0, 0.1, 0.25, 0.5, 1, 2
    return _of_numbers(form, Stage.STORAGE, sizes, "steps of {:.3g} SD".format, rounded)


@CONDITIONS.register("missing_values")
def missing_values(form: InputForm) -> Condition:
    """Loses cells of a table, readings of a series, or packets of audio."""
    form.require(TABLES, SERIES, AUDIO)
    if form.kind == AUDIO:
        return audio.lost_packets(form)
    assert form.statistics is not None
    columns, missing = _Columns(form), np.array(form.statistics.missing)
    if (columns.cells < 0).all():
        raise UnsuitedError("has nothing to change, since every feature is frozen.")

    def without_cells(row: Array, share: float, rng: RandomState) -> Array:
        lost = (rng.random_sample(len(row)) < share)[columns.cells] & (columns.cells >= 0)
        return np.where(lost, missing, row)

    def without_readings(series: Array, share: float, rng: RandomState) -> Array:
        arrived = rng.random_sample(series.shape) >= share
        latest = np.maximum.accumulate(np.where(arrived, np.arange(len(series))[:, None], -1))
        return np.where(latest < 0, missing, np.take_along_axis(series, latest, axis=0))

    change = without_cells if form.kind == TABLES else without_readings
    return Condition(Stage.STORAGE, (0, 0.05, 0.1, 0.2, 0.3, 0.5), _of_values, change)


@CONDITIONS.register("wrong_categories")
def wrong_categories(form: InputForm) -> Condition:
    """Replaces some of a table's categories by others."""
    form.require(TABLES)
    groups = [group for group in _Columns(form).categories if _choices(form, group) > 1]
    if not groups:
        raise UnsuitedError("changes categories, and the table has none that may change.")

    def mixed_up(row: Array, share: float, rng: RandomState) -> Array:
        row = row.copy()
        for group, (chance, pick) in zip(groups, rng.random_sample((len(groups), 2)), strict=True):
            if chance < share:
                choices = _choices(form, group)
                true = row[group].argmax() if row[group].any() else len(group)
                wrong = (true + 1 + int(pick * (choices - 1))) % choices
                row[group] = np.arange(len(group)) == wrong
        return row

    shares = 0, 0.02, 0.05, 0.1, 0.2, 0.3
    return Condition(Stage.SENSOR, shares, lambda s: f"{percent(s)} of categories", mixed_up)


def _choices(form: InputForm, group: list[int]) -> int:
    """Return the number of a group's categories, of which the last may have no column."""
    return len(group) + (tuple(group) in form.features.may_be_empty)


@CONDITIONS.register("stuck_sensor")
def stuck_sensor(form: InputForm) -> Condition:
    """Makes one channel of a series repeat a reading for a while."""
    form.require(SERIES)

    def stuck(columns: _Columns, series: Array, share: float, rng: RandomState) -> Array:
        channel, length = rng.choice(np.flatnonzero(columns.spreads)), round(share * len(series))
        start, series = int(rng.random_sample() * (len(series) - length)), series.copy()
        series[start + 1 : start + 1 + length, channel] = series[start, channel]
        return series

    shares = 0, 0.05, 0.1, 0.2, 0.35, 0.5
    return _of_numbers(form, Stage.SENSOR, shares, lambda s: f"{percent(s)} of the steps", stuck)


@CONDITIONS.register("delay")
def delay(form: InputForm) -> Condition:
    """Makes a series arrive late. Its first reading fills the start."""
    form.require(SERIES)

    def late(_: _Columns, series: Array, share: float, __: RandomState) -> Array:
        sources = np.arange(len(series)) - round(share * len(series))
        return np.asarray(series.take(sources, axis=0, mode="clip"))

    shares = 0, 0.02, 0.05, 0.1, 0.15, 0.25
    return _of_numbers(form, Stage.SCENE, shares, lambda s: f"{percent(s)} of the steps", late)
