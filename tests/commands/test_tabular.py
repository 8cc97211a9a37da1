"""Tables from the file to the report."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.generators import GENERATORS
from tests import networks

STD = [10, 1, 1, 1, 1, 1, 1]
MEAN = [40, 0, 0, 0, 0, 0, 0]
JOB, SEX = slice(1, 4), slice(5, 7)


@pytest.fixture
def people():
    """A model, and the frame of its file: age, job (3), score, sex (2)."""
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "age": rng.integers(20, 61, 30),
            "job": rng.choice(["baker", "nurse", "pilot"], 30),
            "score": rng.normal(size=30).round(3),
            "sex": rng.choice(["f", "m"], 30),
        }
    )
    module = nn.Sequential(
        nn.Linear(7, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 2)
    )
    scores = module(
        (torch.tensor(deepwitness.read_table(frame).x) - torch.tensor(MEAN)) / torch.tensor(STD)
    )
    module[4].bias.data -= scores.mean(0).detach()
    frame["risk"] = np.array(["high", "low"])[(scores - scores.mean(0)).argmax(1)]
    frame.to_csv("people.csv", index=False)
    return module.eval(), frame


def exported(result):
    deepwitness.export(result.suite, "e.npz", criterion="nc" if result.criteria else None)
    with np.load("e.npz") as arrays:
        return dict(arrays)


FOR_ROWS = [name for name in GENERATORS.names() if name not in ("deeptest", "homrs")]


@pytest.mark.parametrize(
    ("generator", "view"),
    [*((name, "graph") for name in FOR_ROWS), ("auto", "tapped"), ("auto", "black box")],
)
@pytest.mark.parametrize("eps", [2.5, "20%"])
def test_every_generator_respects_the_features(people, generator, view, eps, monkeypatch):
    module, frame = people
    model = {
        "graph": module,
        "tapped": networks.off_graph(module),
        "black box": lambda x: module(x),
    }
    # The judge drops what lies outside, so look at all that is proposed, too.
    outside = []
    contains = deepwitness.core.region.Ball.contains
    monkeypatch.setattr(
        "deepwitness.core.region.Ball.contains",
        lambda *arguments: outside.extend(~(inside := contains(*arguments))) or inside,
    )
    twin = copy.deepcopy(module)
    twin[4].bias.data[0] += 1e-3
    result = deepwitness.test(
        *(model[view], "people.csv", eps),
        against=(against := twin if generator == "deepxplore" else None),
        label="risk",
        mean=MEAN,
        std=STD,
        first=4,
        max_steps=10,
        criterion="nc" if view == "black box" else "nc,patterns",
        frozen="sex",
        limits="score=-3:3",
        generator=generator,
    )
    assert outside
    assert not any(outside)
    arrays = exported(result)
    x, change = arrays["x"], np.abs(arrays["x"] - arrays["seed_x"])
    assert len(x) > 4 or generator == "same-path"
    assert (x[:, 0] % 1 == 0).all()
    assert frame.age.min() <= x[:, 0].min() <= x[:, 0].max() <= frame.age.max()
    assert change[:, 0].max() <= (2 if eps == 2.5 else (frame.age.max() - frame.age.min()) // 5)
    assert change[:, 4].max() <= (2.5 if eps == 2.5 else 1.2) + 1e-6
    assert np.abs(x[:, 4]).max() <= 3
    assert (np.sort(x[:, JOB]) == [0, 0, 1]).all()
    if eps != 2.5 or generator in ("auto", "concolic", "random", "fuzz"):
        assert change[:, JOB].any() == (eps == 2.5)
    assert not change[:, SEX].any()
    assert deepwitness.replay(result.suite, model=model[view], against=against).passed


def test_proofs_hold_on_every_allowed_row(people):
    module, frame = people
    options = {"label": "risk", "mean": MEAN, "std": STD, "first": 1, "frozen": "sex,score"}
    arrays = exported(deepwitness.test(module, "people.csv", 1, max_steps=30, **options))
    rows = np.repeat(arrays["x"][:1], 9, axis=0)
    rows[:, 0] = np.clip(rows[:, 0] + np.repeat([-1, 0, 1], 3), frame.age.min(), frame.age.max())
    rows[:, JOB] = np.tile(np.eye(3), (3, 1))
    inputs = (torch.tensor(rows) - torch.tensor(MEAN)) / torch.tensor(STD)
    reachable = (torch.cat([module[0](inputs), module[:3](inputs)], 1) > 0).any(0).numpy()
    assert np.array_equal(arrays["covered"], reachable)
    assert arrays["unreachable"].any()
    assert not (arrays["unreachable"] & reachable).any()


def test_each_form_of_a_table_gives_the_same_result(people, cli):
    module, frame = people
    model = networks.to_onnx(module, "m.onnx", (7,))
    frame.to_parquet("people.parquet")
    text = frame.rename(columns=lambda name: f" {name.upper()} ").to_csv(sep=";", decimal=",")
    Path("saved.csv").write_text(f"Größe\n\n{text}", encoding="cp1252", newline="\r\n")
    frame.to_csv("bare.tsv", sep="\t", index=False, header=False)
    results = []
    for file, label in (
        ("people.csv", "risk"),
        ("people.parquet", "Risk"),
        ("saved.csv", "risk"),
        ("bare.tsv", -1),
    ):
        scaling = "--mean", *MEAN, "--std", *STD
        code, output, _ = cli(
            "test",
            model,
            file,
            "--label",
            label,
            *scaling,
            "--eps",
            "10%",
            "--max-steps",
            5,
            "--json",
        )
        result = json.loads(output)
        results.append((code, result["correct"], result["criteria"], result["failing_seeds"]))
    assert results == [(0, 30, *results[0][2:])] * 4


def test_the_report_names_columns_categories_and_classes(people):
    options = {"label": "risk", "mean": MEAN, "std": STD, "max_steps": 5, "frozen": "age,score,sex"}
    page = deepwitness.test(people[0], "people.csv", 1, **options).report.read_text()
    assert "<td>job</td><td>" in page
    assert "<td>pilot</td>" in page
    assert "Label high becomes low" in page


def test_encoded_groups_are_found_in_a_table_and_can_be_named_in_an_array(people):
    module, frame = people
    table = deepwitness.read_table("people.csv", label="risk")
    assert table.features[:3] == ["age", "job=baker", "job=nurse"]
    assert np.array_equal(np.array(table.classes)[table.y], frame.risk)
    pandas.DataFrame(table.x, columns=table.features).to_csv("encoded.csv", index=False)
    options = {"eps": 1, "mean": MEAN, "std": STD, "max_steps": 5}
    runs = [
        deepwitness.test(module, "people.csv", ignore="risk", **options),
        deepwitness.test(module, "encoded.csv", **options),
        deepwitness.test(module, "encoded.csv", one_hot="job=*,sex=*", **options),
        deepwitness.test(module, table.x, one_hot="1-3,5-6", integer=0, **options),
    ]
    first, *others = (exported(run)["x"] for run in runs)
    assert all(np.array_equal(first, other) for other in others)


def test_train_supplies_the_categories_that_the_data_lacks(people):
    module, frame = people
    frame[frame.job != "nurse"].to_csv("few.csv", index=False)
    options = {"label": "risk", "mean": MEAN, "std": STD}
    with pytest.raises(InputError, match=r"job \(2\).*--train supplies"):
        deepwitness.inspect(module, "few.csv", label="risk")
    result = deepwitness.inspect(module, "few.csv", train="people.csv", **options)
    assert result.correct == result.inputs == (frame.job != "nurse").sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "Name the labels' column with --label"),
        ({"frozen": "agee"}, "Did you mean 'age'"),
        ({"integer": "score"}, "row 0 of people.csv .* no integer in score"),
        ({"limits": "age=30:40"}, "outside --limits age=30:40"),
        ({"limits": "age=40"}, "such as age=17:90"),
        ({"frozen": "score", "eps": 0.5}, "no input could change"),
    ],
)
def test_impossible_features_are_refused(people, options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.test(people[0], "people.csv", **{"label": "risk", "eps": 1} | options)


def test_an_mlp_of_the_adult_files_as_they_are(published):
    train, test = (published / f"tabular/adult-{part}.csv.gz" for part in ("train", "test"))
    table = deepwitness.read_table(train, label=14)
    mean, std = table.x.mean(0), table.x.std(0)
    x, y = torch.tensor((table.x - mean) / std), torch.tensor(table.y)
    module = nn.Sequential(
        nn.Linear(108, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 2)
    )
    optimiser = torch.optim.Adam(module.parameters(), 0.005)
    for rows in torch.randperm(len(x)).split(128):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimiser.step()

    frames = [pandas.read_csv(file, header=None, skipinitialspace=True) for file in (train, test)]
    both = pandas.concat(frames)
    columns = [
        pandas.get_dummies(both[i]) if both[i].dtype.kind == "O" else both[i] for i in range(14)
    ]
    held_out = np.column_stack(columns).astype(np.float32)[len(x) :]
    rich = module(torch.tensor((held_out - mean) / std)).argmax(1).numpy()
    correct = (rich == (frames[1][14] == ">50K.")).sum()

    options = {"label": 14, "train": train, "mean": mean, "std": std}
    assert deepwitness.cover(module, test, **options).correct == correct > 0.84 * 16281
    result = deepwitness.test(module, test, "5%", first=200, frozen="8,9", max_steps=20, **options)
    assert result.failures
    assert deepwitness.replay(result.suite, model=module).passed
