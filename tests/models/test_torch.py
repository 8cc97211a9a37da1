import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import deepwitness
from deepwitness import InputError
from deepwitness.models.loader import load_model
from tests import networks
from tests.networks import Function


@pytest.mark.parametrize("name", networks.ALL)
def test_a_module_and_its_onnx_export_have_the_same_neurons(name):
    module, inputs = networks.build(name), torch.rand(4, *networks.IMAGE)
    ours = load_model(module, networks.IMAGE)
    exported = load_model(networks.to_onnx(module, "m.onnx"))
    assert ours.view == exported.view == "graph"
    assert [layer.name for layer in ours.layers] == [layer.name for layer in exported.layers]
    torch.testing.assert_close(
        ours.run(inputs).pre_activations, exported.run(inputs).pre_activations
    )
    torch.testing.assert_close(ours.run(inputs).scores, module(inputs))


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x / 2) * 3 + 2 * x - torch.ones(9) + (-x).add(x, alpha=2),
    "constants": lambda x: x - torch.ones(9).to(x) * torch.tensor(2).type_as(x),
    "in place": lambda x: x.clone().mul_(2).sub_(0.5).relu_().add_(x),
    "axes": lambda x: (
        x.permute(0, 2, 3, 1).transpose(1, 2).reshape(x.size(0), -1, 2) @ torch.ones(2, 3)
    ),
    "padding": lambda x: functional.pad(x, (1, 2, 0, 3), value=0.5).mean((2, 3)),
    "adaptive": lambda x: functional.adaptive_max_pool2d(x, (5, None)),
    "same": lambda x: functional.conv2d(x, torch.ones(1, 2, 3, 3), padding="same", dilation=2),
    "one axis": lambda x: functional.avg_pool1d(
        functional.conv1d(x.flatten(2), torch.ones(3, 2, 4), stride=2), 3, ceil_mode=True
    ),
    "ceil": lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "indexing": lambda x: x[:, 1:, ::2, [0, 3, 3]].flip(2) + x[:, 0, :5, :3].unsqueeze(1),
    "gates": lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1].sigmoid() * x.mean((1, 2, 3), True) + 1,
    "reductions": lambda x: torch.stack([x.sum(2), x.amax(2), x.mean(-2)], dim=-1),
    "other padding": lambda x: functional.pad(
        functional.pad(x, (1, 2, 2, 0), mode="reflect"), (0, 0, 0, 0, 1, 2), value=0.3
    ),
    "upsampling": lambda x: functional.interpolate(x, scale_factor=2),
    "channels last": lambda x: functional.pad(
        torch.cat([x.permute(0, 2, 3, 1)] * 2, 3) * torch.arange(4), (0, 0, 1, 0, 0, 2)
    ).clamp(torch.arange(4) / 5, torch.ones(4)),
    "slopes": lambda x: functional.prelu(x - 0.5, torch.tensor([0.2, -0.4])),
    "clamps": lambda x: (
        functional.relu6(x * 9).clamp(max=4).clamp(min=0) + functional.hardtanh(x, 0.2, 0.7)
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree(name):
    function, inputs = FUNCTIONS[name], torch.rand(3, *networks.IMAGE)
    model = load_model(Function(function), networks.IMAGE)
    assert model.view == "graph"
    torch.testing.assert_close(model.run(inputs).scores, function(inputs).flatten(1))


def test_in_place_shared_and_functional_activations_equal_their_plain_twin():
    a, b, c = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)
    shared = nn.ReLU(inplace=True)
    twins = [
        nn.Sequential(a, nn.ReLU(), b, nn.ReLU(), c),
        nn.Sequential(a, shared, nn.Identity(), b, nn.Dropout(), shared, nn.Flatten(), c),
        Function(lambda x, a, b, c: c(b(functional.relu(a(x))).clamp(min=0)), a, b, c),
    ]
    data = torch.rand(3, 5)
    plain, *others = (deepwitness.cover(twin, data).criteria for twin in twins)
    assert plain["nc"].total == 16
    assert plain["nc"].covered == (a(data) > 0).any(0).sum() + (b(a(data).relu()) > 0).any(0).sum()
    assert others == [plain, plain]


@pytest.mark.parametrize("fits", [True, False])
def test_a_module_in_training_mode_runs_in_eval_mode_and_is_left_unchanged(fits):
    module = nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
    )
    module[0].bias.requires_grad_(False)
    module[2].eval()
    before, data = copy.deepcopy(module), torch.rand(4, 5 if fits else 6)
    if fits:
        result = deepwitness.test(module, data, 0.2, max_steps=5)
        twin = deepwitness.test(copy.deepcopy(module).eval(), data, 0.2, max_steps=5)
        assert (result.criteria, result.failures) == (twin.criteria, twin.failures)
        assert any("training mode" in note for note in result.notes)
    else:
        with pytest.raises(InputError, match="cannot run on inputs of shape 6"):
            deepwitness.test(module, data, 0.2)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict())
    assert [(p.requires_grad, p.grad) for p in module.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())


def test_rows_of_another_width_are_not_broadcast_into_the_model():
    body = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    module = Function(lambda x, body: body(x - torch.zeros(6)), body)
    with pytest.raises(InputError, match="cannot run on inputs of shape 5"):
        deepwitness.inspect(module, torch.rand(20, 5))
    series = Function(lambda x, lstm: lstm(x)[0][:, -1], nn.LSTM(1, 3, batch_first=True))
    assert deepwitness.inspect(series, torch.rand(20, 5)).input_shape == [5, 1]


def test_a_float64_module_works():
    module, data = networks.build("pooled"), np.random.default_rng(0).random((3, *networks.IMAGE))
    expected = deepwitness.cover(module, data).criteria
    assert deepwitness.cover(module.double(), data).criteria == expected


@pytest.mark.parametrize(
    ("function", "part", "channels"),
    [
        (lambda x, conv: conv(x).permute(0, 2, 3, 1), nn.Conv2d(2, 4, 3), 4),
        (lambda x, conv: conv(x.flatten(2)).transpose(1, 2), nn.Conv1d(2, 4, 3), 4),
        (lambda x, dense: dense(x.flatten(1)).view(-1, 4, 5, 6) * 2, nn.Linear(180, 120), 4),
        (lambda x, dense: dense(x), nn.Linear(9, 7), 7),
    ],
)
def test_channels_are_followed_through_changes_of_layout(function, part, channels):
    module = nn.Sequential(Function(function, part), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))
    data = torch.rand(2, *networks.IMAGE)
    module(data)
    assert deepwitness.inspect(module, data, neurons="channel").neurons == channels


def test_an_output_that_is_only_rearranged_adds_no_neurons():
    def both(x, body):
        probability = body(x).sigmoid()
        return torch.cat([1 - probability, probability], dim=1)

    module = Function(both, networks.dense(([[1], [2]], [0, 0]), ([[1, 1]], [0])))
    assert [layer.name for layer in deepwitness.inspect(module, [[0.5]]).layers] == ["relu1"]
