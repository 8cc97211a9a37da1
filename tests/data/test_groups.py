import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

from deepwitness import InputError
from deepwitness.data.group_columns import read_grouping
from deepwitness.data.groups import group_cells
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data


def cells(grouping):
    return [grouping.names[code] for code in grouping.members[1]]


def read(query, source, labels=None, **options):
    data = load_data(source, Reading(labels=labels, **options))
    known = [*options.get("label", ()), *options.get("ignore", ())]
    return cells(read_grouping(query, data, source, labels, known)), data


def test_spellings_are_merged_and_empty_cells_are_a_group():
    found = cells(group_cells("site", ["Oslo", "oslo.", "Oslo", "", "?", "NA"]))
    assert found == ["Oslo", "Oslo", "Oslo", "(empty)", "(empty)", "NA"]
    assert cells(group_cells("doors", ["10", "2", "2.0", "NA"])) == ["10", "2", "2", "(empty)"]


@pytest.mark.parametrize("mark", ".,")
def test_many_numbers_get_bins_of_equal_size(mark):
    grouping = group_cells("age", [f"{age}{mark}5" for age in reversed(range(100))])
    assert grouping.names[::4] == [f"0{mark}5 to 19{mark}5", f"80{mark}5 to 99{mark}5"]
    assert np.bincount(grouping.members[1]).tolist() == [20] * 5


def test_one_common_number_leaves_bins_for_the_others():
    grouping = group_cells("gain", ["0"] * 900 + [str(gain) for gain in range(1, 101)])
    assert grouping.names == ["0", "1 to 25", "26 to 50", "51 to 75", "76 to 100"]


def test_a_column_of_ids_is_refused():
    with pytest.raises(InputError, match="1,001 different values"):
        group_cells("id", [f"id-{number}-x" for number in range(1001)])


def test_any_column_of_a_table_follows_the_rows_that_first_takes():
    rows = [f"{row};{['Köln', 'Bonn', ''][row % 3]};{'ab'[row // 6]}" for row in range(12)]
    Path("t.csv").write_text("\r\n".join(["size;town;kind", *rows]), encoding="utf-8-sig")
    options = {"label": ["kind"], "ignore": ["town"], "first": 4}
    sizes, data = read("size", "t.csv", **options)
    assert sizes == [f"{size:g}" for size in data.batch()[:, 0]] == ["0", "4", "7", "11"]
    assert read("Town", "t.csv", **options)[0] == ["Köln", "Bonn", "Bonn", "(empty)"]
    assert read("2", "t.csv", **options)[0] == ["a", "a", "b", "b"]


def test_arrays_frames_and_files_beside_the_data():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert read("1", x)[0] == ["1", "3", "5"]
    assert read("b", pandas.DataFrame(x, columns=["a", "b"]))[0] == ["1", "3", "5"]
    assert read("site", {"x": x, "site": ["a", None, "b"]})[0] == ["a", "(empty)", "b"]
    Path("more.csv").write_text("site,depth\na,1\nb,2\nc,3\n")
    assert read("more.csv:site", x)[0] == ["a", "b", "c"]
    with pytest.raises(InputError, match="has 3 rows, and the data has 2 inputs"):
        read("more.csv:site", x[:2])


def test_the_rows_of_a_folders_table_are_matched_by_file_name():
    Path("images").mkdir()
    for number in range(3):
        Image.new("RGB", (4, 4)).save(f"images/{number}.png")
    table = "label,file,weather\n0,2.png,fog\n1,0.png,sun\n2,1.png,\n"
    Path("images/labels.csv").write_text(table)
    assert read("weather", "images")[0] == ["sun", "(empty)", "fog"]
    images = [{"file_name": f"{number}.png", "hour": 7 * number} for number in (1, 2, 0)]
    Path("coco.json").write_text(json.dumps({"images": images}))
    assert read("coco.json:hour", "images")[0] == ["0", "7", "14"]
    Path("images/metadata.csv").write_text("file_name,town\n0.png,Oslo\n")
    with pytest.raises(InputError, match=r"no row for 1\.png and 1 more"):
        read("town", "images")
