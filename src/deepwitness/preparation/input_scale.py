"""The scale on which an exported model takes its input, where the user gives no --mean or --std.

Radii, ranges and stored tests stay on the scale of the data. Only the model gets another.
A model is *blind* if it hardly responds to pixels from 0 to 1, but does to *raw* ones up to 255.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from deepwitness.core.answers import are_finite
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.task import GradedTask, SpatialTask, expected_for
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.models.quantised_inputs import WHITE, QuantisedRange, pixel_normalisation
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.commands import SetupOptions
from deepwitness.preparation.pictures import MOST_COMPARED, answers_for, correct_answers
from deepwitness.preparation.raw_pixels import (
    Blindness,
    blindness,
    leaves_scale_open,
    shows_better_scale,
)
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.sign_test import clearly_better

MOST_GRADED = 8
"""How many pictures a detector or a segmenter is run on to choose between two scales."""
_RAW_PIXELS_NOTE = "The model is clearly more accurate on pixels from 0 to 255, and so gets those."
_GIVE_REAL_NUMBERS = (
    "Give the data as the float model took it, or pass the --mean and --std that bring it there. "
    "The scale and the zero point of the quantisation are applied for you."
)


def with_input_scale(
    options: SetupOptions, source: Source, data: Dataset
) -> tuple[SetupOptions, Dataset]:
    """Return options that scale the data to a quantised input's range, and the data with a note."""
    quantised = source.input_range
    if quantised is None or source.processor is not None or _is_normalised(options):
        return options, data
    if quantised.takes_integers and data.raw.dtype == quantised.dtype == np.int8:
        mean, std = float(quantised.zero_point), 1 / quantised.step
        how = "the data is taken for those integers"
    elif not _may_be_pixels(data):
        return options, data
    elif ends := quantised.pixel_range():
        mean, std = pixel_normalisation(ends, WHITE / data.divisor)
        if mean == 0 and np.isclose(std, 1, rtol=1e-6):
            return options, data
        how = f"8-bit data is scaled to run from {ends[0]:.4g} to {ends[1]:.4g} for it"
    elif data.divisor == 1 and len(data.shape) == 1:
        return options, data  # A table of whole numbers, whose range the user has given.
    else:
        raise _unknown_scale_error(source.name, quantised, data)
    note = f"The model takes {quantised}, so {how}."
    return replace(options, mean=mean, std=std), replace(data, notes=[*data.notes, note])


def check_input_scale(model: LoadedModel, inputs: Tensor, remedy: str = _GIVE_REAL_NUMBERS) -> None:
    """Refuse inputs that a quantised model would clip, or round to almost nothing."""
    quantised = model.source.input_range
    if quantised and (misfit := quantised.misfit(model.preprocessing(to_numpy(inputs)))):
        raise InputError(f"{model.source.name} takes {quantised}, but {misfit}.\n{remedy}")


def better_input_scale(options: SetupOptions, setup: Setup) -> tuple[SetupOptions, str] | None:
    """Return other options and a note, if a float model seems to take pixels from 0 to 255.

    The labels can show that it does. Without them, the model's response shows only that 0..1 is too
    dark, and not what it takes in its place, so that is refused.
    """
    model, data = setup.model, setup.data
    if _is_normalised(options) or not leaves_scale_open(model.source):
        return None
    if not model.task.has_classes:
        is_better = _is_more_accurate_on_raw_pixels(setup)
        return (replace(options, std=1 / WHITE), _RAW_PIXELS_NOTE) if is_better else None
    rows = evenly_spaced(len(data), MOST_COMPARED)
    batch = data.model_rows(rows)
    if not _are_unit_pictures(data, batch.inputs):
        return None
    blind = blindness(model, batch)
    if setup.labels is not None:
        labels = setup.labels[rows]
        correct = correct_answers(model, batch, labels)
        if correct.all() and len(np.unique(labels)) > 1:
            return None
        on_raw = _correct_on_raw_pixels(model, batch, labels)
        if on_raw.sum() < correct.sum():
            return None
        if data.divisor == WHITE and shows_better_scale(on_raw, correct, blind):
            # A model that takes raw pixels less their mean also does better on raw ones.
            centred = _correct_on_raw_pixels(model, batch, labels, less=WHITE / 2)
            if centred.sum() > on_raw.sum() + 1:  # One more is well within chance.
                raise _needs_mean_error(setup, correct, on_raw, centred)
            return replace(options, std=1 / WHITE), _RAW_PIXELS_NOTE
    if blind is None:
        return None
    finding, remedy = _blindness_message(setup, blind)
    if blind.is_certain and data.divisor == WHITE:  # Floats are on a scale that the user chose.
        raise InputError(f"{finding}\n{remedy}")
    return options, f"Warning: {finding} {remedy}"


def _is_more_accurate_on_raw_pixels(setup: Setup) -> bool:
    """Return whether labels show that a detector or a segmenter takes pixels from 0 to 255.

    Its main metric must more than double, and pass one half, which no constant answer does.
    """
    task, data = setup.model.task, setup.data
    if not isinstance(task, SpatialTask) or not isinstance(task, GradedTask):
        return False
    if setup.labels is None or data.divisor != WHITE:
        return False
    rows = evenly_spaced(len(data), MOST_GRADED)
    batch, labels = data.model_rows(rows), setup.labels[rows]

    def measure(scale: float) -> tuple[float, Array]:
        answers = answers_for(setup.model, batch.with_inputs(batch.inputs * scale))
        if not are_finite(answers).all():
            return 0, np.ones(len(rows))
        expected = expected_for(task, answers, labels)
        return next(iter(task.metrics(answers, expected).values())), task.damage(answers, expected)

    metric, damage = measure(1)
    if not metric < 1 / 2:
        return False
    with suppress(InputError):
        raw_metric, raw_damage = measure(WHITE)
        is_high = raw_metric > max(1 / 2, 2 * metric)
        return is_high and clearly_better(raw_damage < damage, damage < raw_damage)
    return False


def _is_normalised(options: SetupOptions) -> bool:
    return options.mean is not None or options.std is not None


def _may_be_pixels(data: Dataset) -> bool:
    """Return whether the data is 8-bit, and has not been given a smaller range."""
    highest = WHITE if data.range is None else data.range[1].max() * data.divisor
    return bool(data.raw.dtype == np.uint8 and highest >= WHITE and not data.medium)


def _are_unit_pictures(data: Dataset, inputs: Tensor) -> bool:
    """Return whether these inputs of the data may be pictures that run from 0 to 1."""
    if data.medium or data.columns or (data.divisor != WHITE and len(data.shape) < 2):
        return False
    return bool(inputs.min() >= 0 and inputs.max() <= 1)


def _correct_on_raw_pixels(
    model: LoadedModel, batch: Batch, labels: Array, less: float = 0
) -> Array:
    with suppress(InputError):
        return correct_answers(model, batch.with_inputs(batch.inputs * WHITE - less), labels)
    return np.zeros(len(batch), dtype=bool)


def _blindness_message(setup: Setup, blind: Blindness) -> tuple[str, str]:
    """Return the finding and the remedy for a model that hardly responds to the data."""
    finding = (
        f"{setup.model.source.name} hardly tells the inputs of {setup.data.name} from a black "
        f"picture. They move its logits by {blind.response:.2g} when they run from 0 to 1, and by "
        f"{blind.raw_response:.2g} when they run from 0 to 255."
    )
    remedy = (
        f"If it takes raw pixels, pass --std {1 / WHITE:.9g}, which keeps the radius on the scale "
        "of 0 to 1. Otherwise pass the --mean and --std that it was trained with, or --std 1."
    )
    return finding, remedy


def _needs_mean_error(setup: Setup, correct: Array, on_raw: Array, centred: Array) -> InputError:
    return InputError(
        f"{setup.model.source.name} takes pixels from 0 to 255, perhaps less their mean. Of "
        f"{len(correct)} inputs it gets {correct.sum()} right on 0..1, {on_raw.sum()} on 0..255 "
        f"and {centred.sum()} on -127.5..127.5.\nPass --range 0 255, and the --mean that it was "
        "trained with, if any."
    )


def _unknown_scale_error(name: str, quantised: QuantisedRange, data: Dataset) -> InputError:
    mean, std = pixel_normalisation((quantised.low, quantised.high), WHITE / data.divisor)
    return InputError(
        f"{name} takes {quantised}, which does not show how the 8-bit values of {data.name} are "
        "to be scaled.\nPass the --mean and --std that the model was trained with. To give it "
        f"each pixel as one of its integers, pass --mean {mean:.7g} --std {std:.7g}."
    )
