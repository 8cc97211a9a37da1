"""A search that did not run is never reported as a search that found nothing."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.attacks import traits_of
from deepwitness.attacks.parts.job import AttackJob
from deepwitness.commands import audit
from deepwitness.core.rates import wilson
from deepwitness.engine import job
from deepwitness.engine.judge import Judge
from deepwitness.engine.stages import attack
from deepwitness.pytest_plugin.witness import Witness
from deepwitness.suite.writer import Writer
from tests import networks
from tests.attacks.jobs import GENERAL_ATTACKS

# Class 1 wins above 0.6. Within 0.1 the last six of the ten seeds break, and the others cannot.
MODEL = networks.dense(([[1]], [0]), ([[0], [1]], [0.6, 0]))
SEEDS = np.float32([0.1, 0.2, 0.3, 0.4, 0.52, 0.53, 0.54, 0.55, 0.56, 0.57])[:, None]
DATA = SEEDS, np.zeros(10, dtype=int)
SAFE = SEEDS[:4], np.zeros(4, dtype=int)


def black_box(inputs):
    return np.hstack([np.full_like(inputs, 0.6), inputs])


def outcomes(result, group):
    root = ElementTree.parse(deepwitness.report(result.suite, "r.xml").report)
    return [case[0].tag for case in root.iter("testcase") if group in case.get("classname")]


@pytest.mark.parametrize("name", [name for name in GENERAL_ATTACKS if not traits_of(name).joint])
def test_one_query_is_no_attack(name, small):
    norm = traits_of(name).norms[0]
    eps = 1 if norm == "l0" else "1/255"
    result = deepwitness.attack(*small, eps, norm=norm, attack=name, queries=1, first=2)
    assert result.unattacked == result.robust - result.proved
    assert result.robust


def test_the_minimum_is_ten_gradient_steps_or_200_tries_or_a_whole_named_attack():
    def unattacked(model, **options):
        return deepwitness.attack(model, SAFE, 0.1, **options).unattacked

    assert [unattacked(MODEL, attack="pgd", max_steps=steps) for steps in (9, 10)] == [4, 0]
    assert [unattacked(black_box, attack="square", queries=n) for n in (199, 200)] == [4, 0]
    assert unattacked(MODEL, attack="fgsm") == 0


@pytest.mark.parametrize(
    ("limit", "robust", "withstood"),
    [({"budget": 0}, 0, 0), ({"max_steps": 3}, 4, 0), ({"max_steps": 10}, 4, 4)],
)
def test_a_seed_is_robust_only_if_the_attack_has_reached_it(limit, robust, withstood):
    result = deepwitness.attack(MODEL, SAFE, 0.1, attack="pgd", **limit)
    assert (result.robust, result.withstood) == (robust, withstood)
    assert result.unattacked == 4 - withstood
    assert result.attacked_metrics == {"accuracy": robust / 4}


def test_unattacked_seeds_widen_the_interval_and_show_in_every_format():
    result = deepwitness.audit(black_box, DATA, 0.1, max_steps=0, min_robust=30)
    for tally in (result, result.classes[0]):
        assert (tally.robust, tally.withstood, tally.unattacked) == (10, 0, 10)
    assert result.interval == [wilson(0, 10)[0], wilson(1, 10)[1]]
    assert outcomes(result, "seeds") == ["skipped"] * 10
    assert outcomes(result, "gates") == ["failure"]
    for name in ("report.html", "summary.md"):
        text = (result.suite / name).read_text("utf-8")
        assert "The result is incomplete: 10 of 10 inputs were not attacked" in text
        assert "Gate undecided" in text


@pytest.mark.parametrize("model", [MODEL, black_box])
@pytest.mark.parametrize("command", ["audit", "test"])
def test_the_first_round_finishes_although_the_default_time_is_up(command, model, monkeypatch):
    for module in (audit, job):
        monkeypatch.setattr(module, "DEFAULT_SECONDS", 0)
    result = getattr(deepwitness, command)(model, DATA, 0.1)
    assert (result.unattacked, result.distinct_failures) == (0, 6)
    assert getattr(deepwitness, command)(model, DATA, 0.1, budget=0).unattacked == 10


def test_every_part_of_the_seeds_has_its_first_round_before_any_has_more(monkeypatch):
    launched, launch = [], AttackJob.launch

    def record(self, text, *arguments, **options):
        launched.append(text.partition(":")[0] if isinstance(text, str) else text.name)
        return launch(self, text, *arguments, **options)

    monkeypatch.setattr(AttackJob, "launch", record)
    monkeypatch.setattr(attack, "LARGEST_SHARD", 4)
    assert deepwitness.attack(MODEL, DATA, 0.1, budget=600).robust == 4
    assert launched[:7] == ["bim", "random-search"] * 3 + ["auto"]


@pytest.mark.parametrize("command", ["test", "attack", "audit"])
@pytest.mark.parametrize(
    ("labels", "options", "code"),
    [
        (0, "--eps 0.1 --max-steps 30 --min-robust 40 --min-accuracy 100", 0),
        (0, "--eps 0.1 --max-steps 30 --min-robust 41", 1),
        (0, "--eps 0.01 --max-steps 30 --max-failures 0", 0),
        (0, "--eps 0.1 --max-steps 0 --min-robust 41", 4),
        (0, "--eps 0.1 --max-steps 0 --max-failures 0", 4),
        (1, "--eps 0.1 --max-steps 2 --max-failures 0", 4),
        (1, "--eps 0.1 --max-steps 2 --max-failures 0 --min-accuracy 1", 1),
    ],
)
def test_a_gate_is_met_missed_or_undecided(command, labels, options, code, cli, tmp_path):
    model = networks.to_onnx(MODEL, tmp_path / "model.onnx", (1,))
    np.savez("data.npz", x=SEEDS, y=np.full(10, labels))
    found, printed, _ = cli(command, model, "data.npz", *options.split(), "--json")
    result = json.loads(printed)
    assert (found, result["passed"], bool(result["missed_gates"])) == (code, code == 0, code == 1)


def test_a_gate_on_accuracy_needs_labels():
    labels = np.array([0] * 9 + [1])
    passed = [deepwitness.cover(MODEL, (SEEDS, labels), min_accuracy=n).passed for n in (90, 91)]
    assert passed == [True, False]
    with pytest.raises(deepwitness.InputError, match="--min-accuracy needs labels"):
        deepwitness.attack(MODEL, SEEDS, 0.1, min_accuracy=50)


@pytest.mark.parametrize("command", ["test", "attack"])
def test_seeds_whose_neighbours_get_no_usable_answer_are_unknown(command):
    def fails_above(inputs):
        return np.where(inputs > 0.45, np.nan, black_box(inputs))

    result = getattr(deepwitness, command)(fails_above, SAFE, 0.1, max_steps=10, max_failures=0)
    assert (result.unknown, result.failures, result.passed, result.missed_gates) == (
        1,
        0,
        False,
        [],
    )


def test_resuming_keeps_what_was_attacked_and_attacks_the_rest():
    def run(count, steps):
        data = SAFE[0][:count], SAFE[1][:count]
        options = {"max_steps": steps, "max_failures": 0, "out": "run", "resume": True}
        return deepwitness.test(MODEL, data, 0.1, **options)

    assert [run(2, 0).unattacked, run(2, 1).unattacked, run(4, 0).unattacked] == [2, 0, 2]
    assert run(4, 1).passed


@pytest.mark.filterwarnings("ignore:deepwitness")
def test_the_pytest_helpers_fail_on_unsearched_seeds(small, tmp_path):
    witness = Witness(tmp_path / "kept", tmp_path / "scratch", pytest.fail)
    with pytest.raises(pytest.fail.Exception, match="4 undecided"):
        witness.assert_robust(black_box, SAFE, 0.1, queries=5)
    with pytest.raises(pytest.fail.Exception, match="6 inputs were not attacked"):
        witness.assert_relations(*small, "rotation", max_steps=0)


def test_a_search_is_complete_only_when_each_seed_is_broken_or_proved():
    proved = deepwitness.test(MODEL, DATA, 0.1, max_steps=100)
    assert (proved.stop_reason, proved.robust_seeds) == ("complete", [0, 1, 2, 3])
    assert deepwitness.replay(proved.suite, model=MODEL).passed
    assert deepwitness.test(black_box, DATA, 0.1, max_steps=12).stop_reason == "max-steps"


def test_a_rotation_that_fails_at_one_whole_degree_is_found():
    picture = np.random.default_rng(0).random((1, 1, 12, 12), dtype=np.float32)
    angle = torch.tensor(-23.0).deg2rad()
    turn = torch.tensor([[[angle.cos(), -angle.sin(), 0], [angle.sin(), angle.cos(), 0]]])
    grid = torch.nn.functional.affine_grid(turn, picture.shape, align_corners=False)
    turned = torch.nn.functional.grid_sample(
        torch.from_numpy(picture), grid, padding_mode="border", align_corners=False
    ).numpy()

    def needle(inputs):
        return (np.abs(inputs - turned).max((1, 2, 3)) < 1e-3).astype(int)

    result = deepwitness.test(needle, (picture, [0]), relations="rotation=40", max_steps=1)
    assert result.failing_seeds == [0]


def test_two_models_part_in_either_order_if_only_one_has_gradients():
    weights = np.random.default_rng(0).choice([-1.0, 1.0], 400)
    seeds = 0.5 + np.outer(np.linspace(0, 0.01, 5), weights).astype(np.float32)
    threshold = 0.5 * weights.sum() + 36  # Only a point near the best corner reaches it.
    smooth = networks.dense(([weights.tolist()], [100]), ([[0], [1]], [threshold + 100, 0]))

    def shifted(inputs):
        return np.stack([np.full(len(inputs), threshold + 1), inputs @ weights], axis=1)

    for first, second in ((smooth, shifted), (shifted, smooth)):
        result = deepwitness.test(first, (seeds, [0] * 5), 0.1, against=second, max_steps=1)
        assert result.failing_seeds == [0, 1, 2, 3, 4]


def test_an_attack_on_a_smaller_radius_does_not_count_when_a_run_is_resumed():
    def run(eps, **options):
        return deepwitness.test(MODEL, DATA, eps, out="run", max_failures=0, **options)

    assert run(0.01, max_steps=30).passed
    assert run(0.01, budget=1e-9, resume=True).passed
    wider = run(0.1, budget=1e-9, resume=True)
    assert (wider.passed, wider.unattacked) == (False, 10)
    assert run(0.1, max_steps=30, resume=True).failing_seeds == [4, 5, 6, 7, 8, 9]


def test_a_targeted_attack_does_not_count_in_a_combined_suite():
    # The seeds break towards class 1, but the attack aims at class 2, which never wins.
    model = networks.dense(([[1]], [0]), ([[0], [1], [-1]], [0.6, 0, 0]))
    result = deepwitness.attack(model, DATA, 0.1, attack="pgd", target=2, max_failures=0)
    assert result.passed
    assert deepwitness.combine([result.suite], max_failures=0).undecided_gates


def test_min_robust_counts_wrong_inputs_under_an_oracle_that_ignores_labels():
    data = SEEDS[:4], [0, 0, 0, 1]
    result = deepwitness.test(MODEL, data, 0.1, oracle="nan", max_steps=3, min_robust=80)
    assert result.missed_gates == ["robust accuracy is at most 75.00 %, below --min-robust 80"]


def test_models_that_agree_at_an_exact_tie_leave_no_seed_unknown():
    model = networks.dense(([[1]], [0]), ([[0], [1]], [0.5, 0]))
    data = np.float32([[0.25], [0.75]]), [0, 1]
    result = deepwitness.test(model, data, 0.25, against=model, range=(0, 1), max_steps=5)
    assert (result.failures, result.unknown) == (0, 0)


@pytest.mark.parametrize(("owner", "step"), [(Judge, "judge"), (Writer, "add_progress")])
def test_a_failure_that_ctrl_c_has_lost_leaves_its_seed_undecided(monkeypatch, owner, step):
    """Ctrl-C comes before the failures are judged, or just before they are committed."""

    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"range": (0, 1), "attack": "pgd", "out": "run", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:  # noqa: PT012
        patch.setattr(owner, step, interrupt)
        deepwitness.attack(MODEL, DATA, 0.1, **options)
    result = stop.value.result
    assert result.failures == 0
    assert result.robust - result.unattacked <= 4
    assert deepwitness.attack(MODEL, DATA, 0.1, **options).robust == 4
