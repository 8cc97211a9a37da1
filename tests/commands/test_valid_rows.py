"""Generated rows are possible ones, however a table of dummies arrives."""

import numpy as np
import pandas
import pytest
import torch

import deepwitness
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from tests import networks

RACES = ["Asian", "Black", "Other_or_mixed", "White"]


def dummies(drop_first=False, rows=80):
    rng = np.random.default_rng(0)
    people = {"age": rng.integers(20, 60, rows), "race": rng.choice(RACES, rows)}
    return pandas.get_dummies(pandas.DataFrame(people), drop_first=drop_first)


def counting(width, most=1.02):
    """A network that answers 1 only if the dummies add up to more than `most`."""
    return networks.dense(([[0.0] * width, [0.0] + [1.0] * (width - 1)], [most, 0]))


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "pair", "array", "export"])
def test_no_test_is_of_two_categories_or_a_fraction(form, drop_first):
    x = dummies(drop_first)
    model, y = counting(x.shape[1]), np.zeros(len(x), int)
    frame = x.assign(y=y)
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    if form == "export":
        first = deepwitness.attack(model, frame, 1, label="y", first=1, attack="pgd", out="first")
        deepwitness.export(first.suite, "t.npz")
    data, label = {
        "csv": ("t.csv", "y"),
        "parquet": ("t.parquet", "y"),
        "frame": (frame, "y"),
        "pair": ((x, y), None),
        "array": ((x.to_numpy(float), y), None),
        "export": ("t.npz", None),
    }[form]
    result = deepwitness.attack(model, data, 1.5, label=label, attack="pgd", first=8)
    assert result.robust == result.inputs
    features = load_data(data, Reading(label=[label] if label else [])).features
    group = tuple(range(1, x.shape[1]))
    assert (features.integer, features.one_hot) == ((0,), (group,))
    assert features.may_be_empty == ((group,) if drop_first else ())


@pytest.mark.parametrize(("norm", "eps"), [("linf", 1), ("l0", 1), ("l1", 1.5), ("l2", 1.2)])
@pytest.mark.parametrize("black_box", [False, True])
def test_the_category_without_a_column_is_reached(norm, eps, black_box):
    x = dummies(drop_first=True)
    network = counting(4, most=0.5)
    model = (lambda batch: network(torch.as_tensor(batch))) if black_box else network
    data = x[x.iloc[:, 1:].any(axis=1)].head(5)
    result = deepwitness.attack(model, data, eps, norm=norm, train=x, queries=300)
    assert result.robust == 0
    assert deepwitness.replay(result.suite, model=model).passed


@pytest.mark.parametrize("absent", RACES)
def test_a_category_that_no_row_has_stays_in_its_group(absent):
    x = dummies()
    data = load_data(x[~x[f"race_{absent}"]].head(6))
    assert data.features.one_hot == ((1, 2, 3, 4),)
    assert data.required_range()[1][1:].tolist() == [1, 1, 1, 1]


def test_an_unnamed_category_that_no_row_has_cannot_be_added_to_a_row():
    x = dummies().to_numpy(float)[:, 1:]
    lacking = x[x[:, 3] == 0]
    assert load_data(lacking).features.frozen == (3,)
    assert load_data(lacking, Reading(train=x)).features.one_hot == ((0, 1, 2, 3),)


def test_groups_with_a_common_prefix_are_told_apart_and_flags_are_none():
    rng = np.random.default_rng(0)
    people = {name: rng.choice(list("abc"), 40) for name in ("job", "job_level")}
    flags = {f"has_{thing}": rng.integers(2, size=40) for thing in ("car", "house")}
    x = pandas.get_dummies(pandas.DataFrame(flags | people), drop_first=True)
    features = load_data(x).features
    assert (features.integer, features.one_hot) == ((0, 1), ((2, 3), (4, 5)))
