"""`--first N` takes the first inputs, unless the data is sorted by label."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import deepwitness
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data

SORTED = np.repeat([0, 1, 2], 40)
ROWS = np.arange(120, dtype=np.float32)[:, None].repeat(2, axis=1)
"""Each input holds its own row number."""


def sorted_data(form):
    if form == "table":
        lines = (f"{row}.0,{row}.0,{label}" for row, label in enumerate(SORTED))
        Path("data.csv").write_text("\n".join(["a,b,y", *lines]))
        return "data.csv"
    if form == "folder":
        for row, label in enumerate(SORTED):
            Path("data", str(label)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), row).save(f"data/{label}/{row:03}.png")
        return "data"
    dataset = TensorDataset(torch.tensor(ROWS), torch.tensor(SORTED))
    return {"array": (ROWS, SORTED), "dataset": dataset, "loader": DataLoader(dataset, 4)}[form]


@pytest.mark.parametrize("form", ["array", "table", "folder", "dataset", "loader"])
def test_sorted_data_gives_every_class_its_share(form):
    label = ["y"] if form == "table" else []
    data = load_data(sorted_data(form), Reading(first=6, label=label, range=(0, 255)))
    assert data.labels.values.ravel().tolist() == [0, 0, 1, 1, 2, 2]
    held = data.batch().flatten(1)[:, 0].tolist()
    assert held == data.source_rows.tolist() == [0, 24, 48, 71, 95, 119]


def test_sorted_texts_give_both_classes():
    texts = [f"text number {row}" for row in range(20)]
    data = load_data((texts, ["bad"] * 10 + ["good"] * 10), Reading(first=4, text=True))
    assert data.labels.values.ravel().tolist() == ["bad", "bad", "good", "good"]


@pytest.mark.parametrize(
    ("labels", "taken"),
    [
        (np.repeat([7, 3], [115, 5]), {3, 7}),
        (np.tile(np.repeat([0, 1], 30), 2), {0, 1}),
    ],
    ids=["rare class", "two sorted halves"],
)
def test_blocks_of_any_size_give_more_than_one_class(labels, taken):
    data = load_data((ROWS, labels), Reading(first=2))
    assert set(data.labels.values.ravel().tolist()) == taken


@pytest.mark.parametrize(
    "labels",
    [np.random.default_rng(0).permutation(SORTED), np.linspace(0, 1, 120), np.zeros(120), None],
    ids=["shuffled", "regression", "one class", "unlabelled"],
)
def test_other_data_gives_its_first_rows(labels):
    data = load_data(ROWS, Reading(first=6, labels=labels))
    assert (data.batch()[:, 0].tolist(), data.source_rows) == ([0, 1, 2, 3, 4, 5], None)
    assert data.extremes == (0, 119)


def test_results_name_the_rows_of_the_users_data():
    def model(rows):
        return np.stack([60.5 - rows[:, 0], rows[:, 0] - 60.5], axis=1)

    data = ROWS, np.repeat([0, 1], [40, 80])  # Rows 40 to 60 are misclassified.
    attacked = deepwitness.attack(model, data, 15, first=6, queries=200)
    assert attacked.misclassified_seeds == [48]
    assert [own.row for own in attacked.breaks] == [71]
    deepwitness.export(attacked.suite, "failures.csv")
    assert Path("failures.csv").read_text().splitlines()[1].split(",")[1] == "71"
    assert {case.row for case in deepwitness.replay(attacked.suite, model=model).cases} == {71}
    assert deepwitness.select(model, data, top=2, first=6).rows == [71, 48]
