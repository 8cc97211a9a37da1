"""A scikit-learn pipeline gets the table that pandas reads, and answers as it does on that."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier

import deepwitness
from deepwitness import InputError


def tree():
    return DecisionTreeClassifier(random_state=0)


def one_hot():
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False)


def fitted(x, y, categorical, final=None, encode=None):
    encode = encode or make_pipeline(SimpleImputer(strategy="most_frequent"), one_hot())
    columns = make_column_transformer(
        (encode, categorical), remainder=SimpleImputer(add_indicator=True)
    )
    return make_pipeline(columns, final or tree()).fit(x, y)


def untidy_file(rows=60):
    """Write `t.csv`. Its labels are random, so a tree is right only on the very same cells."""
    rng = np.random.default_rng(0)
    cells = {
        "owner": ["Yes", "No"],
        "late": ["yes", "no", "Yes", " no"],
        "region": ["EU", "NA", "None", "?", ""],
        "code": ["01", "02", "10"],
        "member": ["true", "false"],
        "income": ["1.5", "2.25", "", "NA", "7"],
        "y": ["1", "2"],
    }
    lines = [",".join(rng.choice(own) for own in cells.values()) for _ in range(rows)]
    Path("t.csv").write_text("\n".join([",".join(cells), *lines]))


def exported_rows(result):
    with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
        return arrays["x"]


TEXT = ["owner", "late", "region", "code"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": {"code": str}},
        {"keep_default_na": False, "na_values": {"income": ["", "NA"]}},
        {"na_values": "?", "skipinitialspace": True},
    ],
)
def test_a_file_reaches_the_pipeline_as_its_owner_read_it(options):
    untidy_file()
    x = pandas.read_csv("t.csv", **options)
    y, seen = x.pop("y"), []
    pipeline = fitted(x, y, TEXT)
    spy = make_pipeline(FunctionTransformer(lambda own: seen.append(own) or own), pipeline).fit(
        x, y
    )
    assert deepwitness.inspect(pipeline, "t.csv", label="y").correct == (spy.predict(x) == y).sum()
    if not options:
        seen.clear()
        deepwitness.inspect(spy, "t.csv", label="y")
        pandas.testing.assert_frame_equal([own for own in seen if len(own) == len(x)][-1], x)


@pytest.mark.parametrize("form", ["parquet", "frame", "pair", "array", "semicolons"])
def test_every_form_of_the_table_gives_scikit_learns_accuracy(form):
    untidy_file()
    frame = pandas.read_csv("t.csv")
    x, y = frame.drop(columns="y"), frame.y
    pipeline = fitted(x, y, TEXT)
    frame.set_index(frame.index * 2).to_parquet("t.parquet", index=True)
    frame.to_csv("s.csv", sep=";", decimal=",")
    data = {
        "parquet": "t.parquet",
        "frame": frame,
        "pair": (x, y),
        "array": (x.to_numpy(), y),
        "semicolons": "s.csv",
    }[form]
    result = deepwitness.inspect(pipeline, data, label=None if isinstance(data, tuple) else "y")
    assert result.correct == (pipeline.predict(x) == y).sum() > 55


def test_failures_fail_in_scikit_learn_and_exports_are_data():
    untidy_file()
    x = pandas.read_csv("t.csv")
    y = x.pop("y")
    pipeline = fitted(x, y, TEXT, LogisticRegression())
    options = {"label": "y", "frozen": "late", "first": 20, "max_steps": 2}
    result = deepwitness.test(pipeline, "t.csv", "100%", **options)
    assert deepwitness.replay(result.suite, model=pipeline).passed

    deepwitness.export(result.suite, "f.csv")
    failures = pandas.read_csv("f.csv")
    failures["late"] = x.late[failures.seed].to_numpy()
    failures["member"] = failures.member.astype(bool)
    assert len(failures) == result.failures > 0
    assert (pipeline.predict(failures[x.columns]) == failures.observed).all()
    assert failures.income.isna().tolist() == x.income[failures.seed].isna().tolist()

    with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
        passing = ~arrays["failed"] & ~arrays["seed_misclassified"]
    assert deepwitness.inspect(pipeline, "e.npz").correct == passing.sum()


def test_an_unknown_category_is_named_and_never_respelled():
    x, y = pandas.DataFrame({"late": ["yes", "no"] * 10, "n": 1.5}), [1, 0] * 10
    other = x.replace("yes", "Yes")
    other.assign(y=y).to_csv("t.csv", index=False)
    lenient = fitted(x, y, ["late"], LogisticRegression())
    result = deepwitness.inspect(lenient, "t.csv", label="y")
    assert result.correct == (lenient.predict(other) == y).sum()
    assert any("column 'late' holds 'Yes'" in note for note in result.notes)
    with pytest.raises(InputError, match=r"column 'late' holds 'Yes'.*fitted on 'no', 'yes'"):
        deepwitness.inspect(fitted(x, y, ["late"], encode=OneHotEncoder()), "t.csv", label="y")


def branches(rows=40):
    rng = np.random.default_rng(0)
    x = pandas.DataFrame({"size": rng.random(rows) * 9, "branch": rng.choice([10, 20, 40], rows)})
    return x, (x.branch == 20).astype(int)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: fitted(x, y, ["branch"]),
        lambda x, y: fitted(x.to_numpy(), y, [1]),
        lambda x, y: fitted(x, y, slice("branch", "branch")),
        lambda x, y: fitted(
            x, y, ["branch"], encode=make_pipeline(FunctionTransformer(as_text), one_hot())
        ),
        lambda x, y: make_pipeline(
            SimpleImputer(), make_column_transformer((one_hot(), [1])), tree()
        ).fit(x, y),
        lambda x, y: GridSearchCV(fitted(x, y, ["branch"]), {}, cv=2).fit(x, y),
        lambda x, y: CalibratedClassifierCV(fitted(x, y, ["branch"]), cv=2).fit(x, y),
        lambda x, y: HistGradientBoostingClassifier(
            categorical_features=["branch"], min_samples_leaf=1, max_iter=9
        ).fit(x, y),
    ],
)
def test_codes_are_categories_wherever_the_encoder_stands(build):
    x, y = branches()
    result = deepwitness.inspect(build(x, y), (x, y))
    assert result.features == ["size", "branch=10", "branch=20", "branch=40"]
    assert result.correct == 40


def as_text(table):
    return table.astype(str)


def test_a_number_that_is_binned_stays_a_number():
    x, y = branches()
    bins = make_pipeline(KBinsDiscretizer(3, encode="ordinal", strategy="uniform"), one_hot())
    pipeline = fitted(x, y, ["size"], encode=bins)
    assert deepwitness.inspect(pipeline, (x, y)).features == ["size", "branch"]


def test_the_search_tries_a_category_that_only_the_pipeline_knows():
    x, y = branches()
    others = x.branch != 20
    data = x[others], y[others]
    result = deepwitness.test(fitted(x, y, ["branch"]), data, 1, norm="l0", max_steps=5)
    assert len(result.failing_seeds) == others.sum()


def test_the_training_table_may_lack_a_category_and_a_gap():
    x, y = branches(60)
    other = x.assign(branch=x.branch.replace(40, 50), size=x["size"].mask(x.index == 3))
    pipeline = fitted(x, y, ["branch"])
    train, data = (
        x.assign(y=y.map({0: "no", 1: "yes"})),
        other.assign(y=y.map({0: "no.", 1: "yes."})),
    )
    options = {
        "train": train,
        "label": "y",
        "classes": "no,yes",
        "limits": "size=0:9",
        "max_steps": 1,
    }
    result = deepwitness.test(pipeline, data, "5%", validity="lof", **options)
    assert result.correct == (pipeline.predict(other) == y).sum()


def test_ids_that_the_pipeline_drops_need_no_option():
    x, y = branches()
    x.insert(0, "name", [f"person {row}" for row in x.index])
    columns = make_column_transformer((one_hot(), ["branch"]), (StandardScaler(), ["size"]))
    assert deepwitness.inspect(make_pipeline(columns, tree()).fit(x, y), (x, y)).correct == 40


@pytest.mark.parametrize("drop_first", [False, True])
def test_an_estimator_of_dummies_takes_a_table_that_lacks_a_category(drop_first):
    x, y = branches()
    x["branch"] = "b" + x.branch.astype(str)
    model = tree().fit(pandas.get_dummies(x, drop_first=drop_first), y)
    kept = x.branch != "b40"
    assert deepwitness.inspect(model, (x[kept], y[kept])).correct == kept.sum()


def test_a_gap_is_named_if_the_estimator_takes_none():
    x, y = branches()
    model = LogisticRegression().fit(x, y)
    x.loc[30, "size"] = np.nan
    with pytest.raises(InputError, match=r"does not take missing values.* in size"):
        deepwitness.inspect(model, (x, y))


def test_numbers_that_float32_would_blur_are_refused_or_kept_exactly():
    x = pandas.DataFrame({"time": 1_700_000_000 + np.arange(40)})
    y = x.index >= 20
    pipeline = make_pipeline(StandardScaler(), tree()).fit(x, y)
    with pytest.raises(InputError, match="--one-hot time"):
        deepwitness.inspect(pipeline, (x, y))
    assert deepwitness.inspect(pipeline, (x, y), one_hot="time").correct == 40


def test_a_column_that_the_table_lacks_is_not_taken_for_a_dummy():
    x, y = branches()
    pipeline = fitted(x.rename(columns={"size": "branch_size"}), y, ["branch"])
    with pytest.raises(InputError, match="takes a column named 'branch_size'"):
        deepwitness.inspect(pipeline, (x[["branch"]], y))
