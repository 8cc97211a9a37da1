"""The differential oracle on a float model and its quantised form."""

import json

import numpy as np
import pytest
from torch import nn

import deepwitness
from deepwitness.suite.reader import Suite
from tests import networks
from tests.tflite_files import Model, run_in_litert, small_cnn

PIXELS = np.random.default_rng(0).integers(256, size=(48, 8, 8, 3), dtype=np.uint8)
STEP = 1 / 16
ROWS = {
    "agreement": [0.5, 0.25, 0],
    "near tie, by an exact tie": [0.5, 0.51, 0],
    "near tie, by one step": [0.5, 0.5 - STEP, STEP + 0.02],
    "the float model is decided": [0.5, 0.5, 3 * STEP],
    "the integer model is decided": [0.5, 0.5 - 3 * STEP, 3 * STEP + 0.01],
}
"""The logits are (a, b + c) for the float model, and (a, b) in whole steps for the integer one."""


def pair(folder):
    paths = []
    for form, last in (("int8", 0), ("float32", 1)):
        model = Model(form)
        logits = model.dense(model.op("RELU", model.input(1, 3)), [[1, 0, 0], [0, 1, last]])
        paths.append(model.save(folder / f"{form}.tflite", model.softmax(logits)))
    return paths


@pytest.mark.parametrize("order", [1, -1])
def test_the_margins_and_the_step_tell_near_ties_from_real_changes(tmp_path, order, capsys):
    tested, reference = pair(tmp_path)[::order]
    data = np.float32(list(ROWS.values())), [0, 0, 1, 1, 1]
    options = {"range": (-1, 1), "max_steps": 1, "verbose": True}
    result = deepwitness.test(tested, data, eps=1e-4, against=reference, **options)
    with Suite(result.suite) as suite:
        details = [seed.details for seed in suite.seeds]
    assert [each.get("near_tie") for each in details] == [None, True, True, False, False]
    margins = np.array([[0, 0.01], [STEP, 0.02], [0, 3 * STEP], [3 * STEP, 0.01]])[:, ::order]
    np.testing.assert_allclose([each["margins"] for each in details[1:]], margins, atol=0.01)

    comparison = json.loads(json.dumps(result.to_dict()))["comparison"]
    assert [model["correct"] for model in comparison["models"]] == [2, 4][::order]
    assert [model["agreed"] for model in comparison["models"]] == [5, 1]
    assert (comparison["near_ties"], comparison["real_changes"]) == (2, 2)
    for text in (capsys.readouterr().out, result.report.read_text().replace("\xa0", " ")):
        assert "2 of 5 (40.00 %) for int8.tflite" in text
        assert "4 of 5 (80.00 %) for float32.tflite" in text
        assert f"1 of 5 (20.00 %) with {reference.name}" in text
        assert "2 real changes and 2 near ties" in text
        assert "<th>correct</th>" not in text


def tflite_pair(folder):
    """Return the integer and the float model, and a function that runs both as a user would."""
    paths = [small_cnn(folder / f"{form}.tflite", form, (0, 255)) for form in ("int8", "float32")]

    def run(pixels):
        return (run_in_litert(paths[0], pixels - 128.0) + 128.0) / 256, run_in_litert(
            paths[1], pixels
        )

    return paths, run


def onnx_pair(folder):
    from onnxruntime import InferenceSession, quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": np.float32(PIXELS / 255)}])

        def get_next(self):
            return next(self.batches, None)

    layers = nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 4), nn.Softmax(1)
    nn.init.normal_(layers[1].weight.data).sub_(layers[1].weight.data.mean(1, keepdim=True))
    paths = [
        folder / "int8.onnx",
        networks.to_onnx(nn.Sequential(*layers), folder / "f.onnx", (8, 8, 3)),
    ]
    quantization.quantize_static(paths[1], paths[0], Calibration())

    def run(pixels):
        feed = {"x": np.float32(pixels) / 255}
        return [InferenceSession(path).run(None, feed)[0] for path in paths]

    return paths, run


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("write", [tflite_pair, onnx_pair])
def test_the_search_finds_what_quantisation_has_changed(tmp_path, write, order):
    paths, run = write(tmp_path)
    tested, reference = paths[::order]
    data = PIXELS, run(PIXELS)[1].argmax(1)
    result = deepwitness.test(tested, data, eps="16/255", against=reference, max_steps=1)
    with Suite(result.suite) as suite:
        integer, original = run(np.rint(255 * suite.inputs(case.id for case in suite.failures)))
    assert (integer.argmax(1) != original.argmax(1)).all()
    assert len(result.failing_seeds) >= 0.8 * len(PIXELS)
    assert result.comparison.inputs_with_real_change > result.comparison.clean_real_changes
    assert deepwitness.replay(result.suite).problems == []


def test_a_near_tie_at_a_seed_does_not_hide_a_real_change_beside_it(tmp_path):
    tested, reference = pair(tmp_path)
    data = np.float32([[0.5, 0.5, 0.01]]), [0]
    result = deepwitness.test(tested, data, eps=0.3, against=reference, range=(0, 1), max_steps=8)
    comparison = result.comparison
    assert (comparison.clean_near_ties, comparison.near_ties, comparison.real_changes) == (1, 1, 1)


def test_float_models_have_the_step_that_eight_bits_would_give_them():
    """Each model changes its class where the first feature passes its own place."""

    def step_at(place):
        return networks.dense(([[1, 0]], [0]), ([[0], [1]], [0, -place]))

    seeds = np.float32([[0.5, 0], [0, 0]]), [0, 0]
    result = deepwitness.test(step_at(0.6), seeds, 0.3, against=step_at(0.7), max_steps=4)
    assert (result.comparison.real_changes, result.comparison.near_ties) == (1, 0)
    # The scores span 0.6, so 8 bits would give them a step of 0.0024.
    result = deepwitness.test(step_at(0.6), seeds, 0.3, against=step_at(0.602), max_steps=4)
    assert (result.comparison.real_changes, result.comparison.near_ties) == (0, 1)


def test_a_regression_has_a_near_tie_within_one_step_of_its_tolerance(tmp_path):
    paths = []
    for form, last in (("int8", 0), ("float32", 1)):
        model = Model(form)
        output = model.dense(model.op("RELU", model.input(1, 2)), [[1, last]])
        paths.append(model.save(tmp_path / form, output))
    inputs = np.float32([[0.5, 0.1], [0.5, 0.23], [0.5, 0.3]])
    options = {"tolerance": 0.2, "range": (-1, 1), "max_steps": 1}
    result = deepwitness.test(paths[0], inputs, eps=1e-4, against=paths[1], **options)
    with Suite(result.suite) as suite:
        assert [seed.details.get("near_tie") for seed in suite.seeds] == [None, True, False]
    assert [model.correct for model in result.comparison.models] == [None, None]


@pytest.mark.parametrize(("label", "robust"), [(0, 1), (1, 0)])
def test_an_exact_tie_is_a_failure_if_the_runtime_breaks_it_the_wrong_way(tmp_path, label, robust):
    """The label leads by two steps, and each of the two logits can move by one."""
    model = Model("int8")
    path = model.save(tmp_path / "model.tflite", model.dense(model.input(1, 2), np.eye(2)))
    data = np.float32([np.eye(2)[label] * 2 * STEP]), [label]
    result = deepwitness.attack(path, data, eps=1.2 * STEP, range=(-1, 1), max_steps=60)
    assert (result.robust, result.unknown, result.failures) == (robust, 0, 1 - robust)
    assert deepwitness.replay(result.suite).problems == []
