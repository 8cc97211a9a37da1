"""A second model gets the preprocessing that it needs, in `--against` and in `replay --model`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx.helper import make_tensor_value_info as value_info
from PIL import Image
from torch import nn

import deepwitness
from deepwitness import InputError

MEAN, STD = [0.2, 0.5, 0.7], [0.2, 0.3, 0.4]


def normalised(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


class Export(nn.Module):
    """A Hugging Face network without its processor, and with `step` in front of it."""

    def __init__(self, network, step):
        super().__init__()
        self.network, self.step = network, step

    def forward(self, pixels):
        return self.network(pixel_values=self.step(pixels)).logits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A network that tells dark pictures from bright ones, its folder, and eight pictures."""
    root = tmp_path_factory.mktemp("second")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        id2label={0: "dark", 1: "bright"}, embedding_size=4, hidden_sizes=[8], depths=[1]
    )
    network = transformers.ResNetForImageClassification(config).eval()
    settings = {"image_mean": MEAN, "image_std": STD, "size": 16, "crop_pct": 0.8}
    with torch.no_grad():
        plain = normalised(torch.tensor([0.3, 0.7]).view(2, 1, 1, 1).expand(2, 3, 16, 16))
        dark, bright = network.resnet(plain).pooler_output.flatten(1)
        head = network.classifier[1]
        head.weight[:] = torch.stack([dark - bright, bright - dark]) / (dark - bright).norm()
        head.bias[:] = -head.weight @ (dark + bright) / 2
    network.save_pretrained(root / "model")
    processor = settings | {"image_processor_type": "ConvNextImageProcessor"}
    (root / "model/preprocessor_config.json").write_text(json.dumps(processor))
    rng = np.random.default_rng(0)
    for index in range(8):
        name, level = [("dark", 60), ("bright", 165)][index % 2]
        (root / "photos" / name).mkdir(parents=True, exist_ok=True)
        pixels = (level + rng.integers(30, size=(24, 30, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(root / "photos" / name / f"{index}.png")
    return network, root / "model", root / "photos"


@pytest.fixture(scope="module")
def attacked(saved, tmp_path_factory):
    out = tmp_path_factory.mktemp("attacked")
    result = deepwitness.attack(*saved[1:], "80/255", attack="pgd:steps=5", out=out)
    assert (result.correct, result.robust) == (8, 0)
    return result.suite


@pytest.mark.parametrize("step", [nn.Identity(), normalised], ids=["bare", "wrapped"])
def test_a_hugging_face_model_agrees_with_its_own_export(saved, attacked, step):
    network, folder, photos = saved
    export = Export(network, step).eval()
    result = deepwitness.test(folder, photos, "8/255", against=export, max_steps=1)
    assert result.failures == 0
    assert "Export answers 8 of the 8 clean inputs as expected." in result.notes
    assert deepwitness.replay(result.suite, against=export).passed

    replayed = deepwitness.replay(attacked, model=export)
    assert (replayed.fixed, replayed.newly_failing, replayed.problems) == (0, 0, [])


def test_a_second_hugging_face_model_keeps_its_own_normalisation(saved):
    network, folder, photos = saved
    doubled = Export(network, lambda pixels: normalised(pixels / 2)).eval()
    options = {"std": 0.5, "size": (16, 16), "classes": "dark,bright", "max_steps": 1}
    result = deepwitness.test(doubled, photos, "8/255", against=folder, **options)
    assert result.failures == 0
    assert deepwitness.replay(result.suite, model=doubled).passed


def test_an_export_that_needs_other_preprocessing_is_refused(saved):
    network, folder, photos = saved
    inverted = Export(network, lambda pixels: normalised(1 - pixels.clamp(0, 1))).eval()
    with pytest.raises(InputError, match=r"agrees with the first model on only \d of 8"):
        deepwitness.test(folder, photos, "8/255", against=inverted, max_steps=1)


def test_exported_pictures_pass_the_image_processor_unchanged(saved, attacked):
    processor = transformers.AutoImageProcessor.from_pretrained(saved[1])
    deepwitness.export(attacked, "pictures")
    with np.load(deepwitness.export(attacked, "cases.npz").file) as cases:
        failures = normalised(torch.from_numpy(cases["x"][cases["failed"]]).permute(0, 3, 1, 2))
    files = sorted(Path("pictures").glob("*-test.png"), key=lambda file: int(file.name[:-9]))
    assert len(files) == len(failures) >= 8
    for file, failure in zip(files, failures, strict=True):
        with Image.open(file) as picture:
            pixels = processor(picture, return_tensors="pt").pixel_values[0]
        torch.testing.assert_close(pixels, failure, atol=1e-4, rtol=0)


def brightness_model(file, eight_bits):
    """Write an ONNX model whose class is 1 for pictures with a mean above half of their range."""
    types, node = onnx.TensorProto, onnx.helper.make_node
    weights = np.array([[-1, 1]] * 16, np.float32) / (255 if eight_bits else 1)
    constants = {"weights": weights, "bias": np.array([8, -8], np.float32)}
    graph = onnx.helper.make_graph(
        [
            node("Cast", ["x"], ["floats"], to=types.FLOAT),
            node("Relu", ["floats"], ["hidden"]),
            node("Flatten", ["hidden"], ["flat"]),
            node("Gemm", ["flat", "weights", "bias"], ["y"]),
        ],
        "brightness",
        [value_info("x", types.UINT8 if eight_bits else types.FLOAT, ["n", 4, 4])],
        [value_info("y", types.FLOAT, ["n", 2])],
        [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    return file


@pytest.mark.parametrize("first_is_integer", [False, True])
def test_a_model_with_a_uint8_input_agrees_with_its_float_twin(first_is_integer):
    first = brightness_model("first.onnx", first_is_integer)
    second = brightness_model("second.onnx", not first_is_integer)
    pictures = np.array([40, 210], np.uint8).repeat(16).reshape(2, 4, 4)
    result = deepwitness.test(first, (pictures, [0, 1]), "8/255", against=second, max_steps=1)
    assert result.failures == 0
    assert "second.onnx answers 2 of the 2 clean inputs as expected." in result.notes
