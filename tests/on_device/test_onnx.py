"""The twin of an ONNX file on a device."""

from dataclasses import replace

import torch

from deepwitness.models.devices import Device
from deepwitness.models.loader import load_model
from deepwitness.models.onnx.twin.operators.matrices import matrix_product
from tests import networks


def test_the_twin_computes_shapes_on_the_host_and_copies_nothing_back(copied):
    nodes = [
        ("Shape", "x", "shape", {}),
        ("Expand", "offset shape", "offsets", {}),
        ("Add", "x offsets", "a", {}),
        ("Relu", "a", "b", {}),
        ("Sin", "b", "c", {}),
        ("MatMul", "c weight", "d", {}),
        ("Reshape", "d shape", "y", {}),
    ]
    weight, offset = torch.rand(3, 3), torch.tensor([-0.5, 0.0, 0.5])
    path = networks.write_onnx("m.onnx", nodes, ["n", 3], weight=weight, offset=offset)
    model = replace(load_model(path), device=Device("auto"))
    inputs = torch.rand(2, 3, requires_grad=True)
    there = inputs.detach().to(model.device.place).requires_grad_()
    with torch.no_grad():  # The first runs are compared with ONNX Runtime's, on the host.
        for _ in range(8):
            model.scores(there)
    copied.clear()
    scores = model.scores(there)
    (gradient,) = torch.autograd.grad(scores.sum(), there)
    assert not copied
    expected = (inputs + offset).relu().sin() @ weight
    torch.testing.assert_close(scores.cpu(), expected)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected.sum(), inputs)[0])


def test_matrices_of_integers_are_multiplied_although_cuda_has_no_kernel_for_it():
    rows = torch.tensor([[2**30, 1]], device=Device("auto").place)
    assert matrix_product(rows, rows.T).tolist() == [[2**60 + 1]]
