"""The labels of a multi-label model are read in each form in which people keep them."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import deepwitness
from deepwitness import InputError
from deepwitness.data.labels import Labels
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data

NAMES = ["road", "clear sky", "water"]
SETS = [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]]
COLUMNS = "file,Water,road,clear_sky\n0.png,1,1,0\n1.png,0,0,1\n2.png,0,0,0\n3.png,1,1,1\n"
JOINED = "file,tags\n0.png,road;water\n1.png,clear sky\n2.png,\n3.png,water; road; clear sky\n"


def pictures(table):
    """Write pictures whose colours are their labels, and a label file."""
    Path("set").mkdir()
    for number, row in enumerate(SETS):
        Image.new("RGB", (6, 5), tuple(255 * value for value in row)).save(f"set/{number}.png")
    Path("set/labels.csv").write_text(table)
    return "set"


def sets(data, known=NAMES, **options):
    labels = load_data(data, Reading(label_sets=True, **options)).labels
    return labels.label_sets(3, known).values.tolist()


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        COLUMNS.replace(",1", ",True").replace(",0", ",False"),
        JOINED,
        JOINED.replace(";", "|"),
        "file,tags\n0,road water\n1,clear_sky\n2,\n3,water road clear_sky\n",
        'file,tags\n0.png,"0,2"\n1.png,1\n2.png,\n3.png,"2, 0, 1"\n',
        "file,tags\n0.png,0 2\n1.png,1\n2.png,\n3.png,2 0 1\n",
        f"file\ttags\n0\t['road', 'water']\n1\t['clear sky']\n2\t[]\n3\t{NAMES}",
        "file,tag\n0,road\n0,water\n1,clear sky\n2,\n3,water\n3,road\n3,clear sky\n",
    ],
)
def test_every_form_of_label_file_gives_the_same_sets(table):
    assert sets(pictures(table)) == SETS


def test_names_are_in_alphabetical_order_for_a_model_without_any():
    assert sets(pictures(JOINED), known=[], first=2) == [[0, 1, 1], [1, 0, 0]]


def test_a_table_has_its_sets_in_one_column_or_in_several():
    frame = pandas.DataFrame(SETS, columns=NAMES).assign(x=[0.5, 1.5, 2.5, 3.5])
    assert sets(frame, label=NAMES[::-1]) == SETS
    assert load_data(frame, Reading(label=NAMES)).labels.columns == tuple(NAMES)
    frame[["x"]].assign(tags=["0 2", "1", "", "0 1 2"]).to_csv("table.csv", index=False)
    assert sets("table.csv", label=["tags"]) == SETS


def test_sets_may_be_collections_of_names():
    given = [{"road", "water"}, ["clear sky"], [], tuple(NAMES)]
    assert sets((np.zeros((4, 2)), given)) == SETS
    assert load_data((np.zeros((4, 2)), given)).labels.form == "sets"
    assert sets((np.zeros((2, 2)), [NAMES[:2], NAMES[1:]])) == [[1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (JOINED.replace("road;water", "road;river"), "'river', which is not among"),
        (COLUMNS.replace("clear_sky", "cloud"), "columns .* do not match the model's classes"),
        ("file,a,b\n0,1,0\n1,1,0\n2,1,0\n3,1,1\n", "2 labels for each input, but the model has 3"),
        ("file,road\n0.png,1\n1.png,0\n2.png,0\n3.png,1\n", "1 label for each input"),
        ("file,tags\n0.png,\n1.png,\n2.png,\n3.png,\n", "are empty"),
        (COLUMNS.replace("1.png,0,0,1", "1.png,0,,1"), "empty label for 1.png"),
    ],
)
def test_sets_that_do_not_fit_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        sets(pictures(table))


def test_columns_of_a_label_file_are_all_labels_if_the_model_has_an_output_for_each():
    def colours(pixels):
        return pixels.mean((1, 2)) * 8 - 4

    inspected = deepwitness.inspect(colours, pictures(COLUMNS), classes=NAMES)
    assert (inspected.task, inspected.correct) == ("multilabel", 4)
    inspected = deepwitness.inspect(lambda pixels: colours(pixels)[:, 2], "set")
    assert (inspected.task, inspected.correct) == ("binary", 4)


@pytest.mark.parametrize("labels", [["Bo", "al", "bo "], [70, -3, 70], np.eye(2)[[1, 0, 1]]])
def test_inputs_with_the_same_label_share_an_identity(labels):
    assert Labels.of(np.array(labels), 3, "y").identities().values.tolist() == [1, 0, 1]
