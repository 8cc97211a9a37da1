"""The models that a risk trains: a small built-in network, or what the user's function makes."""

import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np
import torch
from torch import Tensor, nn

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.lazy_inputs import in_pieces
from deepwitness.models.loader import load_model, sample_count
from deepwitness.models.source_choice import open_source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation import user_objects
from deepwitness.risks.parts.assessment import Assessment

STEPS, BATCH = 400, 64
"""A small network is trained for this many steps, on batches of this size."""
SCORED_AT_ONCE = 512
MOST_TRAINING_VALUES = 2**29
"""The user's function takes its inputs as one array, so it gets at most this many values: 2 GiB."""


class SmallNetwork(nn.Module):
    """A CNN for pictures, or else a dense network, which knows nothing of the tested model."""

    def __init__(self, job: Assessment, inputs: Tensor) -> None:
        super().__init__()
        self._layout = layout = job.layout
        self._mean = inputs.mean() if layout else inputs.mean(0)
        spread = inputs.std() if layout else inputs.std(0)
        self._spread = spread.where(spread > 0, 1)
        front: list[nn.Module] = [nn.Flatten(), nn.Linear(inputs[0].numel(), 128), nn.ReLU()]
        if layout:
            # The first stride grows with the picture, so that large ones stay cheap.
            down, across = (2 * max(side // 32, 1) for side in (layout.height, layout.width))
            first = nn.Conv2d(layout.channels, 16, (down + 3, across + 3), (down, across), 2)
            front = [first, nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        width = nn.Sequential(*front)(self._standardised(inputs[:1])).shape[1]
        self._layers = nn.Sequential(
            *front, nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, job.classes)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self._layers(self._standardised(inputs))
        return scores

    def features(self, inputs: Tensor) -> Tensor:
        """Return the values of the last hidden layer."""
        values: Tensor = self._layers[:-1](self._standardised(inputs))
        return values

    def _standardised(self, inputs: Tensor) -> Tensor:
        inputs = (inputs - self._mean) / self._spread
        return self._layout.to_maps(inputs) if self._layout else inputs

    @torch.no_grad()
    def scores(self, inputs: Tensor) -> Tensor:
        return torch.cat([self(batch) for batch in in_pieces(inputs, SCORED_AT_ONCE)])

    def answers(self, inputs: Tensor) -> Array:
        return self.scores(inputs).argmax(1).numpy()


def train_small_network(job: Assessment, inputs: Tensor, targets: Tensor) -> SmallNetwork:
    """Train the built-in network. `targets` holds labels, or a probability for each class.

    The inputs must be in random order, since the first stand for all in setting its scale.
    """
    with seeded(job.draw_seed()), torch.enable_grad():
        network = SmallNetwork(job, next(in_pieces(inputs)))
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        for step, rows in enumerate(torch.randint(len(inputs), (STEPS, BATCH))):
            optimiser.param_groups[0]["lr"] = 4e-3 * (1 - step / STEPS)
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(network(inputs[rows]), targets[rows])
            torch.autograd.backward(loss)
            optimiser.step()
    return network.requires_grad_(False)


def most_training_rows(job: Assessment) -> int:
    """Return how many inputs the user's `--trainer` may be given."""
    return max(MOST_TRAINING_VALUES // math.prod(job.setup.data.shape), 1)


def run_trainer(job: Assessment, inputs: Tensor, labels: Array, seed: int) -> LoadedModel:
    """Train a model with the user's `--trainer`, which gets the inputs as the tested model does."""
    trainer = user_objects.user_function(job.options.trainer, "--trainer")
    preprocessing = job.model.preprocessing
    try:
        with seeded(seed), torch.enable_grad(), redirect_stdout(sys.stderr):
            model_inputs = job.model.source.in_training_form(preprocessing(inputs.numpy()))
            trained = trainer.function(model_inputs, labels.copy())
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise InputError(
            f"{trainer.name} raised {type(error).__name__} ({first_line(error)}).\n"
            "It must take (inputs, labels), and return a trained model."
        ) from error
    if trained is None:
        raise InputError(f"{trainer.name} returned nothing.\nIt must return the trained model.")
    source = open_source(trained)
    source.columns = job.model.source.columns
    # A class that is missing from the labels shifts the indices of all later ones.
    if any(name.isdecimal() and int(name) != i for i, name in enumerate(source.class_names)):
        raise InputError(
            f"{trainer.name} returned a model that lacks a class, which is too rare for a part of "
            "the data.\nGive more data."
        )
    source.arrange_as(preprocessing.describe())
    shape = preprocessing.data_shape
    samples = inputs[: sample_count(shape)]
    return load_model(source, shape, preprocessing.mean, preprocessing.std, samples=samples)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global random states of Python, NumPy and PyTorch, and restore them afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
