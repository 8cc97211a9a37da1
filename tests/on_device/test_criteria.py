"""Every criterion gives the CPU's coverage on a device, and leaves the neuron values there."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.core.bits import Bits
from deepwitness.core.results.measures import MEASURES
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.kmnc import Multisection
from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from tests import transfers
from tests.criteria import test_lstm
from tests.criteria.test_contract import SPECIFICATIONS, case, cover, measured

PLACE = Device("auto").place
ON_THE_HOST = ("ssc", "svc", "vsc", "vvc", "ncc", "lsc", "dsc", "lipschitz")
"""These search through earlier tests or training traces, in compiled loops for the CPU."""
FOR_LSTMS = [name for name in CRITERIA.names() if name.startswith("lstm-")]


def test_every_criterion_is_tested_on_the_device():
    assert {*SPECIFICATIONS, *FOR_LSTMS, *MEASURES} >= set(CRITERIA.names())


def test_the_coverage_of_an_lstm_is_the_cpus():
    job, (train, tests) = {"criterion": ",".join(FOR_LSTMS)}, test_lstm.data()
    on_cpu, on_device = (
        deepwitness.cover(test_lstm.Classifier(), tests, train=train, device=device, **job).criteria
        for device in ("cpu", "auto")
    )
    assert all(coverage.covered for coverage in on_cpu.values())
    assert on_device == on_cpu


@pytest.mark.parametrize("name", MEASURES)
def test_a_measure_is_the_cpus(name):
    module, train, tests = case("wide")
    on_cpu, on_device = (
        deepwitness.cover(module, tests, train=train, criterion=name, device=device).measures[name]
        for device in ("cpu", "auto")
    )
    assert on_device.value == pytest.approx(on_cpu.value, rel=1e-4)


@pytest.mark.parametrize("text", SPECIFICATIONS)
def test_the_coverage_is_the_cpus(text):
    on_cpu, on_device = (cover(text, *case("wide"), device=name) for name in ("cpu", "auto"))
    np.testing.assert_array_equal(measured(on_device), measured(on_cpu))


@pytest.mark.parametrize(
    "text", [text for text in SPECIFICATIONS if not text.startswith(ON_THE_HOST)]
)
def test_inputs_that_add_nothing_bring_no_neuron_values_back(text, copied):
    hidden = nn.Linear(3, 400), nn.ReLU(), nn.Linear(400, 4), nn.ReLU()
    module = nn.Sequential(*hidden, nn.Linear(4, 2))
    inputs, totals = torch.rand(512, 3), []
    for repeats in (1, 2):
        copied.clear()
        data = inputs.repeat(repeats, 1)
        deepwitness.cover(module.eval(), data, train=inputs[:8], criterion=text, device="auto")
        totals.append(copied.total())
    assert totals[0] > 0
    assert totals[1] - totals[0] < len(inputs) * 400 / 6, copied


@pytest.mark.parametrize("text", ["kmnc:k=3", "tknc:k=2", "tknc:k=20", "tknp", "patterns"])
def test_ties_and_repeats_go_as_on_the_cpu_and_no_layer_has_a_wait_of_its_own(text):
    layers = [layer for _ in range(6) for layer in (nn.Linear(22, 22), nn.ReLU())]
    for dense in layers[::2]:  # Whole numbers give many ties, and are exact on any device.
        dense.weight.data, dense.bias.data = torch.randint(-1, 2, (22, 22)).float(), torch.zeros(22)
    model = load_model(nn.Sequential(*layers, nn.Linear(22, 2)).eval(), (22,))
    criterion, inputs = CRITERIA.choose(text).build(model), torch.randint(2, (3, 30, 22)).float()
    if isinstance(criterion, Multisection):
        trace = model.run(inputs[0])
        ranges = [[trace.extreme(i, True, side) for side in (False, True)] for i in range(6)]
        criterion.fit(dict(zip(criterion.needs, np.array(ranges), strict=True)))
    inputs[:, 20:] = inputs[:, :10]
    on_cpu, on_device = criterion.new_coverage(), criterion.new_coverage()
    for batch in inputs:
        ours = replace(model, device=Device("auto")).run(batch.to(PLACE))
        theirs = model.run(batch)
        assert pairs(on_device.hits(ours)) == pairs(on_cpu.hits(theirs))
        transfers.reset()
        kept = on_device.measure(ours, np.arange(30))
        assert transfers.waits.total() <= 2, transfers.waits
        np.testing.assert_array_equal(kept, on_cpu.measure(theirs, np.arange(30)))
        np.testing.assert_array_equal(on_device.covered.mask(), on_cpu.covered.mask())


def pairs(hits):
    return sorted(zip(hits.rows.tolist(), hits.requirements.tolist(), strict=True))


def test_the_copy_of_a_bit_set_on_the_device_follows_the_set():
    bits, ids = Bits.of(np.array([1, 9]), 20), torch.arange(20, device=PLACE)
    for added in ([], [2, 19], [40]):
        bits.add(np.array(added, dtype=np.int64))
        assert bits.contains(ids).tolist() == bits.mask(0, 20).tolist()


def test_extremes_ignore_a_branch_that_was_not_taken():
    values = torch.tensor([[1.0, torch.nan, torch.nan], [-2.0, 3.0, torch.nan]])
    trace = Trace([values.to(PLACE)])
    np.testing.assert_array_equal(trace.extreme(0, False, highest=True), [1, 3, np.nan])
    np.testing.assert_array_equal(trace.extreme(0, False, highest=False), [-2, 3, np.nan])
