"""timm's configuration and its ResNets, on a machine where timm does not import."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.models.hugging_face.timm_configuration import timm_processor

MEAN, STD = [0.2, 0.4, 0.8], [0.2, 0.3, 0.4]
SETTINGS = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": MEAN, "std": STD}


@pytest.fixture(autouse=True)
def _without_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)


def noise(height, width):
    rng = np.random.default_rng(0)
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def prepared(picture):
    """A picture of 50x75 pixels under `SETTINGS`: scaled to 40x60, and cropped to 32x32."""
    pixels = np.array(picture.resize((60, 40), Image.Resampling.BICUBIC).crop((14, 4, 46, 36)))
    return torch.tensor((pixels / 255 - MEAN) / STD).permute(2, 0, 1)[None].float()


def outputs_for(model, picture, **options):
    picture.save("picture.png")
    result = deepwitness.cover(model, "picture.png", tolerance=1, out="run", **options)
    with np.load(deepwitness.export(result.suite, "cases.npz").file) as cases:
        return cases["y"]


@pytest.mark.parametrize(
    ("settings", "scaled", "corner"),
    [
        ({"crop_pct": 0.95}, (33, 50), (0, 9)),  # torchvision rounds the half to an even number.
        ({"crop_mode": "squash"}, (40, 40), (4, 4)),
        ({"crop_mode": "border"}, (26, 40), (-3, 4)),
        ({"input_size": [3, 16, 32]}, (26, 40), (5, 4)),
    ],
)
def test_pictures_are_scaled_and_cropped_as_in_timm(settings, scaled, corner):
    picture, settings = noise(47, 72), SETTINGS | {"interpolation": "bilinear"} | settings
    canvas = Image.new("RGB", (80, 80), (51, 102, 204))
    canvas.paste(picture.resize(scaled[::-1], Image.Resampling.BILINEAR), (10, 10))
    (top, left), (_, height, width) = corner, settings["input_size"]
    expected = np.array(canvas)[10 + top :, 10 + left :][:height, :width]
    resize = timm_processor("model", {"pretrained_cfg": settings}).resize
    assert np.array_equal(resize(picture), expected)


def in_timms_names(key):
    for old, new in {
        "resnet.embedder.embedder.convolution": "conv1",
        "resnet.embedder.embedder.normalization": "bn1",
        "classifier.1": "fc",
        "shortcut.convolution": "downsample.0",
        "shortcut.normalization": "downsample.1",
        **{f"resnet.encoder.stages.{i}.layers": f"layer{i + 1}" for i in range(4)},
        **{f"layer.{i}.convolution": f"conv{i + 1}" for i in range(3)},
        **{f"layer.{i}.normalization": f"bn{i + 1}" for i in range(3)},
    }.items():
        key = key.replace(old, new)
    return key


def save(architecture, block):
    """Save Transformers' ResNet, which was converted from timm's, in timm's format."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 12, 16], "depths": [1, 2, 1, 1]}
    config = transformers.ResNetConfig(**sizes, layer_type=block, num_labels=2)
    network = transformers.ResNetForImageClassification(config).eval()
    Path("model").mkdir()
    weights = {in_timms_names(key): value for key, value in network.state_dict().items()}
    save_file(weights, "model/model.safetensors")
    described = {"architecture": architecture, "label_names": ["ant", "bee"], "num_classes": 2}
    Path("model/config.json").write_text(json.dumps(described | {"pretrained_cfg": SETTINGS}))
    return network


@pytest.mark.parametrize(("name", "block"), [("resnet18", "basic"), ("resnet50", "bottleneck")])
def test_a_resnet_runs_without_timm(name, block):
    network, picture = save(name, block), noise(50, 75)
    expected = network(prepared(picture)).logits.detach()
    np.testing.assert_allclose(outputs_for("model", picture), expected, atol=1e-4)


def test_another_architecture_names_what_it_needs():
    save("resnet50d", "bottleneck")
    with pytest.raises(InputError, match=r"(?s)resnet50d of timm.*pip install timm.*ONNX"):
        deepwitness.inspect("model")


def test_a_damaged_configuration_is_refused():
    with pytest.raises(InputError, match="crop_mode is 'middle'"):
        timm_processor("model", {"pretrained_cfg": {"crop_mode": "middle"}})


def test_a_module_brings_its_configuration():
    module = nn.Sequential(nn.Conv2d(3, 8, 32), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)).eval()
    module.pretrained_cfg, picture = SETTINGS, noise(50, 75)
    expected = module(prepared(picture)).detach()
    np.testing.assert_allclose(outputs_for(module, picture), expected, atol=1e-4)


def test_a_model_without_a_head_gives_embeddings():
    network, picture = save("resnet18", "basic"), noise(50, 75)
    weights = {in_timms_names(key): value for key, value in network.state_dict().items()}
    save_file({k: weights[k] for k in weights if "fc." not in k}, "model/model.safetensors")
    config = {"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": SETTINGS}
    Path("model/config.json").write_text(json.dumps(config))
    assert deepwitness.inspect("model").task == "embedding"
    expected = network.resnet(prepared(picture)).pooler_output.flatten(1).detach()
    found = outputs_for("model", picture, task="regression")
    np.testing.assert_allclose(found, expected, atol=1e-4)
