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


def test_inputs_whose_label_is_the_target_leave_nothing_incomplete():
    data = labelled([0, 0.2, 0.9, 1], [0, 0, 1, 1])
    result = deepwitness.attack(MODEL, data, 0.1, target=1, attack="pgd", min_robust=100)
    verdict, summary = opening(result)
    assert result.passed
    assert verdict.startswith("No failure was found")
    assert "The target is already the label of 2 inputs" in verdict
    assert "4 of 4 inputs are correct and not driven to the target 1 (100.00 %)" in summary


def test_a_rule_for_targets_is_not_shown_as_a_class():
    result = deepwitness.attack(MODEL, labelled([0, 1], [0, 1]), 0.1, target="least-likely")
    assert "The attack aimed only at the least likely class." in opening(result)[0]


def test_without_labels_no_input_is_called_correct_or_wrong():
    inputs = np.float32([[0], [0.5], [1]])
    _, summary = opening(deepwitness.attack(MODEL, inputs, 0.1))
    assert "2 of 3 inputs are unbroken" in summary
    assert "1 of its 2 inputs can be made to fail" in summary
    assert not re.search("correct|wrong", summary)


def test_a_disagreement_blames_neither_model():
    other = networks.dense(([[1]], [0]), ([[0], [1]], [0.65, 0]))
    result = deepwitness.test(MODEL, labelled([0, 0.5], [0, 0]), 0.1, against=other, max_steps=5)
    assert opening(result)[0].startswith("The models can be made to disagree on 1 of 2 ")


def test_the_first_sentence_never_hides_wrong_undecided_or_unknown_inputs():
    def headline(command, model, data, **options):
        return opening(command(model, data, 0.1, **options))[0]

    def nan_nearby(inputs):
        return np.where(np.isin(inputs, (0, 1)), black_box(inputs), np.nan)

    right, wrong = labelled([0, 1], [0, 1]), labelled([0.2, 1], [0, 0])
    assert headline(deepwitness.attack, MODEL, wrong, attack="fgsm").startswith(
        "The model is wrong on 1 of 2 inputs even without a change"
    )
    assert headline(deepwitness.verify, MODEL, right, budget=1e-9).startswith(
        "The result is incomplete: 2 of 2 inputs are undecided."
    )
    assert headline(deepwitness.attack, nan_nearby, right, queries=300).startswith(
        "The result is inconclusive: near 2 of 2 inputs"
    )


def test_the_audits_clause_does_not_count_a_near_tie_as_falsified():
    # Around 0.25, class 1 leads by at most 1e-7. The input 0.45 breaks clearly, and 0 is safe.
    model = networks.dense(([[1]], [0]), ([[0], [1]], [0.5 - 1e-7, 0]))
    data = labelled([0, 0.25, 0.45], [0, 0, 0])
    result = deepwitness.audit(model, data, 0.25, range=(0, 1), max_steps=30)
    (clause,) = [clause for clause in result.clauses if clause.number == "5.3.2.2"]
    assert result.unknown == 1
    assert clause.finding == "1 proved, 1 falsified, 1 unknown."


def test_the_distance_to_a_failure_says_if_only_some_features_may_change():
    model = networks.dense((np.eye(2), [0, 0]), ([[0, 0], [1, 0]], [0.55, 0]))
    data = np.float32([[0.5, 0], [0.6, 1]]), [0, 1]
    verdict, _ = opening(deepwitness.radius(model, data, eps=0.3, features="1", max_steps=5))
    assert verdict.startswith("If only 1 feature may change, the median distance")


def test_a_measured_test_set_leaves_a_combined_suite_its_rule_for_failures():
    data = labelled([0, 1], [0, 1])
    suites = [deepwitness.test(MODEL, data, 0.1).suite, deepwitness.cover(MODEL, data).suite]
    assert "A changed input fails if" in opening(deepwitness.combine(suites))[0]
