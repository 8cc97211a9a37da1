import random

import numpy as np
import pytest
import torch

from deepwitness.core.errors import InputError
from deepwitness.models.formats.rlv import read_rlv
from tests.models import damage

TEXT = """\
Input a
Input b
ReLU r 0.5 2.0 b -1.0 a
ReLU s -0.5 1.0 a 0.5 a
MaxPool m r s a
Linear y 0.25 1.0 m -2.0 b
Linear z 1.0 3.0 r
Assert <= 0.0 1.0 a
Assert >= 0.0 -1.0 y 1.0 z
"""


def naive(text, point):
    values, unread, inputs = {}, {}, iter(point)
    for kind, name, *words in map(str.split, text.splitlines()):
        if kind == "Input":
            values[name] = next(inputs)
        elif kind != "Assert":
            reads = words if kind == "MaxPool" else words[2::2]
            if kind == "MaxPool":
                value = max(values[read] for read in reads)
            else:
                terms = zip(words[1::2], reads, strict=True)
                value = float(words[0]) + sum(float(w) * values[read] for w, read in terms)
            values[name] = unread[name] = max(value, 0) if kind == "ReLU" else value
            for read in reads:
                unread.pop(read, None)
    return list(unread.values())


def check_against_naive(path):
    network = read_rlv(path)
    inputs = torch.randn(10, *network.shape, dtype=torch.float64)
    expected = [naive(path.read_text(), point) for point in inputs.tolist()]
    np.testing.assert_allclose(network.module(inputs), expected, atol=1e-11)
    return network, inputs


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net.rlv").write_text(TEXT)
    return tmp_path / "net.rlv"


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_equal_a_node_by_node_evaluation(path, seed):
    rng, lines = random.Random(seed), ["Input n0"]
    for index in range(1, 25):
        kind = rng.choice(["Input", "Linear", "ReLU", "ReLU", "MaxPool"])
        reads = [f"n{rng.randrange(index)}" for _ in range(rng.randint(kind == "MaxPool", 4))]
        terms = [str(rng.gauss()), *(f"{rng.gauss()} {read}" for read in reads)]
        words = {"Input": [], "MaxPool": reads}.get(kind, terms)
        lines.append(" ".join([kind, f"n{index}", *words]))
    path.write_text("\n".join(lines))
    check_against_naive(path)


def test_is_differentiable(path):
    network, inputs = check_against_naive(path)
    assert torch.autograd.gradcheck(network.module, inputs.requires_grad_())


def test_collision_detection_has_two_layers_of_relus(published):
    for file in sorted((published / "collision_detection").glob("*.rlv"))[::25]:
        network, inputs = check_against_naive(file)
        calls = damage.calls_of(network.module, inputs)
        assert network.shape == (6,)
        assert [result.shape[1] for result in calls.results("relu")] == [40, 19]
        assert len(calls.results("max_pool1d")) == 1
        assert not calls.results("cat")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Input b", "Input a", "line 2: there is already a node named 'a'"),
        ("Input b", "Input b 1", "line 2: Input takes only a name"),
        ("Input b", "Input", "line 2: Input lacks a name"),
        ("ReLU s", "Tanh s", "line 4: 'Tanh' is not"),
        ("2.0 b -1.0", "2.0 s -1.0", "line 3: no earlier line defines a node named 's'"),
        ("3.0 r", "3.0", "line 7: Linear needs a constant"),
        ("3.0 r", "inf r", "line 7: 'inf' is not a finite number"),
        ("m r s a", "m", "line 5: MaxPool takes"),
        ("Assert <=", "Assert <", "line 8: Assert takes"),
        ("1.0 z", "1.0 q", "line 9: no earlier line defines a node named 'q'"),
        (TEXT, "Input a", "holds no network"),
    ],
)
def test_errors_give_the_line(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_rlv(path)


def test_a_small_file_cannot_ask_for_a_huge_matrix(path):
    path.write_text("".join(f"Input a{i}\nReLU r{i} 0 1 a{i}\n" for i in range(17_000)))
    with pytest.raises(InputError, match="the limit is"):
        read_rlv(path)


def test_damage_ends_in_our_error_or_a_sound_read(path):
    damage.check_refuses_what_is_no_model(read_rlv, path.parent)
    for network in damage.survivors(read_rlv, path, 400, b"0123456789.-abrs\n #\xff"):
        assert network.module(torch.zeros(1, *network.shape, dtype=torch.float64)).dim() == 2
