"""Published tables, Parquet, DataFrames, large files and damaged ones."""

import gzip
import io
import pickle
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.data import rows
from deepwitness.data.tables.columns import feature_names
from deepwitness.data.tables.formats import is_table
from deepwitness.data.tables.table import read_table


def people(count):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": random.integers(18, 80, count),
            "job": random.choice(["clerk", "self-employed", None], count),
            "income": random.normal(0, 1000, count),
            "member": random.random(count) < 0.5,
            "doors": random.choice([2, 4, 10, np.nan], count),
            "label": random.choice(["good", "bad"], count),
        }
    )


def dummies(frame):
    """With each text column's features in its place."""
    return pd.concat([pd.get_dummies(frame[[name]], prefix_sep="=") for name in frame], axis=1)


def test_adult(published):
    train, test = (published / "tabular" / f"adult-{part}.csv.gz" for part in ("train", "test"))
    table = read_table(test, label=["14"], train=train)
    both = pd.concat(
        pd.read_csv(path, header=None, skipinitialspace=True) for path in (train, test)
    )
    labels, expected = both.pop(14).str.rstrip("."), dummies(both).astype("float32")
    assert table.rows.shape == (16281, 108)
    assert feature_names(table.columns) == list(map(str, expected))
    np.testing.assert_array_equal(table.rows[:], expected[32561:])
    np.testing.assert_array_equal(table.low, expected.min())
    np.testing.assert_array_equal(table.high, expected.max())
    assert table.labels.tolist() == labels[32561:].tolist()
    assert table.label_names == ("<=50K", ">50K")
    assert table.whole.sum() == 6


def test_german(published):
    path = published / "tabular" / "german.csv"
    table, frame = read_table(path, label=["-1"]), pd.read_csv(path, header=None)
    np.testing.assert_array_equal(table.labels, frame.pop(20))
    np.testing.assert_array_equal(table.rows[:], dummies(frame).astype("float32"))


@pytest.mark.parametrize("typed", [False, True])
def test_parquet_and_frames_equal_the_csv(typed):
    frame = people(2500).sample(frac=1, random_state=0)
    frame.to_csv("people.csv")
    if typed:
        frame = frame.convert_dtypes().astype({"label": "category"}).rename_axis("person")
    frame.to_parquet("people.parquet", row_group_size=700)
    options = {"label": ["label"], "categorical": ["doors"]}
    expected = read_table(Path("people.csv"), **options)
    np.testing.assert_array_equal(expected.rows[:][:, 4], frame["income"].astype("float32"))
    assert expected.columns[-1].categories == ("2", "4", "10", "?")
    for table in (
        read_table(Path("people.parquet"), **options),
        read_table(frame, **options),
        read_table(Path("people.csv"), train=frame, **options),
    ):
        assert feature_names(table.columns) == feature_names(expected.columns)
        np.testing.assert_array_equal(table.rows[:], expected.rows[:])
        for part in ("labels", "low", "high", "whole"):
            np.testing.assert_array_equal(getattr(table, part), getattr(expected, part))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, np.nan], r"row 1 \(from 0\), column 'x' holds nothing"),
        ([1.0, np.inf], "holds 'inf'"),
        ([True, None], "holds nothing"),
        (pd.to_datetime(["2024-01-01", "2024-01-02"]), "dates or times"),
        ([[1, 2], [3, 4]], "holds list values"),
        ([], "is empty"),
    ],
)
def test_values_that_are_not_features(values, message):
    frame = pd.DataFrame({"x": values, "y": 1})
    frame.to_parquet("table.parquet")
    for source in (frame, Path("table.parquet")):
        with pytest.raises(InputError, match=message):
            read_table(source)
        if len(values):
            assert read_table(source, ignore=["x"]).rows[:].tolist() == [[1], [1]]


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 1)
    peaks = []
    for count in (7000, 28000):
        lines = (f"{n}.5,{'abc'[n % 3]},{n * 7},{n % 10}\n" for n in range(count))
        Path("large.csv").write_text("a,b,c,d\n" + "".join(lines))
        tracemalloc.start()
        try:
            table = read_table(Path("large.csv"))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert table.rows[count - 1 : count][0, 0] == count - 0.5
    # Less than the further rows would take even as float32.
    assert peaks[1] - peaks[0] < 21000 * 6 * 4 / 2


def test_gzip_is_held_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    Path("bomb.csv.gz").write_bytes(gzip.compress(b"1,5\n" * 100_000))
    with pytest.raises(InputError, match="would unpack"):
        read_table(Path("bomb.csv.gz"))


@pytest.mark.parametrize("form", ["csv", "headerless", "utf-16", "gzip", "parquet"])
def test_damaged_files_end_in_our_error_or_a_sound_table(form):
    frame = people(12).drop(columns="doors")
    sound = {
        "csv": frame.to_csv(index=False).encode(),
        "headerless": frame.to_csv(index=False, header=False, sep=";", decimal=",").encode(),
        "utf-16": frame.to_csv(sep="\t").encode("utf-16"),
        "gzip": gzip.compress(frame.to_csv().encode(), mtime=0),
        "parquet": frame.to_parquet(),
    }[form]
    chance, path, refused = random.Random(0), Path("damaged"), 0
    for trial in range(250):
        content = bytearray(sound if trial % 3 else sound[: chance.randrange(len(sound))])
        for _ in range(trial % 3):
            byte = chance.choice([chance.randrange(256), *b',;"\n#. '])
            content[chance.randrange(len(content))] = byte
        path.write_bytes(content)
        is_table(path)
        try:
            table = read_table(path, label=["-1"])
        except InputError:
            refused += 1
        else:
            values = table.rows[:]
            assert values.shape == (len(table.labels), len(feature_names(table.columns)))
            assert np.isfinite(values).all()
            assert ((table.low <= values) & (values <= table.high)).all()
            assert form != "gzip" or len(values) == len(frame)
    assert refused > 50


def test_which_files_are_tables():
    people(3).to_parquet("parquet")
    people(3).to_csv("text")
    people(3).to_csv("text.gz")
    people(3).to_csv("wide", encoding="utf-16")
    with zipfile.ZipFile("book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    assert all(is_table(Path(name)) for name in ("parquet", "text", "text.gz", "wide", "book.xlsx"))
    with pytest.raises(InputError, match="workbook"):
        read_table(Path("book.xlsx"))

    letters, array = np.full((64, 64), 65, np.uint8), io.BytesIO()
    np.save(array, letters)
    idx = b"\0\0\x08\x01\0\0\x10\0" + letters.tobytes()
    others = {"npy": array.getvalue(), "idx": idx, "pickle": pickle.dumps("a," * 999), "empty": b""}
    for name, content in others.items():
        Path(name).write_bytes(content)
        Path(name + "-packed").write_bytes(gzip.compress(content))
    np.savez("arrays.npz", x=letters)
    for image in ("png", "jpeg", "ppm"):
        Image.fromarray(letters).save(image, image)
    names = [*others, *(name + "-packed" for name in others), "arrays.npz", "png", "jpeg", "ppm"]
    assert not [name for name in [*names, "missing", ".", "nul\0"] if is_table(Path(name))]
