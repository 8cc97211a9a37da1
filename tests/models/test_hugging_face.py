"""Tiny random models in folders. The published ones are run in benchmarks/real_models.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import deepwitness
from deepwitness import InputError

NAMES = {"id2label": dict(enumerate(["tabby, tabby cat", "dog", "ant"]))}
MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            **NAMES,
            hidden_size=8,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=12,
            image_size=16,
            patch_size=8,
            initializer_range=0.3,
        )
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**NAMES, embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    ),
}


def save(kind):
    """A model's folder, and pictures in the folders of the classes that it gives them."""
    model = MODELS[kind]().eval()
    model.save_pretrained("model")
    settings = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.2, 0.3, 0.4], "size": 16}
    name = "ViTImageProcessor" if kind == "vit" else "ConvNextImageProcessor"
    Path("model/preprocessor_config.json").write_text(
        json.dumps(settings | {"image_processor_type": name})
    )
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    rng = np.random.default_rng(0)
    for index in range(8):
        blocks = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        picture = blocks.resize((20 + 5 * index, 30))
        label = int(model(**processor(picture, return_tensors="pt")).logits.argmax())
        folder = Path("photos", ["Tabby", "dog", "ant"][label])
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{index}.png")
    return model, processor


@pytest.mark.parametrize(("kind", "graph"), [("vit", False), ("resnet", True)])
def test_a_folder_is_tested_with_its_own_processor_and_class_names(kind, graph):
    model, processor = save(kind)
    assert ("graph" in deepwitness.inspect("model").offers) == graph
    result = deepwitness.test("model", "photos", "60/255", max_steps=6)
    assert result.correct == 8
    deepwitness.export(result.suite, "e.npz")
    with np.load("e.npz") as e:
        pixels = list((e["x"] * 255).round().astype(np.uint8))
        scores = model(**processor(pixels, do_resize=False, return_tensors="pt")).logits
        assert np.array_equal(e["failed"], scores.argmax(1).numpy() != e["y"])
    assert result.failures or graph
    assert deepwitness.replay(result.suite).passed


@pytest.mark.parametrize("name", ["EfficientNetImageProcessor", "MobileViTImageProcessor"])
def test_processors_that_scale_twice_or_swap_colours_are_followed(name):
    model, _ = save("resnet")
    size = {"height": 16, "width": 16}
    settings = {"image_processor_type": name, "size": size, "crop_size": size}
    Path("model/preprocessor_config.json").write_text(json.dumps(settings))
    picture = Image.open(file := next(Path("photos").rglob("*.png")))
    with picture:
        inputs = transformers.AutoImageProcessor.from_pretrained("model")(
            picture, return_tensors="pt"
        )
    result = deepwitness.cover("model", file, tolerance=1)
    with np.load(deepwitness.export(result.suite, "e.npz").file) as e:
        np.testing.assert_allclose(e["y"], model(**inputs).logits.detach(), atol=1e-4)


def test_data_on_another_scale_is_refused():
    save("vit")
    with pytest.raises(InputError, match="takes pixels from 0 to 1"):
        deepwitness.inspect("model", "photos", range=(0, 255))


@pytest.mark.parametrize("valid_range", [None, (-1, 1)])
def test_what_the_processor_has_made_is_not_normalised_again(valid_range):
    model, processor = save("vit")
    processor.image_mean = processor.image_std = [0.5] * 3
    processor.save_pretrained("model")
    with Image.open(next(Path("photos").rglob("*.png"))) as picture:
        pixels = processor(picture, return_tensors="pt").pixel_values
    result = deepwitness.cover("model", pixels.numpy(), tolerance=1, range=valid_range)
    with np.load(deepwitness.export(result.suite, "e.npz").file) as e:
        np.testing.assert_allclose(e["y"], model(pixels).logits.detach(), atol=1e-4)
    assert deepwitness.replay(result.suite).passed


def test_pickled_weights_need_trust():
    model, _ = save("vit")
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match="only pickled weights"):
        deepwitness.inspect("model")
    assert deepwitness.inspect("model", "photos", trust=True).correct == 8


def test_code_in_the_folder_does_not_run():
    save("vit")
    Path("model/own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="code of its own"):
        deepwitness.inspect("model")
    assert not Path("ran").exists()


def test_an_array_of_another_size_goes_through_the_processor():
    model, processor = save("resnet")
    pictures = np.random.default_rng(0).integers(256, size=(1, 9, 11, 3), dtype=np.uint8)
    result = deepwitness.cover("model", pictures, tolerance=1)
    logits = model(**processor(Image.fromarray(pictures[0]), return_tensors="pt")).logits
    with np.load(deepwitness.export(result.suite, "e.npz").file) as e:
        np.testing.assert_allclose(e["y"], logits.detach(), atol=1e-4)


def test_a_model_object_is_not_given_pictures_that_nothing_has_normalised():
    model, pictures = MODELS["vit"]().eval(), np.zeros((2, 3, 16, 16), dtype=np.uint8)
    with pytest.raises(deepwitness.InputError, match="image processor"):
        deepwitness.inspect(model, pictures)
    assert deepwitness.inspect(model, pictures, mean=0.5, std=0.5).inputs == 2


def test_options_win_over_the_processor():
    model, _ = save("resnet")
    size = {"height": 16, "width": 16}
    settings = {"image_processor_type": "MobileViTImageProcessor", "size": size, "crop_size": size}
    Path("model/preprocessor_config.json").write_text(json.dumps(settings | {"do_rescale": False}))
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("picture.png")
    rgb = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    for order, inputs in {"rgb": rgb, "bgr": rgb.flip(1)}.items():
        options = {"channels": order, "mean": 0, "std": 1, "tolerance": 1, "out": order}
        result = deepwitness.cover("model", "picture.png", **options)
        with np.load(deepwitness.export(result.suite, f"{order}.npz").file) as e:
            np.testing.assert_allclose(e["y"], model(inputs).logits.detach(), atol=1e-4)
        assert deepwitness.replay(result.suite).passed


def test_a_model_of_a_picture_and_a_question_gets_its_tensors_by_name():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.ViltConfig(
        **sizes, **NAMES, num_hidden_layers=1, image_size=8, patch_size=4, initializer_range=0.5
    )
    model = transformers.ViltForQuestionAnswering(config).eval()
    model.save_pretrained("model")
    tensors = {"input_ids": torch.randint(9, (4, 5)), "pixel_values": torch.rand(4, 3, 8, 8)}
    labels = model(**tensors).logits.argmax(1)
    arrays = {name: values.numpy() for name, values in (tensors | {"y": labels}).items()}
    result = deepwitness.attack("model", arrays, 0.5, attack="pgd:steps=3")
    assert result.correct == 4
    assert result.robust < 4
    assert deepwitness.replay(result.suite).passed
