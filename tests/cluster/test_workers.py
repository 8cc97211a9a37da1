"""Against a real `dask scheduler` with two `dask worker` processes, all on loopback."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.cluster import pool
from deepwitness.cluster.arguments import TimeLeft
from deepwitness.core import lazy_inputs
from deepwitness.engine import candidates, data_shards, executor, seed_shards
from deepwitness.engine.stages import search_shards
from deepwitness.preparation import data_origin, time_limits
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.worker_speed import WorkerSpeed
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict
from tests import networks, two_inputs
from tests.attacks import graded

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def started(*arguments, folder):
    checkout = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'src'}"}
    options = {"cwd": folder, "env": environment, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*DASK, *arguments, *LOOPBACK], **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    def __init__(self, stack, folder, workers):
        self._stack, self._folder, file = stack, folder, folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert self.scheduler.poll() is None
            time.sleep(0.05)
        self.address, self.workers = json.loads(file.read_text())["address"], []
        self.fill(workers)

    def fill(self, count):
        self.workers = [own for own in self.workers if own.poll() is None]
        for _ in range(count - len(self.workers)):
            options = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
            self.workers.append(self._start("worker", self.address, *options))
        with pool.connect(self.address, count) as own:
            own.wait()

    def _start(self, *arguments):
        return self._stack.enter_context(started(*arguments, folder=self._folder))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"), 2)


@pytest.fixture
def cluster(shared):
    shared.fill(2)
    return shared


@pytest.fixture
def many(monkeypatch):
    monkeypatch.setattr(data_shards, "CHUNK_BYTES", 1)
    images = np.random.default_rng(2).integers(256, size=(4200, *networks.IMAGE), dtype=np.uint8)
    return images, np.arange(len(images)) % 4


def stored(result):
    with Suite(result.suite) as suite:
        covered = [suite.covered(own).mask().tolist() for own in suite.criteria]
        return [*suite.cases.values()], covered, suite.notes, result.criteria, result.correct


def kill_a_worker(monkeypatch, cluster, after):
    """While it has a task."""
    collect, calls = pool.WorkerPool.collect, iter(range(10**6))

    def collect_or_kill(self, *arguments, **options):
        if next(calls) == after:
            cluster.workers[0].kill()
            cluster.workers[0].wait()
        return collect(self, *arguments, **options)

    monkeypatch.setattr(pool.WorkerPool, "collect", collect_or_kill)


@pytest.mark.parametrize("killed", [False, True])
def test_cover_equals_one_process(small, many, cluster, monkeypatch, killed):
    options = {"criterion": "nc,kmnc:k=50,nbc,snac,tknc,dsc,lsc,ncc", "train": many[0][:300] // 2}
    alone = deepwitness.cover(small[0], many, **options)
    kill_a_worker(monkeypatch, cluster, 4 if killed else -1)
    assert stored(
        deepwitness.cover(small[0], many, scheduler=cluster.address, **options)
    ) == stored(alone)
    assert (cluster.workers[0].poll() is not None) == killed


@pytest.mark.parametrize("is_replaced", [False, True])
def test_workers_read_only_the_very_same_file(
    small, many, cluster, monkeypatch, caplog, is_replaced
):
    np.save("data.npy", many[0])
    alone, send = deepwitness.cover(small[0], "data.npy"), pool.WorkerPool.send

    def replace_and_send(self, contents):
        np.save("other.npy", 255 - many[0])
        Path("other.npy").replace("data.npy")
        send(self, contents)

    if is_replaced:
        monkeypatch.setattr(pool.WorkerPool, "send", replace_and_send)
    with caplog.at_level(logging.DEBUG, pool.LOG.name):
        result = deepwitness.cover(small[0], "data.npy", scheduler=cluster.address)
    sent = sum(record.args[1] for record in caplog.records if record.args[0] == "_measure_shard")
    assert sent > many[0].nbytes if is_replaced else 0 < sent < many[0].nbytes / 10
    assert stored(result) == stored(alone)
    with Suite(result.suite) as ours, Suite(alone.suite) as theirs:
        assert ours.findings["checksum"] == theirs.findings["checksum"]


def test_the_coordinator_of_an_attack_judges_nothing(small, many, cluster, monkeypatch):
    data, options = (many[0][:1100], many[1][:1100]), {"attack": "fgsm"}
    alone = deepwitness.attack(small[0], data, "4/255", **options)
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 1)
    monkeypatch.setattr(candidates.Candidates, "run", None)
    result = deepwitness.attack(small[0], data, "4/255", scheduler=cluster.address, **options)
    assert stored(result)[0][:1100] == stored(alone)[0][:1100]
    assert (result.robust, result.failures) == (alone.robust, alone.failures)
    assert 0 < result.robust < result.correct
    assert stored(result)[1] == stored(alone)[1]
    with Suite(result.suite) as ours, Suite(alone.suite) as theirs:
        np.testing.assert_equal(ours.outputs(range(1, 1101)), theirs.outputs(range(1, 1101)))
    assert deepwitness.replay(result.suite).passed


@pytest.mark.parametrize("command", [deepwitness.verify, deepwitness.radius])
def test_the_coordinator_of_proofs_runs_no_seeds(small, cluster, monkeypatch, command):
    alone = command(*small, eps="1/255", max_steps=1)
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 0)
    monkeypatch.setattr(Setup, "predict", None)
    result = command(*small, eps="1/255", max_steps=1, scheduler=cluster.address)
    with Suite(result.suite) as ours, Suite(alone.suite) as theirs:
        assert ours.seeds == theirs.seeds


def test_seeds_that_break_a_property_come_back_as_failures(small, cluster, monkeypatch):
    brightness = np.load(small[1])["x"].reshape(6, -1).mean(1) / 255
    most = float(np.median(brightness))
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 0)
    result = deepwitness.test(
        *small,
        0,
        holds=lambda inputs, _: inputs.reshape(len(inputs), -1).mean(1) < most,
        max_steps=2,
        scheduler=cluster.address,
    )
    assert (result.failing_seeds, result.failures) == ([*np.flatnonzero(brightness > most)], 3)


@pytest.mark.parametrize(
    ("command", "speed", "inputs"),
    [
        ("attack", WorkerSpeed(each=0.5, together=1), 20),
        ("attack", WorkerSpeed(each=0.75, together=1.5), 30),
        ("attack", WorkerSpeed(each=1, together=2), 70),
        ("test", WorkerSpeed(each=1, together=200), 20),
    ],
)
def test_a_sample_is_what_the_workers_can_run(small, cluster, monkeypatch, command, speed, inputs):
    """One process needs 29.9 s for an input. All get 1,200 s of the budget, and a sample 600 s."""
    images = np.random.default_rng(3).integers(256, size=(70, *networks.IMAGE), dtype=np.uint8)
    monkeypatch.setattr(time_limits, "measure_pace", lambda *_: time_limits.Pace(1e-9, 29.9))
    monkeypatch.setattr(time_limits, "measure_workers", lambda *_: speed)
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 0)
    options = {"attack": "fgsm"} if command == "attack" else {"generator": "random", "max_steps": 2}
    job = partial(getattr(deepwitness, command), small[0], images, "8/255", **options)
    on_workers = partial(job, scheduler=cluster.address, out="run", resume=True)
    sample = on_workers(budget=2000)
    assert (sample.inputs, sample.inputs + sample.not_run) == (inputs, 70)
    if inputs == 30:
        broken = {nearest.row for nearest in job().breaks}
        with Suite("run") as suite:
            rows = set(suite.data["source_rows"])
        assert {nearest.row for nearest in sample.breaks} == broken & rows != broken
        assert {nearest.row for nearest in on_workers().breaks} == broken
        assert deepwitness.replay("run").passed


def test_slow_workers_are_measured_as_slow(small, cluster, monkeypatch):
    here, measure, speeds = os.getpid(), time_limits.measure_workers, []

    def model(inputs):
        time.sleep(0.005 if os.getpid() == here else 0.1)
        return inputs.reshape(len(inputs), -1)[:, :4]

    def measure_and_stop(*arguments):
        speeds.append(measure(*arguments))
        raise InputError("enough")

    monkeypatch.setattr(time_limits, "measure_workers", measure_and_stop)
    monkeypatch.setattr(time_limits, "SLOWEST_WORKER", np.inf)
    np.save("data.npy", np.load(small[1])["x"])
    with pytest.raises(InputError, match="enough"):
        deepwitness.attack(model, "data.npy", 0.1, budget=5, scheduler=cluster.address)
    assert 0.02 < speeds[0].each < 0.5
    assert speeds[0].together == pytest.approx(2 * speeds[0].each)


def test_a_task_that_has_waited_gets_less_time(cluster):
    def nap(_contents, _cache, seconds_left):
        time.sleep(0.4)
        return seconds_left

    with pool.connect(cluster.address, 2) as workers:
        workers.send(None)
        tasks = ((index, (TimeLeft(100),)) for index in range(4))
        seconds_left = sorted(
            dict(workers.map(nap, partial(next, tasks, None), per_worker=2)).values()
        )
    assert 90 < seconds_left[1] < 99.8
    assert seconds_left[2] > seconds_left[1]


@pytest.mark.parametrize("command", [deepwitness.attack, deepwitness.test])
def test_workers_without_time_to_run_their_seeds_claim_nothing(
    forty, cluster, monkeypatch, command
):
    for module in (executor, search_shards):
        monkeypatch.setattr(module, "TimeLeft", lambda _: TimeLeft(0))
    result = command(*forty, 0.3, budget=0.3, scheduler=cluster.address)
    assert (result.stop_reason, result.failures, result.unattacked) == ("budget", 0, 38)


def test_an_attack_on_large_data_resumes_on_workers(small, many, cluster, monkeypatch):
    np.savez("data.npz", x=many[0][:1100], y=many[1][:1100])
    job = partial(deepwitness.attack, small[0], "data.npz", "4/255", attack="fgsm")
    monkeypatch.setattr(lazy_inputs, "IN_MEMORY_VALUES", 300 * many[0][0].size)
    monkeypatch.setattr(data_origin, "MOST_STORED_VALUES", 0)
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 0)
    alone, adopt = job(), seed_shards.adopt_seeds

    def adopt_and_stop(*arguments):
        adopt(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(seed_shards, "adopt_seeds", adopt_and_stop)
        job(scheduler=cluster.address, out="run")
    with Suite("run") as suite:
        assert 0 < len(suite.seeds) < 1100
    result = job(scheduler=cluster.address, out="run", resume=True)
    assert stored(result)[0][:1100] == stored(alone)[0][:1100]
    assert (result.robust, result.criteria) == (alone.robust, alone.criteria)
    with Suite("run") as ours, Suite(alone.suite) as theirs:
        assert ours.referred == theirs.referred != set()
    assert deepwitness.replay(result.suite).passed


def test_tests_that_come_back_twice_are_stored_once(forty, cluster, monkeypatch):
    once = deepwitness.attack(*forty, 0.1, attack="fgsm")
    merge = executor.merge_results
    monkeypatch.setattr(executor, "merge_results", lambda *a, **k: (merge(*a, **k), merge(*a, **k)))
    twice = deepwitness.attack(*forty, 0.1, attack="fgsm", scheduler=cluster.address)
    assert len(stored(twice)[0]) == len(stored(once)[0]) > 40


@pytest.mark.parametrize("example", [graded.detector, graded.segmenter, graded.tagger])
def test_the_most_damaging_tests_come_back_whatever_their_verdict(example, cluster):
    alone, result = (
        graded.run(example(4), "8/255", attack="damage-pgd:steps=3", **options)
        for options in ({}, {"scheduler": cluster.address})
    )
    assert graded.worst(result)[1].allclose(graded.worst(alone)[1])
    assert (result.robust, result.unknown) == (alone.robust, 0)
    assert graded.findings(result)["damage_unfinished"] == []


def test_criteria_that_remember_say_that_they_stay_here(forty, cluster):
    result = deepwitness.cover(*forty, criterion="tknp", scheduler=cluster.address)
    assert result.criteria == deepwitness.cover(*forty, criterion="tknp").criteria
    assert any("No workers were used: tknp" in note for note in result.notes)


@pytest.mark.parametrize("killed", [False, True])
def test_a_search_closes_the_same_account(small, cluster, monkeypatch, killed):
    alone = deepwitness.test(*small, "6/255", max_steps=400)
    monkeypatch.setattr(search_shards, "LONGEST_SLICE", 0.001)
    monkeypatch.setattr(pool, "MOST_TASKS_PER_SECOND", 10**4)
    kill_a_worker(monkeypatch, cluster, 5 if killed else -1)
    result = deepwitness.test(*small, "6/255", max_steps=1000, scheduler=cluster.address)
    assert alone.stop_reason == result.stop_reason == "complete"
    assert (result.criteria, result.failing_seeds) == (alone.criteria, alone.failing_seeds)
    assert deepwitness.replay(result.suite).passed
    assert (cluster.workers[0].poll() is not None) == killed
    # A test near another worker's seed gets its true verdict too.
    assert Verdict.UNJUDGED not in {case.verdict for case in stored(result)[0]}


def test_a_repeated_slice_of_a_search_loses_no_coverage(small, cluster, monkeypatch):
    collect, tasks, repeated = pool.WorkerPool.collect, {}, []
    submit = pool.WorkerPool.submit

    def submit_and_note(self, tag, *task):
        tasks[tag] = task
        submit(self, tag, *task)

    def collect_or_repeat(self, oldest=False):
        tag, report = collect(self, oldest)
        if isinstance(tag, int) and report and tasks[tag][1].seeds is None and not repeated:
            repeated.append(tag)  # As if the reply were lost, and Dask ran the task again.
            submit(self, tag, *tasks[tag])
            return collect(self, oldest)
        return tag, report

    monkeypatch.setattr(search_shards, "LONGEST_SLICE", 0.001)
    monkeypatch.setattr(pool, "MOST_TASKS_PER_SECOND", 10**4)
    alone = deepwitness.test(*small, "6/255", max_steps=400)
    monkeypatch.setattr(pool.WorkerPool, "submit", submit_and_note)
    monkeypatch.setattr(pool.WorkerPool, "collect", collect_or_repeat)
    result = deepwitness.test(*small, "6/255", max_steps=1000, scheduler=cluster.address)
    assert repeated
    assert (result.criteria, result.failing_seeds) == (alone.criteria, alone.failing_seeds)
    assert deepwitness.replay(result.suite).passed


def test_workers_decide_the_seeds_that_a_search_leaves(forty, cluster):
    proved = deepwitness.verify(*forty, "3/255", max_steps=10**5).proved
    result = deepwitness.test(*forty, "3/255", budget=600, scheduler=cluster.address)
    assert (result.stop_reason, len(result.robust_seeds)) == ("complete", proved)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.1, "first": 1},
        {"eps": 0.1, "criterion": "ssc,tknp,lipschitz"},
        {"relations": "all"},
        {"eps": 0.1, "against": networks.build("dense")},
        {"eps": 0.1, "holds": lambda inputs, outputs: outputs[:, 0] < 0.02},
    ],
    ids=lambda options: [*options][-1],
)
def test_other_searches_keep_their_steps_and_replay(small, cluster, options):
    result = deepwitness.test(*small, max_steps=15, scheduler=cluster.address, **options)
    assert (result.steps, result.stop_reason) == (15, "max-steps")
    assert result.failures
    aids = {key: options[key] for key in ("against", "holds") if key in options}
    assert deepwitness.replay(result.suite, **aids).passed


def test_workers_prove_the_same_pairs_unreachable(small, cluster):
    options = {"criterion": "ssc", "first": 2, "generator": "random", "max_steps": 4}
    alone = deepwitness.test(*small, 0.05, **options)
    shared = deepwitness.test(*small, 0.05, scheduler=cluster.address, **options)
    assert shared.criteria["ssc"].unreachable == alone.criteria["ssc"].unreachable > 0


@pytest.mark.parametrize("form", ["pytorch", "onnx"])
def test_each_worker_gets_the_context_of_its_seeds(cluster, form, monkeypatch):
    monkeypatch.setattr(data_shards, "FEWEST_BATCHES", 0)
    model = two_inputs.Linear() if form == "pytorch" else two_inputs.to_onnx("model.onnx")
    data = two_inputs.arrays()
    result = deepwitness.attack(model, data, two_inputs.EPS, scheduler=cluster.address)
    assert result.robust == two_inputs.robust_rows(data).sum()
    assert deepwitness.replay(result.suite, model=model).still_failing == result.failures


def test_cover_on_workers_keeps_each_row_in_its_context(cluster, monkeypatch):
    monkeypatch.setattr(data_shards, "CHUNK_BYTES", 1)
    model, data = two_inputs.Linear(hidden=True), two_inputs.arrays(1100)
    assert deepwitness.cover(model, data, scheduler=cluster.address).correct == 1100


def test_a_search_stops_at_until(forty, cluster):
    result = deepwitness.test(*forty, "2/255", until="certified=30", scheduler=cluster.address)
    assert (result.stop_reason, len(result.robust_seeds) >= 12) == ("until", True)


@pytest.mark.parametrize("killed", [False, True])
def test_verdicts_and_attacks_equal_one_process(forty, cluster, monkeypatch, killed):
    alone = deepwitness.verify(*forty, "3/255", max_steps=10**5)
    kill_a_worker(monkeypatch, cluster, 3 if killed else -1)
    result = deepwitness.verify(*forty, "3/255", max_steps=10**5, scheduler=cluster.address)
    assert result.verdicts == alone.verdicts
    assert result.unknown == 0 < result.proved < 38
    cluster.fill(2)
    kill_a_worker(monkeypatch, cluster, 3 if killed else -1)
    attacked = deepwitness.attack(*forty, "3/255", scheduler=cluster.address)
    assert (attacked.robust, attacked.unattacked, attacked.stop_reason) == (
        alone.proved,
        0,
        "complete",
    )
    assert all(deepwitness.replay(own.suite).passed for own in (result, attacked))


def test_each_input_keeps_its_own_target_and_queries(forty, cluster):
    options = {"target": "random", "attack": "pgd", "queries": 20}
    alone = deepwitness.attack(*forty, 0.5, **options)
    result = deepwitness.attack(*forty, 0.5, scheduler=cluster.address, **options)
    labels = [{case.seed: case.observed for case in stored(own)[0][40:]} for own in (alone, result)]
    both = labels[0].keys() & labels[1].keys()
    assert len(both) > 30
    assert all(labels[0][seed] == labels[1][seed] for seed in both)
    assert max(own.queries for own in result.breaks) <= 20


def test_transformations_and_joint_attacks_run(forty, cluster):
    alone = deepwitness.attack(*forty, attack="rotate-translate")
    result = deepwitness.attack(*forty, attack="rotate-translate", scheduler=cluster.address)
    assert [own.row for own in result.breaks] == [own.row for own in alone.breaks]
    assert deepwitness.replay(result.suite).passed
    joint = deepwitness.attack(*forty, 0.2, attack="universal", scheduler=cluster.address)
    assert len(joint.universal) == 1


def test_brackets_and_audits_agree_with_one_process(small, audited, forty, cluster):
    alone = deepwitness.radius(*small, max_steps=100)
    result = deepwitness.radius(*small, max_steps=100, scheduler=cluster.address)
    for ours, theirs in zip(result.inputs, alone.inputs, strict=True):
        assert max(ours.lower, theirs.lower) < min(ours.upper, theirs.upper)
        assert ours.clever is not None
    audit = deepwitness.audit(*forty, "6/255", max_steps=60, scheduler=cluster.address)
    assert 0 < audit.proved <= audited.robust <= audit.correct
    assert audited.proved <= audit.robust
    assert all(deepwitness.replay(own.suite).passed for own in (result, audit))


def test_models_travel_without_their_files(small, cluster):
    Path("service.py").write_text(f"""
import onnxruntime, threading
lock, session = threading.Lock(), onnxruntime.InferenceSession({str(small[0])!r})

def predict(batch):
    with lock:
        return session.run(None, {{"x": batch}})[0]
""")
    module = networks.build("pooled")
    file = networks.to_onnx(networks.off_graph(module), Path("relative.onnx"))
    for model in ("service.py:predict", module, networks.off_graph(module), file):
        result = deepwitness.attack(
            model, small[1], 0.3, attack="square", scheduler=cluster.address
        )
        assert result.robust == 0


def test_faults_of_the_users_code_are_named(small, cluster):
    lock, here = threading.Lock(), os.getpid()
    with pytest.raises(InputError, match="cannot be sent"):
        deepwitness.attack(
            lambda x: lock and x[:, 0, 0], small[1], 0.1, scheduler=cluster.address, out="a"
        )
    assert not Path("a").exists()
    with pytest.raises(InputError, match=r"(?s)ZeroDivisionError.*suite is kept"):
        deepwitness.test(
            *small,
            0.1,
            holds=lambda x, y: y[:, 0] < 9 / (os.getpid() == here),
            scheduler=cluster.address,
        )


def test_a_lost_scheduler_leaves_a_suite_that_resumes(forty, tmp_path, monkeypatch):
    with ExitStack() as stack, monkeypatch.context() as patch:
        own = Cluster(stack, tmp_path, 1)
        own.workers.insert(0, own.scheduler)
        kill_a_worker(patch, own, 2)
        with pytest.raises(InputError, match="scheduler was lost"):
            deepwitness.attack(*forty, 0.1, attack="pgd", scheduler=own.address, out="run")
    assert deepwitness.attack(*forty, 0.1, attack="pgd", out="run", resume=True).unattacked == 0


def test_an_unreachable_scheduler_is_named_before_anything_is_loaded(cli, monkeypatch):
    monkeypatch.setattr(pool, "CONNECT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        code, _, errors = cli("cover", "no.onnx", "no.npz", "--scheduler", address)
    assert (code, f"no Dask scheduler answers at {address}" in errors) == (2, True)
    assert "only one" in cli("cover", "a", "b", "--scheduler", address, "--workers", "2")[2]
    assert "--workers must be" in cli("cover", "a", "b", "--workers", "0")[2]


def test_local_workers_listen_on_loopback_alone_and_end_with_the_job(forty, monkeypatch):
    send, hosts, workers = pool.WorkerPool.send, set(), []

    def send_and_look(self, contents):
        send(self, contents)
        ours = psutil.Process()
        workers.extend(
            own for own in ours.children() if "deepwitness.cluster.local" in own.cmdline()
        )
        for process in (ours, *workers):
            hosts.update(
                own.laddr.ip for own in process.net_connections() if own.status == "LISTEN"
            )

    monkeypatch.setattr(pool.WorkerPool, "send", send_and_look)
    result = deepwitness.attack(*forty, 0.3, attack="pgd", workers=2)
    assert (result.robust, hosts, len(workers)) == (0, {"127.0.0.1"}, 2)
    assert not any(own.is_running() for own in workers)


def test_one_process_needs_no_dask(small):
    code = f"""
import sys
sys.modules["distributed"] = sys.modules["dask"] = None
import deepwitness
given = {[*map(str, small)]}
deepwitness.audit(*given, 0.1, max_steps=1)
deepwitness.cover(*given, workers=2)
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert errors.endswith("pip install 'deepwitness[cluster]'\n")


def test_smoothing_counts_the_votes_of_one_process(small, cluster):
    options = {"norm": "l2", "mode": "smoothing", "sigma": 1, "draws": 600}
    alone = deepwitness.verify(*small, 0.5, **options)
    on_workers = deepwitness.verify(*small, 0.5, scheduler=cluster.address, **options)
    assert on_workers.smoothing == alone.smoothing
    assert (on_workers.stop_reason, on_workers.smoothing.unfinished) == ("complete", 0)
