import json
from pathlib import Path

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.engine import selection
from deepwitness.models.views.graph_model import GraphModel
from tests import networks
from tests.criteria import definitions
from tests.criteria.test_contract import case
from tests.independent import check_export


def ladder():
    """Neuron `i` is active above 0.1 + 0.2 i."""
    return networks.dense(([[1]] * 5, [-0.1, -0.3, -0.5, -0.7, -0.9]), ([[0] * 5, [1] * 5], [9, 0]))


def state(result):
    nc = result.criteria["nc"]
    return nc.covered, nc.unreachable, nc.open


def test_only_what_is_proved_for_every_merged_region_stays_unreachable():
    def run(seed, eps, steps):
        return deepwitness.test(ladder(), [[seed]], eps, max_steps=steps)

    near, wide, high = run(0.2, 0.05, 5), run(0.2, 0.35, 0), run(0.6, 0.15, 0)
    assert [state(result) for result in (near, wide, high)] == [(1, 4, 0), (1, 2, 2), (3, 1, 1)]
    assert state(deepwitness.combine([near.suite, wide.suite])) == (1, 2, 2)
    merged = deepwitness.combine([near.suite, high.suite])
    assert (state(merged), merged.inputs) == ((3, 1, 1), 2)
    assert state(deepwitness.combine([merged.suite, wide.suite])) == (3, 1, 1)
    assert deepwitness.replay(merged.suite, model=ladder()).passed


def test_a_run_that_proved_nothing_leaves_nothing_unreachable():
    proved = deepwitness.test(ladder(), [[0.2]], 0.05)
    unproved = deepwitness.test(ladder(), [[0.25]], 0.01, budget=0)
    assert (state(proved), state(unproved)) == ((1, 4, 0), (1, 0, 4))
    assert state(deepwitness.combine([proved.suite, unproved.suite])) == (1, 0, 4)


def test_a_measured_input_may_cover_what_a_search_could_not_reach():
    searched, measured = (
        deepwitness.test(ladder(), [[0.2]], 0.05),
        deepwitness.cover(ladder(), [[0.6]]),
    )
    merged = deepwitness.combine([searched.suite, measured.suite])
    assert (state(merged), merged.inputs) == ((3, 2, 0), 1)
    assert not any("contradict" in note for note in merged.notes)


def test_resuming_with_a_larger_radius_or_more_seeds_proves_again():
    options = {"out": "run", "resume": True, "max_steps": 0}
    assert state(deepwitness.test(ladder(), [[0.2]], 0.05, **options)) == (1, 4, 0)
    assert state(deepwitness.test(ladder(), [[0.2]], 0.15, **options)) == (1, 3, 1)
    assert state(deepwitness.test(ladder(), [[0.2], [0.45]], 0.15, **options)) == (2, 2, 1)
    assert state(deepwitness.test(ladder(), [[0.2], [0.45]], 0.4, budget=0, **options)) == (2, 0, 3)
    assert deepwitness.replay("run", model=ladder()).passed
    with pytest.raises(InputError, match="another --eps"):
        deepwitness.test(ladder(), [[0.2], [0.45]], 0.15, **options)


def test_merged_searches_keep_every_failure_once_and_leave_their_inputs_alone(small, finished, cli):
    other = deepwitness.test(*small, 0.15, max_steps=12, random_seed=1)
    files = [result.suite / "suite.db" for result in (finished, other)]
    before = [file.read_bytes() for file in files]
    code, output, _ = cli(
        "combine", *files, files[0], "--out", "both", "--max-failures", 0, "--json"
    )
    merged = deepwitness.combine(["both"])
    assert (code, json.loads(output)["failures"]) == (1, merged.failures)
    assert [file.read_bytes() for file in files] == before
    assert (merged.inputs, merged.correct) == (6, 6)
    assert max(finished.tests, other.tests) < merged.tests <= finished.tests + other.tests - 6
    check_export(small[0], deepwitness.export("both", "e.npz", criterion="nc").file, merged, 0.15)
    assert deepwitness.replay("both").passed
    assert "It was combined from" in Path("both/report.html").read_text()
    with pytest.raises(InputError, match="holds a suite already"):
        deepwitness.combine(files, out=other.suite)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": case("narrow", 1)[0]}, "another model"),
        ({"criterion": "kmnc:k=9,nc"}, "other parameters"),
        ({"criterion": "nc"}, "another criterion"),
        ({"train": case("narrow")[1][:50]}, "another --train"),
        ({"layers": "relu1"}, "another --layers"),
        ({"mean": 0.1}, "--mean or --std"),
    ],
)
def test_suites_that_measure_other_things_are_not_merged(change, message):
    module, train, tests = case("narrow")
    options = {"model": module, "data": tests, "train": train, "criterion": "nc,kmnc"}
    suites = [deepwitness.cover(**given).suite for given in (options, options | change)]
    with pytest.raises(InputError, match=message):
        deepwitness.combine(suites, out="merged")
    assert not Path("merged").exists()


def test_two_functions_of_one_name_are_not_merged_and_one_suite_counts_once():
    def function(sign):
        return lambda x: sign * (x - 0.4)[:, [0, 0]] * [1, -1]

    suites = [
        deepwitness.test(function(s), [[0.5 + s / 9]], 0.2, max_steps=1).suite for s in (1, -1)
    ]
    with pytest.raises(InputError, match="is not the model that"):
        deepwitness.combine(suites, model=function(1))
    measured = deepwitness.cover(ladder(), ([[0.2], [0.6], [0.3]], [0, 1, 0])).suite
    twice = deepwitness.combine([measured, measured])
    assert (twice.inputs, twice.correct) == (3, 2)


def test_the_order_in_which_criteria_were_named_does_not_matter():
    module, _, tests = case("wide")
    parts = [
        deepwitness.cover(module, tests[start::2], criterion=names).suite
        for start, names in enumerate(["nc,tknc", "tknc:k=1,nc"])
    ]
    assert (
        deepwitness.combine(parts).criteria
        == deepwitness.cover(module, tests, criterion="nc,tknc").criteria
    )


def test_the_smallest_margins_come_first_and_are_written(cli, small):
    with np.load(small[1]) as data:
        x, y = data["x"], data["y"]
    best = networks.build("pooled")(torch.tensor(x) / 255).topk(2).values
    margins = (best[:, 0] - best[:, 1]).numpy()
    result = json.loads(cli("select", *small, "--top", 3, "--out", "top.npz", "--json")[1])
    assert result["rows"] == margins.argsort()[:3].tolist()
    np.testing.assert_allclose(result["scores"], np.sort(margins)[:3], atol=1e-5)
    with np.load("top.npz") as top:
        np.testing.assert_equal((top["x"], top["y"]), (x[result["rows"]], y[result["rows"]]))
    assert "3 of 6 inputs" in cli("select", *small, "--top", 3)[1]
    assert cli("select", *small, "--out", "top.npz")[0] == 2


@pytest.mark.parametrize(("batch", "exact_up_to"), [(512, 2000), (8, 2000), (8, 0)])
def test_each_next_input_adds_the_most_coverage_or_nearly(batch, exact_up_to, monkeypatch):
    monkeypatch.setattr(GraphModel, "batch_size", batch)
    monkeypatch.setattr(selection, "EXACT_UP_TO", exact_up_to)
    module, _, tests = case("padded")
    result = deepwitness.select(module, tests, by="coverage", criterion="nc:threshold=0.2")
    active = np.hstack(definitions.Run(module, tests).u) > 0.2
    assert sorted(result.rows) == list(range(len(tests)))
    for row, gain in zip(result.rows, result.scores, strict=True):
        assert active[row].sum() == gain >= active.sum(1).max() * (1 if exact_up_to else 0.8)
        active &= ~active[row]


def test_a_minimised_test_set_keeps_its_coverage_and_its_errors():
    module, _, tests = case("wide")
    labels = module(tests).argmax(1).numpy()
    labels[[4, 40]] ^= 1
    options = {"criterion": "nc,tknc,ssc"}
    result = deepwitness.select(module, (tests, labels), minimise=True, out="few.npz", **options)
    assert {4, 40} < set(result.rows)
    assert (result.errors, result.errors_selected) == (2, 2)
    assert len(result.rows) < len(tests) / 2
    few, everything = (deepwitness.cover(module, data, **options) for data in ("few.npz", tests))
    assert few.criteria == everything.criteria


def test_a_minimised_suite_keeps_coverage_proofs_and_failures(small):
    result = deepwitness.test(*small, 0.15, generator="concolic-lp", max_steps=40, out="run")
    result = deepwitness.test(*small, 0.15, max_steps=6, out="run", resume=True)
    selected = deepwitness.select(small[0], "run", minimise=True, out="less")
    smaller = deepwitness.combine(["less"])
    assert (smaller.criteria, smaller.failures) == (result.criteria, result.failures)
    assert smaller.tests == len(selected.rows) < result.tests
    assert deepwitness.replay("less").passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "surprise"}, "no ranking named"),
        ({"by": "dsa"}, "Pass --train"),
        ({"top": 0}, "--top must be"),
        ({"top": 3, "minimise": True}, "Leave out --top"),
        ({"by": "coverage", "criterion": "ssc"}, "takes pairs"),
        ({"tolerance": 1}, "has no margin"),
    ],
)
def test_a_selection_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.select(case("narrow")[0], case("narrow")[2], **options)


def test_list_names_every_method_with_its_defaults(cli):
    assert deepwitness.list().criteria["kmnc"].parameters == {"k": 100}
    assert all(
        method.summary for kind in vars(deepwitness.list()).values() for method in kind.values()
    )
    assert "concolic-lp" in cli("list")[1]
