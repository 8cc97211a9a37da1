import shutil
from dataclasses import replace

import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.core.batch import Batch
from deepwitness.core.precision import plain_torch
from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from tests import networks
from tests.models.test_modern_networks import WRITTEN_OUT, Encoder


@pytest.fixture
def device():
    return "auto"


def values_and_slope(model, inputs):
    trace = model.run_for_gradients(points := inputs.clone().requires_grad_())
    quick = model.scores(points)
    (slope,) = torch.autograd.grad(trace.scores[:, 0].sum() + quick[:, 1].sum(), points)
    return [*trace.pre_activations, trace.scores, quick, slope]


class Scaled(torch.nn.Module):
    """With a tensor that is no buffer, and one that it makes where `place` says."""

    def __init__(self, place):
        super().__init__()
        self.gain, self.last, self.place = torch.rand(5), torch.nn.Linear(5, 3), place

    def forward(self, x):
        steps = torch.arange(5, device=self.place or x.device)
        return self.last(torch.maximum(x * self.gain, steps / 9).relu())


class TestAccelerator:
    """`tests/models/test_devices.py` also runs these on a real device, where there is one."""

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


def pooled(tapped):
    module, inputs = networks.build("pooled"), torch.rand(3, *networks.IMAGE)
    return networks.off_graph(module) if tapped else module, Batch(inputs)


def padded_encoder():
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    module = Encoder(activation=WRITTEN_OUT["gelu new"], norm_first=True)
    return module, Batch(torch.rand(3, 5, 4), {"padding": padding})


def recurrent():
    cell, last = torch.nn.GRU(2, 3, batch_first=True), torch.nn.Linear(3, 2)
    module = networks.Function(lambda x, cell, last: last(cell(x)[0][:, -1]), cell, last)
    return module.eval(), Batch(torch.rand(3, 4, 2))


MODELS = {
    "graph": lambda: pooled(tapped=False),
    "tapped": lambda: pooled(tapped=True),
    "encoder": padded_encoder,
    "recurrent": recurrent,
}


@pytest.mark.parametrize("neurons", ["position", "channel"])
@pytest.mark.parametrize("name", MODELS)
def test_only_the_original_model_copies_to_the_host(name, neurons, copied):
    module, batch = MODELS[name]()
    host = load_model(module, batch.inputs.shape[1:], samples=batch).counting((), neurons)
    model = replace(host, device=Device("auto"))

    def everything(model, batch):
        points = batch.inputs.clone().requires_grad_()
        trace = model.run_for_gradients(batch.with_inputs(points))
        activations = trace.layer(0, activated=True)
        (slope,) = torch.autograd.grad(trace.scores[:, 0].sum() + activations.sum(), points)
        partial = model.run(batch, upto=0).pre_activations
        nudged = model.nudged(batch, 1).pre_activations
        return [*trace.pre_activations, activations, slope, model.scores(batch), *partial, *nudged]

    away = batch.to(model.device.home)
    results = everything(model, away)
    assert not copied
    assert {result.device for result in results} == {model.device.home}
    on_host = [result.cpu() for result in results]
    torch.testing.assert_close(on_host, everything(host, batch), atol=1e-4, rtol=1e-4)
    assert model.original_answers(away).tolist() == host.original_answers(batch).tolist()
    assert sum(copied.values()) == sum(own.numel() for own in (away.inputs, *away.context.values()))


def test_a_hugging_face_model_loads_and_trains_on_the_host_beside_an_accelerator():
    from tests.hardening import test_harden
    from tests.models import test_hugging_face

    test_hugging_face.test_pickled_weights_need_trust()
    for folder in ("model", "photos"):
        shutil.rmtree(folder)
    test_harden.test_a_hugging_face_model_stays_one()
