"""Proofs about a segmenter's pixels, against a closed form and against every allowed input."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import deepwitness
from deepwitness.bounds import lowering
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.options.commands import SetupOptions
from deepwitness.preparation.inputs import prepare
from deepwitness.suite.reader import Suite
from deepwitness.tasks.masks.score_maps import ScoreMaps
from deepwitness.verification.pixels.attempt import PixelAttempt
from deepwitness.verification.pixels.progress import FINDING
from deepwitness.verification.pixels.prover import PixelProver
from tests import tiny_detector
from tests import tiny_segmenter as tiny
from tests.tasks.test_segmentation import Ending, upsampled

EPS = 8 / 255


def proved_pixels(result):
    with Suite(result.suite) as suite:
        records = suite.findings[FINDING].values()
    return np.array([Mask.from_json(record["pixels"]).classes != IGNORED for record in records])


def closed_form_data(count):
    """Return the tiny segmenter's data, moved off the grid so that no pixel ends in a tie."""
    network, pictures, labels = tiny.example(count)
    pictures += np.array([0, 0.3, 0.6], dtype=np.float32)[:, None, None] / 255
    return network, {"x": pictures, "y": labels}, tiny.leads(pictures, labels)


@pytest.mark.parametrize("tolerance", [0, 0.05])
def test_exactly_the_pixels_of_the_closed_form_are_proved(tolerance):
    network, data, leads = closed_form_data(4)
    is_safe, right = leads > 2 * EPS, (leads > 0).sum((1, 2))
    lost = right - is_safe.sum((1, 2))
    assert lost[0] > 0.05 * right[0] > lost[1] > lost[2] == 0
    result = deepwitness.verify(network, data, EPS, task="segmentation", tolerance=tolerance)
    assert result.verdicts == np.where(lost <= tolerance * right, "proved", "falsified").tolist()
    assert (proved_pixels(result) == is_safe).all()
    assert result.certified_pixel_accuracy == is_safe.sum() / np.isfinite(leads).sum()
    assert deepwitness.replay(result.suite, model=network).problems == []


def test_pixels_that_change_one_by_one_but_never_together_leave_the_seed_unknown():
    """Two pixels read one value, and lose their classes on opposite sides of it."""
    head = nn.Linear(4, 4).requires_grad_(False)
    head.weight.zero_()[:2, 0] = torch.tensor([1, -1])
    head.bias.copy_(torch.tensor([-0.45, 0.55, 1, 1]))
    model = Ending(nn.Sequential(nn.Flatten(), head), lambda z: z.view(-1, 1, 2, 2)).eval()
    picture = np.full((1, 1, 2, 2), 0.5, dtype=np.float32)
    result = deepwitness.verify(model, picture, 0.1, task="segmentation", tolerance=0.25)
    assert (result.verdicts, result.certified_pixel_accuracy) == (["unknown"], 0.5)
    assert "one by one" in result.reason


def test_replay_finds_a_pixel_that_is_wrongly_said_to_be_proved(monkeypatch):
    network, data, leads = closed_form_data(2)
    result = deepwitness.verify(network, data, EPS, first=1)
    claimed = np.where(leads[0] > 2 * EPS, data["y"][0].astype(int), IGNORED)
    unsafe = tuple(np.argwhere((leads[0] > 0) & (claimed == IGNORED))[0])
    claimed[unsafe] = data["y"][0][unsafe]
    open_suite = Suite.__init__

    def with_false_claim(suite, *arguments, **options):
        open_suite(suite, *arguments, **options)
        suite.findings[FINDING]["0"]["pixels"] = Mask.of(claimed).to_json()

    monkeypatch.setattr(Suite, "__init__", with_false_claim)
    (problem,) = deepwitness.replay(result.suite, model=network).problems
    assert problem.startswith("1 of the pixels")


def convolutional(channels, stride, seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 4, 3, stride, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, 1, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(4, channels, 1)).requires_grad_(False).eval()


ENDINGS = {
    "upsampled": (3, 2, lambda z: z),
    "channels last": (3, 1, lambda z: z.permute(0, 2, 3, 1)),
    "upsampled sigmoid": (1, 2, torch.sigmoid),
    "not local": (2, 2, lambda z: z + z.mean((2, 3), keepdim=True) / 100),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_pixel_is_proved_exactly_if_no_allowed_input_changes_it(ending):
    """Only five values of the picture are free, each with three levels, so all inputs are run."""
    channels, stride, end = ENDINGS[ending]
    network, free = convolutional(channels, stride, seed=1), [8, 10, 16, 23, 26]
    picture = torch.randint(1, 9, (1, 1, 5, 7)).float()
    network[-1].bias -= network(picture).mean((0, 2, 3))
    inputs = picture.flatten(1).repeat(3**5, 1)
    inputs[:, free] += torch.tensor(list(product([0, -1, 1], repeat=5)))
    model = Ending(network, end).eval()
    outputs = (network if ending == "channels last" else model)(inputs.view(-1, 1, 5, 7))
    maps = upsampled(outputs, (5, 7))
    classes = maps[:, 0] > 0.5 if channels == 1 else maps.argmax(1)
    is_safe = (classes == classes[0]).all(0).numpy()
    assert 5 < is_safe.sum() < 33

    proved = prove_all(model, picture, inputs.amin(0), inputs.amax(0))
    assert (proved == is_safe).all()


def prove_all(model, picture, lower, upper, levels=1):
    """Return the mask of the pixels that the prover proves within a box."""

    options = SetupOptions(model=model, data=picture.numpy(), task="segmentation")
    setup = prepare(options)
    box = Box(lower.view_as(picture), upper.view_as(picture), levels)
    prover = PixelProver(setup.model, box, picture, setup.expected(setup.predictions())[0])
    assert not list(PixelAttempt(prover, tries_for_each=3).run(Budget()))
    return Mask.from_json(prover.progress.record(prover.claims)["pixels"]).classes != IGNORED


@pytest.mark.parametrize("most_weights", [lowering.MOST_WEIGHTS, 1])
def test_no_attack_on_single_pixels_changes_a_proved_one(most_weights, monkeypatch):
    monkeypatch.setattr(lowering, "MOST_WEIGHTS", most_weights)
    network, picture, eps = convolutional(3, 2, seed=0), torch.rand(1, 1, 6, 20), 0.01
    network[-1].bias -= network(picture).mean((0, 2, 3))
    classes = upsampled(network(picture), (6, 20)).argmax(1).flatten()
    # Each pixel is attacked towards each class, on a copy of the picture of its own.
    pixels, rivals = torch.arange(120).repeat(3), torch.arange(3).repeat_interleave(120)
    change, rows = torch.zeros(360, 1, 6, 20), torch.arange(360)
    for step in (1, 1, 0.5, 0.5, 0.25, 0):
        logits = upsampled(network(picture + change.requires_grad_()), (6, 20)).flatten(2)
        leads = logits[rows, rivals, pixels] - logits[rows, classes[pixels], pixels]
        (gradient,) = torch.autograd.grad(leads.sum(), change)
        change = (change.detach() + step * eps * gradient.sign()).clamp(-eps, eps)
    is_broken = (leads.view(3, 6, 20) > 0).any(0).numpy()
    proved = prove_all(network, picture, picture - eps, picture + eps, levels=None)
    assert is_broken.sum() > 10
    assert not (proved & is_broken).any()
    assert proved.sum() >= (0.97 if most_weights > 1 else 0.5) * (~is_broken).sum()


@pytest.mark.parametrize("sizes", [((16, 16), (64, 64)), ((65, 33), (513, 257))])
def test_the_allowed_error_covers_upsampling_in_float32(sizes):
    size, mask_size = sizes
    maps = ScoreMaps(kind="logits", channels=2, channels_last=False, size=size, mask_size=mask_size)
    logits = torch.randn(1, 2, *size).sign() * (1 - torch.rand(1, 2, *size) / 100)
    exact = maps.at(logits[0].double(), np.arange(np.prod(mask_size)))
    error = (functional.interpolate(logits, mask_size, mode="bilinear").flatten(2) - exact).abs()
    assert maps.upsampling_error / 30 < error.max() < maps.upsampling_error


def test_radius_brackets_the_nearest_pixel():
    network, data, leads = closed_form_data(2)
    data, exact = (
        {key: values[1:] for key, values in data.items()},
        leads[1][leads[1] > 0].min() / 2,
    )
    result = deepwitness.radius(network, data, eps=0.3, task="segmentation", tolerance=0)
    (bracket,) = result.inputs
    assert 0.98 * exact < bracket.lower < exact < bracket.upper < 1.02 * exact


def test_tasks_and_outputs_that_allow_no_proof_are_refused():
    network, pictures, _ = tiny.example(1)
    with pytest.raises(InputError, match="gives only a mask"):
        deepwitness.verify(
            Ending(network, lambda z: z.argmax(1)), pictures, EPS, task="segmentation"
        )
    detector, pictures, _ = tiny_detector.example(1)
    with pytest.raises(InputError, match="failures of detection are no linear conditions"):
        deepwitness.verify(detector, pictures, EPS, boxes="yolov5")
