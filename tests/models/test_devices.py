import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.core.precision import plain_torch
from deepwitness.graph.network import Graph
from deepwitness.graph.speedups import quickened
from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from tests import networks

ACCELERATORS = [
    pytest.param(name, marks=pytest.mark.skipif(not present(), reason=f"needs a {name} device"))
    for name, present in {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available}.items()
] + ["auto"] * hasattr(torch, "simulated")


def values_and_slope(model, inputs):
    trace = model.run_for_gradients(points := inputs.clone().requires_grad_())
    quick = model.scores(points)
    (slope,) = torch.autograd.grad(trace.scores[:, 0].sum() + quick[:, 1].sum(), points)
    return [*trace.pre_activations, trace.scores, quick, slope]


@pytest.mark.parametrize("name", networks.ALL)
def test_a_moved_graph_keeps_nothing_behind(name):
    graph = load_model(networks.build(name), networks.IMAGE).graph.on(torch.device("meta"))
    tensors = [
        own for node in graph.nodes for own in vars(node.op).values() if torch.is_tensor(own)
    ]
    assert {(own.device.type, own.dtype) for own in tensors} <= {
        ("meta", torch.float32),
        ("meta", torch.int64),
    }
    for own in (graph, quickened(graph)):
        inputs = torch.zeros(3, *networks.IMAGE, device="meta", requires_grad=True)
        (slope,) = torch.autograd.grad(own.run(inputs, [own.output])[own.output].sum(), inputs)
        assert slope.is_meta


@pytest.mark.parametrize("tapped", [False, True])
def test_a_pass_is_halved_until_it_fits(monkeypatch, tapped):
    module, inputs, sizes = networks.build("pooled"), torch.rand(21, *networks.IMAGE), []
    model = load_model(networks.off_graph(module) if tapped else module, networks.IMAGE)
    whole, run, room = values_and_slope(model, inputs), Graph.run, 6

    def allocate(batch):
        sizes.append(len(batch))
        if len(batch) > room:
            torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(Graph, "run", lambda own, x, *more: allocate(x) or run(own, x, *more))
    module[0].register_forward_pre_hook(lambda _, operands: allocate(operands[0]))
    for ours, theirs in zip(values_and_slope(model, inputs), whole, strict=True):
        torch.testing.assert_close(ours, theirs)
    assert (sizes[:3], max(sizes[2:])) == ([21, 10, 5], 5)
    room = 0
    with pytest.raises(InputError, match="too little memory for one input"):
        model.run(inputs)


def test_reduced_precision_is_off_during_a_job_and_back_after_it(small):
    seen, module = set(), networks.off_graph(networks.build("pooled"))
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    module.register_forward_pre_hook(lambda *_: seen.update(own.fp32_precision for own in owners))
    torch.set_float32_matmul_precision("medium")
    try:
        before = [own.fp32_precision for own in owners]
        deepwitness.attack(module, small[1], 0.1, attack="fgsm")
        assert [own.fp32_precision for own in owners] == before == ["tf32", "tf32", "bf16"]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen
    assert seen <= {"ieee", "none"}


def test_a_device_that_is_unknown_or_missing_is_refused(small, monkeypatch):
    for backend in (torch.cuda, torch.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    assert deepwitness.cover(*small, device="auto").criteria == deepwitness.cover(*small).criteria
    for name, words in {
        "cuda": "finds no cuda",
        "mps": "finds no mps",
        "gpu": "no device named",
    }.items():
        with pytest.raises(InputError, match=words):
            deepwitness.cover(*small, device=name)


def test_nothing_stays_on_the_host_of_a_simulated_device(pytestconfig):
    files = "models/test_devices.py", "models/test_hugging_face.py", "hardening/test_harden.py"
    chosen = "(Accelerator and auto and not training) or pickled_weights or stays_one"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.simulated_device", "-k", chosen]
        + [f"tests/{file}" for file in files],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    assert " skipped" not in run.stdout


class Scaled(torch.nn.Module):
    """With a tensor that is no buffer, and one that it makes where `place` says."""

    def __init__(self, place):
        super().__init__()
        self.gain, self.last, self.place = torch.rand(5), torch.nn.Linear(5, 3), place

    def forward(self, x):
        steps = torch.arange(5, device=self.place or x.device)
        return self.last(torch.maximum(x * self.gain, steps / 9).relu())


@pytest.mark.parametrize("device", ACCELERATORS)
class TestAccelerator:
    @pytest.mark.parametrize("exported", [False, True])
    def test_plain_tensors_and_an_exports_constants_move_too(self, device, exported):
        module, inputs = Scaled(None).eval(), torch.rand(4, 5)
        given = torch.export.export(module, (inputs,)).module() if exported else module
        model = replace(load_model(given, (5,)), device=Device(device))
        torch.testing.assert_close(model.scores(inputs), module(inputs))
        assert module.gain.is_cpu

    def test_a_module_on_the_device_answers_without_float64_there(self, device):
        module, inputs = Scaled(None).eval(), torch.rand(4, 5)
        source = load_model(module, (5,)).source.on(Device(device).place)
        outputs = torch.from_numpy(source.run(inputs.numpy())).float()
        torch.testing.assert_close(outputs, module(inputs))

    def test_a_module_that_is_bound_to_the_cpu_is_told_so(self, device):
        with pytest.raises(InputError, match=r"(?s)Scaled fails on the .*pass --device cpu"):
            deepwitness.cover(Scaled("cpu").eval(), torch.rand(4, 5), device=device)

    @pytest.mark.parametrize("tapped", [False, True])
    @pytest.mark.parametrize("name", networks.ALL)
    def test_values_and_gradients_are_the_cpus(self, device, name, tapped):
        module, inputs = networks.build(name), torch.rand(9, *networks.IMAGE)
        model = load_model(networks.off_graph(module) if tapped else module, networks.IMAGE)
        with plain_torch():
            both = [
                values_and_slope(own, inputs)
                for own in (model, replace(model, device=Device(device)))
            ]
        torch.testing.assert_close(*both, atol=1e-5, rtol=1e-4)
        assert next(module.parameters()).is_cpu

    def test_results_are_the_cpus_and_replay_there(self, device, forty):
        assert (
            deepwitness.cover(*forty, device=device).criteria == deepwitness.cover(*forty).criteria
        )
        verdicts = [deepwitness.verify(*forty, "3/255", device=own) for own in (device, "cpu")]
        assert verdicts[0].verdicts == verdicts[1].verdicts
        result = deepwitness.audit(*forty, "3/255", max_steps=200, device=device)
        assert result.proved <= verdicts[1].proved == result.robust
        assert deepwitness.replay(result.suite).passed

    @pytest.mark.parametrize("method", ["fresh", "intervals"])
    def test_training_gives_the_cpus_model(self, device, forty, method):
        given = networks.build("pooled"), forty[1], 0.01
        results = [
            deepwitness.harden(*given, method=method, max_steps=3, device=own)
            for own in (device, "cpu")
        ]
        assert np.isclose(results[0].after.correct, results[1].after.correct, atol=1)
