"""Attacks on tasks whose answers have many parts go on to the most damage that they can do."""

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.attacks import traits_of
from deepwitness.attacks.parts.job import AttackJob
from deepwitness.suite.records import Verdict
from tests import networks, tiny_detector, tiny_multilabel, tiny_segmenter
from tests.attacks.graded import detector, findings, run, segmenter, tagger, worst
from tests.attacks.jobs import GENERAL_ATTACKS, shortened

EXAMPLES = pytest.mark.parametrize("example", [detector, segmenter, tagger])
MAIN_METRICS = "map50", "miou", "f1"


def main_metric(metrics):
    return next(metrics[name] for name in MAIN_METRICS if name in metrics)


@pytest.mark.parametrize("levels", [3, 12])
def test_a_segmenter_loses_every_pixel_that_it_can_and_keeps_its_nearest_failure(levels):
    module, (pictures, masks), options = segmenter()
    example = module, ((255 * pictures).round().astype(np.uint8), masks), options
    leads = np.round(255 * tiny_segmenter.leads(pictures, masks))
    labelled = leads[np.isfinite(leads)]
    result = run(example, f"{levels}/255")
    kept = result.attacked_metrics["pixel_accuracy"]
    # A pixel that leads by exactly twice the radius ends in a tie.
    assert (labelled > 2 * levels).mean() <= kept <= (labelled >= 2 * levels).mean()
    assert result.breaks
    for failure in result.breaks:
        right = np.sort(leads[failure.row][leads[failure.row] > 0])
        first_too_many = right[int(0.05 * len(right))]
        assert first_too_many / 2 <= round(255 * failure.distance) <= first_too_many // 2 + 1
    assert deepwitness.replay(result.suite, model=example[0]).problems == []


def test_damage_counts_although_no_test_fails():
    result = run(segmenter(), "3/255", tolerance=0.9)
    cases, _ = worst(result)
    assert result.robust == result.correct == 3
    assert result.attacked_metrics["miou"] < result.metrics["miou"] - 0.05
    assert (cases[0].verdict, cases[0].generator) == (Verdict.PASSED, "damage-pgd")


def test_a_seed_that_cannot_fail_is_damaged_too_and_robust_accuracy_is_exact():
    module, (pictures, labels), _ = example = tagger()
    result = run(example, 0.03)
    assert result.robust == (tiny_multilabel.slack(pictures, labels, 0.03) > 0).all(1).sum()
    cases, inputs = worst(result)
    wrong = (tiny_multilabel.logits(inputs.numpy()) >= 0) != labels
    within_reach = tiny_multilabel.slack(pictures, labels, 0.03) < 0
    damaged = [row for row in (-2, -1) if within_reach[row].sum() > 1]
    assert damaged
    assert all(cases[row].verdict is Verdict.UNJUDGED and wrong[row].sum() > 1 for row in damaged)
    assert wrong.sum() >= 0.9 * within_reach.sum()
    assert not any("did not stand" in note for note in result.notes)
    assert deepwitness.replay(result.suite, model=module).problems == []


def test_a_detector_is_left_as_soon_as_it_has_lost_everything():
    result = run(detector(), "70/255")
    assert (result.metrics["map50"], result.attacked_metrics["map50"]) == (1, 0)
    assert max(findings(result)["queries"]) < 15
    slack = 255 * tiny_detector.slack(tiny_detector.example(3)[1])
    assert all(round(255 * own.distance) <= np.ceil(slack[own.row]) for own in result.breaks)


def test_objects_that_cannot_vanish_are_outranked_by_wrong_boxes():
    """Within 30/255 each object keeps a score above 0.001, and the ground can score higher."""
    only_main = run(detector(), "30/255", attack="damage-pgd:steps=10")
    assert run(detector(), "30/255").attacked_metrics["map50"] < 0.2
    assert only_main.attacked_metrics["map50"] > 0.5


@pytest.mark.parametrize(("norm", "eps"), [("l2", 1.5), ("l1", 20), ("l0", 30)])
def test_the_default_does_damage_in_every_norm(norm, eps):
    result = run(segmenter(1), eps, norm=norm, max_steps=12)
    # Under L0 each of 30 of the 360 labelled pixels can be lost, and the other radii allow more.
    assert result.metrics["pixel_accuracy"] - result.attacked_metrics["pixel_accuracy"] > 25 / 360


def test_a_black_box_is_damaged_beyond_its_first_failure():
    module, data, options = segmenter(1)

    def black_box(pictures):
        return module(torch.tensor(pictures)).numpy()

    result = run((black_box, data, options), "20/255", queries=250)
    assert result.attacked_metrics["pixel_accuracy"] < 0.5  # The first failure is near 0.9.
    assert findings(result)["damage_unfinished"] == []


def test_a_segmenter_that_gives_only_a_mask_is_searched_without_gradients():
    module, data, options = segmenter(1)
    example = torch.nn.Sequential(module, networks.Function(lambda x: x.argmax(1))), data, options
    assert run(example, "20/255", queries=250).attacked_metrics["pixel_accuracy"] < 0.5
    with pytest.raises(InputError, match="segpgd works only on segmenters that give each pixel's"):
        run(example, "20/255", attack="segpgd")


def test_too_little_attack_is_recorded_and_a_resumed_run_makes_up_for_it():
    short = run(segmenter(), "3/255", max_steps=2, out="suite")
    assert findings(short)["damage_unfinished"] == [0, 1, 2]
    assert any("may be far too high" in note for note in short.notes)
    resumed = run(segmenter(), "3/255", out="suite", resume=True)
    whole = run(segmenter(), "3/255")
    assert findings(resumed)["damage_unfinished"] == findings(resumed)["unfinished"] == []
    assert resumed.attacked_metrics == pytest.approx(whole.attacked_metrics, abs=0.01)
    again = run(segmenter(), "3/255", out="suite", resume=True)
    assert again.queries == resumed.queries


def test_a_minimal_attack_is_no_search_for_damage():
    result = run(tagger(), 0.03, attack="deepfool")
    assert result.breaks
    assert len(findings(result)["damage_unfinished"]) == 8


def test_under_a_time_limit_every_seed_gets_the_first_round_before_any_gets_more(monkeypatch):
    rounds, launch = [], AttackJob.launch

    def recorded(job, attack, seeds=None, *arguments, **named):
        if isinstance(attack, str) and len(seeds):
            rounds.append((attack, set(seeds.tolist())))
        return launch(job, attack, seeds, *arguments, **named)

    monkeypatch.setattr(AttackJob, "launch", recorded)
    monkeypatch.setattr("deepwitness.engine.stages.attack.LARGEST_SHARD", 4)
    run(tagger(), 0.03, budget=600, max_steps=12)
    assert rounds[:2] == [("damage-pgd:steps=10", set(range(n, n + 4))) for n in (0, 4)]


@pytest.mark.parametrize("name", GENERAL_ATTACKS)
def test_each_general_attack_lowers_a_segmenters_metric_or_is_refused(name):
    traits, example = traits_of(name), segmenter(2)
    norm, attack = traits.norms[0], shortened(name, steps=8, searches=1, epochs=1, samples=8)
    options = {"eps": {"linf": 0.15, "l2": 4, "l1": 80, "l0": 150}[norm], "norm": norm}
    if traits.renderer or not traits.regression:
        reason = "not its boxes or masks" if traits.renderer else "classes of which one is right"
        with pytest.raises(InputError, match=f"{reason}.*\nThese attacks work here: .*damage-pgd"):
            run(example, attack=attack, **options)
        return
    result = run(example, attack=attack, queries=150, **options)
    assert result.queries
    assert result.attacked_metrics["miou"] < result.metrics["miou"] or traits.minimal


@EXAMPLES
def test_test_and_audit_find_failures_that_replay(example):
    for command, options in ((deepwitness.test, {}), (deepwitness.audit, {"conditions": "none"})):
        result = run(example(3), 0.12, command, max_steps=6, **options)
        assert result.failures
        assert deepwitness.replay(result.suite, model=example()[0]).problems == []
    assert main_metric(result.attacked_metrics) < main_metric(result.metrics)


def test_a_text_is_edited_until_every_label_is_lost():
    def topics(texts):
        words = [text.split() for text in texts]
        return np.array([[4.0 * (word in own) - 2 for word in ("rain", "wind")] for own in words])

    data = ["cold rain and wind", "only rain today"], np.array([[1, 1], [1, 1]])
    result = deepwitness.attack(topics, data, 2, task="multilabel", edits="typos")
    assert (result.correct, result.attacked_metrics["f1"], result.fully_attacked) == (1, 0, True)
    assert [own.distance for own in result.breaks] == [1]
