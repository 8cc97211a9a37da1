"""No command holds all of its inputs at once, and one that takes a sample of them says so."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.core import lazy_inputs
from deepwitness.data.dataset import Dataset
from deepwitness.models.devices import Device
from deepwitness.reports import wording
from deepwitness.suite.reader import Suite
from tests.networks import to_onnx

COUNT, FEATURES, BATCH = 640, 4, 64
LIMITS = {
    "core.lazy_inputs.IN_MEMORY_VALUES": BATCH * FEATURES,
    "attacks.parts.job.MOST_ROWS": BATCH,
    "criteria.lipschitz.MOST_VALUES": BATCH * FEATURES,
    "data.rows.CHUNK_BYTES": 4 * BATCH * FEATURES,
    "engine.stages.stress.MOST_IN_BATCH": BATCH,
    "preparation.condition_regions.ROWS_AT_ONCE": BATCH,
    "repairing.problem.MOST_CACHED": 0,
    "repairing.problem.PIECE": BATCH,
    "repairing.localisation.MOST_INPUTS": BATCH,
    "commands.parts.repair_data.ANCHOR_VALUES": 0,
    "risks.fairness.CHUNK": BATCH,
    "risks.parts.training.MOST_TRAINING_VALUES": BATCH * FEATURES,
    "risks.parts.training.SCORED_AT_ONCE": BATCH,
    "risks.parts.training.STEPS": 2,
}
"""With these limits, the data counts as large."""


def trainer(inputs, labels):
    return nn.Linear(FEATURES, 4).eval()


def halved(inputs):
    return inputs / 2


SEARCH = {"eps": 0.02, "max_steps": 1}
TRAINING = {"train": "train.npz", "trainer": trainer}
MODES = "lipschitz", "safe-regions", "probability"
ON_DATA = [
    ("cover", {}),
    ("select", {}),
    ("test", SEARCH),
    ("test", SEARCH | {"generator": "nlc-fuzz", "max_steps": 2}),
    ("test", SEARCH | {"generator": "activation-tree", "criterion": "lipschitz"}),
    ("attack", {"eps": 0.02, "attack": "fgsm"}),
    ("audit", SEARCH | {"conditions": "none"}),
    ("stress", {}),
    ("verify", SEARCH),
    ("verify", SEARCH | {"mode": "smoothing", "norm": "l2", "sigma": 1, "draws": 99}),
    *(("verify", {"mode": mode, "max_steps": 1}) for mode in MODES),
    ("radius", SEARCH | {"features": "1"}),
    ("mutate", {"eps": 0.02, "mutants": 2, "max_steps": 3}),
    ("harden", SEARCH | {"method": "fresh:steps=1", "attacked": 1}),
]
RISKS = {
    "fairness:searches=10": {"sensitive": "0"},
    "safety": {"holds": lambda _, outputs: outputs[:, 0] < 9},
    "backdoor": {"trigger": halved},
    "poisoning": TRAINING | {"trigger": halved},
    "membership:references=1": {"train": "train.npz"},
    "membership": TRAINING,
    "reconstruction:steps=1": {},
    "extraction:queries=110": {},
    "property:shadows=8": {"trainer": trainer, "target": 0},
}
ON_A_SUITE = {
    "replay": lambda _: deepwitness.replay("run"),
    "report": lambda _: deepwitness.report("run", "report.html"),
    "export": lambda _: deepwitness.export("run", "tests.npz"),
    "combine": lambda _: deepwitness.combine(["run", "run"], out="both"),
    "select": lambda model: deepwitness.select(model, "run", minimise=True),
    "mutate": lambda model: deepwitness.mutate(model, "run", mutants=2, score_only=True),
    "repair": lambda model: deepwitness.repair(
        model, "run", train="train.npz", max_steps=2, attacked=1
    ),
}


@pytest.fixture
def job(monkeypatch):
    for name, limit in LIMITS.items():
        monkeypatch.setattr(f"deepwitness.{name}", limit)
    monkeypatch.setattr(Device, "fitting", lambda _, size: min(size, BATCH))
    # `radius` estimates each seed on its own, which would take most of the time.
    monkeypatch.setattr("deepwitness.engine.stages.safe_radius._estimate", lambda *_: None)
    module = nn.Sequential(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    data, train = both = torch.rand(2, COUNT, FEATURES)
    both[..., 0].round_()
    module[-1].bias.data -= module(data).mean(0).detach()
    for name, inputs in ("data.npz", data), ("train.npz", train):
        np.savez(name, x=inputs.numpy(), y=module(inputs).argmax(1).numpy())
    return to_onnx(module, Path("model.onnx"), (FEATURES,)), "data.npz"


@pytest.fixture
def held(monkeypatch):
    """The number of decoded inputs that are in memory, after each read from data or a suite."""
    alive, counts = {}, []

    def watch(owner, name):
        decode = getattr(owner, name)

        def watched(*arguments):
            inputs = decode(*arguments)
            memory = inputs.untyped_storage() if torch.is_tensor(inputs) else inputs.base
            alive[id(memory)] = len(inputs)
            weakref.finalize(memory, alive.pop, id(memory))
            counts.append(sum(alive.values()))
            return inputs

        monkeypatch.setattr(owner, name, watched)

    watch(Dataset, "_scaled")
    watch(Suite, "inputs")
    return counts


def test_the_watch_sees_batches_that_are_kept(job, held):
    with Suite(deepwitness.verify(*job, **SEARCH).suite) as suite:
        held.clear()
        kept = [batch for _, batch in suite.batches(BATCH)]
    assert max(held) >= sum(map(len, kept)) >= COUNT


@pytest.mark.parametrize(("command", "options"), ON_DATA)
def test_a_command_holds_only_part_of_the_data(job, held, command, options):
    getattr(deepwitness, command)(*job, **options)
    assert max(held) <= COUNT / 2


@pytest.mark.parametrize("risk", RISKS)
def test_a_risk_holds_only_part_of_the_data(job, held, risk):
    deepwitness.risk(risk, *job, **RISKS[risk])
    assert max(held) <= COUNT / 2


@pytest.mark.parametrize("command", ON_A_SUITE)
def test_a_command_holds_only_part_of_a_suite(job, held, command):
    deepwitness.attack(*job, 0.02, attack="fgsm", out="run")
    ON_A_SUITE[command](job[0])
    assert max(held) <= COUNT / 2


@pytest.mark.parametrize("mode", ["safe-regions", "probability"])
def test_a_question_is_the_same_for_data_that_is_read_in_pieces(job, monkeypatch, mode):
    def question():
        with Suite(deepwitness.verify(*job, mode=mode, max_steps=1).suite) as suite:
            return suite.claim["question"]

    in_pieces = question()
    monkeypatch.setattr(lazy_inputs, "IN_MEMORY_VALUES", COUNT * FEATURES)
    whole = question()
    for ours, theirs in zip(in_pieces.pop("clusters", []), whole.pop("clusters", []), strict=True):
        assert ours.pop("centre") == pytest.approx(theirs.pop("centre"), abs=1e-6)
        assert ours == pytest.approx(theirs)
    assert in_pieces == whole


def test_lipschitz_coverage_of_a_sample_claims_nothing_about_the_other_regions(job):
    result = deepwitness.test(*job, 0.02, criterion="lipschitz:c=0", max_steps=4)
    (tally,) = result.criteria.values()
    assert (tally.total, tally.covered) == (BATCH, BATCH)
    assert (tally.sample.low, tally.sample.high) == (BATCH / COUNT, 1)
    assert wording.coverage(tally).endswith("64 of 640 regions; the others were not measured")
    assert deepwitness.replay(result.suite).passed


@pytest.mark.parametrize(("minimum", "passed"), [(10, True), (11, False)])
def test_a_gate_counts_no_region_as_covered_that_was_not_measured(job, minimum, passed):
    result = deepwitness.test(
        *job, 0.02, criterion="lipschitz:c=0", max_steps=4, fail_under=minimum
    )
    assert (result.passed, bool(result.undecided_gates)) == (passed, not passed)


def test_poisoning_trains_on_a_sample_and_says_so(job):
    given = []

    def recording(inputs, labels):
        given.append((inputs.copy(), labels))
        return trainer(inputs, labels)

    options = {"train": "train.npz", "trainer": recording, "trigger": halved, "target": 3}
    result = deepwitness.risk("poisoning:shares=0.25", *job, **options)
    assert "a sample of 64 of the 640 inputs of --train" in result.finding
    (clean, labels), _, (mixed, mixed_labels), _ = given
    with np.load("train.npz") as train:
        label_of = dict(zip(map(tuple, train["x"]), train["y"], strict=True))
    assert [label_of[tuple(row)] for row in clean] == labels.tolist()
    poisoned = (mixed != clean).any(1)
    assert (len(clean), poisoned.sum()) == (BATCH, BATCH / 4)
    np.testing.assert_allclose(mixed[poisoned], clean[poisoned] / 2)
    assert mixed_labels.tolist() == np.where(poisoned, 3, labels).tolist()
