"""TF32 is off during a job, whoever turned it on, and PyTorch's switches stay usable."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import backends

import deepwitness
from deepwitness.core.precision import full_precision, plain_torch

OPERATORS = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
SWITCHES = [
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
    "torch.backends.cudnn.benchmark = True",
]
MODEL = """
import torch
{switch}

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        {switch}

    def forward(self, x):
        for own in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):
            assert own.fp32_precision != "tf32"
        assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)
"""


def precisions():
    return [own.fp32_precision for own in (backends, *OPERATORS)]


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_model_s_file_cannot_turn_tf32_on(switch):
    Path("net.py").write_text(MODEL.format(switch=switch))
    before = precisions()
    assert deepwitness.cover("net.py:Net", np.eye(3)).criteria["nc"].total == 4
    assert precisions() == before


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_caller_s_switches_are_off_and_readable_in_a_job_and_back_after_it(switch):
    with full_precision():
        exec(switch, {"torch": torch})
        before, benchmarks = precisions(), backends.cudnn.benchmark
        with plain_torch():
            assert not backends.cudnn.benchmark
            assert set(precisions()) <= {"ieee", "none"}
            assert not backends.cudnn.allow_tf32
            assert not backends.cuda.matmul.allow_tf32
        assert (precisions(), backends.cudnn.benchmark) == (before, benchmarks)
