import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import deepwitness
from deepwitness import InputError
from tests.reports.conftest import NAMES


def test_junit_has_a_test_for_each_seed(audited):
    root = ElementTree.parse(audited.suite / "junit.xml").getroot()
    seeds = [case[0].tag for case in root.iter("testcase") if "seeds" in case.get("classname")]
    counts = [seeds.count(tag) for tag in ("system-out", "failure", "skipped")]
    assert counts == [audited.robust, audited.correct - audited.robust, 2]
    assert int(root.get("failures")) == counts[1]


def test_junit_fails_a_missed_gate(small):
    result = deepwitness.cover(*small, fail_under=100)
    root = ElementTree.parse(deepwitness.report(result.suite, "j.xml").report)
    assert root.find(".//testcase[@name='--fail-under']/failure").text == result.missed_gates[0]


def test_names_stay_text_in_xml_markdown_and_notebooks(awkward):
    failure = ElementTree.parse(awkward.suite / "junit.xml").find(".//failure")
    assert NAMES[1] in failure.text
    source = (awkward.suite / "summary.md").read_text(encoding="utf-8")
    for html in (MarkdownIt().enable("table").render(source), awkward._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html
        assert "<a " not in html


def test_csv_has_failures_that_fail_and_no_formula(awkward):
    with deepwitness.export(awkward.suite, "f.csv").file.open(encoding="utf-8-sig") as stream:
        heads, *rows = csv.reader(stream)
    assert heads[-3:] == [f"'{NAMES[0]}", NAMES[1], f"'{NAMES[2]}"]
    assert len(rows) == awkward.failures
    for row in rows:
        assert not any(cell.startswith(("=", "@", "+")) for cell in row)
        assert row[3].lstrip("'") == NAMES[float(row[-3]) > float(row[-2])] != row[2].lstrip("'")


def test_exported_pictures_still_fail():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 9, 3))
    images = np.random.default_rng(0).integers(256, size=(5, 3, 8, 9), dtype=np.uint8)
    result = deepwitness.attack(model, images, 0.1, attack="deepfool")
    assert not deepwitness.export(result.suite, "pictures").notes
    rows = [*csv.DictReader(Path("pictures/failures.csv").read_text("utf-8-sig").splitlines())]
    assert len(rows) == result.failures > 0
    for row in rows:
        for name, key in {"seed": "expected", "test": "observed"}.items():
            pixels = torch.tensor(np.array(Image.open(f"pictures/{row['case']}-{name}.png")))
            assert model(pixels.permute(2, 0, 1)[None] / 255).argmax() == int(row[key])
    floats = deepwitness.attack(model, images / 256, 0.1, attack="deepfool")
    assert "The .npy file beside it" in deepwitness.export(floats.suite, "floats").notes[0]
    rows = [*csv.DictReader(Path("floats/failures.csv").read_text("utf-8-sig").splitlines())]
    tests = torch.tensor(np.stack([np.load(f"floats/{row['case']}-test.npy") for row in rows]))
    assert model(tests).argmax(1).tolist() == [int(row["observed"]) for row in rows]


@pytest.mark.parametrize("name", ["a.html", "a.json", "a.xml", "a.md", "a.csv"])
def test_only_an_earlier_report_is_replaced(audited, name):
    write = deepwitness.export if name == "a.csv" else deepwitness.report
    write(audited.suite, name)
    write(audited.suite, name)
    Path(name).write_text("mine")
    with pytest.raises(InputError, match="not an earlier"):
        write(audited.suite, name)
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[1].glob("compatibility/*/*.db")))
def test_a_suite_of_any_release_gives_every_format(file):
    shutil.copy(file, "suite.db")
    for name in ("a.html", "a.json", "a.xml", "a.md"):
        assert "nc" in deepwitness.report("suite.db", name).report.read_text(encoding="utf-8")
