"""Seeds that are read on demand give the results of those in memory, and are never all held."""

import gc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.core import heap, lazy_inputs
from deepwitness.core.batch import Batch
from deepwitness.core.lazy_inputs import LazyInputs
from deepwitness.core.point_store import PointStore
from deepwitness.preparation import data_origin
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import Writer
from tests.networks import to_onnx

JOBS = [
    ("test", {"eps": 0.1, "max_steps": 12}),
    ("test", {"eps": 0.1, "max_steps": 3, "generator": "tensorfuzz"}),
    ("test", {"eps": 0.1, "max_steps": 3, "generator": "adaptive-random"}),
    ("test", {"eps": 0.1, "max_steps": 3, "generator": "nlc-fuzz"}),
    ("test", {"relations": "rotation", "max_steps": 2}),
    ("audit", {"eps": "6/255", "max_steps": 3, "conditions": "none"}),
    ("attack", {"eps": 0.1, "attack": "fast-feature-fool:steps=2"}),
    ("verify", {"eps": "4/255", "max_steps": 8}),
    ("radius", {"max_steps": 2, "first": 3}),
]


def stored(result):
    with Suite(result.suite) as suite:
        return suite.cases, suite.inputs(suite.cases).tolist(), len(suite.proofs)


@pytest.mark.parametrize(("command", "options"), JOBS)
def test_a_run_stores_the_same_without_ever_holding_all_seeds(small, monkeypatch, command, options):
    run = getattr(deepwitness, command)
    in_memory = run(*small, **options, out="in-memory")
    monkeypatch.setattr(lazy_inputs, "IN_MEMORY_VALUES", 0)
    monkeypatch.setattr(LazyInputs, "_whole", property(lambda _: pytest.fail("all are read")))
    assert stored(run(*small, **options, out="streamed")) == stored(in_memory)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("test", {"eps": "1/255", "max_steps": 2}),
        ("audit", {"eps": "1/255", "max_steps": 1, "conditions": "underexposure"}),
    ],
)
def test_memory_does_not_grow_with_the_seeds(monkeypatch, command, options):
    shape, few, many = (3, 96, 96), 150, 1500
    pictures = np.random.default_rng(0).integers(256, size=(many, *shape), dtype=np.uint8)
    np.save("x.npy", pictures)
    layers = nn.Conv2d(3, 2, 16, stride=16), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3)
    module = nn.Sequential(*layers).eval()
    # All but the first labels are wrong, so that both runs attack the same few seeds.
    labels = module(torch.tensor(pictures) / 255).argmax(1).numpy()
    labels[4:] = (labels[4:] + 1) % 3
    job, samples = (to_onnx(module, Path("model.onnx"), shape), "x.npy"), []
    monkeypatch.setattr(lazy_inputs, "IN_MEMORY_VALUES", 2**20)
    monkeypatch.setattr(data_origin, "MOST_STORED_VALUES", 2**20)
    batch = Writer.batch

    def sampling(writer):
        heap.trim()
        samples.append(psutil.Process().memory_info().rss)
        return batch(writer)

    def peak(count):
        gc.collect()
        samples.clear()
        getattr(deepwitness, command)(
            *job, labels=labels, first=count, std=1, **options, out=f"{count}"
        )
        return max(samples)

    monkeypatch.setattr(Writer, "batch", sampling)
    before = peak(few)
    assert peak(many) - before < pictures[few:].nbytes * 0.7


def test_the_store_of_tests_lets_go_of_what_it_has_moved_to_disk(monkeypatch):
    monkeypatch.setattr(lazy_inputs, "IN_MEMORY_VALUES", 8)
    arrays = [np.float32([[1, 2, 3, 4]] * 2), np.float32([[0, 3, 128, 255]]) / 255]
    arrays.append(np.float32([[0.1, -2, np.inf, 1e-9]]))
    store, expected = PointStore(), np.concatenate(arrays).tolist()
    for array in arrays:
        store.extend(torch.from_numpy(array))
    alive = [weakref.ref(array) for array in arrays]
    del arrays, array
    assert [reference() is not None for reference in alive] == [True, False, False]
    assert [store[index].tolist() for index in range(4)] == expected


@pytest.fixture
def both():
    whole = torch.rand(7, 2, 3)
    return whole, LazyInputs(whole.__getitem__, whole.shape, whole.device)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[3],
        lambda x: x[-1],
        lambda x: x[[4]],
        lambda x: x[1:6:2],
        lambda x: x[np.array([[5, 5], [0, 6]])],
        lambda x: x[np.arange(7) % 3 == 0],
        lambda x: x[torch.tensor([2, 1])],
        lambda x: x[np.zeros(0, dtype=int)],
        lambda x: x[:, 1],
        lambda x: x.flatten(1).sum(0),
        lambda x: torch.cat([x, x]),
        lambda x: (1 - x) * x == x / 2,
        lambda x: x.to(torch.float64),
        lambda x: torch.cat([piece.inputs for piece in Batch.of(x).pieces(2)]),
        lambda x: torch.stack([*x]),
        lambda x: torch.cat([*x.split(3)]),
    ],
)
def test_the_stand_in_gives_what_the_tensor_gives(both, use):
    assert torch.equal(*map(use, both))


def test_a_method_that_needs_too_many_inputs_at_once_is_refused(both, monkeypatch):
    monkeypatch.setattr(lazy_inputs, "MOST_AT_ONCE", 4 * 6)
    assert len(both[1][:4]) == 4
    with pytest.raises(deepwitness.InputError, match=r"needs 7 inputs at once(.|\n)*--first 4"):
        both[1].flatten(1)
