"""Subsumptions, edge cases and refusals of single criteria."""

import json
import sqlite3
from contextlib import closing

import keras
import numpy as np
import pandas
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.criteria.parts import decisions, sampling
from deepwitness.suite.codec import encode_ids
from deepwitness.suite.reader import Suite
from tests import networks
from tests.criteria import definitions
from tests.criteria.test_contract import case


def masks(result):
    found = {}
    for key in result.criteria:
        with np.load(deepwitness.export(result.suite, "e.npz", criterion=key).file) as arrays:
            found[key] = arrays["covered"]
    return found


@pytest.mark.parametrize("name", ["narrow", "wide", "residual"])
def test_subsumptions_hold_requirement_by_requirement(name):
    module, train, tests = case(name)
    names = "nc,nc:threshold=0.1,nbc,snac,lnc,kmnc:k=4,kmnc:k=12,tknc,tknc:k=3,ssc,svc,vsc"
    got = masks(deepwitness.cover(module, tests, train=train, criterion=names))
    assert np.array_equal(got["nbc"].reshape(-1, 2).T, [got["lnc"], got["snac"]])
    assert np.array_equal(got["kmnc:k=12"].reshape(-1, 3).any(1), got["kmnc:k=4"])
    assert (got["tknc"] <= got["tknc:k=3"]).all()
    assert (got["nc:threshold=0.1"] <= got["nc"]).all()
    last = definitions.Run(module, tests).u[-1].shape[1]
    assert (got["snac"] <= got["nc"])[:-last].all()  # The others are ReLUs.
    pairs = [
        (c, d)
        for d, conditions in enumerate(definitions.connections(module, tests))
        for c in conditions
    ]
    conditions, deciding = np.array(pairs).T
    for key, neurons in (
        ("ssc", conditions),
        ("ssc", deciding),
        ("svc", conditions),
        ("vsc", deciding),
    ):
        assert got["nc"][neurons[got[key]]].all()


def test_one_test_covers_no_pair_and_two_cover_just_theirs():
    module = networks.dense(
        (np.eye(3).tolist(), [-0.5] * 3), ([[1, 1, 1]], [-0.1]), ([[1], [0]], [0, 0])
    )
    tests = [[0.1, 0.1, 0.1], [0.1, 0.9, 0.1], [0.9, 0.1, 0.9]]
    counts = [deepwitness.cover(module, tests[:n], criterion="ssc") for n in (1, 2, 3)]
    assert [masks(result)["ssc"].tolist() for result in counts] == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert counts[2].criteria["ssc"].missing == [
        "relu1[0] deciding relu2[0]",
        "relu1[2] deciding relu2[0]",
    ]


def test_a_search_stores_both_tests_of_each_pair():
    module, train, _ = case("narrow")
    result = deepwitness.test(module, train[:1], 1, criterion="ssc", max_steps=30)
    pairs = [(c, d) for d, cs in enumerate(definitions.connections(module, train)) for c in cs]
    with Suite(result.suite) as suite:
        assert suite.witnesses
        for witness in suite.witnesses:
            both = torch.tensor(suite.inputs([witness.case, witness.partner]))
            first, second = np.hstack(definitions.Run(module, both).u) > 0
            assert all((first != second)[list(pairs[id_])].all() for id_ in witness.requirements)


def test_layers_choose_the_decisions_and_outputs_are_ones_only_when_named():
    module, _, tests = case("narrow")
    everything = deepwitness.cover(module, tests, criterion="ssc").criteria["ssc"].layers
    named = deepwitness.cover(module, tests, criterion="ssc,ncc", layers="relu2,output").criteria
    assert list(everything) == ["relu2", "tanh3"]
    assert named["ssc"].layers["relu2"] == everything["relu2"]
    assert [named[key].layers["output"].total for key in named] == [6, 6]


@pytest.mark.filterwarnings("ignore")
def test_a_channels_last_model_has_the_same_pairs_and_connections():
    module, _, tests = case("pooled")
    layers = keras.layers
    twin = keras.Sequential(
        [
            *(
                keras.Input((10, 9, 2)),
                layers.Conv2D(4, 3, activation="relu"),
                layers.MaxPooling2D(),
            ),
            *(layers.Conv2D(6, 2, activation="relu"), layers.Flatten(), layers.Dense(2)),
        ]
    )
    for ours, theirs in ((0, 0), (3, 2)):
        kernel = module[ours].weight.permute(2, 3, 1, 0).numpy()
        twin.layers[theirs].set_weights([kernel, module[ours].bias.numpy()])
    options = {"criterion": "ssc,vvc,ncc,kmnc:k=3,tknc", "layers": "relu2", "train": tests[:20]}
    ours, theirs = (deepwitness.cover(model, tests, **options).criteria for model in (module, twin))
    assert ours == theirs
    assert all(0 < coverage.covered < coverage.total for coverage in ours.values())


def test_channels_are_connected_by_their_groups():
    module, _, tests = case("strided")
    result = deepwitness.cover(module, tests, criterion="ssc", neurons="channel").criteria["ssc"]
    assert {name: tally.total for name, tally in result.layers.items()} == {
        "relu2": 4 * 2,
        "tanh3": 3 * 4,
    }


@pytest.mark.parametrize("hide", [False, True])
def test_a_model_off_the_graph_has_every_criterion_that_needs_no_connections(hide):
    module, train, tests = case("padded pool")
    options = {
        "criterion": "nc:scaled,kmnc:k=5,nbc,tknc,tknp,patterns,lsc:n=20,dsc:n=20",
        "train": train,
    }
    result = deepwitness.cover(
        networks.off_graph(module), tests, neurons="channel" if hide else None, **options
    )
    assert (
        result.criteria
        == deepwitness.cover(module, tests, neurons="channel" if hide else None, **options).criteria
    )
    with pytest.raises(InputError, match="ssc needs the model's graph"):
        deepwitness.cover(networks.off_graph(module), tests, criterion="ssc")


@pytest.mark.parametrize("text", ["vsc:decisions=60", "ncc:neurons=60"])
def test_a_sample_says_its_size_and_its_interval_holds_the_whole(text):
    module, _, tests = case("padded")
    sampled, whole = deepwitness.cover(
        module, tests, criterion=f"{text},{text[:3]}"
    ).criteria.values()
    assert whole.sample is None
    assert (sampled.sample.size, sampled.sample.population) == (60, 3 * 11 * 11 + 3)
    assert (
        sampled.sample.low
        < whole.covered / whole.total
        < sampled.sample.high
        < sampled.sample.low + 0.4
    )


def test_too_many_pairs_are_sampled_unasked(monkeypatch, cli, small):
    monkeypatch.setattr(decisions, "MOST_PAIRS", 100)
    monkeypatch.setattr(sampling, "DEFAULT_SIZE", 5)
    assert "in a sample of 5 of 36 neurons" in cli("cover", *small, "--criterion", "ssc")[1]


def test_the_training_data_lies_within_its_own_ranges_in_any_batch():
    module, train, _ = case("padded")
    train = torch.cat([train, torch.zeros_like(train[:1])])
    assert (
        deepwitness.cover(module, train[-1:], train=train, criterion="nbc:on=u")
        .criteria["nbc"]
        .covered
        == 0
    )


def test_sections_are_half_open_and_a_single_value_is_in_the_first():
    module = networks.dense(([[1], [0]], [0, 0.5]), ([[1, 1], [0, 0]], [0, 0]))
    result = deepwitness.cover(module, [[0.25], [1.0]], train=[[0.0], [1.0]], criterion="kmnc:k=4")
    assert masks(result)["kmnc"].tolist() == [0, 1, 0, 1, 1, 0, 0, 0]
    assert result.criteria["kmnc"].missing[1] == "relu1[0] in section 2, 0.5 to 0.75"


def test_what_an_activation_rules_out_is_proved_unreachable():
    module = networks.dense(([[1], [0]], [-0.5, 0.5]), ([[1, 1], [0, 0]], [0, 0]))
    options = {"train": [[0.0], [0.7]], "criterion": "nbc,kmnc:k=4", "max_steps": 30}
    result = deepwitness.test(module, [[0.5]], 0.3, **options)
    counts = [(c.covered, c.unreachable, c.open) for c in result.criteria.values()]
    assert counts[0][0] == 1  # Above 0.2. A ReLU at 0 is not below its lowest.
    assert counts[0][1] >= 1
    assert counts[1][1] == 3


def test_dead_and_duplicated_neurons_and_a_rare_class_give_finite_surprise_and_a_note():
    first = [[1, 0], [1, 0], [0, 0], [0, 1], [-1, 1]], [0, 0, -1, 0, 1]
    module = networks.dense(
        first, ([[0] * 5, [1, 0, 0, 0, 0], [0, 0, 0, 1, 0], [2, 0, 0, 2, 0]], [0.97, 0, 0, -2.9])
    )
    train = np.vstack(
        [np.random.default_rng(0).random((40, 2)) * 0.9, [[1, 0.1], [0.98, 0.3], [0.1, 1]]]
    )
    tests = [[0.2, 0.3], [0.99, 0.2], [0.2, 0.99], [1, 1]]
    for by, expected in (
        ("lsa", ["leaves out up to 4", "Class 2 has too few"]),
        ("dsa", ["given class 3"]),
    ):
        result = deepwitness.select(module, tests, train=train, by=by)
        assert np.isfinite(result.scores).all()
        assert all(any(words in note for note in result.notes) for words in expected)


def test_a_constant_layer_is_left_out_of_scaling_with_a_note():
    module = networks.dense(([[0], [0]], [0.3, 0.3]), ([[1, 1], [0, 0]], [0, 0]))
    result = deepwitness.cover(module, [[0.5]], criterion="nc:scaled")
    assert result.criteria["nc"].covered == 0
    assert any("relu1 is constant" in note for note in result.notes)


@pytest.mark.parametrize("by", ["lsa", "dsa"])
def test_each_input_s_surprise_equals_its_definition(by):
    module, train, tests = case("wide")
    result = deepwitness.select(module, tests, train=train, by=by)
    expected = getattr(definitions, by)(
        definitions.Run(module, tests), definitions.Run(module, train)
    )
    np.testing.assert_allclose(result.scores, expected[result.rows], rtol=1e-3, atol=1e-4)
    assert result.scores == sorted(result.scores, reverse=True)


def test_a_suite_stands_in_for_the_training_data():
    module, train, tests = case("narrow")
    first = deepwitness.cover(module, tests[:5], train=train, criterion="kmnc,lsc")
    options = {"criterion": "nbc,kmnc:k=9,dsc,lsc:n=50"}
    reused = deepwitness.cover(module, tests, train=first.suite, **options)
    assert reused.criteria == deepwitness.cover(module, tests, train=train, **options).criteria
    with pytest.raises(InputError, match="has not learned what nbc:on=u needs"):
        deepwitness.cover(module, tests, train=first.suite, criterion="nbc:on=u")
    with pytest.raises(InputError, match="made with another model"):
        deepwitness.cover(case("narrow", 1)[0], tests, train=first.suite, criterion="kmnc")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"range": (0, 255)}, "another scale"), ({"tolerance": 1}, "another task")],
)
def test_what_was_learned_under_other_options_is_not_reused(change, message):
    module, train, _ = case("narrow")
    pixels = (train * 255).byte()
    suite = deepwitness.cover(module, pixels, train=pixels, criterion="kmnc").suite
    with pytest.raises(InputError, match=message):
        deepwitness.cover(module, pixels, train=suite, criterion="kmnc", **change)


def test_a_suite_also_stands_in_for_a_table_s_ranges_and_columns():
    module, train, _ = case("narrow")
    wide = pandas.DataFrame(np.hstack([train * 3 - 1, train[:, :1]]), columns=[*"abcd"])
    few = wide[wide.abs().max(axis=1) < 1].abs()
    options = {"criterion": "kmnc:k=5", "ignore": "d", "eps": "10%", "max_steps": 2}
    first = deepwitness.test(module, few, train=wide, out="run", **options)
    assert deepwitness.test(module, few, train="run", **options).criteria == first.criteria
    assert deepwitness.test(module, few, out="run", resume=True, **options).tests >= first.tests
    with pytest.raises(InputError, match="another set of features"):
        deepwitness.test(module, few, train="run", **options | {"ignore": "c"})


@pytest.mark.parametrize("text", ["kmnc:k=5", "tknc", "ssc", "ncc", "dsc:n=20", "tknp"])
def test_replay_catches_a_false_claim_of_any_kind(text):
    module, train, tests = case("wide")
    result = deepwitness.cover(module, tests[:30], train=train, criterion=text, out="run")
    ((key, coverage),) = result.criteria.items()
    claim = (
        np.flatnonzero(~masks(result)[key])[-1:] if coverage.total else np.array([coverage.covered])
    )
    with closing(sqlite3.connect("run/suite.db")) as connection, connection:
        connection.execute("INSERT INTO witnesses VALUES (0, 1, NULL, ?)", [encode_ids(claim)])
    try:
        assert "misses 1 of" in deepwitness.replay("run", model=module).problems[0]
    except InputError as error:  # A count cannot exceed the number of cases.
        assert "do not exist" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "kmnc", "train": None}, "kmnc compares with the training data"),
        ({"criterion": "nc,dsc", "train": None}, "Pass --train"),
        ({"criterion": "lipschitz"}, "radius as --eps"),
        ({"criterion": "kmcn"}, "Did you mean 'kmnc'"),
        ({"criterion": "kmnc:k=0"}, "kmnc:k must be from 1"),
        ({"criterion": "kmnc:k=2.5"}, "must be a finite int"),
        ({"criterion": "kmnc:k=2000000000"}, "would not fit in memory"),
        ({"criterion": "dsc:n=99999999999"}, "would not fit in memory"),
        ({"criterion": "tknc:k=-1"}, "at least 1"),
        ({"criterion": "nc:scaled:threshold=1"}, "from 0 to below 1"),
        ({"criterion": "nc:scaled=maybe"}, "true or false"),
        ({"criterion": "nbc:on=w"}, "u or v"),
        ({"criterion": "svc:ratio=0.5"}, "above 1"),
        ({"criterion": "ncc:threshold=2"}, "from 0 to below 1"),
        ({"criterion": "dsc:layer=relu9"}, "Did you mean"),
        ({"criterion": "dsc", "tolerance": 1}, "this task gives none"),
        ({"criterion": "ssc", "layers": "relu1"}, "a layer that follows another"),
        ({"criterion": "tknp", "fail_under": 50}, "a plain count has no total"),
        ({"criterion": "kmnc", "train": np.zeros((5, 4))}, "Give both in the same form"),
        ({"criterion": "kmnc", "train": np.full((5, 3), np.nan)}, "NaN in row 0"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_is_written(options, message, tmp_path):
    module, train, tests = case("narrow")
    with pytest.raises(InputError, match=message):
        deepwitness.cover(module, tests, **{"train": train} | options)
    assert not list(tmp_path.iterdir())


def test_the_command_shows_counts_layers_what_is_missing_and_the_gate(cli, small):
    arguments = "cover", *small, "--train", small[1], "--criterion", "nc,tknp,snac"
    code, output, _ = cli(*arguments, "--fail-under", 50, "--out", "run")
    assert code == 1
    assert "snac is at 0.00 %" in output
    assert "Missing   such as relu1[0,0,0]" in output
    result = json.loads(cli(*arguments, "--json")[1])["criteria"]
    assert (result["tknp"]["total"], result["tknp"]["covered"]) == (None, 6)
    assert result["nc"]["missing"][0] == "relu1[0,0,0]"
    with open("run/report.html") as page:  # noqa: PTH123
        assert "<li>relu1[0,0,0] above 0</li>" in page.read()


def test_the_search_pursues_conjunctions_beyond_sampling():
    module = nn.Sequential(nn.Linear(40, 60), nn.ReLU(), nn.Linear(60, 2))
    options = {"criterion": "tknc", "max_steps": 25}
    sampled, pursued = (
        deepwitness.test(module, torch.rand(1, 40), 0.2, generator=name, **options)
        .criteria["tknc"]
        .covered
        for name in ("random", "auto")
    )
    assert pursued > sampled + 10
