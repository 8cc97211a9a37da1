"""Evidence that a model takes pixels from 0 to 255, where its file does not say so.

Given 0..1, such a model sees almost black pictures. Labels show that as a low accuracy. Without
labels it shows in the logits, since training makes those differ by several units between pictures.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access
from deepwitness.models.quantised_inputs import WHITE
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.sign_test import clearly_better

EXPORTED_KINDS = ("keras", "onnx", "tflite")
"""These files come without the code that prepared their inputs, and many take raw pixels."""
MOST_PROBED = 8
"""The model's response is measured on up to this many pictures."""
FAINT_RESPONSE, CLEAR_RESPONSE = 1.0, 3.0
"""Pictures move a trained model's logits by more than the second of these. At 1/255 of their
brightness they move them by less than the first."""
UNTRAINED_SPREAD = 1.5
"""The logits of a network with random weights lie closer together than this."""


class Blindness(NamedTuple):
    """Evidence that a model hardly responds to pictures until they are 255 times as bright."""

    response: float
    """By how much the median picture moves the logits from those of a black one."""
    raw_response: float
    """The same for pixels from 0 to 255."""
    is_certain: bool
    """Whether the model is clearly trained. An untrained network responds faintly too."""


def leaves_scale_open(source: Source) -> bool:
    """Return whether a model is an exported file that does not state the scale of its input."""
    stated = source.processor, source.input_range, source.integer_type
    return source.kind in EXPORTED_KINDS and all(each is None for each in stated)


def blindness(model: LoadedModel, pictures: Batch) -> Blindness | None:
    """Return the evidence that a classifier takes pictures 255 times as bright, if there is any."""
    if not model.task.has_classes or Access.SCORES not in model.access:
        return None
    pictures = pictures[:MOST_PROBED]
    with suppress(InputError), np.errstate(invalid="ignore"):
        black = _logits(model, pictures, 0)
        response = _usual_spread(_logits(model, pictures, 1) - black)
        if response < FAINT_RESPONSE:
            raw_response = _usual_spread(_logits(model, pictures, WHITE) - black)
            if raw_response > max(CLEAR_RESPONSE, 10 * response):
                is_certain = _usual_spread(black) > max(UNTRAINED_SPREAD, 5 * response)
                return Blindness(response, raw_response, is_certain)
    return None


def shows_better_scale(rival: Array, usual: Array, blind: Blindness | None) -> bool:
    """Return whether a model clearly does better on a `rival` scale than on the `usual` one.

    Each array says which inputs are correct. Where they are too few for a sign test, it counts that
    the model is blind on the usual scale, and gets most of them right on the other.
    """
    recovers = rival.mean() > 0.5 and rival.sum() > usual.sum()
    return clearly_better(rival, usual) or bool(blind and recovers)


def _logits(model: LoadedModel, pictures: Batch, brightness: float) -> Array:
    batches = pictures.with_inputs(pictures.inputs * brightness).split(model.batch_size)
    return to_numpy(torch.cat([model.scores(batch) for batch in batches]))


def _usual_spread(logits: Array) -> float:
    return float(np.median(np.ptp(logits, axis=1)))
