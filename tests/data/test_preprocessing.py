import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.data.preprocessing import fitting
from tests import networks


@pytest.mark.parametrize(
    ("data", "model", "order"),
    [
        ((28, 28), (1, 28, 28), (0, 1)),
        ((28, 28, 1), (1, None, None), (0, 1, 2)),
        ((784,), (28, 28, 1), (0,)),
        ((28, 28), (784, 1), (0, 1)),
        ((5,), (1, 1, 5), (0,)),
        ((8, 9, 3), (3, 8, 9), (2, 0, 1)),
        ((3, 8, 9), (8, 9, 3), (1, 2, 0)),
        ((3, 3, 3), (3, 3, 3), (0, 1, 2)),
    ],
)
def test_data_is_fitted_where_one_reading_exists(data, model, order):
    assert fitting(data, model)[0].order == order


@pytest.mark.parametrize(
    ("data", "model"),
    [((3072,), (3, 32, 32)), ((32, 32, 3), (3072,)), ((9, 8), (1, 8, 9)), ((14, 56), (28, 28))],
)
def test_other_data_is_not_guessed_at(data, model):
    assert not fitting(data, model)


@pytest.mark.parametrize("as_onnx", [False, True])
def test_layout_and_normalisation_equal_doing_both_by_hand(as_onnx):
    module, images = networks.build("pooled"), torch.rand(3, 10, 9, 2)
    model = networks.to_onnx(module, "m.onnx") if as_onnx else module
    by_hand = ((images - torch.tensor([0.4, 0.6])) / 0.25).permute(0, 3, 1, 2)
    result = deepwitness.cover(model, images, mean=[0.4, 0.6], std=0.25)
    assert result.criteria == deepwitness.cover(model, by_hand).criteria
    assert "Each input of shape 10x9x2 is transposed to 2x10x9 for the model." in result.notes
    assert np.load(deepwitness.export(result.suite, "e.npz").file)["x"].shape[1:] == (10, 9, 2)
