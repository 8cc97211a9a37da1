"""Passes, attacks, coverage and bounds on PyTorch's `meta` device, whose tensors have no values.

So nothing on these paths can compute on the host. What they do read from the device is answered
with made-up values, and counted.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from deepwitness.bounds import crown_ibp
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.region import Ball
from deepwitness.criteria import CRITERIA
from deepwitness.models.devices import CPU_VALUES, Device
from deepwitness.models.loader import load_model
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.verification.robustness import robustness
from tests import networks, transfers
from tests.attacks import jobs
from tests.transfers import aten

META, SEEDS = torch.device("meta"), 2


class WithoutValues(transfers.Counting):
    """Refuses to mix devices. A copy to the host gives -1, and a condition holds."""

    def __torch_dispatch__(self, operator, types, operands=(), options=None):
        options = options or {}
        transfers.require_one_device(operator, operands, options)
        transfers.note(operator, operands, options)
        if transfers.is_copy_to_host(operator, operands, options):
            return torch.full(operands[0].shape, -1).to(options.get("dtype", operands[0].dtype))
        if operator.overloadpacket is aten._local_scalar_dense and operands[0].is_meta:
            return operands[0].dtype == torch.bool
        if operator.overloadpacket is aten.nonzero and operands[0].is_meta:
            return torch.zeros(0, operands[0].dim(), dtype=torch.int64, device=META)
        return operator(*operands, **options)


def small_resnet():
    """A stem and three residual blocks, with batch normalisation."""

    def convolution(channels):
        return nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4)

    layers = [*convolution(networks.IMAGE[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for _ in range(3):
        block = nn.Sequential(*convolution(4), nn.ReLU(), *convolution(4))
        layers += [networks.Residual(block), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(*layers, *head).requires_grad_(False).eval()


def on_meta(model):
    device = Device()
    vars(device).update(place=META, batch_values=CPU_VALUES)
    return replace(model, device=device)


@pytest.fixture(scope="module", params=["graph", "hooked", "twin"])
def model(request, tmp_path_factory):
    given = small_resnet()
    if request.param != "graph":  # The graph has no cumulative sum.
        given = networks.Function(lambda x, inner: inner(x.cumsum(2)), given).eval()
    if request.param == "twin":
        given = networks.to_onnx(given, tmp_path_factory.mktemp("meta") / "model.onnx")
    model = load_model(given, networks.IMAGE).counting((), "channel")
    assert (model.view == "graph") == (request.param == "graph")
    with pytest.MonkeyPatch.context() as patch:
        # Now and then a few of a twin's values are compared with ONNX Runtime's.
        patch.setattr("deepwitness.models.onnx.file.OnnxFile._spot_difference", lambda *_: 0.0)
        yield on_meta(model)


def waits_of(function):
    """Return the waits of a function's second call. The first moves the model to the device."""
    with WithoutValues():
        function()
        transfers.reset()
        function()
    return transfers.waits.copy()


def test_a_pass_and_its_gradient_never_wait(model):
    inputs = torch.zeros(SEEDS, *networks.IMAGE, device=META, requires_grad=True)

    def differentiate():
        trace = model.run_for_gradients(inputs)
        results = [*trace.pre_activations, trace.scores, model.scores(inputs)]
        (gradient,) = torch.autograd.grad(sum(result.sum() for result in results), inputs)
        assert len(trace.pre_activations) == 7
        assert (gradient.device, gradient.shape) == (META, inputs.shape)

    assert not waits_of(differentiate)


class Packed(nn.Module):
    """Has sequences of two lengths, so that its LSTM runs as PyTorch's fused function."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3)

    def forward(self, x):
        lengths = [3] + [2] * (len(x) - 1)
        return self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0][0]


def test_a_fused_lstm_avoids_cudnn_which_has_no_gradient_in_eval_mode():
    source, uses_cudnn = TorchModule(Packed().eval()).on(META), []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.lstm:
                uses_cudnn.append(torch.backends.cudnn.enabled)
            return func(*args, **kwargs or {})

    batch = Batch(torch.zeros(2, 3, 2, device=META, requires_grad=True))
    with Noting():
        source.differentiable(batch)
        source.tap(batch, lambda *_: None, leak=False)
        with torch.no_grad():
            source.differentiable(batch)
    assert uses_cudnn == [False, False, True]


def test_coverage_waits_twice_for_a_batch_however_many_layers_there_are(model):
    coverage = CRITERIA.choose("nc").build(model).new_coverage()
    inputs = torch.zeros(SEEDS, *networks.IMAGE, device=META)
    waits = waits_of(lambda: coverage.measure(model.run(inputs), np.arange(SEEDS)))
    assert 0 < waits.total() <= 2, waits


def test_a_step_of_an_attack_waits_at_most_four_times(model):
    seeds, waits = Batch(jobs.pictures(SEEDS)), []
    for steps in (1, 2):
        with WithoutValues():
            model.scores(seeds.inputs.to(META))
            transfers.reset()
            target, _ = jobs.run(f"pgd:steps={steps}", model, seeds, "linf")
        assert target.queries.tolist() == [steps + 1] * SEEDS
        waits.append(transfers.waits.copy())
    assert 0 < (waits[1] - waits[0]).total() <= 4, waits[1] - waits[0]


def test_interval_and_linear_bounds_stay_on_the_device():
    model = load_model(small_resnet(), networks.IMAGE).counting()
    ball = Ball(jobs.pictures(1), 0.01, np.array(0.0), np.array(1.0))
    with WithoutValues():
        box = ball.to(META).box(np.arange(1))
        transfers.reset()
        layers = model.intervals((box.lower, box.upper), len(model.layers) - 1)
        problem = robustness(model, box, np.array(0))
        bounds = crown_ibp.upper_bounds(model.graph, problem.box, problem.rows, 2, Budget())
    assert [lower.shape[1] for lower, _ in layers] == [layer.size for layer in model.layers]
    assert {side.device for sides in layers for side in sides} == {META}
    assert (bounds.device, bounds.shape) == (META, (2,))
    assert not transfers.values_copied
