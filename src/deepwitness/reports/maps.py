"""A small picture of each layer, in which every coverage requirement has its state's colour."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from deepwitness.core.arrays import Array
from deepwitness.core.images import MAX_CHANNELS
from deepwitness.reports.pictures import data_url
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import StoredCriterion

COVERED, UNREACHABLE, OPEN, TRANSPARENT = range(4)
PALETTE = (33, 102, 172), (139, 148, 158), (255, 200, 87), (0, 0, 0)
"""The colour of each state, as in the style sheet."""
MOST_REQUIREMENTS = 2**24
"""A criterion with more requirements gets no maps."""
LAYERS_SHOWN = 60
MOST_PIXELS = 2**16
"""A convolutional layer up to this size is drawn in its own shape."""
MOST_CELLS = 2**12
"""Any other layer is drawn in at most this many cells."""
MOST_LARGE_CELLS, LARGE_CELL_SIDE = 512, 7
"""Up to this many cells are drawn as squares with sides of this many pixels."""
WIDTH_PER_HEIGHT = 2


@dataclass(frozen=True)
class LayerMap:
    layer: str
    url: str
    caption: str


def layer_maps(suite: Suite, criterion: StoredCriterion) -> list[LayerMap]:
    """Return a map for each of the first layers, or none if the criterion has no layers to show."""
    if not criterion.groups or criterion.total > MOST_REQUIREMENTS:
        return []
    covered, unreachable = suite.covered(criterion), suite.unreachable(criterion)
    maps, stop = [], 0
    for layer, size in islice(criterion.groups.items(), LAYERS_SHOWN):
        start, stop = stop, stop + size
        states = np.full(size, OPEN, dtype=np.uint8)
        states[unreachable.mask(start, stop)] = UNREACHABLE
        states[covered.mask(start, stop)] = COVERED
        shape = suite.model.get("shapes", {}).get(layer, [])
        if len(shape) == 3 and math.prod(shape) == size <= MOST_PIXELS and not criterion.sample:
            channels = np.moveaxis(states.reshape(shape), _channel_axis(suite), 0)
            maps.append(LayerMap(layer, _picture(_tiled(channels)), "each tile is a channel"))
        elif size:
            per_cell = math.ceil(size / MOST_CELLS)
            worst = np.maximum.reduceat(states, np.arange(0, size, per_cell))
            cell = "a requirement" if per_cell == 1 else f"the worst of {per_cell:,} requirements"
            maps.append(LayerMap(layer, _picture(_cells(worst)), f"each cell is {cell}"))
    return maps


def _channel_axis(suite: Suite) -> int:
    shape = suite.model["preprocessing"]["model_shape"]
    return 2 if len(shape) == 3 and shape[-1] <= MAX_CHANNELS < shape[0] else 0


def _cells(states: Array) -> Array:
    """Return a grid of flat states. A few are drawn larger, with lines between them."""
    if len(states) > MOST_LARGE_CELLS:
        return _tiled(states[:, None, None], gap=0)
    shape = len(states), LARGE_CELL_SIDE, LARGE_CELL_SIDE
    return _tiled(np.broadcast_to(states[:, None, None], shape))


def _tiled(tiles: Array, gap: int = 1) -> Array:
    """Return one picture that holds tiles of shape (tiles, height, width) in rows."""
    count, height, width = tiles.shape
    columns = max(math.ceil(math.sqrt(WIDTH_PER_HEIGHT * count * height / width)), 1)
    rows = math.ceil(count / columns)
    padding = (0, rows * columns - count), (0, gap), (0, gap)
    grid = np.pad(tiles, padding, constant_values=TRANSPARENT)
    grid = grid.reshape(rows, columns, height + gap, -1)
    return grid.swapaxes(1, 2).reshape(rows * (height + gap), -1)


def _picture(cells: Array) -> str:
    image = Image.fromarray(cells)
    image.putpalette(np.ravel(PALETTE).tolist())
    image.info["transparency"] = TRANSPARENT
    return data_url(image)
