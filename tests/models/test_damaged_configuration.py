"""A configuration that cannot be read must not leave the pictures silently unnormalised."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks

PIXELS = np.zeros((2, 8, 8, 3), dtype=np.uint8)


@pytest.fixture
def model():
    return networks.to_onnx(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), "m.onnx", (3, 8, 8))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"pretrained_cfg": {"mean": [0.5],}}', "not valid JSON"),
        ("preprocessor_config.json", "", "not valid JSON"),
        ("config.json", '{"pretrained_cfg": {"input_size": [Infinity, 8, 8]}}', "cannot be used"),
    ],
)
def test_it_is_refused_until_the_options_replace_it(model, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(model, PIXELS)
    assert deepwitness.inspect(model, PIXELS, mean=0.5, std=0.5).inputs == 2


def test_another_programs_file_is_ignored(model):
    Path("config.json").write_text('{"port": 8000, // a comment\n}')
    assert deepwitness.inspect(model, PIXELS).inputs == 2
