"""A decoder as the source of tests."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.independent import exported

SEED = torch.full((1, 6), 0.5)


def sum_above(threshold):
    return networks.dense(([[1] * 6], [0]), ([[0], [1]], [threshold, 0]))


def test_tests_move_only_as_the_decoder_can_and_no_further_than_the_radius():
    decoder = nn.Linear(2, 6).requires_grad_(False)
    decoder.weight.copy_(torch.tensor([[0.1, 0]] * 3 + [[0, -0.05]] * 3))
    # A radius of 1 lets the sum rise by 0.45.
    assert (
        deepwitness.test(sum_above(3.46), SEED, latent=1, decoder=decoder, max_steps=6).failures
        == 0
    )
    result = deepwitness.test(sum_above(3.44), SEED, latent=1, decoder=decoder)
    arrays = exported(result)
    (change,) = arrays["x"][arrays["failed"]] - 0.5
    np.testing.assert_allclose(change, [0.1] * 3 + [0.05] * 3, rtol=0.03)
    assert deepwitness.replay(result.suite, model=sum_above(3.44), decoder=decoder).problems == []
    assert decoder.training


GAN = """
import torch
from torch import nn

def generator():
    torch.manual_seed(0)
    return nn.Sequential(nn.ConvTranspose2d(4, 2, (10, 9)), nn.Sigmoid())
"""


def test_a_generator_of_the_users_from_a_file(small, cli):
    Path("gan.py").write_text(GAN)
    options = ["--latent", "3", "--decoder", "gan.py:generator", "--max-steps", "4", "--out", "run"]
    assert cli("test", *small, *options)[0] == 0
    assert deepwitness.replay("run", trust=True).tests > 6
    assert [cli("replay", "run", *more)[0] for more in ([], ["--trust"])] == [2, 0]


def test_suites_of_two_decoders_combine_and_replay(small):
    suites = []
    for seed in range(2):
        Path(f"gan{seed}.py").write_text(GAN.replace("seed(0)", f"seed({seed})"))
        options = {"latent": 3, "decoder": f"gan{seed}.py:generator", "max_steps": 2}
        suites.append(deepwitness.test(*small, **options).suite)
    assert deepwitness.replay(deepwitness.combine(suites).suite, trust=True).problems == []


def test_the_autoencoder_keeps_tests_near_the_line_that_the_training_data_lies_on():
    train = (0.2 + 0.6 * torch.rand(400, 1)).repeat(1, 6)
    result = deepwitness.test(sum_above(3.6), SEED, latent=2, train=train, max_steps=4)
    assert result.failures
    assert exported(result)["x"].std(1).max() < 0.03
    again = deepwitness.test(sum_above(3.6), SEED, latent=2, train=result.suite, max_steps=4)
    np.testing.assert_equal(exported(again), exported(result))
    assert deepwitness.replay(result.suite, model=sum_above(3.6)).problems == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"latent": 1}, "--train"),
        ({"decoder": nn.Linear(2, 6)}, "--decoder needs --latent"),
        ({"latent": 1, "decoder": nn.Linear(2, 5)}, "makes inputs of shape"),
        ({"latent": 1, "decoder": nn.Tanh()}, "latent_size"),
        ({"latent": 1, "decoder": lambda: np.tanh}, "not a PyTorch module"),
        ({"latent": -1, "decoder": nn.Linear(2, 6)}, "--latent"),
    ],
)
def test_what_cannot_work_is_refused_before_a_file_is_written(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        deepwitness.test(sum_above(4), SEED, **options)
    assert not list(tmp_path.iterdir())
