import io
import itertools
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from deepwitness.core.errors import InputError
from deepwitness.data import loaders, rows
from deepwitness.data.loaders import is_loader, read_loader
from deepwitness.data.pictures.pixels import Target
from deepwitness.data.read_options import Reading

X = torch.rand(7, 3, 4, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([2, 0, 1, 1, 0, 2, 1])
PAIRS = TensorDataset(X, Y)


class Items(data.Dataset):
    def __init__(self, item, length=7):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.item(row)


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def read(source, first=None, **target):
    inputs, labels, _, notes, _ = read_loader(source, Reading(target=Target(**target)), first)
    return inputs[:], labels, notes


def batches():
    return zip(X.split(3), Y.split(3), strict=True)


SOURCES = {
    "dataset": lambda: PAIRS,
    "extras": lambda: Items(lambda row: (X[row].numpy(), int(Y[row]), "path")),
    "mappings": lambda: Items(lambda row: {"image": None, "pixel_values": X[row], "label": Y[row]}),
    "stream": lambda: Stream(PAIRS),
    "stream of batches": lambda: Stream(batches()),
    "loader": lambda: DataLoader(PAIRS, batch_size=3),
    "loader of ones": lambda: DataLoader(PAIRS),
    "loader of mappings": lambda: DataLoader(Items(lambda row: {"x": X[row], "y": Y[row]}), 2),
    "unbatched loader": lambda: DataLoader(PAIRS, batch_size=None),
    "loader of own batches": lambda: DataLoader(Stream(batches()), batch_size=None),
    "batch sampler": lambda: DataLoader(PAIRS, batch_sampler=[[0, 1], [2, 3, 4, 5, 6]]),
    "iterator": batches,
    "iterator of items": lambda: zip(X, Y, strict=True),
}


@pytest.mark.parametrize("first", [None, 4, 99])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_rows(name, first):
    source = SOURCES[name]()
    assert is_loader(source)
    inputs, labels, _ = read(source, first)
    assert np.array_equal(inputs, X[:first].numpy())
    assert labels.tolist() == Y[:first].tolist()


def test_what_is_not_a_loader():
    assert not any(map(is_loader, [X, X.numpy(), (X, Y), [X], {"x": X}, "path", io.BytesIO()]))


@pytest.mark.parametrize("wrap", [lambda d: d, DataLoader, lambda d: DataLoader(d, None), Stream])
@pytest.mark.parametrize(
    "labels", [None, np.eye(3)[Y.numpy()], np.linspace(0, 1, 7), ["a", "bcd"] * 3 + ["e"]]
)
def test_labels_stay_as_they_are_given(labels, wrap):
    items = Items(lambda row: X[row] if labels is None else (X[row], labels[row]))
    inputs, found, _ = read(wrap(items))
    assert inputs.shape == X.shape
    assert found is None if labels is None else np.array_equal(found, labels)


@pytest.mark.parametrize(
    ("dtype", "kept"),
    [(torch.bfloat16, "f4"), (torch.half, "f4"), (torch.uint8, "u1"), (torch.int64, "i8")],
)
def test_types_of_tensors(dtype, kept):
    given = (X * 255).to(dtype).requires_grad_(dtype.is_floating_point)
    inputs, _, _ = read(TensorDataset(given))
    assert (inputs.dtype, inputs.tolist()) == (kept, given.tolist())


def test_a_reused_buffer_does_not_change_earlier_rows():
    x, y = torch.zeros(1, 2), torch.zeros(1)
    inputs, labels, _ = read((x.fill_(row), y.fill_(row)) for row in range(3))
    assert inputs[:, 0].tolist() == labels.tolist() == [0, 1, 2]


def test_randomness_is_fixed_once_and_the_callers_state_is_kept():
    noisy = Items(lambda row: (row + torch.rand(2), row), 50)
    loader, state = DataLoader(noisy, 8, shuffle=True, drop_last=True), torch.get_rng_state()
    inputs, labels, notes = read(loader)
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(inputs, torch.cat([x for x, _ in loader]).numpy())
    assert inputs[:, 0].astype(int).tolist() == labels.tolist() != sorted(labels)
    assert ["shuffles" in notes[0], "drop_last" in notes[1]] == [True, True]
    assert read(DataLoader(noisy, 8))[2] == []


def test_nothing_is_taken_beyond_first():
    source = (torch.full((2, 1), float(batch)) for batch in itertools.count())
    assert read(source, 4)[0].ravel().tolist() == [0, 0, 1, 1]
    assert next(source)[0] == 2


def test_images_are_converted_as_files_are():
    colour = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8))
    images = [colour.convert("L"), colour, colour.convert("L").resize((3, 3))]
    inputs, labels, notes = read(
        Items(lambda row: (images[row], row), 3), size=(4, 5), method="stretch"
    )
    wanted = [image.convert("RGB").resize((5, 4), Image.Resampling.BILINEAR) for image in images]
    assert np.array_equal(inputs, np.stack(wanted))
    assert (labels.tolist(), len(notes)) == ([0, 1, 2], 3)
    assert np.array_equal(
        read(Items(images.__getitem__, 1))[0], np.array(images[0])[None, ..., None]
    )
    with pytest.raises(InputError, match=r"row 0 .* 6x9, and row 2 .* 3x3.\nPass --size"):
        read(Items(images.__getitem__, 3))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (lambda: (X[0].double(), 0), "float64 .* but row 0 has .*float32"),
        (lambda: (X[0, :2], 0), "2x4x5 .* but row 0 has a 3x4x5"),
        (lambda: X[0], "no label"),
        (lambda: (X[0], "cat"), "text label"),
        (lambda: (X[0], {"boxes": []}), "has no labels"),
        (lambda: ("a.png", 0), "unusable input"),
        (lambda: None, "unusable input"),
        (lambda: (X[0].to_sparse(), 0), "unusable input"),
        (lambda: {"picture": X[0]}, "keys picture"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: [][0], "IndexError"),
        (lambda: next(iter([])), "StopIteration"),
    ],
)
def test_a_bad_item_is_refused_by_its_row(item, message):
    with pytest.raises(InputError, match=f"row 5 of the Items .*{message}"):
        read(Items(lambda row: item() if row == 5 else PAIRS[row]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Items(None, 0), "is empty"),
        (iter([X[:0]]), "is empty"),
        (iter([(X, Y[:3])]), "labels of shape 3"),
        (DataLoader(Items(lambda row: ([1.0, 2.0], 0), 4), 2), "several tensors as its input"),
    ],
)
def test_unusable_sources(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


@pytest.mark.parametrize("limit", ["ENDLESS_ROWS", "ENDLESS_BYTES"])
def test_an_endless_source_is_stopped_but_a_long_one_is_not(limit, monkeypatch):
    monkeypatch.setattr(loaders, limit, 5)
    with pytest.raises(InputError, match=r"may be endless.\nPass first="):
        read(itertools.repeat(X))
    assert len(read(itertools.repeat(X), 20)[0]) == 20
    assert len(read(DataLoader(PAIRS, 2))[0]) == 7


def test_the_disk_is_not_filled(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"half the free space.*\nPass first="):
        read(PAIRS)


def test_memory_does_not_grow_with_the_source(monkeypatch):
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 2**20)
    tracemalloc.start()
    try:
        inputs = read_loader(Items(lambda row: np.full(2**15, row), 200), Reading()).rows
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * rows.row_bytes(inputs) / 10
    assert (inputs[199:] == 199).all()
