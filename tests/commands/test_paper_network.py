"""The main job on the DeepConcolic paper's network. Steps limit it; time is for the benchmark."""

import pytest

import deepwitness
from tests.independent import check_export


@pytest.fixture
def files(published):
    images = published / "mnist" / "t10k-images-idx3-ubyte.gz"
    return published / "deepconcolic" / "mnist_complicated.onnx", images


def test_the_first_image_alone(files):
    coverage = deepwitness.cover(*files, first=1).criteria["nc"]
    assert (coverage.total, round(100 * coverage.covered / coverage.total, 2)) == (50_960, 59.50)


def test_every_neuron_is_covered_at_radius_1(files):
    result = deepwitness.test(*files, 1, first=1, max_steps=60)
    assert (result.criteria["nc"].covered, result.stop_reason) == (50_960, "complete")
    assert result.tests <= 1500
    check_export(
        files[0], deepwitness.export(result.suite, "e.npz", criterion="nc").file, result, 1
    )


def test_radius_0_3_as_onnx_runtime_recomputes_it(files):
    result = deepwitness.test(*files, 0.3, first=1, max_steps=70)
    coverage = result.criteria["nc"]
    assert coverage.covered >= 0.935 * coverage.total
    assert coverage.unreachable >= 0.036 * coverage.total
    assert result.failures >= 1
    exported = deepwitness.export(result.suite, "e.npz", criterion="nc").file
    check_export(files[0], exported, result, 76 / 255)
    assert deepwitness.replay(result.suite).passed
