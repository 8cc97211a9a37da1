import re

import numpy as np
import pytest
import torch

from deepwitness.core.errors import InputError
from deepwitness.models.formats.nnet import read_nnet
from tests.models import damage

TEXT = """\
// Two inputs, three hidden units, two outputs.
2,2,2,3,
2,3,2,
0,
-1.0,0.0,
1.0,5.0,
0.25,2.0,7.0,
2.0,5.0,3.0,
1.0,-2.0,
0.5,1.5e0,
-3.0,0.25,
0.1,
-0.2,
0.3,
1.0,2.0,-1.0,
-0.5,0.75,2.0,
0.5,
-0.125,
"""


def naive(text, point):
    lines = [line for line in text.splitlines() if line and not line.startswith("//")]
    rows = [[float(word) for word in line.split(",") if word.strip()] for line in lines]
    sizes, (minima, maxima, means, ranges), rest = rows[1], rows[3:7], iter(rows[7:])
    values = [
        (min(max(x, minima[i]), maxima[i]) - means[i]) / ranges[i] for i, x in enumerate(point)
    ]
    for layer, size in enumerate(sizes[1:], 2):
        weights = [next(rest) for _ in range(int(size))]
        values = [np.dot(row, values) + next(rest)[0] for row in weights]
        if layer < len(sizes):
            values = [max(value, 0) for value in values]
    return [value * ranges[-1] + means[-1] for value in values]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net.nnet").write_text(TEXT)
    return tmp_path / "net.nnet"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.split("\n", 1)[1].encode(),
        TEXT.replace(",\n", "\n").encode(),
        TEXT.replace(",", " , ").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.replace("Two", "Två").rstrip().encode("cp1252"),
    ],
    ids=["plain", "no comment", "no trailing commas", "Windows", "cp1252"],
)
def test_computes_what_the_formats_evaluator_does(path, content):
    path.write_bytes(content)
    network = read_nnet(path)
    inputs = torch.randn(40, 2, dtype=torch.float64) * 3
    expected = [naive(TEXT, point) for point in inputs.tolist()]
    np.testing.assert_allclose(network.module(inputs), expected, rtol=1e-12)
    assert (network.shape, network.batch) == ((2,), None)
    assert "raw units" in network.notes[0]


def test_calls_are_visible_and_differentiable(path):
    module = read_nnet(path).module
    inputs = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    calls = damage.calls_of(module, inputs)
    assert [len(calls.results(name)) for name in ("clamp", "linear", "relu")] == [1, 2, 1]
    assert torch.autograd.gradcheck(module, inputs)


def test_twinstream_gives_its_margin(published):
    files = sorted((published / "twinstream").glob("*.nnet"))
    assert len(files) == 81
    for file in files[::4]:
        network = read_nnet(file)
        inputs = torch.rand(4, *network.shape, dtype=torch.float64) * 20 - 10
        margin = float(re.search(r"width-(.+)_margin", file.name)[1])
        np.testing.assert_allclose(network.module(inputs), margin, atol=1e-9)
        assert not network.notes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2,2,2,3", "2,3,2,3", "line 3: the layer sizes give 2 inputs"),
        ("2,2,2,3", "2,2.5,2,3", "line 2: .* whole numbers"),
        ("2,2,2,3", "999999999,2,2,3", "the limit is"),
        ("2,3,2,", "2,999999999999,2,", "line 12: expected 2"),
        ("1.0,5.0", "-2.0,5.0", "line 6: an input has no value"),
        ("2.0,5.0,3.0", "2.0,0,3.0", "line 8: a range is zero"),
        ("1.5e0", "nan", "line 10: 'nan' is not a finite number"),
        ("1.5e0", "1e999", "line 10: .* not a finite number"),
        ("1.5e0", "1_5", "line 10: .* not a finite number"),
        ("0.5,1.5e0", "0.5", "line 10: expected 2 for a row of layer 1's weights"),
        ("-0.125,\n", "", "line 17: the file ends before a bias of layer 2"),
        ("-0.125,\n", "-0.1", "line 18: .* seems truncated"),
        ("-0.125,\n", "-0.125,\n1,\n", "line 19: the file goes on"),
    ],
)
def test_errors_give_the_line(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_nnet(path)


def test_damage_ends_in_our_error_or_a_sound_read(path):
    damage.check_refuses_what_is_no_model(read_nnet, path.parent)
    for network in damage.survivors(read_nnet, path, 400, b"0123456789,.-e\n /\xff"):
        assert network.module(torch.zeros(1, 2, dtype=torch.float64)).shape == (1, 2)
