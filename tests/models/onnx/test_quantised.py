"""Models that ONNX Runtime's own tools have quantised."""

import warnings
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from torch import nn

import deepwitness
from deepwitness.core.model import Access
from deepwitness.models.loader import load_model
from deepwitness.models.onnx.session import Session
from deepwitness.models.onnx.twin import registry
from deepwitness.models.onnx.twin.operators import convolutions, quantisation
from tests import networks
from tests.independent import exported

SHAPE, EPS = (2, 8, 8), 0.01
INPUTS = torch.rand(48, *SHAPE, generator=torch.Generator().manual_seed(0))
FORMS = {
    "QDQ": {"quant_format": QuantFormat.QDQ, "per_channel": True},
    "QOperator": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    "signed QOperator": {"quant_format": QuantFormat.QOperator, "reduce_range": False},
    "dynamic": None,
}


def cnn():
    torch.manual_seed(0)
    first = nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    body = nn.Sequential(*first, *second).eval().requires_grad_(False)
    body[-1].weight *= 30
    body[-1].bias -= body(INPUTS).mean(0)  # So that every class is predicted.
    return body


def quantised(module, form):
    original, path = networks.to_onnx(module, "float.onnx", SHAPE), f"{form}.onnx"
    batches = iter([{"x": INPUTS.numpy()}])
    with warnings.catch_warnings(action="ignore"):
        if FORMS[form] is None:
            quantize_dynamic(original, path, weight_type=QuantType.QUInt8)
        else:
            reader = SimpleNamespace(get_next=lambda: next(batches, None))
            # Without 7-bit weights, the sums overflow on some processors.
            quantize_static(original, path, reader, **{"reduce_range": True} | FORMS[form])
    return path


def in_runtime(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": row[None]})[0] for row in np.asarray(inputs)])


@pytest.mark.parametrize("form", FORMS)
def test_the_scores_are_the_runtimes_and_the_neurons_and_gradient_the_originals(form):
    module = cnn()
    path = quantised(module, form)
    model, inputs = load_model(path, SHAPE, samples=INPUTS), INPUTS[:8].clone().requires_grad_()
    assert [(layer.name, layer.size) for layer in model.layers] == [("relu1", 384), ("relu2", 128)]
    np.testing.assert_array_equal(model.scores(inputs).detach(), in_runtime(path, INPUTS[:8]))
    ours, theirs = (
        torch.autograd.grad(run(inputs)[:, 0].sum(), inputs)[0] for run in (model.scores, module)
    )
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.9


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(2, 30, 3, 2, 1), nn.Linear(32 * 8 * 8, 4)
        self.first.weight.data *= 10

    def forward(self, x):
        larger = nn.functional.interpolate(self.first(x), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([larger, x], 1).flatten(1))


@pytest.mark.parametrize("form", ["QOperator", "signed QOperator"])
def test_a_model_that_interpolates_integers_has_gradients(form):
    model = load_model(quantised(Upsampling().eval(), form), SHAPE, samples=INPUTS)
    assert Access.GRADIENTS in model.access


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_softmax_is_undone(form):
    module = cnn()
    model = load_model(quantised(nn.Sequential(module, nn.Softmax(1)), form), SHAPE, samples=INPUTS)
    logits = module(INPUTS)
    assert (model.link, model.source.output_step) == ("softmax", pytest.approx(1 / 256, rel=0.01))
    assert model.source.score_step == pytest.approx(float(logits.max() - logits.min()) / 255)
    torch.testing.assert_close(model.scores(INPUTS), logits, atol=0.1 * logits.max(), rtol=0)


def test_the_default_attack_breaks_every_seed_that_transferred_examples_break():
    module = cnn()
    path = quantised(module, "QDQ")
    labels = torch.from_numpy(in_runtime(path, INPUTS).argmax(1))
    points = INPUTS
    for _ in range(40):
        points = points.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(
            nn.functional.cross_entropy(module(points), labels), points
        )
        points = (points + EPS / 4 * gradient.sign()).clamp(INPUTS - EPS, INPUTS + EPS).clamp(0, 1)
    transferred = in_runtime(path, points.detach()).argmax(1) != labels.numpy()

    arrays = exported(deepwitness.attack(path, (INPUTS, labels), EPS, max_steps=60, out="suite"))
    failed = arrays["failed"]
    assert (in_runtime(path, arrays["x"][failed]).argmax(1) != arrays["y"][failed]).all()
    broken = {row.tobytes() for row in arrays["seed_x"][failed]}
    assert broken >= {row.tobytes() for row in INPUTS.numpy()[transferred]}
    assert 5 < transferred.sum() < len(INPUTS)


def test_a_runtime_whose_sums_overflow_still_judges_and_the_gradients_stay(monkeypatch):
    """Halved results stand in for the overflow, which only some processors have."""
    named = Session.named

    def overflowing(session, outputs, feed):
        results = named(session, outputs, feed)
        return results if session.exact else {name: x // 2 for name, x in results.items()}

    monkeypatch.setattr(Session, "named", overflowing)
    path = quantised(cnn(), "QOperator")
    model = load_model(path, SHAPE, samples=INPUTS)
    assert Access.GRADIENTS in model.access
    np.testing.assert_array_equal(model.scores(INPUTS), in_runtime(path, INPUTS) // 2)


def rounding_down(x, scale, zero_point=None, *, rounds, **attributes):
    return quantisation.quantise(x - scale / 2, scale, zero_point, rounds=rounds, **attributes)


def mirrored(x, weight, bias=None, **geometry):
    return convolutions.convolution(x, weight.flip(-1), bias, **geometry)


def too_large(*operands):
    return 1.1 * torch.matmul(*operands)


@pytest.mark.parametrize(
    ("form", "operator", "mistake"),
    [
        ("QDQ", "QuantizeLinear", rounding_down),
        ("QOperator", "Conv", mirrored),
        ("dynamic", "MatMul", too_large),
    ],
)
def test_a_wrong_twin_is_caught_despite_the_rounding(monkeypatch, form, operator, mistake):
    monkeypatch.setitem(registry.OPERATORS, operator, registry.Rule(mistake))
    model = load_model(quantised(cnn(), form), SHAPE, samples=INPUTS)
    assert Access.GRADIENTS not in model.access
    assert "differs from ONNX Runtime" in model.notes[0]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activation", "name"), [(nn.SiLU, "silu"), (nn.GELU, "gelu")])
def test_an_activation_with_rounding_between_its_parts_keeps_its_neurons(form, activation, name):
    module = cnn()
    module[1], module[4] = activation(), activation()
    path = quantised(module, form)
    model, inputs = load_model(path, SHAPE, samples=INPUTS), INPUTS[:8].clone().requires_grad_()
    assert [layer.name for layer in model.layers] == [f"{name}1", f"{name}2"]
    np.testing.assert_array_equal(model.scores(inputs).detach(), in_runtime(path, INPUTS[:8]))
    first = model.run(INPUTS).pre_activations[0]
    torch.testing.assert_close(first.flatten(1), module[0](INPUTS).flatten(1), atol=0.03, rtol=0)
    ours, theirs = (
        torch.autograd.grad(run(inputs)[:, 0].sum(), inputs)[0] for run in (model.scores, module)
    )
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.9
