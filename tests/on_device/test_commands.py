"""Each command gives the CPU's results on a device, and brings only little back to the host."""

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.suite.reader import Suite
from tests import networks, two_inputs

FEATURES, SEEDS = 2000, 6
COMMANDS = {
    "cover": {},
    "test": {"eps": 0.003, "max_steps": 3},
    "attack": {"eps": 0.003, "attack": "pgd:steps=3", "target": "least-likely"},
    "audit": {"eps": 0.003, "max_steps": 3},
    "verify": {"eps": 0.003, "max_steps": 3},
}
STORING = "engine.judge:_store", "engine.stages.measurement:_measure_locally"
CONFIRMING = "models.views.black_box:run"
"""The original model runs on the host, to confirm each case."""


def stored(result):
    with Suite(result.suite) as suite:
        cases = [(case.seed, case.observed, case.verdict) for case in suite.cases.values()]
        covered = [suite.covered(criterion).mask().tolist() for criterion in suite.criteria]
        return (cases, covered, len(suite.proofs)), suite.inputs(suite.cases)


def on_both(command, *arguments, **options):
    run = getattr(deepwitness, command)
    results = (run(*arguments, device=device, **options) for device in ("cpu", "auto"))
    (expected, expected_inputs), (record, inputs) = map(stored, results)
    assert record == expected
    np.testing.assert_allclose(inputs, expected_inputs, atol=1e-6)
    return len(inputs)


@pytest.mark.parametrize("command", COMMANDS)
def test_only_stored_cases_and_a_few_values_per_input_come_back(command, copied):
    layers = torch.nn.Linear(FEATURES, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    model, seeds = torch.nn.Sequential(*layers).eval(), torch.rand(SEEDS, FEATURES)
    cases = on_both(command, model, seeds, **COMMANDS[command])
    assert sum(copied.pop(place, 0) for place in STORING) // FEATURES == cases
    assert copied.pop(CONFIRMING, 0) <= cases * FEATURES
    # One stray copy of the seeds would exceed this.
    assert copied.total() < SEEDS * FEATURES / 2, copied


def test_a_context_goes_to_the_device_with_its_seeds():
    model, data = two_inputs.Linear(hidden=True), two_inputs.arrays(SEEDS)
    on_both("cover", model, data, criterion="nbc", train=two_inputs.arrays(SEEDS, seed=1))
    on_both("test", model, data, two_inputs.EPS, max_steps=2)


def test_a_run_of_the_cpu_resumes_on_the_device():
    job = networks.build("pooled"), torch.rand(2, *networks.IMAGE)
    options = {"relations": "brightness", "max_steps": 1, "out": "run"}
    before = deepwitness.test(*job, **options)
    assert deepwitness.test(*job, **options, resume=True, device="auto").tests >= before.tests > 2
    assert deepwitness.replay("run", model=job[0]).passed


def test_select_ranks_on_the_device(copied):
    model, images = networks.build("pooled"), torch.rand(SEEDS, *networks.IMAGE)
    on_cpu, on_device = (deepwitness.select(model, images, device=d) for d in ("cpu", "auto"))
    assert on_device.rows == on_cpu.rows
    assert copied["engine.selection:margins"] == 2 * SEEDS


def test_smoothing_counts_its_votes_on_the_device(copied):
    layers = torch.nn.Linear(FEATURES, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    job = torch.nn.Sequential(*layers).eval(), torch.rand(2, FEATURES), 0.1
    options = {"norm": "l2", "mode": "smoothing", "sigma": 1, "draws": 200}
    expected, result = (deepwitness.verify(*job, device=d, **options) for d in ("cpu", "auto"))
    assert result.smoothing == expected.smoothing
    # Only the scores of the draws come back.
    assert 2 * 200 * 3 <= copied.total() < 2 * FEATURES, copied
