import json
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from scipy.io import wavfile
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.engine.stages import stress, stress_store
from deepwitness.reports import stress_formats
from deepwitness.reports.lines import Lines
from deepwitness.suite.reader import Suite
from tests import networks, tiny_detector, tiny_embedder, tiny_multilabel, tiny_segmenter

COUNT = 40
CHEAP = "underexposure,dead_pixels"


class Spread(nn.Module):
    """Says 1 if a picture's left half is much brighter than its right half."""

    def forward(self, x):
        halves = x.unflatten(3, (2, 16)).mean((1, 2, 4))
        lead = halves[:, :1] - halves[:, 1:] - 0.1
        return 10 * torch.cat([-lead, lead], 1)


def answers(pictures):
    return Spread()(torch.tensor(pictures).permute(0, 3, 1, 2) / 255).argmax(1).numpy()


@pytest.fixture(scope="module", autouse=True)
def short_galleries():
    """Drawing the failures would take much of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stress_formats, "FAILURES_SHOWN", 2)
        yield


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The model, and pictures of which those of the site `dusk` have little to spare."""
    folder, rng = tmp_path_factory.mktemp("stress"), np.random.default_rng(0)
    is_dusk = np.arange(COUNT) % 2 == 0
    x = rng.integers(20, 40, size=(COUNT, 32, 32, 3))
    x[:, :, :16] += np.where(is_dusk, rng.integers(30, 110, COUNT), 200)[:, None, None, None]
    x[1::4] = 30
    x = x.astype(np.uint8)
    y = answers(x)
    y[3] = 1 - y[3]
    sites = np.where(is_dusk, "dusk", "<b>noon|")
    np.savez(folder / "data.npz", x=x, y=y, site=sites, camera=np.arange(COUNT) // 20)
    return networks.to_onnx(Spread(), folder / "model.onnx", (3, 32, 32)), folder / "data.npz"


@pytest.fixture(scope="module")
def stressed(given, tmp_path_factory):
    out = tmp_path_factory.mktemp("stressed")
    return deepwitness.stress(*given, conditions="contrast,pixelate", by="site,camera", out=out)


@pytest.fixture(scope="module")
def by_hand(given):
    """Whether each picture is wrong, with shape (conditions, severities, pictures)."""
    from imagecorruptions import corrupt

    data = np.load(given[1])
    return np.array(
        [
            [
                answers(np.stack([corrupt(x, severity, name) for x in data["x"]])) != data["y"]
                for severity in range(1, 6)
            ]
            for name in ("contrast", "pixelate")
        ]
    )


def test_the_accuracy_is_that_of_the_library_applied_by_hand(stressed, by_hand):
    assert (stressed.task, stressed.metrics) == ("classification", {"accuracy": 39 / 40})
    assert list(stressed.conditions) == ["contrast", "pixelate"]
    found = [[metrics["accuracy"] for metrics in own] for own in stressed.conditions.values()]
    np.testing.assert_allclose(found, 1 - by_hand.mean(2))
    assert len(set(found[0])) > 2
    assert stressed.stressed["accuracy"] == pytest.approx(1 - by_hand.mean())
    assert (stressed.stop_reason, stressed.sample) == ("complete", None)
    assert any("On 32 they are harsher" in note for note in stressed.notes)


def test_each_seeds_mildest_failure_is_reported_and_stored(stressed, by_hand):
    mildest = [1 + own.argmax() if own.any() else None for own in by_hand[0].T]
    mildest[3] = 0
    assert stressed.mildest["contrast"] == stressed.mildest_severity == mildest
    assert stressed.failing_seeds == [row for row in range(COUNT) if mildest[row]]
    assert stressed.misclassified_seeds == [3]
    with Suite(stressed.suite) as suite:
        stored = {suite.row(case): case.details["conditions"] for case in suite.failures}
    assert sorted(stored) == stressed.failing_seeds
    for row, (part,) in stored.items():
        assert (part["condition"], part["severity"]) == ("contrast", mildest[row])
        assert part["strength"] == stressed.strengths["contrast"][mildest[row] - 1]


def test_a_weak_group_stands_out_and_each_input_is_one_trial(stressed, by_hand):
    from scipy.stats import binomtest

    assert list(stressed.slices) == ["site", "camera", "site & camera", "class"]
    dusk, noon = stressed.slices["site"]
    assert (dusk.group, dusk.weak, dusk.weak_when_clean, noon.weak) == ("dusk", True, False, False)
    assert not any(group.weak for group in stressed.slices["camera"])
    assert dusk.stressed.value == pytest.approx(by_hand[:, :, ::2].mean())
    assert dusk.conditions["contrast"] == pytest.approx(by_hand[0, :, ::2].mean())
    interval = binomtest(1, 20).proportion_ci(method="wilson")
    assert (noon.clean.low, noon.clean.high) == pytest.approx(interval, abs=1e-4)
    # 200 independent trials would give an interval a third as wide.
    assert dusk.stressed.count == 20
    assert dusk.stressed.high - dusk.stressed.low > 0.35
    assert sorted(group.inputs for group in stressed.slices["site & camera"]) == [10] * 4


def test_the_suite_replays_exports_and_gives_the_same_reports_again(stressed):
    assert deepwitness.replay(stressed.suite).passed
    other = deepwitness.replay(stressed.suite, model=nn.Sequential(Spread(), nn.Tanh()))
    assert (other.same_model, other.still_failing) == (False, stressed.failures)
    tests = np.load(deepwitness.export(stressed.suite, "tests.npz").file)
    pictures = (tests["x"][tests["failed"]] * 255).round().astype(np.uint8)
    assert len(pictures) == stressed.failures > 0
    assert (answers(pictures) != tests["y"][tests["failed"]]).all()

    for name in ("r.json", "r.html", "r.md", "r.xml"):
        deepwitness.report(stressed.suite, name)
    assert json.loads(Path("r.json").read_text()) == stressed.to_dict()
    page = Path("r.html").read_text(encoding="utf-8")
    assert page == stressed.report.read_text(encoding="utf-8")
    assert "under contrast at severity 1 (factor 0.4)" in page
    assert "&lt;b&gt;noon|" in page
    assert r"| &lt;b&gt;noon\| | 20 |" in Path("r.md").read_text(encoding="utf-8")
    failed = {own.get("name") for own in ElementTree.parse("r.xml").iterfind(".//failure/..")}
    assert {"contrast", "site: dusk"} <= failed
    assert "pixelate" not in failed
    with pytest.raises(InputError, match="results of `stress`"):
        deepwitness.combine([stressed.suite, stressed.suite])


def test_replay_makes_each_failure_again_from_its_seed(stressed):
    shutil.copytree(stressed.suite, "copy")
    with closing(sqlite3.connect("copy/suite.db")) as suite, suite:
        suite.execute(
            "UPDATE cases SET input = (SELECT input FROM cases ORDER BY id DESC) "
            "WHERE verdict = 'failed'"
        )
    assert any("outside its region" in problem for problem in deepwitness.replay("copy").problems)


def test_the_model_runs_once_on_each_changed_input(given):
    def runs(conditions):
        seen = []
        deepwitness.stress(
            lambda x: seen.append(len(x)) or Spread()(torch.tensor(x)).numpy(),
            np.load(given[1])["x"].transpose(0, 3, 1, 2),
            conditions=conditions,
        )
        return sum(seen)

    assert runs(CHEAP) - runs("underexposure") == 5 * COUNT


def test_gates_and_unfinished_runs(given, cli):
    def run(*options):
        code, output, _ = cli("stress", *given, "--conditions", CHEAP, "--json", *options)
        return code, json.loads(output)

    _, whole = run()
    mean, failures = 100 * whole["stressed"]["accuracy"], whole["failures"]
    assert run(f"--min-stressed={mean}", f"--max-failures={failures}", "--min-accuracy=97")[0] == 0
    code, missed = run(f"--min-stressed={mean + 0.1}", "--max-failures=0", "--min-accuracy=98")
    assert (code, len(missed["missed_gates"])) == (1, 3)

    code, part = run("--max-steps=1", "--min-stressed=1", "--out=run")
    assert (code, part["stop_reason"]) == (4, "max-steps")
    assert (part["conditions"], part["stressed"], part["sample"]["inputs"]) == ({}, None, 8)
    assert part["rows"] != list(range(8))
    assert "The result is incomplete" in Path("run/report.html").read_text(encoding="utf-8")
    code, nothing = run("--budget=0", "--max-failures=0")
    assert (code, nothing["rows"], nothing["unmeasured"]) == (4, [], CHEAP.split(","))

    _, resumed = run("--out=run", "--resume")
    for key in ("conditions", "mildest", "slices", "failures", "tests"):
        assert resumed[key] == whole[key]
    assert cli("stress", *given, "--conditions=defocus", "--out=run", "--resume")[0] == 2


def test_ctrl_c_keeps_what_every_condition_has_reached(given, cli, monkeypatch):
    measure, calls = stress.measure_batch, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(stress, "measure_batch", interrupted)
    code, output, _ = cli("stress", *given, "--conditions", CHEAP, "--out=run")
    assert code == 130
    assert "on a random 8 of 40 inputs" in output
    assert deepwitness.replay("run").passed


def test_a_full_suite_still_counts_every_failure(given, monkeypatch):
    whole = deepwitness.stress(*given, conditions=CHEAP)
    monkeypatch.setattr(stress_store, "MOST_CASES", COUNT + 2)
    full = deepwitness.stress(*given, conditions=CHEAP, max_failures=5)
    assert (full.failures, full.unstored_failures) == (2, whole.failures - 2)
    assert full.conditions == whole.conditions
    assert full.missed_gates


def test_without_labels_it_measures_agreement_and_nan_counts_as_wrong(given):
    def model(x):
        scores = Spread()(torch.tensor(x)).numpy()
        return np.where((x < 0.03).any((1, 2, 3))[:, None], np.nan, scores)

    pictures = np.load(given[1])["x"].transpose(0, 3, 1, 2)[:8] // 2
    result = deepwitness.stress(model, pictures, conditions="underexposure")
    assert (result.labelled, result.metrics) == (False, {"accuracy": 1})
    assert result.conditions["underexposure"][4] == {"accuracy": 0}
    assert "the agreement goes from" in result.report.read_text(encoding="utf-8")
    assert result.not_finite >= 8
    assert "NaN or infinite" in result.notes[-1]


def test_a_model_that_raises_ends_stress_but_not_an_audit(given):
    def model(x):
        if 0.02 < x.min() < 0.06:
            raise ValueError("too dark")
        return Spread()(torch.tensor(x)).numpy()

    pictures = np.load(given[1])["x"].transpose(0, 3, 1, 2)[:4]
    with pytest.raises(InputError, match=r"(?s)too dark.*The suite is kept in run"):
        deepwitness.stress(model, pictures, conditions="underexposure", out="run")
    assert "The result is incomplete" in Path("run/report.html").read_text(encoding="utf-8")
    audited = deepwitness.audit(model, pictures, "1/255", max_steps=1)
    assert (audited.stress.stop_reason, audited.stress.stressed) == ("error", None)


def test_equal_rows_of_a_table_draw_their_faults_apart():
    def model(x):
        return np.stack([np.full(len(x), 0.5), x[:, 0]], 1) * 10

    # A lost cell becomes the median, 0, which changes the answer for a 1.
    rows = np.float32(np.arange(600) % 3 == 0)[:, None].repeat(2, axis=1)
    result = deepwitness.stress(model, rows, conditions="missing_values")
    (of_ones,) = (group for group in result.slices["class"] if group.group == "1")
    assert of_ones.stressed.value == pytest.approx(np.mean([0.05, 0.1, 0.2, 0.3, 0.5]), abs=0.06)
    assert len(set(result.mildest_severity)) == 6
    assert deepwitness.replay(result.suite, model=model).problems == []


def test_the_terminal_keeps_each_row_whole_in_80_columns(stressed, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    whole = [{"accuracy": 1.0}] * 5
    result = replace(
        stressed,
        conditions={"elastic_transform": whole},
        strengths={"elastic_transform": [""] * 5},
        mildest={"elastic_transform": [None] * COUNT},
    )
    stress_formats.show_tables(Lines(verbose=True), result)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["elastic_transform", *["100.00"] * 6, "0"] in rows
    assert ["<b>noon|", "20", "5.00", "(0.9-23.6)"] in [row[:4] for row in rows]


def test_a_failure_within_rounding_is_not_stored():
    def model(x):
        lead = np.where(x.mean((1, 2, 3)) < 0.49, 1e-7, -1)
        return np.stack([np.full(len(x), 100.0), 100 + lead], 1)

    grey = np.full((3, 3, 8, 8), 128, np.uint8)
    result = deepwitness.stress(model, grey, conditions="underexposure", max_failures=0)
    assert (result.failures, result.near_ties, result.mildest_severity) == (0, 3, [1, 1, 1])
    assert "near tie" in result.undecided_gates[0]


def test_the_metrics_of_masks_follow_a_movement():
    model, pictures, masks = tiny_segmenter.example()
    data = {"x": pictures, "y": masks, "half": np.arange(6) // 3}
    result = deepwitness.stress(model, data, conditions="translation,sensor_noise", by="half")
    # The model labels each pixel by its colour, so only the edges of the areas suffer.
    assert result.conditions["translation"][4]["pixel_accuracy"] > 0.8
    assert result.error == "damage"
    first_half = deepwitness.stress(
        model, (pictures[:3], masks[:3]), conditions=[*result.conditions]
    )
    half = next(group for group in result.slices["half"] if group.group == "0")
    assert half.stressed_metric == pytest.approx(first_half.stressed["miou"])
    assert deepwitness.replay(result.suite, model=model).passed


def test_a_class_of_pixels_that_fails_alone_stands_out():
    class Threshold(nn.Module):
        """Finds class 1 by its brightness, and classes 0 and 2 by their colour."""

        def forward(self, x):
            return torch.stack([x[:, 0], 2 * x[:, 1] - 1, x[:, 2]], 1)

    masks = np.broadcast_to([0, 0, 0, 1, 2, 2, 2, 2], (24, 8, 8)).copy()
    pictures = np.eye(3, dtype=np.uint8)[masks].transpose(0, 3, 1, 2) * 150
    pictures[:, 2] += 10
    data, task = (pictures, masks), "segmentation"
    result = deepwitness.stress(Threshold(), data, task=task, conditions="underexposure")
    lost, *others = result.slices["class"]
    assert (lost.group, lost.weak, lost.clean.value) == ("1", True, 0)
    assert (lost.stressed.value, lost.stressed.count, lost.stressed_metric) == (1, 24, 0)
    # The lost column joins the four of class 2.
    assert [group.stressed.value for group in others] == pytest.approx([1 / 5, 0])


def test_a_detectors_moved_boxes_replay():
    tiny_detector.write_files(Path(), count=3)
    files = {"labels": "instances.json", "boxes": "yolov5", "classes": "classes.txt"}
    result = deepwitness.stress(
        "model.onnx", "images", conditions="translation,underexposure", by="width", **files
    )
    assert result.metrics["map50"] == pytest.approx(1)
    assert result.conditions["underexposure"][4]["map50"] == 0
    assert {group.group for group in result.slices["class"]} <= {*tiny_detector.CLASSES}
    with Suite(result.suite) as suite:
        moved = [case for case in suite.failures if case.wanted != case.expected]
    assert {case.generator for case in moved} == {"translation"}
    assert deepwitness.replay(result.suite).problems == []


@pytest.mark.parametrize("task", ["multilabel", "embedding", "regression"])
def test_other_tasks_start_from_their_clean_metrics(task):
    make = tiny_multilabel.example if task == "multilabel" else tiny_embedder.tiny_embedder
    model, pictures, labels = make()
    data, options = (pictures, labels), {"task": task}
    if task == "regression":
        data, options = pictures, {"tolerance": 0.01}
    result = deepwitness.stress(model, data, conditions="underexposure", **options)
    if task != "regression":
        assert result.metrics == deepwitness.inspect(model, data, **options).metrics
    name, clean = next(iter(result.metrics.items()))
    assert result.conditions["underexposure"][4][name] < clean
    assert result.failures
    assert deepwitness.replay(result.suite, model=model).problems == []


def test_an_audit_has_it_in_a_suite_of_its_own(given, cli):
    audit = "audit", *given, "--eps=1/255", "--first=16", "--json"
    plain = json.loads(cli(*audit, "--max-steps=2", "--conditions=none")[1])
    assert plain["stress"] is None
    assert "--conditions is none" in plain["untested"][0]

    chosen = "--conditions", CHEAP, "--by=site", "--min-stressed=99"
    code, output, _ = cli(*audit, "--max-steps=2", *chosen, "--out=run")
    result = json.loads(output)
    assert code == 1
    assert "--min-stressed 99" in result["missed_gates"][0]
    assert [result[key] for key in ("failures", "robust")] == [plain["failures"], plain["robust"]]
    alone = deepwitness.stress(*given, first=16, conditions=CHEAP)
    assert result["stress"]["conditions"] == alone.conditions
    assert "underexposure" in Path("run/report.html").read_text(encoding="utf-8")
    assert "--min-stressed" in Path("run/junit.xml").read_text(encoding="utf-8")
    clauses = {clause["number"]: clause for clause in result["clauses"]}
    assert f"{len(alone.failing_seeds)} of 15 inputs failed" in clauses["4.2.2"]["finding"]
    assert "of 15 inputs failed" in Path("run/summary.md").read_text(encoding="utf-8")
    replayed = deepwitness.replay("run")
    assert (replayed.passed, replayed.stress.still_failing) == (True, alone.failures)

    assert cli(*audit, "--max-steps=1", "--conditions=shear", "--out=run", "--resume")[0] == 2
    shutil.rmtree("run/stress")
    again = json.loads(deepwitness.report("run", "again.json").report.read_text())
    assert (again["passed"], len(again["undecided_gates"])) == (False, 1)


def test_an_audit_without_a_time_limit_runs_only_cheap_conditions(given):
    result = deepwitness.audit(*given, "1/255", first=20, max_steps=1)
    assert "defocus" in result.stress.sample.conditions
    assert "fog" not in result.stress.strengths
    assert result.untested[0] == "Not every input was run under every natural condition."
    assert "which is too few for a figure" in result.report.read_text(encoding="utf-8")


def test_without_the_extra_an_audit_runs_the_other_conditions(given, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(InputError, match=r"pip install 'deepwitness\[corruptions\]'"):
        deepwitness.stress(*given, conditions="fog")
    result = deepwitness.audit(*given, "1/255", first=2, budget=60, max_steps=1)
    assert "defocus" in result.stress.conditions
    assert "fog" not in result.stress.strengths
    assert any("imagenet-c is left out" in note for note in result.stress.notes)
    assert not any("imagenet-c" in note for note in result.notes)


def test_recordings_are_grouped_by_a_column_of_their_label_file():
    Path("sounds").mkdir()
    rows = ["file,label,room"]
    for number, volume in enumerate([2000, 2000, 20000, 20000]):
        tone = (volume * np.sin(np.arange(400) / 5)).astype(np.int16)
        wavfile.write(f"sounds/{number}.wav", 8000, tone)
        rows.append(f"{number}.wav,{int(number > 0)},{'hall' if number < 2 else 'booth'}")
    Path("sounds/labels.csv").write_text("\n".join(rows))

    def is_loud(x):
        return np.stack([np.full(len(x), 0.3), np.abs(x).max(1)], 1) * 10

    result = deepwitness.stress(is_loud, "sounds", conditions="clipping", by="room")
    assert {g.group: g.clean.value for g in result.slices["room"]} == {"hall": 0.5, "booth": 0}
    assert deepwitness.replay(result.suite, model=is_loud).problems == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditions": "fogg"}, "Did you mean 'fog'"),
        ({"conditions": "none,fog"}, "none together with others"),
        ({"conditions": "none", "min_stressed": 50}, "--conditions is none"),
        ({"by": "sight"}, "Choose from: x, y, site, camera"),
        ({"by": "sites.csv:site"}, "the file sites.csv, which is not there"),
        ({"by": "x"}, "single value for each input"),
    ],
)
def test_bad_options_write_nothing(given, options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.stress(*given, out="run", **options)
    assert not Path("run").exists()
