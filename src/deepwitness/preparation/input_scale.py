"""The scale on which a TFLite model takes its input, where the user gives no --mean or --std.

Radii, ranges and stored tests stay on the scale of the data. Only the model gets another.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import to_numpy
from deepwitness.core.errors import InputError
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.models.quantised_inputs import WHITE, QuantisedRange, pixel_normalisation
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.commands import SetupOptions
from deepwitness.preparation.pictures import MOST_COMPARED, correct_answers
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.sign_test import clearly_better
from deepwitness.tasks.classification import is_near_chance

_GIVE_REAL_NUMBERS = (
    "Give the data as the float model took it, or pass the --mean and --std that bring it there. "
    "The scale and the zero point of the quantisation are applied for you."
)


def with_input_scale(
    options: SetupOptions, source: Source, data: Dataset
) -> tuple[SetupOptions, Dataset]:
    """Return options that bring the data to the range of a quantised input, and the data with a
    note on that."""
    quantised = source.input_range
    if quantised is None or options.mean is not None or options.std is not None:
        return options, data
    if data.raw.dtype == quantised.dtype == np.int8:
        mean, std = float(quantised.zero_point), 1 / quantised.step
        how = "the data is taken for those integers"
    elif data.raw.dtype != np.uint8:
        return options, data
    elif ends := quantised.pixel_range():
        mean, std = pixel_normalisation(ends, WHITE / data.divisor)
        how = f"8-bit data is scaled to run from {ends[0]:.4g} to {ends[1]:.4g} for it"
    elif data.divisor == 1 and len(data.shape) == 1:
        return options, data  # A table of small whole numbers, whose range the user has given.
    else:
        raise _unknown_scale(source.name, quantised, data)
    note = f"The model takes {quantised}, so {how}."
    return replace(options, mean=mean, std=std), replace(data, notes=[*data.notes, note])


def check_input_scale(model: LoadedModel, inputs: Tensor, remedy: str = _GIVE_REAL_NUMBERS) -> None:
    """Refuse inputs that a quantised model would clip, or round to almost nothing."""
    quantised = model.source.input_range
    if quantised and (misfit := quantised.misfit(model.preprocessing(to_numpy(inputs)))):
        raise InputError(f"{model.source.name} takes {quantised}, but {misfit}.\n{remedy}")


def better_input_scale(options: SetupOptions, setup: Setup) -> tuple[SetupOptions, str] | None:
    """Return other options and a note, if a float TFLite model does better on raw pixels.

    Such files often take them, and only their answers show it.
    """
    model, data = setup.model, setup.data
    is_open = options.mean is None and options.std is None and data.divisor == WHITE
    is_float = model.source.input_range is None and model.source.integer_type is None
    if model.source.kind != "tflite" or not (is_open and is_float and model.task.has_classes):
        return None
    if setup.labels is None:
        return None
    rows = evenly_spaced(len(data), MOST_COMPARED)
    batch, labels = data.model_rows(rows), setup.labels[rows]
    correct = correct_answers(model, batch, labels)
    raw = replace(model, preprocessing=model.preprocessing.normalised([0.0], [1 / WHITE]))
    correct_on_raw = correct_answers(raw, batch, labels)
    # A few inputs are too few for a sign test, but they can show that the model only guesses.
    stops_guessing = is_near_chance(correct.mean(), model.classes) and correct_on_raw.mean() > 0.5
    if not (stops_guessing and len(rows) > 1) and not clearly_better(correct_on_raw, correct):
        return None
    note = "The model is clearly more accurate on pixels from 0 to 255, and so gets those."
    return replace(options, std=1 / WHITE), note


def _unknown_scale(name: str, quantised: QuantisedRange, data: Dataset) -> InputError:
    mean, std = pixel_normalisation((quantised.low, quantised.high), WHITE / data.divisor)
    return InputError(
        f"{name} takes {quantised}, which does not show how the 8-bit values of {data.name} are "
        "to be scaled.\nPass the --mean and --std that the model was trained with. To give it "
        f"each pixel as one of its integers, pass --mean {mean:.7g} --std {std:.7g}."
    )
