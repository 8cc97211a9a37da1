"""Names from a user's files are shown as text, wherever they appear."""

import csv
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import deepwitness
from deepwitness.cli import execution
from deepwitness.reports.lines import Lines, table_of
from tests import networks

CONTROLS = "\x1b\x07\x7f\x9b\u202e\u2066"
NAME = f"[/red]a{CONTROLS}:smile:b"
SHOWN = r"[/red]a\x1b\x07\x7f\x9b\u202e\u2066:smile:b"
MODEL = networks.dense(([[1]], [0]), ([[0], [1]], [0.55, 0]))


def test_lines_and_cells_spell_control_characters_out(capsys):
    lines, table = Lines(verbose=True), table_of([NAME], [])
    table.add_row("first\r\nsecond")
    lines.line("Data", f"{NAME}\nPassed")
    lines.table(table)
    printed = capsys.readouterr().out
    assert printed.count(SHOWN) == 2
    assert r"b\nPassed" in printed
    assert r"first\r\nsecond" in printed


def test_ordinary_names_stay_as_they_are(capsys):
    name = "größe 年齢 a\u200cb C:\\data"
    Lines(verbose=True).line("Data", name)
    assert name in capsys.readouterr().out


def test_an_error_in_python_spells_them_out():
    with pytest.raises(deepwitness.InputError) as caught:
        deepwitness.replay(NAME)
    assert SHOWN in str(caught.value)


@pytest.mark.parametrize("kind", [deepwitness.InputError, OSError, RuntimeError])
def test_an_error_on_the_command_line_spells_them_out(cli, monkeypatch, kind):
    def fail(*_, **__):
        print(warnings.formatwarning(NAME, UserWarning, "library.py", 1))
        raise kind(NAME)

    monkeypatch.setattr(execution, "call", fail)
    for printed in cli("list")[1:]:
        assert SHOWN in printed
        assert not set(CONTROLS) & set(printed)


def test_a_run_and_its_reports_keep_a_class_name_as_text(capsys):
    data = np.float32([[0.5], [0.6]]), [0, 1]
    result = deepwitness.attack(MODEL, data, 0.2, classes=[NAME, f"={NAME}"], attack="fgsm")
    deepwitness.replay(result.suite, model=MODEL, case=3, verbose=True)
    texts = [capsys.readouterr().out]
    texts += [deepwitness.report(result.suite, f).report.read_text() for f in ("r.xml", "r.md")]
    assert not set(CONTROLS) & set("".join(texts))
    assert SHOWN in ElementTree.parse("r.xml").find(".//failure").text
    deepwitness.export(result.suite, "r.csv")
    rows = csv.DictReader(Path("r.csv").read_text("utf-8-sig").splitlines())
    assert {row["expected"] for row in rows} == {NAME, f"'={NAME}"}
