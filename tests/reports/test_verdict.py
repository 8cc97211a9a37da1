"""The verdict that opens a report, and the radii and class names in it."""

import html
import json
import re
import shutil
from decimal import ROUND_CEILING, ROUND_FLOOR
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness.reports.region_text import RegionText, radius_text
from deepwitness.reports.seeds import SeedCounts
from tests import networks

MODEL = networks.dense(([[1]], [0]), ([[0], [1]], [0.55, 0]))
"""It answers 1 above 0.55, and 0 below."""
RELEASED = Path(__file__).parents[1] / "compatibility" / "releases" / "c796f15"
QUESTIONS = ["What was tested", "What was found", "What was proved", "What remains unknown"]


def labelled(values, labels):
    return np.float32(values)[:, None], labels


def black_box(inputs):
    return np.hstack([np.full_like(inputs, 0.55), inputs])


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def opening(result):
    """Return the text of the report's verdict and four answers, and that of the Markdown file."""
    page = result.report.read_text("utf-8")
    summary = deepwitness.report(result.suite, "summary.md").report.read_text("utf-8")
    return text_of(page[page.index('<section class="verdict') : page.index("<nav>")]), summary


@pytest.mark.parametrize("command", ["audit", "test", "attack", "verify"])
def test_the_verdict_counts_what_is_broken_wrong_and_proved(command):
    # 0.5 is within 0.1 of the boundary, 0.9 has the wrong label, and the others are safe.
    data = labelled([0, 0.2, 0.5, 0.9, 1], [0, 0, 0, 0, 1])
    result = getattr(deepwitness, command)(MODEL, data, 0.1, max_steps=30, classes=["low", "high"])
    for text in opening(result):
        assert "The model can be made to fail on 1 of 4 correct inputs." in text
        assert "The model is wrong on 1 input even without a change." in text
        assert "The weakest class is low: 2 of its 4 inputs" in text
        if command in ("audit", "verify"):
            assert "Its robust accuracy is exactly 60.00 %" in text
            assert "3 of 5 inputs are robust" in text


def test_only_proofs_make_the_verdict_say_robust():
    data = labelled([0, 0.2, 1], [0, 0, 1])
    for text in opening(deepwitness.verify(MODEL, data, 0.1)):
        assert "The model is proved robust on 3 of 3 inputs." in text
    for text in opening(deepwitness.attack(black_box, data, 0.1, attack="square", queries=300)):
        assert "No failure was found, but the model is not proved robust." in text
        assert "Its robust accuracy is not known" in text
        assert "No input is proved robust" in text
        assert "near 3 inputs, but that is no proof" in text


def test_unattacked_inputs_are_not_called_unbroken():
    data = labelled([0, 0.2, 1], [0, 0, 1])
    verdict, _ = opening(deepwitness.attack(black_box, data, 0.1, attack="square", queries=1))
    assert verdict.startswith("The result is incomplete: 3 of 3 inputs were not attacked.")
    assert "unbroken" not in verdict


def test_inputs_that_an_interrupted_run_never_stored_count_as_unattacked():
    counts = SeedCounts(
        inputs=10, correct=4, misclassified=1, broken=1, proved=1, unbroken=1, unknown=1
    )
    assert (counts.undecided, counts.unattacked) == (7, 5)


def test_a_model_that_is_always_wrong_is_not_called_robust():
    verdict, _ = opening(deepwitness.verify(MODEL, labelled([0, 1], [1, 0]), 0.1))
    assert verdict.startswith("The model is wrong on every input")


def test_proofs_at_a_smaller_radius_do_not_count_for_a_combined_suite():
    data = labelled([0, 0.2, 1], [0, 0, 1])
    deepwitness.test(MODEL, data, 0.1, until="certified=100", max_steps=20, out="narrow")
    deepwitness.attack(MODEL, data, 0.4, attack="fgsm", out="wide")
    verdict, _ = opening(deepwitness.combine(["narrow", "wide"], model=MODEL, out="both"))
    assert verdict.startswith("The model can be made to fail on 1 of 3")
    assert "3 inputs were tested under changes of up to 0.1" in verdict
    assert "3 of 3 inputs are robust" not in verdict


def test_coverage_says_that_robustness_was_not_tested():
    for text in opening(deepwitness.cover(MODEL, labelled([0, 0.9, 1], [0, 0, 1]))):
        assert "The model is right on 2 of 3 inputs." in text
        assert "It did not test robustness" in text


@pytest.mark.parametrize(
    "name", ["attack", "audit", "cover", "property", "radius", "regression", "relations", "verify"]
)
def test_every_kind_of_suite_answers_the_four_questions(name):
    shutil.copy(RELEASED / f"{name}.db", "suite.db")
    page = deepwitness.report(".").report.read_text("utf-8")
    assert re.findall(r"<h2[^>]*>(.*?)</h2>", page)[:4] == QUESTIONS


@pytest.mark.parametrize("eps", ["6/255", 6 / 255])
def test_radii_show_as_fractions_everywhere_but_in_json(forty, eps, capsys):
    result = deepwitness.attack(*forty, eps, attack="pgd", verbose=True)
    assert result.failures
    texts = [capsys.readouterr().out, text_of(result.report.read_text("utf-8"))]
    texts += [deepwitness.report(result.suite, f).report.read_text() for f in ("r.md", "r.xml")]
    for text in texts:
        assert "changes of up to 6/255" in text
        assert "0.0235" not in text
    assert "at distance 6/255" in texts[1]
    figures = json.loads(deepwitness.report(result.suite, "r.json").report.read_text())
    assert figures["radius"] == pytest.approx(6 / 255)


@pytest.mark.parametrize("eps", ["1/8", "0.125", "12.5%"])
def test_the_users_spelling_is_kept(eps):
    verdict, summary = opening(deepwitness.verify(MODEL, labelled([0, 1], [0, 1]), eps))
    assert f"at radius {eps} " in verdict
    assert f"changes of up to {eps} " in summary


def test_a_resumed_run_spells_each_radius_in_its_own_way():
    data = labelled([0, 1], [0, 1])
    deepwitness.test(MODEL, data, "1/8", max_steps=1, out="run")
    verdict, _ = opening(deepwitness.test(MODEL, data, "1/4", max_steps=1, out="run", resume=True))
    assert "under changes of up to 1/8" in verdict
    assert "under changes of up to 1/4" in verdict


def test_a_radius_without_a_spelling_is_a_fraction_only_if_it_must_have_been():
    radii = [1 / 255, 8 / 255, 0.2, 0.03, 1 / 3 + 0.001, 2, 0]
    assert [*map(radius_text, radii)] == ["1/255", "8/255", "0.2", "0.03", "0.334333", "2", "0"]


def test_a_bound_between_two_steps_is_rounded_to_its_safe_side():
    region = RegionText({"kind": "ball", "norm": "linf", "radius": 1.0, "levels": 255})
    assert region.distance(float(np.float32(3 / 255)), ROUND_CEILING) == "3/255"
    assert region.distance(2.999_7 / 255 - 1e-9, ROUND_FLOOR) == "2.9996/255"
    assert region.distance(2.999_7 / 255 - 1e-9, ROUND_CEILING) == "2.9997/255"
    assert [region.distance(value) for value in (0, 1)] == ["0", "1"]


@pytest.mark.parametrize("mode", ["probability", "safe-regions"])
def test_the_tables_of_verify_name_the_classes(mode, capsys):
    data = labelled([0, 0.1, 0.2, 0.8, 0.9, 1], [0, 0, 0, 1, 1, 1])
    options = {"mode": mode, "classes": ["<low>", "high"], "max_steps": 20, "verbose": True}
    page = deepwitness.verify(MODEL, data, **options).report.read_text("utf-8")
    assert "<td>&lt;low&gt;</td>" in page
    assert "<td>high</td>" in page
    assert "<low>" in capsys.readouterr().out


def test_a_target_shows_by_name():
    data = labelled([0.5, 0.2], [0, 0])
    result = deepwitness.attack(MODEL, data, 0.1, target=1, classes=["low", "high"], range=(0, 1))
    for text in opening(result):
        assert "The attack aimed only at the target high." in text
