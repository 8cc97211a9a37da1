"""Meets many goals of one channel at once, by repeating a small pattern all over the input.

A convolution treats all positions alike. So a *tile* that takes one neuron past its bound does the
same for the channel's other neurons, wherever the pattern repeats. Gradient ascent finds the tile
on a single *window*, which is a neuron's receptive field. Shifted copies of the pattern then reach
the positions in between, so the smaller the tile, the fewer tests are needed.

A tile holds relative positions in the region: 0 is a feature's lowest value and 1 its highest.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.budget import round_size
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.generators.parts.ascent import ascend
from deepwitness.graph.fields import Field

NAME = "tiles"
SIDES = (2, 3, 4, 6)
"""The sides of the tiles that are tried, in positions of the layer."""
STEPS = 6
LEAST_DENSITY = 0.3
"""A shifted copy must meet two goals, and this share of the number of windows that fit into an
input. Other methods pack sparser goals into fewer tests."""
MOST_ATTEMPTS = 2


@dataclass(frozen=True)
class _Channel:
    """The open goals of one channel that all ask for high values, or all for low ones."""

    index: int
    sign: int
    """1 if the goals ask for high values, and else -1."""
    goals: Array
    """Their indices in the search's frontier."""
    positions: Array
    heights: Array
    """What each neuron's value, times the `sign`, must exceed."""


@dataclass(frozen=True)
class _Copy:
    """One input to propose: a tile that is repeated over the whole region of a seed."""

    tile: Tensor
    side: int
    origin: Array
    """The (row, column) of the input at which one of the repeats begins."""
    seed: int
    goals: int
    """How many goals it should meet."""


def can_tile(setting: Setting) -> bool:
    """Return whether each feature may change without regard to the others."""
    region = setting.region
    return isinstance(region, Ball) and region.norm == "linf" and not region.features


class Tiles:
    """Pursues the goals of one convolutional layer, in an L-infinity region."""

    def __init__(self, layer: int, field: Field) -> None:
        self._layer, self._field = layer, field
        self._attempts: Counter[tuple[int, int]] = Counter()
        """For each channel and sign, how often a tile has been sought."""
        fitting = math.ceil((field.window.size / field.window.stride).max())
        self._sides = np.unique(np.minimum(SIDES, fitting))
        windows_per_input = math.prod(field.canvas[1:]) / field.window.size.prod()
        self._least_per_copy = max(2, LEAST_DENSITY * windows_per_input)

    def propose(self, search: Search) -> Proposal | None:
        channels = self._choose(search)
        if not channels:
            return None
        # Each channel is tried at the place, and around the seed, of one of its goals.
        picks = [search.rng.integers(len(channel.goals)) for channel in channels]
        goals = np.array([c.goals[pick] for c, pick in zip(channels, picks, strict=True)])
        places = np.array([c.positions[pick] for c, pick in zip(channels, picks, strict=True)])
        seeds = search.corpus.seed_of[to_numpy(search.frontier.closest[goals, 0])]
        tiles, heights = self._find_tiles(search, channels, places, seeds)
        copies = [
            copy
            for row, channel in enumerate(channels)
            for copy in self._copies(channel, tiles[row], heights[row], seeds[row])
        ]
        copies = sorted(copies, key=lambda copy: -copy.goals)[: 2 * search.model.batch_size]
        if not copies:
            return Proposal.empty(NAME)
        patterns = self._repeat(
            torch.stack([copy.tile for copy in copies]),
            np.array([copy.side for copy in copies]),
            np.array([copy.origin for copy in copies]),
            self._field.canvas,
        )
        seeds = np.array([copy.seed for copy in copies])
        inputs = search.region.box(seeds).at(self._field.as_inputs(patterns))
        return Proposal(NAME, inputs, search.corpus.seed_tests[seeds])

    def _copies(self, channel: _Channel, tiles: Tensor, heights: Array, seed: int) -> list[_Copy]:
        """Return the useful shifts of the tile that should meet the most goals for each test."""
        met = channel.heights < heights[:, None]
        best = int((met.sum(1) / self._sides**2).argmax())
        side, window = int(self._sides[best]), self._field.window
        shifts, counts = np.unique(channel.positions[met[best]] % side, return_counts=True, axis=0)
        return [
            _Copy(tiles[best], side, shift * window.stride + window.offset, seed, count)
            for shift, count in zip(shifts, counts.tolist(), strict=True)
            if count >= self._least_per_copy
        ]

    def _choose(self, search: Search) -> list[_Channel]:
        """Return the channels with the most open goals, as many as one step can afford."""
        indices = search.frontier.open_in(self._layer)
        goals = search.frontier.goals[indices]
        numbers, positions = self._field.locate(goals.neuron)
        # A goal with two finite ends has the sign 0, and is left to the other methods.
        signs = np.isinf(goals.upper).astype(int) - np.isinf(goals.lower)
        heights = np.where(signs > 0, goals.lower, -goals.upper)
        counts = Counter(zip(numbers.tolist(), signs.tolist(), strict=True))
        least = self._least_per_copy * self._sides[0] ** 2
        worthwhile = [
            key
            for key, count in counts.most_common()
            if key[1] and count >= least and self._attempts[key] < MOST_ATTEMPTS
        ]
        worthwhile.sort(key=lambda key: self._attempts[key])
        affordable = search.model.cost().per_input * search.model.batch_size / 4
        capacity = int(affordable / self._field.cost.per_input / len(self._sides))
        channels = []
        for number, sign in worthwhile[: min(max(capacity, 1), search.model.batch_size)]:
            self._attempts[number, sign] += 1
            rows = np.flatnonzero((numbers == number) & (signs == sign))
            channels.append(_Channel(number, sign, indices[rows], positions[rows], heights[rows]))
        return channels

    def _find_tiles(
        self, search: Search, channels: list[_Channel], places: Array, seeds: Array
    ) -> tuple[Tensor, Array]:
        """Return a tile of each side for each channel, and the height that it reaches.

        Both are indexed by the channel and the side. A tile is the top left corner of a tensor of
        the window's shape.
        """
        field, count = self._field, len(channels) * len(self._sides)
        owners, sizes = np.divmod(np.resize(np.arange(count), round_size(count)), len(self._sides))
        numbers = search.tensor(np.array([channel.index for channel in channels])[owners])
        signs = search.tensor(np.array([channel.sign for channel in channels])[owners])
        highest = np.array([channel.heights.max() for channel in channels], np.float32)
        aims = search.tensor(highest[owners]) + search.margin(self._layer)
        features, _ = field.features(places, search.device)
        box = search.region.box(seeds).windows(
            lambda side: side.flatten(1).gather(1, features.flatten(1)).view(features.shape)[owners]
        )

        def objective(tiles: Tensor, rows: Array) -> tuple[Tensor, Tensor]:
            origins = np.zeros((len(rows), 2), dtype=np.int64)
            patterns = self._repeat(tiles, self._sides[sizes[rows]], origins, tiles.shape[1:])
            windows = torch.lerp(box.lower[rows], box.upper[rows], patterns)
            values = field.run(windows, places[owners[rows]])
            heights = signs[rows] * values.gather(1, numbers[rows, None])[:, 0]
            return heights, heights >= aims[rows]

        anywhere = Box(torch.zeros_like(box.lower), torch.ones_like(box.lower))
        starts = anywhere.uniform(search.rng)
        tiles, heights = ascend(objective, starts, anywhere, STEPS, field.cost, search.budget)
        shape = len(channels), len(self._sides)
        return tiles[:count].view(*shape, *tiles.shape[1:]), to_numpy(heights)[:count].reshape(
            shape
        )

    def _repeat(
        self, tiles: Tensor, sides: Array, origins: Array, shape: tuple[int, ...]
    ) -> Tensor:
        """Return maps of this shape that repeat the tiles, with a corner at each of the origins."""
        window = self._field.window
        periods = sides[:, None] * window.stride
        rows, columns = (
            ((np.arange(length) - origins[:, [axis]]) % periods[:, [axis]]).clip(
                max=window.size[axis] - 1
            )
            for axis, length in enumerate(shape[1:])
        )
        sources = rows[:, None, :, None] * window.size[1] + columns[:, None, None, :]
        indices = torch.as_tensor(sources, device=tiles.device).flatten(2)
        return tiles.flatten(2).gather(2, indices.expand(-1, shape[0], -1)).view(-1, *shape)
