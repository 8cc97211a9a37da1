"""Choosing a model's normalisation and order of colours, from the options and its configuration.

The options win. A model whose image processor is its first layer gets no other normalisation.
A `Source` is the user's model as it was opened. Its `processor` describes what its image processor
does, and its `configuration` is set if deepwitness has to apply that, and not the model itself.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.core.images import image_layout
from deepwitness.data.dataset import Dataset
from deepwitness.data.preprocessing import BGR, RGB, Colours, Normalisation
from deepwitness.models.loader import sample_count
from deepwitness.models.source import Source
from deepwitness.options.commands import SetupOptions

_SWAPPED = [2, 1, 0]
"""A processor with these channels turns RGB into BGR."""
_GIVE_VALUES = "--mean and --std, where --mean 0 --std 1 gives the model the values as they are."


def with_normalisation(
    options: SetupOptions, source: Source, data: Dataset
) -> tuple[SetupOptions, list[str]]:
    """Set the source's colours. Return the options with the normalisation to apply, and notes."""
    notes = _choose_colours(source, options.channels, data)
    is_given = options.mean is not None or options.std is not None
    if not is_given:
        require_usable_configuration(source)
    processor = source.processor
    if processor is None or len(data.shape) < 2 or data.medium:
        return options, notes
    # A value per channel overrides the processor, while the defaults 0 and 1 leave it in force.
    count = len(processor.channels)
    switched_off = replace(options, mean=[0.0] * count, std=[1.0] * count)
    if is_given:
        return switched_off if options.normalisation == ([0], [1]) else options, notes
    white = _white(data)
    if source.configuration is None:
        if white:
            return options, notes
        mean, std = processor.mean, processor.std
    else:
        mean, std = configured_normalisation(source)
    if white is None:
        _require_normalised(source, data, (mean, std))
        order = source.colours.order
        source.colours = _colours(source, order, order)  # The processor has ordered them too.
        return switched_off, [*notes, "The data is normalised already, and is given as it is."]
    if sorted(std) == sorted(processor.std) and sorted(mean) == sorted(processor.mean):
        note = "The values of --mean and --std come from the model's configuration."
    else:
        note = "The model normalises its inputs itself, as its configuration describes."
    mean, std = ([float(f"{value * white:.9g}") for value in values] for values in (mean, std))
    return replace(options, mean=mean, std=std), [*notes, note]


def require_usable_configuration(source: Source) -> None:
    """Refuse a model that comes with a preprocessing which cannot be followed."""
    if source.configuration is not None and source.configuration.obstacle:
        raise InputError(
            f"{source.configuration.obstacle}\nTo run {source.name} without its configuration, "
            f"move it to another folder, or pass {_GIVE_VALUES}"
        )


def _white(data: Dataset) -> int | None:
    """Return the value of white, 1 or 255, or None if the data's range is not that of pixels."""
    if data.range is None or np.min(data.range[0]) < 0:
        return None
    return next((white for white in (1, 255) if np.max(data.range[1]) == white), None)


def configured_normalisation(source: Source) -> Normalisation:
    """Return what a model's configuration asks for pixels in 0..1, in their order of colours."""
    if source.configuration is None:
        return [0.0], [1.0]
    if source.configuration.normalisation is None:
        raise InputError(
            f"{source.name} scales its input itself, but not as its configuration describes, so "
            f"it is not known what else it needs.\nPass {_GIVE_VALUES}"
        )
    mean, std = source.configuration.normalisation
    return (mean[::-1], std[::-1]) if source.colours.reversed else (mean, std)


def colours_for_second(source: Source, first: Mapping[str, Any]) -> Colours:
    """Return how a second model gets the pictures of the `first`, which a suite describes.

    It follows its own processor, unless --channels has overruled the first model's too.
    """
    colours, processor = Colours.stored(first["preprocessing"]), first.get("processor")
    if processor is None or source.processor is None:
        return _colours(source, colours.order)
    swaps = processor["channels"] == _SWAPPED
    is_reversed = colours.reversed != (swaps and first["kind"] == "huggingface")
    takes_bgr = (colours.order == BGR) != is_reversed
    overruled = BGR if takes_bgr else RGB
    return _colours(source, colours.order, None if takes_bgr == swaps else overruled)


def _colours(source: Source, order: str, wanted: str | None = None) -> Colours:
    """Return how pictures in this order reach a model in the `wanted` one, or its processor's."""
    if source.processor is None or len(source.processor.channels) == 1:
        return Colours(order)
    swaps = source.processor.channels == _SWAPPED
    wanted = wanted or (BGR if swaps else RGB)
    swaps_itself = swaps and source.configuration is None
    return Colours(order, reversed=(order != wanted) != swaps_itself)


def _choose_colours(source: Source, order: str | None, data: Dataset) -> list[str]:
    """Set the source's colours for --channels, and return a note on them."""
    source.colours = _colours(source, RGB)
    layout = image_layout(data.shape, True if data.files else None)
    if order is None or layout is None or layout.channels < 3 or data.medium or data.columns:
        if order == BGR:
            return ["--channels has no effect, since the inputs are not colour pictures."]
        return []
    source.colours = _colours(source, order, order)
    if order == RGB:
        return []
    if data.files:
        return ["The pictures are read in the order blue, green, red."]
    return ["The array is taken to hold blue, green and red, and reaches the model in that order."]


def _require_normalised(source: Source, data: Dataset, normalisation: Normalisation) -> None:
    """Refuse data that is neither pixels nor what the model's processor makes of them."""
    mean, std = map(np.array, normalisation)
    lowest, highest = (-mean / std).min(), ((1 - mean) / std).max()
    slack = (highest - lowest) / 100
    values = data.batch(0, sample_count(data.shape))
    if data.levels is None and lowest - slack <= values.min() and values.max() <= highest + slack:
        return
    raise InputError(
        f"the configuration of {source.name} normalises pixels, but "
        f"{data.name} has another range, with values from {values.min():g} to {values.max():g}.\n"
        f"Give it as pixels from 0 to 1, or pass {_GIVE_VALUES}"
    )
