"""A TFLite model and its float original are compared on a device as they are on the CPU."""

import numpy as np

import deepwitness
from tests.tflite_files import small_cnn


def test_a_comparison_finds_the_same_on_a_device(tmp_path):
    tested, reference = (small_cnn(tmp_path / form, form) for form in ("int8", "float32"))
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    options = {"eps": "16/255", "against": reference, "generator": "deepxplore:steps=6"}
    on_cpu, on_device = (
        deepwitness.test(tested, pixels, max_steps=1, device=device, **options)
        for device in ("cpu", "auto")
    )
    assert on_cpu.failures
    assert (on_device.comparison, on_device.criteria) == (on_cpu.comparison, on_cpu.criteria)
