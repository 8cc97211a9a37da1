"""Models that take pixels from 0 to 255, or on another scale than the data's."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_static
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.tflite_files import Model

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(32, 4, 4, 3), dtype=np.uint8)
WEIGHTS = RANDOM.normal(size=(4, 48)) * 4
WEIGHTS -= 0.8 * WEIGHTS.mean(1, keepdims=True)
BIAS = [2, 0, -2, 0] - WEIGHTS.sum(1) / 2
LOGITS = PIXELS.reshape(32, -1) / 255 @ WEIGHTS.T + BIAS
LABELS = LOGITS.argmax(1)


def write(kind, black=0.0, white=255.0, bias=BIAS):
    """Write the model of `LOGITS` for pixels that run from `black` to `white`."""
    weights = WEIGHTS / (white - black)
    bias, path = bias - black * weights.sum(1), f"{black} {white}.{kind}"
    if kind == "tflite":
        model = Model()
        return model.save(Path(path), model.dense(model.input(1, 4, 4, 3), weights, bias))
    layer = nn.Linear(48, 4)
    layer.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(bias)})
    return networks.to_onnx(nn.Sequential(nn.Flatten(), layer), path, (4, 4, 3))


def quantised(black, white, **options):
    batches = iter([{"x": np.float32(black + PIXELS / 255 * (white - black))}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    original = write("onnx", black, white)
    quantize_static(original, "int8.onnx", reader, reduce_range=True, extra_options=options)
    return "int8.onnx"


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_raw_pixels_are_found_by_the_labels_and_asked_for_without(kind):
    path = write(kind)
    assert deepwitness.inspect(path, (PIXELS, LABELS)).correct == 32
    for data in (PIXELS, PIXELS[:1]):
        with pytest.raises(InputError, match=r"(?s)from a black picture.*--std 0.00392156863"):
            deepwitness.inspect(path, data)
    for options in ({"std": 0.00392156863}, {"range": (0, 255)}, {"std": 1}):
        deepwitness.inspect(path, PIXELS, **options)
    assert not any("Warning" in n for n in deepwitness.inspect(write(kind, 0, 1), PIXELS).notes)


@pytest.mark.parametrize(("bias", "data"), [(np.zeros(4), PIXELS), (BIAS, PIXELS / 255)])
def test_an_untrained_model_or_a_scale_that_the_user_chose_gets_a_warning(bias, data):
    notes = deepwitness.inspect(write("onnx", bias=bias), data).notes
    assert any(note.startswith("Warning") and "black picture" in note for note in notes)


def test_raw_pixels_are_not_given_to_a_model_that_takes_them_less_their_mean():
    """It does better on 0..255 than on 0..1, which would make a wrong accuracy look right."""
    with pytest.raises(InputError, match=r"less their mean.* 32 on -127.5"):
        deepwitness.inspect(write("onnx", -127.5, 127.5), (PIXELS, LABELS))


@pytest.mark.parametrize(("first", "second"), [(1, 255), (255, 1), (1, 1)])
def test_a_second_model_gets_pixels_on_its_own_scale(first, second):
    tested, reference = write("tflite", 0, first), write("onnx", 0, second)
    options = {"range": (0, 255)} if first == 255 else {}
    result = deepwitness.test(tested, PIXELS, "1%", against=reference, max_steps=1, **options)
    assert [model.agreed for model in result.comparison.models] == [32, 32]


@pytest.mark.parametrize(
    ("white", "options"),
    [(255, {}), (255, {"ActivationSymmetric": True}), (1, {"ActivationSymmetric": True})],
)
def test_a_quantised_onnx_input_shows_its_scale(white, options):
    assert deepwitness.inspect(quantised(0, white, **options), (PIXELS, LABELS)).correct >= 30


def test_a_quantised_onnx_input_of_another_range_asks_for_its_normalisation():
    path = quantised(-2, 3)
    with pytest.raises(InputError, match=r"(?s)does not show how.*--mean 0.4 --std 0.2"):
        deepwitness.inspect(path, PIXELS)
    assert deepwitness.inspect(path, (PIXELS, LABELS), mean=0.4, std=0.2).correct >= 30


def test_a_16_bit_input_is_not_taken_for_pixels_from_minus_one():
    """Its range is always centred on zero."""
    model = Model("int8")
    x = model.tensor((1, 2, 2), "int16", scales=1 / 32767, name="x")
    model.graph.inputs.append(x)
    real = model.op("DEQUANTIZE", x, dtype="float32")
    path = model.save(Path("model.tflite"), real)
    pixels = PIXELS[:, :2, :2, 0]
    data = pixels, pixels.reshape(-1, 4) / 255
    assert deepwitness.inspect(path, data, tolerance=1e-3).correct == 32


def test_small_whole_numbers_are_not_scaled_as_pixels():
    model = Model("int8")
    x = model.input(1, 4, grid=(1 / 255, -128))
    path = model.save(Path("model.tflite"), model.dense(x, np.eye(4)))
    data = np.eye(4, dtype=np.uint8), np.arange(4)
    assert deepwitness.inspect(path, data, range=(0, 1)).correct == 4


def test_signed_bytes_are_real_numbers_for_an_input_of_floats():
    small = np.int8(PIXELS // 52) - 2
    labels = ((small.reshape(32, -1) + 2) / 4 @ WEIGHTS.T + BIAS).argmax(1)
    assert deepwitness.inspect(quantised(-2, 2), (small, labels)).correct >= 30
