import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.models.loader import load_model
from tests import networks
from tests.independent import run_onnx


def assert_agrees(path, rows=5):
    """One batch of ours against ONNX Runtime row by row, outputs and neurons alike."""
    model = load_model(path)
    assert model.view == "graph", model.notes
    inputs = torch.rand(rows, *model.preprocessing.data_shape) - 0.3
    outputs, neurons = run_onnx(path, inputs.numpy())
    trace = model.run(inputs)
    ours = torch.cat([torch.zeros(rows, 0), *(u.flatten(1) for u in trace.pre_activations)], dim=1)
    np.testing.assert_allclose(ours, neurons, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(trace.scores[:, -model.outputs :], outputs, rtol=1e-4, atol=1e-4)


def random(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def test_every_published_file_agrees_with_onnx_runtime(published):
    # Detectors use operators that the graph lacks.
    files = sorted(own for own in published.rglob("*.onnx") if "detectors" not in own.parts)
    assert len(files) >= 60
    for file in files:
        assert_agrees(file)


@pytest.mark.parametrize("name", networks.ALL)
@pytest.mark.parametrize(("batch", "opset"), [(None, 17), (1, 11)])
def test_exported_networks_agree(name, batch, opset):
    assert_agrees(networks.to_onnx(networks.build(name), "m.onnx", batch=batch, opset=opset))


@given(st.data())
def test_any_kernel_geometry_agrees(data):
    operator = data.draw(st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
    axes = data.draw(st.integers(1, 2))

    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))

    size = per_axis(1, 3)
    options = {"kernel_shape": size, "strides": per_axis(1, 3)}
    mode = data.draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if mode == "NOTSET":
        options["pads"] = [data.draw(st.integers(0, k - 1)) for k in size * 2]
        if operator != "AveragePool":
            options["dilations"] = per_axis(1, 2)
        if operator != "Conv":
            options["ceil_mode"] = data.draw(st.integers(0, 1))
    else:
        # ONNX Runtime makes the padding negative where the stride exceeds the kernel.
        assume(all(s <= k for s, k in zip(options["strides"], size, strict=True)))
        options["auto_pad"] = mode
    if operator == "AveragePool":
        options["count_include_pad"] = data.draw(st.integers(0, 1))
    constants = {"w": random(4, 1, *size), "b": random(4)} if operator == "Conv" else {}
    if constants:
        options["group"] = 2
    node = (operator, " ".join(["x", *constants]), "y", options)
    with tempfile.TemporaryDirectory() as folder:
        shape = ["n", 2, *per_axis(5, 8)]
        assert_agrees(networks.write_onnx(Path(folder, "m.onnx"), [node], shape, **constants))


MAP = [1, 2, 4, 3]
GRAPHS = {
    "gemm": (
        [("Gemm", "x w c", "y", {"alpha": 0.5, "beta": 2.0})],
        [1, 4],
        {"w": random(4, 3), "c": random(1, 3)},
    ),
    "weights first": ([("Gemm", "w x", "y", {"transB": 1})], [1, 4], {"w": random(3, 4)}),
    "rows": (
        [("MatMul", "w x", "h", {}), ("MatMul", "h v", "y", {})],
        MAP,
        {"w": random(5, 4), "v": random(3, 2)},
    ),
    "constant first": (
        [("Sub", "c x", "h", {}), ("Div", "h c", "g", {}), ("Neg", "g", "y", {})],
        MAP,
        {"c": random(4, 3)},
    ),
    "branches": (
        [("Mul", "x c", "h", {}), ("Sub", "x h", "g", {}), ("Sum", "g h x", "y", {})],
        MAP,
        {"c": random(2, 1, 1)},
    ),
    "channels last": (
        [("Transpose", "x", "h", {"perm": [0, 3, 1, 2]}), ("GlobalMaxPool", "h", "y", {})],
        MAP,
        {},
    ),
    "pad": ([("Pad", "x p v", "y", {})], MAP, {"p": [0, 0, 1, 0, 0, 0, 2, 1], "v": np.float32(2)}),
    "mean": ([("ReduceMean", "x a", "y", {"keepdims": 0})], MAP, {"a": [-1, -2]}),
    "squeeze": (
        [
            ("GlobalAveragePool", "x", "h", {}),
            ("Squeeze", "h a", "g", {}),
            ("Unsqueeze", "g a", "y", {}),
        ],
        MAP,
        {"a": [2, 3]},
    ),
    "clamps": (
        [
            ("Add", "x x", "e", {}),
            ("Max", "e c", "h", {}),
            ("Min", "d h", "g", {}),
            ("GlobalMaxPool", "g", "y", {}),
        ],
        MAP,
        {"c": np.float32(0), "d": np.float32(0.6)},
    ),
    "concat": ([("Neg", "x", "h", {}), ("Concat", "x h", "y", {"axis": -1})], MAP, {}),
    "no-ops": (
        [("Dropout", "x", "h", {}), ("Cast", "h", "g", {"to": 1}), ("Identity", "g", "y", {})],
        MAP,
        {},
    ),
    "reshape": ([("Reshape", "x s", "h", {}), ("Transpose", "h", "y", {})], MAP, {"s": [0, -1, 6]}),
    "batch norm": (
        [("BatchNormalization", "x c c c v", "y", {"epsilon": 0.1})],
        MAP,
        {"c": random(2), "v": random(2) ** 2},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_operators_agree(name):
    nodes, shape, constants = GRAPHS[name]
    assert_agrees(networks.write_onnx("m.onnx", nodes, shape, **constants))


class FixedView(nn.Module):
    def forward(self, x):
        return x.view(3, -1)


def test_a_batch_fixed_above_one_gives_the_same_coverage():
    free = networks.build("pooled")
    fixed = nn.Sequential(*free[:-2], FixedView(), free[-1])
    data = torch.rand(7, *networks.IMAGE)
    path = networks.to_onnx(fixed, "m.onnx", batch=3)
    assert deepwitness.cover(path, data).criteria == deepwitness.cover(free, data).criteria


def test_a_column_without_a_batch_axis_is_one_input():
    nodes = [("MatMul", "w x", "y", {})]
    path = networks.write_onnx("m.onnx", nodes, [20, 1], w=random(3, 20))
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    assert_agrees(path)


def test_weights_that_are_not_finite_are_refused():
    weights = np.full((4, 2), np.nan, np.float32)
    with pytest.raises(InputError, match="NaN or infinite"):
        load_model(networks.write_onnx("m.onnx", [("MatMul", "x w", "y", {})], [1, 4], w=weights))


def test_external_weights_are_read_and_fingerprinted(small):
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(small[0]), "m.onnx", **options)
    before = deepwitness.inspect("m.onnx").fingerprint
    weights = Path("weights.bin")
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert deepwitness.inspect("m.onnx").fingerprint != before
    weights.unlink()
    with pytest.raises(InputError, match=r"weights of m\.onnx cannot be read"):
        deepwitness.inspect("m.onnx")


def test_a_damaged_file_loads_or_ends_in_our_error(small):
    content, rng = small[0].read_bytes(), np.random.default_rng(0)
    refused = 0
    for trial in range(200):
        damaged = bytearray(content[: rng.integers(len(content))] if trial % 4 == 0 else content)
        for place in rng.integers(min(len(damaged), 900), size=trial % 4):
            damaged[place] = rng.integers(256)
        Path("m.onnx").write_bytes(damaged)
        try:
            deepwitness.inspect("m.onnx")
        except InputError:
            refused += 1
    assert refused > 100
