from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.attacks.parts.job import trial_size
from deepwitness.graph.network import Graph
from deepwitness.graph.speedups import quickened
from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from deepwitness.models.views.black_box import batch_size_for
from tests import networks
from tests.on_device.test_models import TestAccelerator, values_and_slope  # noqa: F401


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a {request.param} device")
    return request.param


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
    assert model.device.largest_batch == 5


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


@pytest.mark.parametrize("name", ["cuda", "auto"])
def test_cuda_means_the_card_that_the_caller_has_chosen(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert Device(name).place == torch.device("cuda:1")


@pytest.mark.parametrize(("gibibytes", "least", "most"), [(8, 8, 32), (80, 64, 512)])
def test_imagenet_batches_grow_with_the_memory_of_a_gpu(gibibytes, least, most, monkeypatch):
    memory, picture, resnet_values = gibibytes * 2**30, 3 * 224 * 224, 2**25
    card = SimpleNamespace(total_memory=memory)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    # PyTorch has kept nearly all of the memory from an earlier job.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**20, memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: memory - 2**20)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    device = Device("cuda")
    batch, trial = batch_size_for(resnet_values, device), trial_size(8 * picture, device.place)
    assert least <= batch <= trial <= most


def test_results_are_the_cpus_and_replay_there(device, forty):
    assert deepwitness.cover(*forty, device=device).criteria == deepwitness.cover(*forty).criteria
    verdicts = [deepwitness.verify(*forty, "3/255", device=own) for own in (device, "cpu")]
    assert verdicts[0].verdicts == verdicts[1].verdicts
    result = deepwitness.audit(*forty, "3/255", max_steps=200, device=device)
    assert result.proved <= verdicts[1].proved == result.robust
    assert deepwitness.replay(result.suite).passed


@pytest.mark.parametrize("method", ["fresh", "intervals"])
def test_training_gives_the_cpus_model(device, forty, method):
    given = networks.build("pooled"), forty[1], 0.01
    results = [
        deepwitness.harden(*given, method=method, max_steps=3, device=own)
        for own in (device, "cpu")
    ]
    assert np.isclose(results[0].after.correct, results[1].after.correct, atol=1)
