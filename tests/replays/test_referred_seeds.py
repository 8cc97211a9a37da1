"""A suite of large data holds only a digest of each seed on which nothing rests."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.cli.execution import _exit_code
from deepwitness.engine.session import Session
from deepwitness.models.source_choice import open_source
from deepwitness.preparation import data_origin
from deepwitness.suite.reader import Suite
from tests.networks import to_onnx

EPS = "1/255"


@pytest.fixture(autouse=True)
def _all_data_is_large(monkeypatch):
    monkeypatch.setattr(data_origin, "MOST_STORED_VALUES", 0)
    monkeypatch.setattr(data_origin, "MOST_STORED_WITHOUT_PATH", 0)
    monkeypatch.setattr("deepwitness.engine.lifecycle.sample_count", lambda _: 2)
    monkeypatch.setattr(data_origin, "sample_count", lambda _: 2)
    monkeypatch.setattr("deepwitness.replays.stored_model.sample_count", lambda _: 2)


@pytest.fixture
def job(forty):
    return forty[0], Path(shutil.copy(forty[1], "images.npz"))


def attack(job, **options):
    return deepwitness.attack(*job, "12/255", attack="pgd:steps=3", layers="relu2", **options)


def referred(suite):
    with Suite(suite) as opened:
        return opened.referred


def test_only_the_seeds_on_which_something_rests_are_stored(job):
    compact, whole = attack(job, out="compact"), attack(job, out="whole", store_seeds=True)
    assert (compact.breaks, compact.criteria) == (whole.breaks, whole.criteria)
    assert compact.breaks
    with Suite("whole") as suite:
        needed = {case.seed for case in suite.cases.values() if case.seed != case.id}
        needed |= {witness.case for witness in suite.witnesses} | {1, 2}
        assert not suite.referred
        assert referred("compact") == {seed.id for seed in suite.seeds} - needed != set()
    with closing(sqlite3.connect("compact/suite.db")) as connection:
        query = "SELECT DISTINCT length(input) FROM cases WHERE encoding = 'sha256'"
        assert connection.execute(query).fetchall() == [(32,)]


def test_the_stored_cases_replay_without_the_data_and_all_with_it(job):
    result = attack(job, out="run")
    absent = len(referred("run"))
    found = deepwitness.replay("run")
    assert (found.passed, found.tests, found.seeds_left_out) == (True, result.tests, 0)
    job[1].rename("moved.npz")
    alone = deepwitness.replay("run")
    assert (alone.passed, alone.failures) == (True, found.failures)
    assert (alone.tests, alone.seeds_left_out) == (result.tests - absent, absent)
    assert "no longer at" in alone.notes[0]
    assert deepwitness.replay("run", data="moved.npz") == found
    with pytest.raises(InputError, match="only refers to its row"):
        deepwitness.replay("run", case=max(referred("run")))
    assert (
        deepwitness.export("run", "tests.npz").tests
        == len(np.load("tests.npz")["x"])
        == alone.tests
    )


def test_a_proof_is_not_confirmed_without_its_own_seed(job):
    assert deepwitness.verify(*job, EPS, max_steps=3, out="run").verdicts[39] == "proved"
    assert deepwitness.replay("run").passed
    arrays = dict(np.load(job[1]))
    arrays["x"][39, 0, 0, 0] ^= 1
    np.savez(job[1], **arrays)
    changed = deepwitness.replay("run")
    assert (changed.passed, changed.needs_data, changed.seeds_left_out) == (False, True, 1)
    assert changed.problems == ["1 of the proofs cannot be checked without the data"]
    with pytest.raises(InputError, match="another set of seeds"):
        deepwitness.verify(*job, EPS, max_steps=3, out="run", resume=True)
    with pytest.raises(InputError, match="none of the seeds"):
        deepwitness.replay("run", data=255 - arrays["x"])


def test_a_folder_is_read_again_as_the_run_read_it(job):
    for index, picture in enumerate(np.load(job[1])["x"]):
        Path("pictures", str(index // 10)).mkdir(parents=True, exist_ok=True)
        large = Image.fromarray(picture[0]).resize((20, 30)).convert("RGB")
        large.save(f"pictures/{index // 10}/{index}.png")
    options = {"first": 30, "resize": "stretch", "max_steps": 0, "layers": "relu2"}
    layers = (
        nn.Conv2d(1, 2, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(72, 3),
        nn.ReLU(),
        nn.Linear(3, 4),
    )
    model = to_onnx(nn.Sequential(*layers), Path("grey.onnx"), (1, 8, 8))
    deepwitness.test(model, "pictures", EPS, **options, out="run")
    assert referred("run")
    assert deepwitness.replay("run").notes == []
    shutil.copy("pictures/3/39.png", "pictures/0/!first.png")  # This moves every row.
    assert deepwitness.replay("run").notes == []
    # A model of any size would not have the pictures resized as the suite's own has.
    any_size = nn.Sequential(nn.AdaptiveAvgPool2d(8), *layers)
    assert deepwitness.replay("run", model=any_size).seeds_left_out == 0


def test_such_a_suite_resumes_and_can_be_made_whole(job):
    options = {"max_steps": 1, "layers": "relu2", "out": "run", "resume": True}
    deepwitness.test(*job, EPS, first=30, **options)
    deepwitness.test(*job, EPS, **options)
    assert max(referred("run")) > 30
    deepwitness.test(*job, EPS, **options, store_seeds=True)
    job[1].unlink()
    replayed = deepwitness.replay("run")
    assert (replayed.passed, replayed.seeds_left_out) == (True, 0)


def test_copies_keep_the_references_and_count_each_seed_once(job):
    result = attack(job, out="compact")
    attack(job, out="whole", store_seeds=True)
    assert deepwitness.combine(["compact", "whole"], out="both").tests == result.tests
    assert not referred("both")
    deepwitness.select(job[0], "compact", minimise=True, out="smaller")
    assert referred("smaller") == referred("compact")
    deepwitness.mutate(job[0], "compact", mutants=1, max_steps=1, store_seeds=True, out="mutated")
    assert not referred("mutated")
    for copy in ("both", "smaller"):
        replayed = deepwitness.replay(copy)
        assert (replayed.passed, replayed.seeds_left_out) == (True, 0)


@pytest.mark.parametrize("from_suite", [False, True])
def test_kills_replay_without_the_data_and_equivalence_with_it(monkeypatch, from_suite):
    for module in "commands.mutate", "mutation.kills":
        monkeypatch.setattr(sys.modules[f"deepwitness.{module}"], "USUAL_SEEDS", 2)
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).eval()
    seeds = np.random.default_rng(0).random((40, 4), dtype=np.float32)
    module[0].bias.data[:] = torch.tensor([-9, -9, -9, 1, 1, 1])  # Three neurons are never active.
    module[2].bias.data -= module(torch.from_numpy(seeds)).mean(0).detach()
    np.save("seeds.npy", seeds)
    model, data = to_onnx(module, Path("model.onnx"), (4,)), "seeds.npy"
    if from_suite:
        data = deepwitness.attack(model, data, 0.001, attack="fgsm").suite
    options = {"eps": 0.001, "operators": "neb", "mutants": 6, "max_steps": 12}
    result = deepwitness.mutate(model, data, **options, out="run")
    assert (result.killed, result.equivalent) == (3, 3)
    assert len(referred("run")) > 20
    assert deepwitness.replay("run").passed
    Path("seeds.npy").unlink()
    alone = deepwitness.replay("run")
    assert alone.problems == ["3 of the proofs cannot be checked without the data"]
    assert (alone.passed, alone.needs_data) == (False, True)


def test_smoothing_resumes_and_its_votes_need_the_data(job):
    options = {"mode": "smoothing", "norm": "l2", "sigma": 0.5, "draws": 99, "resume": True}
    run = partial(deepwitness.verify, *job, 0.1, **options, out="run")
    run(max_steps=3)
    run(max_steps=2)
    assert len(referred("run")) == 38
    job[1].rename("moved.npz")
    alone = deepwitness.replay("run")
    assert (alone.passed, alone.needs_data, alone.tests) == (False, True, 2)
    assert alone.problems == ["3 of the proofs cannot be checked without the data"]
    found = deepwitness.replay("run", data="moved.npz")
    assert (found.passed, found.tests) == (True, 5)
    Path("moved.npz").rename(job[1])
    run(max_steps=1, store_seeds=True)
    assert not referred("run")


def test_a_combined_suite_finds_the_seeds_of_each_data_set(job):
    pixels = np.load(job[1])["x"]
    np.save("bytes.npy", pixels[:20])
    np.save("floats.npy", pixels[20:] / np.float32(255))
    tests = [attack((job[0], f"{name}.npy"), out=name).tests for name in ("bytes", "floats")]
    assert referred("bytes")
    assert referred("floats")
    deepwitness.combine(["bytes", "floats"], out="both")
    Path("floats.npy").rename("moved.npy")
    assert deepwitness.replay("both").seeds_left_out == len(referred("floats"))
    replayed = deepwitness.replay("both", data="moved.npy")
    assert (replayed.passed, replayed.tests, replayed.seeds_left_out) == (True, sum(tests), 0)


def test_no_gate_passes_on_seeds_that_were_not_run(job):
    np.save("floats.npy", floats := np.load(job[1])["x"] / np.float32(255))
    deepwitness.attack(job[0], "floats.npy", 1e-6, attack="fgsm", layers="relu2", out="run")
    with Suite("run") as suite:
        assert not suite.failures
    other = onnx.load(job[0])
    other.doc_string = "retrained"
    onnx.save(other, "other.onnx")
    assert deepwitness.replay("run", model="other.onnx").passed
    Path("floats.npy").unlink()
    for options in ({"model": "other.onnx"}, {"data": floats[:-1]}):
        replayed = deepwitness.replay("run", **options)
        assert (replayed.passed, replayed.problems, _exit_code(replayed)) == (False, [], 4)


def test_a_seed_that_changes_during_the_run_is_not_stored(job, monkeypatch):
    pixels, start_clock = np.load(job[1])["x"], Session.start_clock

    def change_data(session):
        pixels[:, 0, 0, 0] ^= 1
        start_clock(session)

    monkeypatch.setattr(Session, "start_clock", change_data)
    with pytest.raises(InputError, match="has changed since"):
        attack((job[0], pixels), out="run")


def test_an_origin_names_no_code_and_no_pipe(job):
    attack(job, out="run")
    Path("code.py").write_text("open('ran', 'w').close()")
    os.mkfifo("pipe")
    with Suite("run") as suite:
        source, (record,) = open_source(job[0], None, None, False), suite.data["origin"]
        named = dict.fromkeys(["task", "boxes", "model", "holds"], "code.py:run")
        suite.data["origin"] = [record | {"data": "pipe"}, record | {"options": named}]
        assert data_origin.supply_seeds(suite, source) is None
    assert not Path("ran").exists()
