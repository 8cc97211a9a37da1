"""The oracles and the remaining commands, on detectors, segmenters, taggers and embedders."""

import copy
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.suite.reader import Suite
from tests import tiny_detector, tiny_embedder, tiny_multilabel, tiny_segmenter


class Example(NamedTuple):
    model: nn.Module
    inputs: Any
    eps: float
    options: dict[str, Any]


def example(name):
    if name == "detection":
        model, pictures, _ = tiny_detector.example(2)
        return Example(model, pictures, 0.1, {"task": name, "boxes": "yolov5"})
    if name == "segmentation":
        return Example(*tiny_segmenter.example(2)[:2], 0.05, {"task": name})
    if name == "multilabel":
        return Example(*tiny_multilabel.example(6, hidden=True)[:2], 0.05, {"task": name})
    options = {"task": "embedding"} | ({"threshold": 0.7} if name == "pairs" else {})
    return Example(*tiny_embedder.tiny_embedder(2)[:2], 0.05, options)


TASKS = "detection", "segmentation", "multilabel", "embedding"
each_task = pytest.mark.parametrize("name", TASKS)


def coarse(model):
    """Return a copy whose last layer's weights are off by about a third, as if quantised badly."""
    other = copy.deepcopy(model)
    last = [part for part in other.modules() if hasattr(part, "weight")][-1]
    noise = torch.randn(last.weight.shape, generator=torch.Generator().manual_seed(1))
    last.weight.data = last.weight.data * (1 + 0.3 * noise)
    return other


def run(name, **options):
    model, inputs, eps, task = example(name)
    return deepwitness.test(model, inputs, eps, **{"max_steps": 1} | task | options)


def failing_inputs(result):
    with Suite(result.suite) as suite:
        return suite.inputs(case.id for case in suite.failures)


@pytest.mark.parametrize("name", [*TASKS, "pairs"])
def test_a_model_differs_from_a_coarse_copy_and_not_from_an_exact_one(name):
    model, inputs, eps, options = example(name)
    others = [copy.deepcopy(model), coarse(model)]
    result = deepwitness.test(model, inputs[:3], eps, against=others, max_steps=1, **options)
    with Suite(result.suite) as suite:
        assert all(case.details["agrees"][0] for case in suite.cases.values())
    assert result.failures
    assert result.comparison.real_changes
    assert result.comparison.real_changes + result.comparison.near_ties == result.failures
    assert deepwitness.replay(result.suite, model=model, against=others).passed


def test_two_taggers_disagree_where_their_labels_do():
    model = example("multilabel").model
    other = coarse(model)
    inputs = torch.from_numpy(failing_inputs(run("multilabel", against=other)))
    assert ((model(inputs) >= 0) != (other(inputs) >= 0)).any(1).all()


def test_a_second_tagger_may_give_probabilities_where_the_first_gives_logits():
    model, other = tiny_multilabel.network(hidden=True), tiny_multilabel.network(sigmoid=True)
    result = run("multilabel", against=other)
    assert result.failures == 0
    assert result.comparison.models[1].agreed == 6
    assert deepwitness.replay(result.suite, model=model, against=other).passed


def test_a_second_detector_may_have_another_format():
    result = run("detection", against=tiny_detector.Detector("torchvision"))
    assert result.comparison.models[1].agreed == 2


def test_a_second_tagger_with_other_labels_is_refused():
    other = nn.Sequential(nn.Flatten(), nn.Linear(108, 5))
    with pytest.raises(InputError, match="has 5 classes or outputs, and Sequential has 4"):
        run("multilabel", against=other)


def test_two_embedders_of_other_widths_disagree_where_their_neighbours_do():
    model, pictures, _, _ = example("embedding")
    other = tiny_embedder.embedder(width=9, seed=1)
    with Suite(run("embedding", against=other).suite) as suite:
        rows = [suite.row(case) for case in suite.cases.values()]
        failed = [case in suite.failures for case in suite.cases.values()]
        inputs = suite.inputs(suite.cases)
    ours, theirs = (
        [
            tiny_embedder.nearest(query, tiny_embedder.embed(each, pictures), row)
            for query, row in zip(tiny_embedder.embed(each, inputs), rows, strict=True)
        ]
        for each in (model, other)
    )
    assert any(failed)
    assert not all(failed)
    assert np.array_equal(failed, np.not_equal(ours, theirs))


def test_an_ensemble_needs_a_majority():
    model = example("segmentation").model
    with pytest.raises(InputError, match="only classes and quantities have a majority"):
        run("segmentation", oracle="ensemble", against=[model, model])


def outputs_stay(inputs, outputs, seed_inputs, seed_outputs):
    return np.abs(outputs - seed_outputs).max(1) <= 1e-3


@each_task
def test_a_property_of_the_outputs(name):
    model, inputs, eps, options = example(name)
    result = run(name, holds=outputs_stay)
    assert result.failures
    assert deepwitness.replay(result.suite, model=model, holds=outputs_stay).passed
    risk = deepwitness.risk(
        "safety:samples=20", model, inputs, holds=outputs_stay, eps=eps, out="risk", **options
    )
    assert risk.flagged
    assert deepwitness.replay(risk.suite, model=model, holds=outputs_stay).passed


class Overflowing(nn.Module):
    """Gives NaN for an input whose first value is not that of one of the seeds."""

    def __init__(self, model, allowed):
        super().__init__()
        self.model, self.allowed = model, allowed

    def forward(self, inputs):
        gaps = (inputs.flatten(1)[:, :1] - self.allowed).abs().amin(1)
        outputs, zero_or_nan = self.model(inputs), 0 * (1e-3 - gaps).sqrt()
        return outputs + zero_or_nan.view(-1, *[1] * (outputs.dim() - 1))


@each_task
def test_outputs_that_are_not_finite(name):
    model, inputs, eps, options = example(name)
    first_values = inputs.reshape(len(inputs), -1)[:, 0] / (255 if inputs.dtype == np.uint8 else 1)
    broken = Overflowing(model, torch.tensor(first_values).float()).eval()
    result = deepwitness.test(broken, inputs, eps, oracle="nan", max_steps=2, **options)
    assert result.failures
    assert deepwitness.replay(result.suite, model=broken).passed


@each_task
def test_answers_under_noise(name):
    result = run(name, oracle="statistical:noise=1:draws=20")
    assert result.failures
    assert deepwitness.replay(result.suite, model=example(name).model).passed


@each_task
def test_surprise_and_validity(name):
    model, inputs, _, options = example(name)
    shifts = np.arange(50)[:, None] * np.arange(inputs[0].size) % 7
    train = np.resize(inputs, (50, *inputs.shape[1:]))
    train = train + (shifts if inputs.dtype == np.uint8 else shifts / 255).reshape(
        train.shape
    ).astype(train.dtype)
    result = run(name, train=train, criterion="nc,lsc", validity="lof")
    assert result.criteria["lsc"].covered
    assert deepwitness.replay(result.suite, model=model).passed
    for by in ("lsa", "coverage"):
        ranking = deepwitness.select(model, inputs, by=by, train=train, **options)
        assert sorted(ranking.rows) == list(range(len(inputs)))
    with pytest.raises(InputError, match="this task gives none"):
        deepwitness.select(model, inputs, by="dsa", train=train, **options)


@each_task
def test_a_suite_is_minimised(name):
    model, result = example(name).model, run(name, max_steps=3)
    smaller = deepwitness.select(model, result.suite, minimise=True, out="smaller")
    replayed = deepwitness.replay(smaller.out, model=model)
    assert replayed.passed
    assert replayed.failures == result.failures > 0


def margins(name, **more):
    model, inputs, _, options = example(name)
    result = deepwitness.select(model, inputs, **options, **more)
    assert result.scores == sorted(result.scores)
    return inputs, np.array(result.scores)[np.argsort(result.rows)]


def test_the_margin_of_a_tagger_is_its_logit_nearest_to_the_threshold():
    pictures, found = margins("multilabel")
    np.testing.assert_allclose(found, np.abs(tiny_multilabel.logits(pictures)).min(1), atol=1e-4)


def test_the_margin_of_a_segmenter_is_the_lead_of_the_pixel_that_breaks_the_tolerance():
    pictures, found = margins("segmentation")
    leads = tiny_segmenter.leads(pictures, pictures.argmax(1)).reshape(len(pictures), -1)
    deciding = np.sort(leads)[:, int(0.05 * leads.shape[1])]
    np.testing.assert_allclose(found, tiny_segmenter.GAIN * deciding, atol=1e-3)


def test_the_margin_of_an_embedding_is_the_lead_of_its_neighbour_or_its_nearest_pair():
    model, pictures, _, _ = example("embedding")
    gallery = tiny_embedder.embed(model, pictures)
    ranked = np.sort(gallery @ gallery.T)  # The last column is each picture itself.
    np.testing.assert_allclose(margins("embedding")[1], ranked[:, -2] - ranked[:, -3], atol=1e-5)
    np.testing.assert_allclose(margins("pairs")[1], np.abs(ranked - 0.7).min(1), atol=1e-5)


@each_task
def test_training_and_the_risks_of_classifiers_are_refused_before_the_model_is_read(name):
    options = example(name).options
    with pytest.raises(InputError, match=f"training loss only for .* the task is {name}"):
        deepwitness.harden("missing.onnx", "missing.npz", 0.1, **options)
    with pytest.raises(InputError, match=f"needs a classifier.* the task is {name}"):
        deepwitness.risk("backdoor", "missing.onnx", "missing.npz", **options)


def test_a_selection_holds_masks_to_their_whole_labels_and_writes_them():
    model, pictures, masks = tiny_segmenter.example(6)
    labelled = masks != tiny_segmenter.IGNORE
    wrong_shares = ((pictures.argmax(1) != masks) & labelled).sum((1, 2)) / labelled.sum((1, 2))
    options = {"task": "segmentation", "labels": masks, "tolerance": 0.02}
    result = deepwitness.select(model, pictures, top=1, out="top.npz", **options)
    assert 0 < result.errors == (wrong_shares > 0.02).sum() < len(masks)
    assert result.errors_selected == 1
    with np.load("top.npz") as written:
        assert np.array_equal(written["y"], masks[result.rows])


def test_a_selection_counts_a_picture_with_a_missed_object_as_wrong():
    model, images, labels = tiny_detector.write_files(".", 4)
    options = {"labels": labels, "boxes": "yolov5", "confidence": 0.75}
    _, pictures, _ = tiny_detector.example(4)
    dimmest = tiny_detector.slack(pictures) + tiny_detector.THRESHOLD
    missed = dimmest < 0.5 + np.log(3) / tiny_detector.GAIN
    result = deepwitness.select(model, images, out="all.npz", **options)
    assert 0 < result.errors == missed.sum() < len(missed)
    with np.load("all.npz") as written:
        assert len(written["boxes"]) == 1 + 2 + 3 + 1
