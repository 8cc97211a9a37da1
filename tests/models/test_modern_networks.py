"""The neurons of transformers, recurrent networks and activations that are written out by hand."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import deepwitness
from deepwitness.core.batch import Batch
from deepwitness.criteria.kmnc import Multisection
from deepwitness.models.loader import load_model
from deepwitness.models.views import black_box
from tests import networks
from tests.networks import Function, off_graph

GAIN = math.sqrt(2 / math.pi)
WRITTEN_OUT = {
    "gelu erf": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu new": lambda x: 0.5 * x * (1 + torch.tanh(GAIN * (x + 0.044715 * torch.pow(x, 3.0)))),
    "gelu fast": lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    "gelu quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * x.sigmoid(),
    "silu in place": lambda x: x.mul_(x.sigmoid()),
    "mish": lambda x: x * torch.tanh(functional.softplus(x)),
    "hardswish": lambda x: x * functional.relu6(x + 3) / 6,
    "hardsigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "relu where": lambda x: torch.where(x > 0, x, torch.zeros_like(x)),
    "relu mask": lambda x: x * (x > 0),
    "relu leaky": lambda x: torch.max(x, 0.2 * x),
    "elu": lambda x: torch.where(x > 0, x, torch.exp(x) - 1),
}


def mlp(activation):
    return nn.Sequential(nn.Linear(4, 6), Function(activation), nn.Linear(6, 3)).eval()


def names(model):
    return [(layer.name, layer.shape) for layer in model.layers]


@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_an_activation_that_is_written_out_is_one_layer(name, hide):
    module, inputs = mlp(WRITTEN_OUT[name]), 4 * torch.randn(20, 4)
    model = load_model(off_graph(module) if hide else module, (4,))
    assert names(model) == [(f"{name.split()[0]}1", (6,))]
    assert not any("Warning" in note for note in model.notes)
    with torch.no_grad():
        trace = model.run(inputs)
        assert_close(trace.pre_activations, [module[0](inputs)])
        assert_close(trace.layer(0, activated=True), module[:2](inputs))
        assert_close(
            model.counting((), "channel").run(inputs).pre_activations, [module[:2](inputs)]
        )


@pytest.mark.parametrize("hide", [False, True])
def test_another_formula_counts_by_the_activations_that_it_calls(hide):
    module = mlp(lambda x: x * torch.sigmoid(3 * x))
    assert names(load_model(off_graph(module) if hide else module, (4,))) == [("sigmoid1", (6,))]
    twice = mlp(lambda x: functional.leaky_relu(x).relu())
    assert len(load_model(off_graph(twice) if hide else twice, (4,)).layers) == 2


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish()], ids=repr)
def test_an_onnx_export_has_the_neurons_of_its_module(activation):
    layers = nn.Conv2d(networks.IMAGE[0], 3, 3), activation, nn.Flatten(), nn.LazyLinear(4)
    module, inputs = nn.Sequential(*layers).eval(), torch.rand(3, *networks.IMAGE)
    module(inputs)
    ours, theirs = (
        load_model(m, networks.IMAGE) for m in (networks.to_onnx(module, "m.onnx"), module)
    )
    assert (ours.view, names(ours)) == ("graph", names(theirs))
    for activated in (False, True):
        assert_close(*(model.run(inputs).layer(0, activated) for model in (ours, theirs)))


@pytest.mark.parametrize("hide", [False, True])
def test_a_suite_keeps_the_neurons_that_it_was_made_with(hide, monkeypatch):
    module, inputs = mlp(WRITTEN_OUT["mish"]), torch.randn(12, 4)
    module = off_graph(module) if hide else module
    describe = black_box.LoadedModel.describe
    with monkeypatch.context() as earlier:
        earlier.setattr(black_box.Source, "neuron_rules", 1)
        earlier.setattr(
            black_box.LoadedModel,
            "describe",
            lambda model: {k: v for k, v in describe(model).items() if k != "neuron_rules"},
        )
        old = deepwitness.cover(module, inputs, out="old")
    assert old.criteria["nc"].total == 12
    assert deepwitness.replay("old", model=module).passed
    assert deepwitness.cover(module, inputs, out="old", resume=True).criteria == old.criteria
    new = deepwitness.cover(module, inputs)
    assert new.criteria["nc"].total == 6
    with pytest.raises(deepwitness.InputError, match="--layers or --neurons"):
        deepwitness.combine([old.suite, new.suite], model=module)
    with pytest.raises(deepwitness.InputError, match="found other layers"):
        deepwitness.cover(module, inputs, train=old.suite)


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 7, batch_first=True, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options)
        self.last = nn.Linear(4, 3)
        self.eval()

    def forward(self, x, padding=None):
        return self.last(self.encoder(x, src_key_padding_mask=padding).mean(1))


@pytest.mark.parametrize("name", ["gelu new", "relu where", "gru"])
def test_a_transformer_and_a_recurrent_network_keep_their_neurons_in_onnx(name):
    cell, inputs = nn.GRU(4, 3, batch_first=True, bidirectional=True), torch.randn(4, 5, 4)
    module = Function(lambda x, cell, last: last(cell(x)[0][:, -1]), cell, nn.Linear(6, 2)).eval()
    module = module if name == "gru" else Encoder(activation=WRITTEN_OUT[name])
    ours, theirs = (
        load_model(m, (5, 4)) for m in (networks.to_onnx(module, "m.onnx", (5, 4)), module)
    )
    assert len(names(ours)) == 2
    assert names(ours) == names(theirs)
    assert_close(ours.run(inputs).pre_activations, theirs.run(inputs).pre_activations)


def feed_forward_units(module, *inputs):
    """Return what the first layer of each feed-forward block computes, read by PyTorch's hooks."""
    seen = []
    for layer in module.encoder.layers:
        layer.linear1.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    module(*inputs)
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["module", "trace"])
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_an_encoders_neurons_are_its_feed_forward_units(activation, norm_first, form):
    given = module = Encoder(activation=activation, norm_first=norm_first)
    inputs = torch.randn(6, 5, 4)
    if form == "trace":
        with torch.no_grad():
            given = torch.jit.trace(module, inputs)
        assert "_transformer_encoder_layer_fwd" in str(given.inlined_graph)
    model = load_model(given, (5, 4), samples=inputs)
    assert names(model) == [(f"{activation}1", (5, 7)), (f"{activation}2", (5, 7))]
    assert model.differentiable
    assert_close(model.run(inputs).pre_activations, feed_forward_units(module, inputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padding_is_zeroed_as_on_the_fast_path():
    module, inputs = Encoder(), torch.randn(6, 5, 4)
    padding = torch.arange(5) >= torch.tensor([5, 2, 3, 4, 1, 5])[:, None]
    batch = Batch(inputs, {"padding": padding})
    model = load_model(module, (5, 4), samples=batch)
    assert (model.view, model.source.batch, model.differentiable) == ("tapped", None, True)
    assert not any("Warning" in note for note in model.notes)
    with torch.no_grad():
        fast = module(inputs, padding)
    assert not torch.allclose(fast, module(inputs, padding), atol=1e-3)
    assert_close(model.scores(batch), fast)


def test_a_gated_block_has_the_neurons_of_its_gate():
    def forward(x, both, down):
        gate, up = both(x).chunk(2, -1)
        return down(up * functional.silu(gate)).mean(1)

    module = Function(forward, both := nn.Linear(4, 10), nn.Linear(5, 3)).eval()
    inputs = torch.randn(6, 5, 4)
    model, gate = load_model(module, (5, 4)), both(inputs)[..., :5]
    assert_close(model.run(inputs).pre_activations, [gate])
    by_unit = model.counting((), "channel").run(inputs).pre_activations
    assert_close(by_unit, [functional.silu(gate).mean(1)])


def test_a_branch_on_the_context_has_neurons_but_a_mask_has_none():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.table, self.last = nn.Linear(4, 5), nn.Embedding(9, 7), nn.Linear(12, 3)

        def forward(self, x, ids, mask):
            pooled = (self.left(x).relu() * mask[..., None]).sum(1) / mask.sum(1, True).clamp(
                min=1.0
            )
            return self.last(torch.cat([pooled, self.table(ids).tanh()], 1))

    context = {"ids": torch.arange(6), "mask": torch.rand(6, 3) > 0.3}
    model = load_model(Towers().eval(), (3, 4), samples=Batch(torch.rand(6, 3, 4), context))
    assert names(model) == [("relu1", (3, 5)), ("tanh2", (7,))]
    assert model.source.batch is None
    assert not any("Warning" in note for note in model.notes)


@pytest.mark.parametrize("must_be_sorted", [False, True])
@pytest.mark.parametrize("lengths", [[3, 3, 3, 7, 1], [7, 5, 3, 3, 1]])
def test_packed_sequences_count_each_unit_over_its_own_steps(lengths, must_be_sorted):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.last = nn.RNN(4, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x, lengths):
            return self.last(self.rnn(pack_padded_sequence(x, lengths, True, must_be_sorted))[1][0])

    module, inputs, lengths = Packed().eval(), torch.randn(5, 7, 4), torch.tensor(lengths)
    batch = Batch(inputs, {"lengths": lengths})
    model = load_model(module, (7, 4), samples=batch)
    states = module.rnn(inputs)[0]
    means = torch.stack([row[:length].mean(0) for row, length in zip(states, lengths, strict=True)])
    assert_close(model.run(batch).pre_activations, [means[:, None]])
    assert not any("Warning" in note for note in model.notes)


def test_a_gate_is_not_active_just_for_being_positive():
    lstm = nn.LSTM(2, 3, batch_first=True)
    for parameter in lstm.parameters():
        nn.init.zeros_(parameter)
    lstm.bias_ih_l0.data[:] = torch.tensor([1, -1, -1] * 4)  # Each gate of one unit is on.
    module = Function(lambda x, lstm, last: last(lstm(x)[0][:, -1]), lstm, nn.Linear(3, 2)).eval()
    coverage = deepwitness.cover(module, torch.rand(4, 5, 2), neurons="channel").criteria["nc"]
    assert (coverage.covered, coverage.total) == (5, 15)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.SiLU(), nn.Mish(), nn.Hardswish()], ids=repr)
def test_a_range_of_activations_becomes_the_tightest_range_of_pre_activations(activation):
    criterion = Multisection(load_model(mlp(activation), (4,)))
    ranges = np.array([[0.5, 2], [1, np.inf], [-0.1, 0.3], [-np.inf, -0.1], [-0.15, -0.05]])
    lower, upper = criterion.pre_activation_bounds(0, *ranges.T)
    points = torch.linspace(-9, 9, 18001)
    for (low, high), least, most in zip(ranges, lower, upper, strict=True):
        inside = points[(activation(points) >= low) & (activation(points) <= high)]
        assert least < inside.min() < max(least, -9) + 0.003
        assert most > inside.max() > min(most, 9) - 0.003


def test_generated_tests_raise_the_coverage_of_a_transformer():
    module, inputs = Encoder(activation=WRITTEN_OUT["gelu new"]), torch.rand(2, 5, 4)
    before = deepwitness.cover(module, inputs).criteria["nc"]
    result = deepwitness.test(module, inputs, 0.3, max_steps=15)
    deepwitness.export(result.suite, "tests.npz")
    units = feed_forward_units(module, torch.from_numpy(np.load("tests.npz")["x"]))
    active = sum(int((layer > 0).any(0).sum()) for layer in units)
    assert before.covered < result.criteria["nc"].covered <= active <= before.total == 70
