"""Labels are matched with the model's outputs: by a file of classes, by name, or by their order."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deepwitness
from deepwitness import InputError
from deepwitness.data.class_names import read_class_names
from deepwitness.data.label_names import places
from deepwitness.data.labels import Labels


def folders(shades):
    """Write three plain pictures for each folder name. Class `i` has the shade `20 * i`."""
    for name, index in shades.items():
        Path("data", name).mkdir(parents=True)
        for number in range(3):
            Image.new("L", (4, 4), 20 * index).save(f"data/{name}/{number}.png")
    return "data"


def by_shade(classes):
    def model(pictures):
        shades = pictures.reshape(len(pictures), -1).mean(1, keepdims=True) * 255
        return 5 - abs(shades - 20 * np.arange(classes))

    return model


@pytest.mark.parametrize(
    "text",
    [
        "n03000001\nn02000002\nn01000003\n",
        "n03000001 crane\nn02000002 crane\nn01000003 great_white_shark",
        "\ufeffn03000001 tench, Tinca tinca\r\nn02000002\tgoldfish\r\nn01000003 shark\r\n\r\n",
        "0 n03000001\n1 n02000002\n2 n01000003\n",
    ],
)
def test_a_file_of_classes_names_wordnet_folders(text):
    Path("classes, all.txt").write_bytes(text.encode())
    data = folders({"n03000001": 0, "n01000003": 2})
    for classes in ("classes, all.txt", Path("classes, all.txt")):
        assert deepwitness.inspect(by_shade(3), data, classes=classes).correct == 6


def test_a_file_of_classes_also_matches_by_name():
    Path("classes.txt").write_text("n03000001 tench, Tinca tinca\nn02000002 great_white_shark\n")
    data = folders({"Tinca tinca": 0, "great white shark": 1})
    assert deepwitness.inspect(by_shade(2), data, classes="classes.txt").correct == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_of_classes_is_read_as_windows_saves_it(encoding):
    Path("classes.txt").write_bytes("café\r\nœuf\r\n".encode(encoding))
    assert read_class_names(Path("classes.txt")) == ["café", "œuf"]


def test_a_missing_file_of_classes_is_named():
    with pytest.raises(InputError, match=r"--classes clases\.txt cannot be read"):
        deepwitness.inspect(by_shade(2), folders({"a": 0, "b": 1}), classes="clases.txt")


def test_a_label_takes_the_closest_name_or_none():
    names = ["cardigan", "Cardigan, Welsh corgi", "crane", "crane", "missile", "rocket, missile"]
    labels = ["Cardigan", "cardigan", "CARDIGAN", "crane", "Missile", "welsh_corgi"]
    assert places(labels, names) == [1, 0, None, None, 4, 1]
    with pytest.raises(InputError, match=r"could mean class 2 \(crane\) or class 3 \(crane\)"):
        Labels.of(np.array(["crane"]), 1, "the data").class_indices(6, names)


def test_labels_are_equal_after_unicode_normalisation():
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    labels = Labels.of(np.array([composed, decomposed, "tea", "\uff54ea"]), 4, "the data")
    assert labels.class_indices(2)[0].tolist() == [0, 0, 1, 1]
    assert labels.class_indices(2, ["tea", decomposed], True)[0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "order",
    [
        ["no", "Yes"],
        ["Yes", "no"],
        ["fig", "élan"],
        ["élan", "fig"],
        ["c1", "c2", "c10"],
        ["c1", "c10", "c2"],
        [str(index) for index in range(12)],
        sorted(str(index) for index in range(12)),
    ],
)
def test_folders_are_numbered_as_the_model_was_trained(order):
    data = folders({name: index for index, name in enumerate(order)})
    assert deepwitness.inspect(by_shade(len(order)), data).correct == 3 * len(order)


def test_numbered_folders_need_not_hold_every_class():
    data = folders({"10": 2, "2": 4})  # In text order: 0, 1, 10, 11, 2.
    assert deepwitness.inspect(by_shade(12), data).correct == 6


def test_an_order_that_the_answers_do_not_settle_is_asked_for():
    data = folders({"Yes": 0, "no": 1})
    for name, shade in (("Yes", 20), ("no", 0)):
        Image.new("L", (4, 4), shade).save(f"data/{name}/0.png")
    with pytest.raises(InputError, match=r"(?s)\(no, Yes\) or as \(Yes, no\).*--classes"):
        deepwitness.inspect(by_shade(2), data)
    assert deepwitness.inspect(by_shade(2), data, classes="Yes,no").correct == 4


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("labels", ["beside the pictures", "named", "for an array"])
def test_files_of_classes_and_labels_in_windows_1252_get_one_note_each(labels, encoding):
    data, file = folders({"a": 0, "b": 1}), Path("labels.csv")
    names = ["café"] * 3 + ["œuf"] * 3
    rows = [f"{'ab'[row // 3]}/{row % 3}.png,{name}" for row, name in enumerate(names)]
    if labels == "for an array":
        data, rows = np.repeat(np.uint8([0, 20]), 48).reshape(6, 4, 4), names
    elif labels == "beside the pictures":
        file = data / file
    file.write_text("\n".join(rows), encoding)
    Path("classes.txt").write_text("café\nœuf\n", encoding)
    given = None if labels == "beside the pictures" else file
    result = deepwitness.inspect(by_shade(2), data, labels=given, classes="classes.txt")
    assert result.correct == 6
    noted = [note.split()[0] for note in result.notes if "Windows-1252" in note]
    assert noted == (["labels.csv", "classes.txt"] if encoding == "cp1252" else [])
