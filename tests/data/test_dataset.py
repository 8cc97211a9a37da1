import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from deepwitness import InputError
from deepwitness.data import sources

PIXELS = np.arange(60, dtype=np.uint8).reshape(3, 4, 5) * 4
LABELS = np.array([2, 0, 1], dtype=np.uint8)


def load_data(source, labels=None, first=None, valid_range=None):
    return sources.load_data(source, sources.Reading(labels=labels, first=first, range=valid_range))


def indices(data, classes=3, known=(), binding=False):
    return data.labels.class_indices(classes, known, binding)[0].tolist()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_all():
    np.savez("data.npz", x=PIXELS, y=LABELS)
    np.savez_compressed("packed.npz", x=PIXELS, y=LABELS, other=[1])
    np.save("data.npy", np.asfortranarray(PIXELS))
    np.save("labels.npy", LABELS)
    for suffix, pack in (("", bytes), (".gz", gzip.compress)):
        Path(f"set{len(suffix)}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS)))
        Path(f"set{len(suffix)}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))


@pytest.mark.parametrize(
    "arguments",
    [
        ["data.npz"],
        ["packed.npz"],
        ["data.npy", "labels.npy"],
        ["set0-images-idx3-ubyte"],
        [Path("set3-images-idx3-ubyte.gz")],
        [PIXELS, LABELS.tolist()],
        [(torch.tensor(PIXELS), torch.tensor(LABELS))],
    ],
)
def test_every_form_gives_the_same_data(arguments):
    write_all()
    data = load_data(*arguments, first=2)
    assert np.array_equal(data.batch(), PIXELS[:2].astype(np.float32) / 255)
    assert (indices(data), data.levels, data.range) == ([2, 0], 255, (0, 1))


@pytest.mark.parametrize(
    "name", ["packed.npz", "data.npy", "set0-images-idx3-ubyte", "set3-images-idx3-ubyte.gz"]
)
def test_damaged_files_end_in_our_error(name):
    write_all()
    content, rng = Path(name).read_bytes(), np.random.default_rng(0)
    for length in range(len(content)):
        Path(name).write_bytes(content[:length])
        with pytest.raises(InputError, match=name):
            load_data(name)
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        Path(name).write_bytes(damaged)
        try:
            assert load_data(name).batch().isfinite().all()
        except InputError:
            continue


def test_pickles_are_never_loaded():
    np.savez("data.npz", x=np.array([{}, {}]))
    with pytest.raises(InputError, match="could run code"):
        load_data("data.npz")


def test_raw_pixels_keep_their_scale_and_their_grid():
    data = load_data(PIXELS, valid_range=(0, 255))
    assert (data.batch().max(), data.levels) == (236, 1)


def test_data_beyond_the_range_is_refused_with_both_ranges():
    with pytest.raises(InputError, match="from 0 to 236, but --range is 0 to 1"):
        load_data(PIXELS, valid_range=(0, 1))


@pytest.mark.parametrize("valid_range", [None, (0, 1)])
def test_rounding_noise_is_clipped(valid_range):
    data = load_data(np.array([[-3e-8, 1 + 1e-7]]), valid_range=valid_range)
    assert (data.batch().tolist(), data.levels) == ([[0, 1]], None)


def test_a_table_has_the_extremes_of_all_its_rows_as_its_range():
    low, high = load_data(np.array([[1, -5], [3, 7], [2, 9]]), first=1).range
    assert (low.tolist(), high.tolist()) == ([1, -5], [3, 9])


def test_standardised_images_have_no_range_until_it_is_given():
    with pytest.raises(InputError, match="--range LO HI"):
        load_data(PIXELS / 50 - 1).required_range()


@pytest.mark.parametrize(
    ("value", "what"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e300, "infinite")]
)
def test_values_that_are_not_finite_are_named_with_file_and_row(value, what):
    inputs = np.zeros((4, 3))
    inputs[2, 1] = value
    np.save("bad.npy", inputs)
    with pytest.raises(InputError, match=rf"bad\.npy holds .*{what}.* row 2"):
        load_data("bad.npy")


@pytest.mark.parametrize(
    "labels", [[2.0, 0.0, 1.0], [[2], [0], [1]], ["2", "0", "1"], np.eye(3)[[2, 0, 1]]]
)
def test_forms_of_labels(labels):
    assert indices(load_data(PIXELS, labels)) == [2, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "3 inputs, but the data has 2 labels"),
        (["cat", "dog", "cat"], "not numbers"),
        ([0, -1, 1], "row 1"),
        ([0, 1, 0.5], "row 2"),
        ([0, np.nan, 1], "row 1"),
        ([[0, 1], [1, 0], [1, 1]], "row 2"),
    ],
)
def test_unusable_labels_are_refused_with_the_cause(labels, message):
    with pytest.raises(InputError, match=message):
        indices(load_data(PIXELS, labels))
