"""Pictures reach a model in the size, depth and layout that its owner would give them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import deepwitness
from deepwitness import InputError


def write_folder(pictures, labels):
    for index, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        Path("data", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(f"data/{label}/{index:02}.png")
    return "data"


def seeds_of(model, data, **options):
    result = deepwitness.cover(model, data, **options)
    with np.load(deepwitness.export(result.suite, "cases.npz").file) as cases:
        return cases["seed_x"]


def dense(features, scale=1.0):
    """A network that flattens its input, and whose classes depend on the order of the values."""
    first, last = nn.Linear(features, 3), nn.Linear(3, 3, bias=False)
    with torch.no_grad():
        first.weight /= scale
        first.bias[:] = 5 - first.weight.sum(1) * scale / 2
        last.weight[:] = torch.eye(3)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), last).eval()


def answers(model, inputs):
    return model(torch.tensor(inputs.astype(np.float32))).argmax(1).numpy()


@pytest.mark.parametrize(
    ("method", "top_left", "middle_left"),
    [(None, 200, 200), ("crop", 200, 200), ("stretch", 100, 100), ("pad", 0, 100)],
)
def test_an_oblong_picture_is_cropped_unless_the_user_says_otherwise(method, top_left, middle_left):
    picture = np.full((20, 80), 100, np.uint8)
    picture[:, 25:55] = 200
    data = write_folder([picture], [0])
    (seed,) = seeds_of(dense(64), data, size=(8, 8), resize=method)[..., 0] * 255
    assert [round(seed[row, 0]) for row in (0, 4)] == [top_left, middle_left]


def test_an_unknown_way_to_resize_is_refused():
    data = write_folder([np.zeros((8, 8), np.uint8)], [0])
    with pytest.raises(InputError, match="--resize"):
        deepwitness.inspect(dense(64), data, resize="squash")


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("form", ["folder", "array"])
@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (0, 1, 2, 3)], ids=["first", "last"])
def test_a_model_that_flattens_gets_the_layout_that_it_was_trained_on(axes, form, side):
    model = dense(3 * side * side)
    pictures = np.random.default_rng(0).integers(256, size=(24, side, side, 3), dtype=np.uint8)
    labels = answers(model, pictures.transpose(axes) / 255)
    data = write_folder(pictures, labels) if form == "folder" else (pictures, labels)
    result = deepwitness.cover(model, data)
    assert result.correct == 24
    assert deepwitness.replay(result.suite, model=model).same_model


def test_files_without_labels_reach_pytorch_with_the_channels_first():
    picture = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Image.fromarray(picture).save("a.png")
    assert any("transposed to 3x5x5" in n for n in deepwitness.inspect(dense(75), "a.png").notes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("free", [(1, 2, 3), (1,)])
def test_an_onnx_model_with_a_free_channel_axis_runs(free):
    module = nn.Sequential(nn.Conv2d(3, 4, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3)).eval()
    torch.onnx.export(module, (torch.zeros(1, 3, 8, 8),), "m.onnx", dynamo=False)
    model = onnx.load("m.onnx")
    for axis in free:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    onnx.save(model, "m.onnx")
    pictures = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    labels = answers(module, pictures.transpose(0, 3, 1, 2) / 255)
    assert deepwitness.inspect("m.onnx", (pictures, labels)).correct == 6
    assert deepwitness.inspect("m.onnx", write_folder(pictures, labels)).correct == 6


def test_twelve_bits_in_a_png_reach_the_model_and_the_export_as_they_are():
    model = dense(16, scale=4095)
    pictures = np.random.default_rng(0).integers(4096, size=(6, 4, 4)).astype(np.uint16)
    data = write_folder(pictures, [0] * 6)
    assert np.array_equal(seeds_of(model, data, range=(0, 4095))[0, ..., 0], pictures[0])
    with pytest.raises(InputError, match=r"(?s)scale is not known.*--range 0 4095"):
        deepwitness.inspect(model, data)

    result = deepwitness.attack(model, data, 2000, range=(0, 4095), attack="fgsm")
    assert deepwitness.export(result.suite, "failures").notes == []
    failures = [np.asarray(Image.open(file)) for file in Path("failures").glob("*-test.png")]
    assert answers(model, np.stack(failures)).all()


def test_sixteen_bit_colour_is_not_cut_to_eight_bits_under_a_wide_range():
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT", zlib.compress(b"\0" + struct.pack(">HHH", 4000, 2000, 10)))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel + chunk(b"IEND", b""))
    with pytest.raises(InputError, match="16-bit values"):
        deepwitness.inspect(dense(3), "a.png", range=(0, 4095))
    with pytest.raises(InputError, match="scale is not known"):
        deepwitness.inspect(dense(3), "a.png")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["last", "first"])
def test_an_array_is_resized_like_files_if_the_user_asks(axes):
    pictures = np.random.default_rng(0).integers(256, size=(1, 12, 20, 3), dtype=np.uint8)
    model, options = dense(75), {"size": (5, 5), "resize": "pad"}
    from_files = seeds_of(model, write_folder(pictures, [0]), **options)
    assert np.array_equal(seeds_of(model, pictures.transpose(axes), **options), from_files)
    with pytest.raises(InputError, match="Only plain 8-bit pictures"):
        deepwitness.inspect(model, pictures / 255, **options)


class ChannelsLast(nn.Module):
    def forward(self, pictures):
        return pictures.permute(0, 3, 1, 2)


@pytest.mark.parametrize(("shape", "axis"), [((3, 3, 3), 0), ((3, 3, 3), 2), ((4, 2, 3), 0)])
def test_an_l0_radius_counts_the_pixels_of_the_layout_that_the_model_convolves(shape, axis):
    sides = [size for place, size in enumerate(shape) if place != axis]
    layers = nn.Conv2d(shape[axis], 8, sides), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4, bias=False)
    model = nn.Sequential(ChannelsLast() if axis else nn.Identity(), *layers).eval()
    pictures = np.random.default_rng(0).random((12, *shape), dtype=np.float32)
    result = deepwitness.attack(model, pictures, 1, norm="l0", attack="sigma-zero:steps=20")
    with np.load(deepwitness.export(result.suite, "cases.npz").file) as cases:
        changed = (cases["x"] != cases["seed_x"])[cases["failed"]]
    assert set(changed.any(axis + 1).sum((1, 2))) == {1}
    assert changed.sum((1, 2, 3)).max() > 1
    assert deepwitness.replay(result.suite, model=model).passed
