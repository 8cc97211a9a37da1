"""A model that raises: what is said of the cause, and what is tested all the same."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.models.pytorch.torch_file import load_content
from tests import networks
from tests.networks import Function

X = np.array([[0.1], [0.45], [0.6], [0.9]], dtype=np.float32)
Y = [0, 0, 1, 1]


def refusal(model, data):
    with pytest.raises(InputError) as caught:
        deepwitness.inspect(model, data)
    return str(caught.value)


def looks_up(x, body):
    return {}[body(x).shape[1]]


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda x: module(x)])
@pytest.mark.parametrize("data", [np.ones((4, 3)), {"a": [1, 2], "b": [3, 4], "c": [5, 6]}])
def test_a_remedy_is_given_only_for_a_known_cause(wrap, data):
    if isinstance(data, dict):
        data = pytest.importorskip("pandas").DataFrame(data)
    said = refusal(wrap(Function(looks_up, nn.Linear(3, 2))), data)
    assert "KeyError: 2" in said
    assert said.splitlines()[1].startswith(f"It was raised in {__file__}, line")
    remedy = refusal(wrap(nn.Linear(7, 2)), data).splitlines()[1]
    assert "model's shape" in remedy or "3 columns" in remedy


def test_integer_ids_are_named_as_the_cause_and_the_remedy_works():
    ids = np.random.default_rng(0).integers(9, size=(5, 4))
    body = nn.Sequential(nn.Embedding(9, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    said = refusal(body, ids)
    assert "takes integer ids" in said
    assert "model's shape" not in said
    cast = Function(lambda x, body: body(x.long()), body)
    assert deepwitness.cover(cast, ids).criteria["nc"].total == 12


def test_a_factory_is_told_about_arguments_only_if_it_needs_them():
    def broken():
        raise TypeError("no such layer")

    assert "without arguments" in refusal(nn.Linear, X)
    assert refusal(broken, X).endswith("(TypeError: no such layer).")


def squeezing():
    """The classes meet at 0.5. On a batch of one, `squeeze` drops the batch axis too."""
    body = networks.dense(([[1.0]], [0]), ([[-4.0], [4.0]], [2, -2]))
    return Function(lambda x, body: body(x).squeeze().log_softmax(1), body).eval()


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda x: module(x)])
def test_a_module_that_fails_on_a_batch_of_one_is_tested(wrap):
    model = wrap(squeezing())
    result = deepwitness.test(model, (X, Y), 0.15, max_steps=6)
    assert result.failing_seeds == [1, 2]
    assert deepwitness.replay(result.suite, model=model).passed
    assert deepwitness.attack(model, (X[1:2], Y[1:2]), 0.15).robust == 0


def test_a_module_that_needs_its_batch_is_not_run_on_copies_of_one_input():
    module = nn.Sequential(nn.BatchNorm1d(1, track_running_stats=False), nn.Linear(1, 2))
    for data in (X, X[:1]):
        assert "depend on the other inputs of a batch" in refusal(module, data)


def test_an_old_pytorch_does_not_load_an_untrusted_pickle(monkeypatch, tmp_path):
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "weights.pt")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(InputError, match=r"Install PyTorch 2\.10"):
        load_content(path, trust=False)
    assert list(load_content(path, trust=True)) == ["weight"]


def exits(x, body):
    raise SystemExit(0)


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda x: module(x)])
def test_a_model_that_exits_does_not_end_the_command_with_its_own_code(wrap):
    assert "SystemExit: 0" in refusal(wrap(Function(exits, nn.Linear(1, 2))), X)
