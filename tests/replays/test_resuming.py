"""Runs that are cut short, and runs that continue them."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import Writer, exclusive
from tests import networks
from tests.independent import check_export


def stored_cases():
    try:
        with Suite("run") as suite:
            return len(suite.cases)
    except InputError:
        return 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_keeps_its_batches_replays_and_resumes(small, stop):
    command = [sys.executable, "-m", "deepwitness", "test", *small, "--eps", "0.15", "--json"]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        # A shell's background job ignores Ctrl-C, and its children would too.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen([*command, "--budget", "120", "--out", "run"], **options) as process:
        while (seen := stored_cases()) < 10 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(getattr(signal, stop))
        output, errors = process.communicate()
    if stop == "SIGINT":
        assert (process.returncode, errors) == (130, b"")
        assert json.loads(output)["stop_reason"] == "interrupted"
    else:
        assert "it was killed" in deepwitness.report("run").report.read_text(encoding="utf-8")
    replayed = deepwitness.replay("run")
    assert replayed.passed
    assert replayed.tests >= seen >= 10
    assert deepwitness.test(*small, 0.15, max_steps=2, out="run", resume=True).tests >= seen
    assert deepwitness.replay("run").passed


@pytest.mark.parametrize("nth", [2, 9, 14])
def test_ctrl_c_inside_a_batch_stores_none_of_it(small, monkeypatch, nth):
    add, calls = Writer.add_witness, iter(range(1, 10_000))

    def interrupted(self, witness):
        if next(calls) == nth:
            raise KeyboardInterrupt
        add(self, witness)

    monkeypatch.setattr(Writer, "add_witness", interrupted)
    with pytest.raises(KeyboardInterrupt):
        deepwitness.test(*small, 0.15, out="run")
    assert Path("run/report.html").is_file()
    assert deepwitness.replay("run").passed
    result = deepwitness.test(*small, 0.15, max_steps=3, out="run", resume=True)
    check_export(small[0], deepwitness.export("run", "e.npz", criterion="nc").file, result, 0.15)


def test_a_resumed_run_keeps_the_old_cases_and_adds_to_them(small):
    first = deepwitness.test(*small, 0.15, max_steps=1, out="run")
    deepwitness.export("run", "before.npz")
    second = deepwitness.test(*small, 0.15, max_steps=12, out="run", resume=True)
    deepwitness.export("run", "after.npz", criterion="nc")
    after, _ = check_export(small[0], "after.npz", second, 0.15)
    with np.load("before.npz") as before:
        assert np.array_equal(after["x"][: first.tests], before["x"])
    assert second.criteria["nc"].covered > first.criteria["nc"].covered


def test_proofs_are_made_again_for_further_seeds(small):
    def unreachable(**options):
        return deepwitness.test(*small, 0.05, max_steps=0, **options).criteria["nc"].unreachable

    one = unreachable(first=1, out="run")
    unproved = deepwitness.test(*small, 0.05, budget=0, out="run", resume=True)
    assert unproved.criteria["nc"].unreachable == 0
    assert any("before the proofs" in note for note in unproved.notes)
    assert 0 < unreachable(out="run", resume=True) == unreachable() < one
    assert deepwitness.replay("run").passed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "holds a suite already"),
        ({"eps": 0.05}, "another --eps"),
        ({"first": 2}, "another set of seeds"),
        ({"labels": [3] * 6}, "another set of seeds"),
        ({"criterion": "nc:threshold=1"}, "another --criterion"),
        ({"layers": "relu1"}, "another --layers"),
        ({"mean": 0.5}, "--mean"),
        ({"model": networks.build("pooled", seed=1)}, "another model"),
    ],
)
def test_another_job_is_refused_and_the_suite_is_untouched(small, finished, change, message):
    shutil.copytree(finished.suite, "run")
    before = Path("run/suite.db").read_bytes()
    arguments = {"model": small[0], "data": small[1], "eps": 0.15, "out": "run", "resume": True}
    with pytest.raises(InputError, match=message):
        deepwitness.test(**arguments | change)
    assert Path("run/suite.db").read_bytes() == before


def test_a_second_writer_is_refused(small, finished):
    shutil.copytree(finished.suite, "run")
    with exclusive(Path("run")), pytest.raises(InputError, match="another run is writing"):
        deepwitness.test(*small, 0.15, max_steps=1, out="run", resume=True)
    deepwitness.test(*small, 0.15, max_steps=1, out="run", resume=True)
    assert sorted(file.name for file in Path("run").iterdir()) == ["report.html", "suite.db"]


def test_the_baseline_of_a_resumed_run_starts_from_the_seeds(small, finished):
    shutil.copytree(finished.suite, "run")
    deepwitness.test(*small, 0.15, max_steps=1, out="run", resume=True)
    with Suite("run") as suite:
        starts = {(run, p.series): p.covered for run, p in suite.progress if p.seconds == 0}
    assert starts[2, "random"] == starts[1, "random"] == starts[1, "search"] < starts[2, "search"]
