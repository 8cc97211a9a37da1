"""PyTorch modules and ONNX files that do not fit the graph."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import deepwitness
from deepwitness import InputError
from deepwitness.models.loader import load_model
from deepwitness.models.pytorch.watcher import Watcher
from tests import networks
from tests.networks import Function, off_graph


def covered(result):
    deepwitness.export(result.suite, "e.npz", criterion="nc")
    with np.load("e.npz") as arrays:
        return arrays["covered"], torch.from_numpy(arrays["x"])


@pytest.mark.parametrize("neurons", ["position", "channel"])
@pytest.mark.parametrize("kind", ["pytorch", "onnx"])
@pytest.mark.parametrize("name", networks.ALL)
def test_tapping_gives_the_neurons_of_the_graph(name, kind, neurons):
    module, inputs = networks.build(name), torch.rand(5, *networks.IMAGE)
    hidden = Function(lambda x, inner: inner(x.abs()), module).eval()
    hidden = networks.to_onnx(hidden, "m.onnx") if kind == "onnx" else hidden
    graph, tapped = (load_model(m, networks.IMAGE).counting((), neurons) for m in (module, hidden))
    assert (graph.view, tapped.view) == ("graph", "tapped")
    assert [(x.name, x.shape) for x in tapped.layers] == [(x.name, x.shape) for x in graph.layers]
    ours, theirs = tapped.run(inputs), graph.run(inputs)
    torch.testing.assert_close(ours.pre_activations, theirs.pre_activations)
    torch.testing.assert_close(ours.scores, theirs.scores)


ACTIVATIONS = [
    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True), nn.Mish(), nn.ELU(0.7), nn.SELU()),
    *(nn.CELU(0.5), nn.Hardswish(), nn.Hardsigmoid(), nn.Softplus(2), nn.PReLU(6), nn.ReLU6()),
    *(nn.RReLU(), nn.LogSigmoid(), nn.Softshrink(), nn.Hardshrink(), nn.Threshold(0.1, 2.0)),
    *(nn.LeakyReLU(0.3, inplace=True), nn.Softsign(), nn.Tanhshrink()),
]


@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_activation_has_neurons(activation, hide):
    module = nn.Sequential(nn.Linear(4, 6), activation, nn.Linear(6, 3)).eval()
    inputs = torch.randn(5, 4)
    model = load_model(off_graph(module) if hide else module, (4,))
    assert model.view == ("tapped" if hide else "graph")
    torch.testing.assert_close(model.run(inputs).pre_activations, [module[0](inputs)])
    (means,) = model.counting((), "channel").run(inputs).pre_activations
    torch.testing.assert_close(means, module[:2](inputs))


def test_in_place_shared_and_functional_activations_equal_their_plain_twin():
    a, b, c, shared = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3), nn.ReLU(inplace=True)

    def ignoring_results(x, a, b, c):
        (h := a(x)).relu_()
        functional.relu(g := b(h), inplace=True)
        return c(g)

    twins = [
        nn.Sequential(a, nn.ReLU(), b, nn.ReLU(), c),
        nn.Sequential(a, shared, nn.Identity(), b, nn.Dropout(), shared, nn.Flatten(), c),
        Function(ignoring_results, a, b, c),
    ]
    data = torch.rand(3, 5)
    runs = [deepwitness.test(off_graph(twin), data, 0.4, max_steps=8) for twin in twins]
    assert runs[0].criteria["nc"].total == 16
    assert [(r.criteria, r.failures) for r in runs] == [(runs[0].criteria, runs[0].failures)] * 3


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_is_covered_as_hooks_say(batch_first):
    layer = nn.TransformerEncoderLayer(6, 2, 9, activation="gelu", batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    axis = 0 if batch_first else 1
    module = Function(
        lambda x, encoder, head: head(encoder(x.transpose(0, axis)).mean(1 - axis)),
        encoder,
        nn.Linear(6, 3),
    ).eval()
    data = torch.rand(2, 3, 6)
    result = deepwitness.test(module, data, 0.5, max_steps=15)
    mask, tests = covered(result)
    seen = []
    for block in encoder.layers:
        block.linear1.register_forward_hook(lambda _, __, u: seen.append(u.amax(axis).ravel()))
    module(tests)
    assert np.array_equal(mask, torch.cat(seen) > 0)
    assert mask.sum() > deepwitness.cover(module, data).criteria["nc"].covered
    assert result.failures
    assert deepwitness.replay(result.suite, model=module).passed


@pytest.mark.parametrize("order", ["batch first", "steps first"])
def test_a_batch_that_shares_an_axis_is_found(order):
    first, axes = nn.Linear(4, 5), (0, 1) if order == "steps first" else (0, 0)

    def merged(x, first, last):
        rows = x.abs().transpose(*axes)
        hidden = first(rows.reshape(-1, 4)).relu().reshape(*rows.shape[:2], 5)
        return last(hidden.transpose(*axes).flatten(1))

    inputs = torch.rand(4, 3, 4)
    model = load_model(Function(merged, first, nn.Linear(15, 2)), (3, 4))
    torch.testing.assert_close(model.run(inputs).pre_activations, [first(inputs)])


def test_an_lstm_has_four_gates_and_a_state_at_each_step():
    lstm, head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2)
    model = load_model(Function(lambda x, r, d: d(r(x)[0][:, -1]), lstm, head), (5, 3))
    inputs = torch.rand(2, 5, 3)
    (values,) = model.run(inputs).pre_activations
    assert [(x.name, x.shape) for x in model.layers] == [("lstm1", (5, 5, 4))]
    hidden = torch.zeros(2, 4)
    for step in range(5):
        gates = inputs[:, step] @ lstm.weight_ih_l0.T + hidden @ lstm.weight_hh_l0.T
        gates = gates + lstm.bias_ih_l0 + lstm.bias_hh_l0
        _, ((hidden,), (state,)) = lstm(inputs[:, : step + 1])
        torch.testing.assert_close(values[:, step].flatten(1), torch.cat([gates, state], 1))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), [(5, 5, 4)] * 4),
        (lambda: nn.LSTM(3, 4, proj_size=2, bias=False), [(5, 5, 4)]),
        (lambda: nn.GRU(3, 4, 2, dropout=0.5), [(5, 3, 4)] * 2),
        (lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), [(5, 1, 4)] * 2),
        (lambda: nn.LSTMCell(3, 4), [(1, 5, 4)]),
        (lambda: nn.GRUCell(3, 4), [(1, 3, 4)]),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unrolled_layers_compute_what_pytorch_does(make, shapes):
    def run(x, layer):
        result = layer(x[:, 0] if "Cell" in type(layer).__name__ else x.transpose(0, 1))
        parts = [result] if torch.is_tensor(result) else torch.utils._pytree.tree_leaves(result)
        return torch.cat([part.movedim(-2, 0).flatten(1) for part in parts], 1)

    module, inputs = Function(run, make()).eval(), torch.rand(2, 5, 3)
    model = load_model(module, (5, 3))
    assert [layer.shape for layer in model.layers] == shapes
    torch.testing.assert_close(model.run(inputs).scores, module(inputs))


RETURNS = {
    "tuple": lambda features, logits: (logits, features),
    "features first": lambda features, logits: (features, logits),
    "dict": lambda features, logits: {"hidden": features, "logits": logits, "loss": None},
    "nested": lambda features, logits: [{"y": logits}, (logits.sum(), "text")],
}


@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize("form", RETURNS)
def test_the_scores_are_found_among_several_outputs(form, hide):
    body, head, data = nn.Sequential(nn.Linear(4, 7), nn.ReLU()), nn.Linear(7, 3), torch.rand(9, 4)
    module = Function(lambda x, body, head: RETURNS[form](h := body(x), head(h)), body, head)
    labels = head(body(data)).argmax(1)
    result = deepwitness.inspect(off_graph(module) if hide else module, (data, labels))
    assert (result.classes, result.correct, result.neurons) == (3, 9, 7)
    assert any("--output picks another" in note for note in result.notes)


@pytest.mark.parametrize("form", ["frozen", "program", "onnx"])
def test_features_are_not_taken_for_the_scores_in_any_form(form):
    parts = nn.Sequential(nn.Linear(4, 7), nn.ReLU()), nn.Linear(7, 3)
    model = Function(lambda x, body, head: (h := body(x), head(h)), *parts).requires_grad_(False)
    if form == "program":
        model = torch.export.export(model.eval(), (torch.zeros(2, 4),))
    elif form == "onnx":
        model = networks.to_onnx(model.eval(), "m.onnx", (4,))
    assert deepwitness.inspect(model, torch.rand(3, 4)).classes == 3


@pytest.mark.parametrize(
    ("forward", "layers", "warning"),
    [
        (lambda u, b, side: (b(u.relu()), side(side(u).tanh())), ["relu1"], None),
        (lambda u, b, side: (o := b(u.relu()).tanh(), o.argmax(1)), ["relu1"], None),
        (lambda u, b, side: b(torch.maximum(torch.zeros_like(u), u)), ["relu1"], None),
        (lambda u, b, side: b(torch.min(u, torch.tensor(0.2))), ["clip1"], None),
        (
            lambda u, b, side: b(u.relu() / u.norm(dim=1, keepdim=True).clamp(min=1e-6)),
            ["relu1"],
            None,
        ),
        (
            lambda u, b, side: b(torch.where(u > 0, t := u.tanh(), t / 9)),
            ["tanh1"],
            "with a mask",
        ),
        (lambda u, b, side: b(u.tanh() + u[u > 0].sigmoid().sum()), ["tanh1"], "a mask selects"),
    ],
)
def test_only_what_leads_to_the_scores_has_neurons(forward, layers, warning):
    parts = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 6)
    module, inputs = (
        Function(lambda x, a, *rest: forward(a(x.abs()), *rest), *parts),
        torch.rand(2, 4),
    )
    model = load_model(module, (4,))
    assert [layer.name for layer in model.layers] == layers
    torch.testing.assert_close(model.run(inputs).pre_activations, [parts[0](inputs)])
    assert [warning in note for note in model.notes if "Warning" in note] == [True] * bool(warning)


def test_channels_are_not_mistaken_for_rows_of_the_same_number():
    module = Function(
        lambda x, conv, norm, head: head(norm(torch.cat([x, conv(x)], 1)).relu().flatten(1)),
        *(nn.Conv2d(2, 4, 1), nn.GroupNorm(1, 6), nn.Linear(96, 2)),
    )
    assert deepwitness.inspect(module, torch.rand(2, 2, 4, 4), neurons="channel").neurons == 6


def test_the_user_can_name_the_output():
    module = Function(lambda x, a, b: {"a": a(x), "b": b(x)}, nn.Linear(4, 2), nn.Linear(4, 5))
    assert deepwitness.inspect(module, torch.rand(2, 4), output="b").classes == 5
    assert deepwitness.inspect(module, torch.rand(2, 4), output=1).classes == 5
    with pytest.raises(InputError, match="Choose from: a, b"):
        deepwitness.inspect(module, torch.rand(2, 4), output="c")


def test_each_branch_has_its_own_neurons_and_covers_only_when_it_is_taken():
    def branching(x, a, b, head):
        if x.sum() > 0:
            return head(a(x).relu())
        return head(b(x).relu())

    a, b = nn.Linear(2, 3), nn.Linear(2, 3)
    module, data = Function(branching, a, b, nn.Linear(3, 2)), torch.tensor([[1, 2], [-1, -2.0]])
    for rows, expected in (([0], [a(data[0]) > 0, [0] * 3]), ([1], [[0] * 3, b(data[1]) > 0])):
        mask, _ = covered(deepwitness.cover(module, data[rows], range=(-3, 3)))
        assert np.array_equal(mask, np.concatenate(expected))
    result = deepwitness.test(module, data, 3, range=(-3, 3), max_steps=12)
    assert deepwitness.replay(result.suite, model=module).passed


def test_a_branch_that_the_set_up_missed_gets_a_warning():
    def rare(x, a, head):
        return head(a(x).tanh()) if x[0, 0] == 0.125 else head(a(x).relu())

    module = Function(rare, nn.Linear(2, 3), nn.Linear(3, 2))
    data = np.float32([[0.5, 0.5]] * 70 + [[0.125, 0]])
    assert any("not counted" in note for note in deepwitness.cover(module, data).notes)


def test_a_module_that_mixes_its_batch_is_run_input_by_input():
    body = networks.dense(([[1, 0], [0, 1]], [0, 0]), ([[1, 0], [0, 1]], [0, 0]))
    module, data = Function(lambda x, body: body(x - x.mean()), body), [[0.9, 0.8], [0.1, 0.2]]
    result = deepwitness.cover(module, (data, [0, 1]))
    assert (result.correct, result.criteria["nc"].covered) == (2, 2)
    assert any("run alone" in note for note in result.notes)


def test_random_outputs_are_detected_and_said():
    module = Function(
        lambda x, a, b: b(functional.dropout(a(x).relu())), nn.Linear(4, 50), nn.Linear(50, 3)
    )
    assert not deepwitness.inspect(module, torch.rand(4, 4)).deterministic
    notes = deepwitness.test(module, torch.rand(4, 4), 0.1, max_steps=2).notes
    assert any(note.startswith("Warning: the model's outputs are random") for note in notes)


def test_an_activation_of_a_parameter_has_no_neurons():
    gate = nn.Linear(1, 6)
    module = Function(
        lambda x, gate, a, b: b(a(x.abs()).relu() * gate.bias.sigmoid()),
        *(gate, nn.Linear(4, 6), nn.Linear(6, 2)),
    )
    assert [x.name for x in deepwitness.inspect(module, torch.rand(2, 4)).layers] == ["relu1"]


def test_an_in_place_change_through_a_view_is_honoured():
    def changes_a_view(x):
        y = x - 0.5
        y.view(len(x), -1).relu_()
        return y

    inputs = torch.rand(3, 4)
    scores = load_model(Function(changes_a_view), (4,)).run(inputs).scores
    torch.testing.assert_close(scores, changes_a_view(inputs))


def test_without_gradients_the_search_goes_on_blind():
    body = networks.dense(([[1.0], [-1.0]], [0, 1]), ([[1, 0], [0, 1]], [0, 0]))
    module = Function(lambda x, body: body((x * 10).round() / 10), body)
    result = deepwitness.test(module, [[0.3]], 0.3, max_steps=6)
    assert result.failures
    assert any("rules out gradient search" in note for note in result.notes)


@pytest.mark.parametrize("fails", [False, True])
def test_a_tapped_module_is_left_as_it_was_also_after_an_error(fails):
    body = nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3)
    )
    calls = iter(range(10**6))

    def forward(x, body):
        return body(x.abs()) if not fails or next(calls) < 12 else 1 / 0

    module, before = Function(forward, body), copy.deepcopy(body)
    if fails:
        with pytest.raises(InputError, match="division by zero"):
            deepwitness.test(module, torch.rand(4, 5), 0.2, max_steps=9, task="classification")
    else:
        deepwitness.test(module, torch.rand(4, 5), 0.2, max_steps=9)
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(body.state_dict(), before.state_dict())
    assert all(p.requires_grad and p.grad is None for p in module.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())


def test_all_lacking_onnx_operators_are_named_with_what_they_rule_out():
    nodes = [
        ("Cos", "x", "a", {}),
        ("Relu", "a", "b", {}),
        ("Div", "b x", "c", {}),
        ("Sin", "c", "y", {}),
        ("Tan", "x", "unused", {}),
    ]
    path = networks.write_onnx("m.onnx", nodes, [1, 4])
    result = deepwitness.inspect(path)
    assert "lacks: Cos, Sin." in result.notes[0]
    assert result.notes[1] == "That rules out the LP step and proofs."
    assert result.offers == ["labels", "scores", "gradients", "activations"]
    with pytest.raises(InputError, match="concolic-lp needs a model that fits the graph"):
        deepwitness.test(path, np.full((1, 4), 0.5), 0.1, generator="concolic-lp")


def test_the_root_of_a_dead_channel_does_not_spoil_the_gradient():
    class Rooted(nn.Module):
        def forward(self, x):
            return torch.stack([x, -x], 1).relu().square().sum(2).sqrt()

    inputs = torch.tensor([[0.3, 0.4]], requires_grad=True)
    model = load_model(Rooted(), (2,), samples=inputs.detach())
    (gradient,) = torch.autograd.grad(model.run_for_gradients(inputs).scores.sum(), inputs)
    assert gradient[0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("activation", [torch.relu, torch.sigmoid])
def test_a_module_that_overwrites_an_activation_has_the_gradient_of_one_that_does_not(activation):
    first, last, inputs = nn.Linear(4, 9), nn.Linear(9, 3), torch.rand(5, 4, requires_grad=True)
    module = Function(
        lambda x, inner: inner[1](activation(inner[0](x.abs())).mul_(2)),
        nn.ModuleList([first, last]),
    )
    model = load_model(module.eval(), (4,))
    assert (model.view, model.differentiable) == ("tapped", True)
    with torch.enable_grad():
        ours, plain = model.scores(inputs), last(2 * activation(first(inputs)))
        gradients = [torch.autograd.grad(scores[:, 0].sum(), inputs) for scores in (ours, plain)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["pytorch", "onnx"])
def test_the_gradient_of_the_scores_is_taken_without_watching_the_calls(kind, monkeypatch):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(96, 4)
    module, shape = off_graph(nn.Sequential(*layers).eval()), (3, 6, 8)
    model = load_model(
        networks.to_onnx(module, "m.onnx", shape) if kind == "onnx" else module, shape
    )
    assert model.view == "tapped"
    monkeypatch.setattr(Watcher, "_handle", None)
    inputs = torch.rand(5, *shape, requires_grad=True)
    scores = model.scores(inputs), module(inputs)
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*(torch.autograd.grad(s.square().sum(), inputs)[0] for s in scores))
