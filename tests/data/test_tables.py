"""Tables as people save them: the result equals the clean file's, or a message names the cause."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from deepwitness.core.errors import InputError
from deepwitness.data.tables.columns import Column, feature_names
from deepwitness.data.tables.formats import text_columns
from deepwitness.data.tables.table import read_table

CLEAN = """\
age,city,net_income,member,label
39,Zürich,1234.5,true,good
50,New York,-0.25,false,bad
28,?,7,false,good
41,Zürich,20000,true,bad
"""
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
ROWS = [
    [39, 0, 0, 1, 1234.5, 1],
    [50, 0, 1, 0, -0.25, 0],
    [28, 1, 0, 0, 7, 0],
    [41, 0, 0, 1, 20000, 1],
]
LABELS = ["good", "bad", "good", "bad"]


def save(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def read(content, train=None, **options):
    return read_table(save(content), train=train and save(train, "train.csv"), **options)


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


def test_a_clean_table():
    table = read(CLEAN, label=["label"])
    assert table.rows[:].tolist() == ROWS
    assert table.rows.dtype == np.float32
    assert table.columns == (
        Column("age", 0),
        Column("city", 1, ("?", "New York", "Zürich")),
        Column("net_income", 2),
        Column("member", 3),
    )
    assert (table.labels.tolist(), table.label_names) == (LABELS, ("bad", "good"))
    assert table.low.tolist() == [28, 0, 0, 0, -0.25, 0]
    assert table.high.tolist() == [50, 1, 1, 1, 20000, 1]
    assert table.whole.tolist() == [True, False, False, False, False, True]
    assert table.notes == [
        "Each category is a feature in column city, which makes 6 features in all."
    ]


SAVED = {
    "windows line ends": (CLEAN.replace("\n", "\r\n"), ""),
    "doubled line ends": (CLEAN.replace("\n", "\r\r\n"), ""),
    "mac line ends": (CLEAN.replace("\n", "\r"), ""),
    "bom": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), ""),
    "windows-1252": (CLEAN.encode("cp1252"), "Windows-1252"),
    "gzip": (gzip.compress(CLEAN.encode(), mtime=0), ""),
    "semicolons": (SEMICOLONS, ""),
    "pipes": (CLEAN.replace(",", "|"), ""),
    "blanks": (CLEAN.replace("New York", '"New York"').replace(",", "   "), ""),
    "sep line": ("sep=;\n" + SEMICOLONS, ""),
    "decimal commas": (SEMICOLONS.replace(".", ","), "decimal commas"),
    "bare decimal commas": (BODY.replace(",", ";").replace(".", ","), "decimal commas"),
    "quoted commas": (CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'), "commas"),
    "thousands points": (SEMICOLONS.replace(".", ",").replace("20000", "20.000"), "thousands"),
    "thousands commas": (CLEAN.replace("20000", '"20,000"'), "thousands"),
    "thousands blanks": (CLEAN.replace("1234.5", "1\xa0234.5"), ""),
    "other spellings": (CLEAN.replace("-0.25", "\u22122.5E-1").replace("39", "+39.0"), ""),
    "title": ("Credit report\n" + CLEAN, "above line 2"),
    "padded title": ("Credit report,,,,\nRows,4,,,\n,,,,\n" + CLEAN, "above line 4"),
    "title, no header": ("Credit report, 2024\n\n" + BODY, "above line 3"),
    "group names": ("Person,,Money,,\n" + CLEAN, "above line 2"),
    "comments": ("# one, two, three, four, five\n# six\n" + CLEAN, "above line 3"),
    "commented header": ("# " + CLEAN, ""),
    "no header": (BODY, "no header"),
    "blank rows": ("\n" + each_line(lambda line: line + "\n \n,,,,"), ""),
    "padding": (CLEAN.replace(",", " , "), ""),
    "quotes": (each_line(lambda line: '"' + line.replace(",", '", "') + '"'), ""),
    "empty columns": (each_line(lambda line: line + ",,"), ""),
    "empty column in rows": (HEADER + "\n" + each_line(lambda line: line + ",", BODY), ""),
    "index": ("," + HEADER + "\n" + each_line(lambda line: "0," + line, BODY), "index"),
    "index, saved again": (
        "Unnamed: 0," + HEADER + "\n" + each_line(lambda line: "0," + line, BODY),
        "index",
    ),
    "empty for ?": (CLEAN.replace("?", ""), ""),
    "booleans": (CLEAN.replace("true", "TRUE").replace("false", "False"), ""),
    "full stops": (HEADER + "\n" + BODY.replace("d\n", "d.\n"), ""),
    "case": (CLEAN.replace("true,bad", "true,BAD"), "'BAD' as 'bad'"),
    "accents": (CLEAN.replace("ü", "u\u0308", 1), ""),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_result_equals_the_clean_files(form):
    content, note = SAVED[form]
    table = read(content, label=["-1"])
    assert table.rows[:].tolist() == ROWS
    assert table.labels.tolist() == LABELS
    assert note in " ".join(table.notes)
    assert table.columns[0].name == ("0" if "no header" in " ".join(table.notes) else "age")


def column(*cells):
    return "x,size,label\n" + "".join(f"1,{cell},0\n" for cell in cells)


REFUSED = {
    **{
        f"{cell} among numbers": (
            CLEAN.replace("50", cell),
            "table.csv, line 3, column 'age' holds",
        )
        for cell in ("", "?", "NaN", "-inf", "n/a", "#DIV/0!", "about 50", "5_0", "(50)", "1e39")
    },
    **{
        f"{cell} in the first row": (BODY.replace("39", cell), "line 1, column '0' holds")
        for cell in ("", "?", "#N/A", "about 39")
    },
    **{
        f"{cell} as a label": (CLEAN.replace("false,bad", f"false,{cell}"), "line 3.*has no label")
        for cell in ("", "?", "NA")
    },
    **{
        cell: (column(cell, cell), "line 2, column 'size'.*units or signs.\n.*--one-hot size")
        for cell in ("12 kg", "$5.50", "45%", "3.5 €", "EUR 12", "80 m2", '"1,23,456"')
    },
    **{
        cell: (column(cell, cell), "line 2, column 'size'.*dates or times.\n.*--ignore")
        for cell in ("2024-01-31", "31.01.2024", "1/2/24 10:00", "12:30", "3 Mar 2024", "Mar-24")
    },
    "ids": (column(*(f"u{n}" for n in range(9))), "ids or free text.\n.*--ignore size"),
    "number among text": (column("a", "b", 3), "line 4.*'3', in a column of text.\n.*--one-hot"),
    "empty column": (column("", ""), "column 'size' has no values"),
    "failed formula": (column("a", "#REF!"), "line 3.*spreadsheet's error"),
    "thousands or decimals": (column(7, '"1,234"'), "line 3.*could be 1.234 or 1234"),
    "points and semicolons": ("x;label\n1.234;0\n", "line 2.*could be 1.234 or 1234"),
    "two marks": (SEMICOLONS.replace("-0.25", "-0,25"), "line 3.*line 2.*decimal marks differ"),
    "short row": (CLEAN.replace(",false,bad", ""), "line 3 has 3 cells"),
    "long row": (CLEAN.replace("-0.25", "-0,25"), "line 3 has 6 cells"),
    "short first row": (BODY.replace(",true,good", ""), "line 1 has 3 cells"),
    "short header": (CLEAN.replace("age,", ""), "line 1 has 4 cells"),
    "unquoted decimal commas": ("y\n1,5\n2,5\n", "line 1 has 1 cell"),
    "units": (HEADER + "\nyears,-,EUR,-,class\n" + BODY, "line 2, column 'age'"),
    "repeated header": (CLEAN + "\ufeff" + CLEAN, "line 6 repeats the header"),
    "repeated text header": ("kind,label\na,b\na,c\n" * 2, "line 4 repeats the header"),
    "two tables": ("a,b\n1,2\n3,4\n" + CLEAN, "line 1 has 2 cells"),
    "total": ("city,x,label\nA,1,1\nA,2,0\nTotal,3,1\n", "line 4 starts with 'Total'"),
    "open quote": (CLEAN.replace("New", '"New'), "line 3: a quotation mark"),
    "stray quote": (CLEAN.replace("York", 'York"'), "line 3.*unbalanced"),
    "quoted rows": (CLEAN.replace("New", '"New').replace("?", '?"'), "line 3.*up to line 4"),
    "header or data": ("0,1,2\n5,3,1\n7,7,0\n", "line 1 could be a header or a row"),
    "years or data": ("land,2019,2020,2021\nA,5,3,1\nA,7,7,0\n", "could be a header or a row"),
    "words or data": ("a,b\nc,d\ne,f\n", "line 1 could be a header or a row"),
    "one column": ("label\n1\n", "no column left"),
    "no rows": (HEADER, "no rows"),
    "empty": ("", "is empty"),
    "blank": ("\n,,\n", "is empty"),
    "binary": (bytes(range(256)), "neither text nor Parquet"),
    "workbook": (b"\xd0\xcf\x11\xe0" + bytes(99), "workbook.*\n.*CSV"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_message_names_the_cause(form):
    content, message = REFUSED[form]
    with pytest.raises(InputError, match=message) as caught:
        read(content, label=["-1"])
    assert str(caught.value).count("\n") == 1


@pytest.mark.parametrize(
    ("content", "label", "names", "count"),
    [
        ("0,1,2\n0.5,0.1,1\n0.2,0.7,0\n", "2", ["0", "1"], 2),
        ("label,0,1,2\n1,0,0,9\n0,3,0,0\n", "0", ["label", "1", "2"], 2),
        (",0,1\n0,5,6\n1,7,1\n", "1", ["0"], 2),
        (",".join(map(str, range(11))) + "\n" + "7," * 10 + "1\n", "10", list("0123456789"), 1),
        ("0,1\n1,0\n0,1\n", "1", ["0"], 3),
        ("1,2,3\n4,5,6\n", "2", ["0", "1"], 2),
        ("1,2\n1.5,2.5\n", "1", ["0"], 2),
        ("0,7,0\n5,3,1\n", "0", ["1", "2"], 2),
        ("?,5,a\nx,3,b\n", "2", ["0", "1"], 2),
        (",,5,\nx,y,3,z\nx,y,4,z\n", "2", ["0", "1", "3"], 3),
        ("cap,odor\n" + "x,n\nb,a\n" * 5, "1", ["cap"], 10),
        ("x,n\nb,a\n" * 5, "1", ["0"], 10),
        ("cap,Edible_Now \nx,n\nb,a\n", "edible now", ["cap"], 2),
        ("400.5,410.5,kind\n1,2,a\n3,4,b\n", "kind", ["400.5", "410.5"], 2),
        ("#,x,y\n1,2,3\n4,5,6\n", "y", ["#", "x"], 2),
    ],
)
def test_headers(content, label, names, count):
    table = read(content, label=[label])
    assert [column.name for column in table.columns] == names
    assert len(table.rows) == count


def test_evidence_for_the_decimal_mark_counts_wherever_it_is():
    table = read("a;b\n" + "1.234;1\n" * 3000 + "5;0,5\n")
    assert table.rows[:][[0, -1]].tolist() == [[1234, 1], [5, 0.5]]
    assert read("a;b\n1,250;1\n").rows[:].tolist() == [[1.25, 1]]
    assert read("a,b\n1.250,1\n").rows[:].tolist() == [[1.25, 1]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "5€x", "½", "°C", "œuf", "it\u2019s", "Ærø", "São Paulo"])
def test_a_single_accent_is_decoded_rightly(word, encoding):
    table = read(f"x,label\n1,{word}".encode(encoding), label=["label"], categorical=["label"])
    assert table.labels.tolist() == [word]
    assert ("Windows-1252" in " ".join(table.notes)) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_and_on_the_edge_of_a_block(encoding):
    start = "x,label\n" + ("1," + "a" * 60 + "\n") * 1040
    word = "b" * (2**16 - len(start) - 3) + "é"
    assert read(f"{start}2,{word}\n".encode(encoding), label=["label"]).labels[-1] == word


def test_a_file_that_changes_its_encoding_is_refused():
    rows = ("1," + "é" * 60 + "\n") * 1200
    with pytest.raises(InputError, match=r"encoding.*\n.*UTF-8"):
        read(f"x,label\n{rows}".encode() + "2,é\n".encode("cp1252"), label=["label"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c", "line 304 has 1 cell"),
        ("c,1" + ",2" * 20, "line 304 has 22 cells"),
        ('"c,1', "line 304: a quotation mark"),
        ('"c"d,1', "line 304: a quotation mark"),
    ],
)
def test_a_malformed_row_has_its_own_line(row, message):
    with pytest.raises(InputError, match=message):
        read('a,b\n"two\nlines",1\n' + "c,1\n" * 300 + row + "\nc,1\n")


def test_a_late_fault_has_its_own_line():
    with pytest.raises(InputError, match="line 3004, column 'b' holds 'x'"):
        read('a,b\n"two\nlines",1\n' + "c,1\n" * 3000 + "c,x\n")


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        ((10, 2, "2.0", "", -1), ("-1", "2", "10", "?")),
        ((2, "5more", 3), ("2", "3", "5more")),
        (("36 months", "60 months"), ("36 months", "60 months")),
        (("a", "A"), ("A", "a")),
    ],
)
def test_columns_that_the_user_calls_categories(cells, categories):
    table = read(column(*cells), categorical=["Size", "colour_*"], ignore=["x", "label"])
    assert table.columns == (Column("size", 1, categories),)
    assert table.rows[:].sum(axis=1).tolist() == [1] * len(cells)


@pytest.mark.parametrize("cells", [("NA", "None", "a"), ("11th", "1st-4th"), ("10-19", "20-29")])
def test_ordinary_categories(cells):
    assert read(column(*cells)).columns[1].categories == cells


def test_labels():
    table = read("x,y,z\n1,0.1,2\n2,0.2,4\n", label=["z", "y"])
    assert table.labels.tolist() == [[2, 0.1], [4, 0.2]]
    assert table.label_names == ()
    assert read("x,y\n1,0\n2,A\n", label=["y"], categorical=["y"]).labels.tolist() == ["0", "A"]
    assert read(CLEAN).labels is None
    with pytest.raises(InputError, match="several labels"):
        read(CLEAN, label=["age", "label"])
    with pytest.raises(InputError, match="both name"):
        read(CLEAN, label=["label"], ignore=["4"])


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("Label,MEMBER,Net Income,city,age,remark\nfair,true,0.5,zürich,60,x\n", ["fair"]),
        ("60,Zürich,0.5,true,good.\n", ["good"]),
        ("member,net_income,city,age\ntrue,0.5,Zürich,60\n", None),
        ("60,Zürich,0.5,true\n", None),
    ],
)
def test_the_training_table_decides_order_and_categories(content, labels):
    table = read(content, train=CLEAN, label=["label"])
    assert table.rows[:].tolist() == [[60, 0, 0, 1, 0.5, 1]]
    assert feature_names(table.columns)[1:4] == ["city=?", "city=New York", "city=Zürich"]
    assert (table.labels if labels is None else table.labels.tolist()) == labels
    assert table.label_names == tuple(sorted({*LABELS, *(labels or ())}))
    assert (table.low[0], table.high[0], table.high[4]) == (28, 60, 20000)


def test_the_datas_header_names_a_training_table_without_one():
    assert read(CLEAN, train=BODY, label=["label"]).rows[:].tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("?", "Bern"), "line 4, column 'city' holds 'Bern', a category that train"),
        (CLEAN.replace("age", "years"), "lacks columns that train.csv has: age"),
        ("1,7,3\n", "has 3 columns, and train.csv has 5"),
        (HEADER + "\nold,Zürich,1,true,bad\n", "table.csv, line 2, column 'age' holds 'old'"),
    ],
)
def test_data_that_does_not_fit_the_training_table(content, message):
    with pytest.raises(InputError, match=message):
        read(content, train=CLEAN, label=["label"])


FILES = ["a.jpg", "b c.PNG"]


@pytest.mark.parametrize(
    ("content", "hint", "names", "columns"),
    [
        ("file,label\na.jpg,3\nb c.PNG, 4\n", None, ["file", "label"], [FILES, ["3", "4"]]),
        ("Bild;Tier\na.jpg;cat\nb c.PNG;dog\n", None, ["Bild", "Tier"], [FILES, ["cat", "dog"]]),
        ("a.jpg,label\nb c.PNG,dog\n", "label", ["0", "1"], [FILES, ["label", "dog"]]),
        ("a.jpg,\nb c.PNG,dog\n", None, ["0", "1"], [FILES, ["", "dog"]]),
        ("a.jpg 3\nb c.PNG  red fox\n", None, ["0", "1"], [FILES, ["3", "red fox"]]),
        ("file y\na.jpg 3\n", None, ["file", "y"], [["a.jpg"], ["3"]]),
        (",y\na.jpg,3\nb c.PNG,4\n", None, ["Unnamed: 0", "y"], [FILES, ["3", "4"]]),
        ("0\n1\n2\n", None, ["0"], [["0", "1", "2"]]),
        ("digit\n0\n1\n", None, ["digit"], [["0", "1"]]),
        (",0\n0,7\n1,2\n", None, ["0"], [["7", "2"]]),
        ("red fox\ngrey wolf\n", None, ["0"], [["red fox", "grey wolf"]]),
        ("class 1\nclass 2\n", None, ["0"], [["class 1", "class 2"]]),
        ("Label\ncat\ndog\n", None, ["Label"], [["cat", "dog"]]),
        ("My animals\n\nlabel\ncat\ndog\n", None, ["label"], [["cat", "dog"]]),
        ("My digits\nlabel\n3\n4\n", None, ["label"], [["3", "4"]]),
        ("decoy\ntarget\nclutter\n", None, ["0"], [["decoy", "target", "clutter"]]),
        ("animal\ncat\ndog\n", "animal", ["animal"], [["cat", "dog"]]),
    ],
)
def test_label_files(content, hint, names, columns):
    assert text_columns(save(content), hint) == (names, columns)
