"""The twin against ONNX Runtime, where the conformance cases say nothing."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.module import Twin

RNG = np.random.default_rng(0)
MICROSOFT = {"domain": "com.microsoft"}


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min // 2, 100, shape).astype(dtype)


def one_node(operator, x, *constants, opset=17, outputs=("y",), **attributes):
    """A model of one node, whose first operand is the input. None leaves an operand out."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    stored = [
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in zip(names, constants, strict=True)
        if name
    ]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], outputs, **attributes)],
        operator,
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        stored,
    )
    domains = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 1}
    opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), x


def parsed(text, opset=17):
    imports = f'["": {opset}, "local": 1]'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: {imports}>\n{text}")


def in_runtime(model, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


def assert_agrees(model, x):
    twin = Twin(model)
    for ours, theirs in zip(twin({"x": as_tensor(x)}).values(), in_runtime(model, x), strict=True):
        assert ours.shape == theirs.shape
        one_step = theirs.dtype.itemsize == 1
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1 if one_step else 1e-4)
    return twin


def recurrent(operator, gates, directions=1, rest=(), **attributes):
    weights = [normal(directions, gates * 3, size) for size in (2, 3)]
    bias, outputs = normal(directions, gates * 6), ("y", "h", "c")[: 3 if gates == 4 else 2]
    x = normal(5, 3, 2)
    return one_node(
        operator, x, *weights, bias, *rest, outputs=outputs, hidden_size=3, **attributes
    )


def microsoft(operator, x, *constants, **attributes):
    return one_node(operator, x, *constants, **attributes, **MICROSOFT)


MAP, STEPS, LENGTHS = normal(2, 4, 5, 6), normal(2, 3, 8), np.int32([5, 2, 3])
BOTH = {"directions": 2, "direction": "bidirectional"}
GRID = np.float32(0.05), np.uint8(40)
"""A scale and a zero point."""
MASK = np.int32([[1, 1, 1], [1, 1, 0]])
CASES = {
    "old clip": one_node("Clip", MAP, opset=7, min=-0.5, max=0.2),
    "old pad": one_node("Pad", MAP, opset=7, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    "old slice": one_node("Slice", MAP, opset=7, starts=[1], ends=[-1], axes=[2]),
    "old softmax": one_node("Softmax", MAP, opset=11, axis=2),
    "old split": one_node("Split", MAP, opset=7, outputs=("a", "b"), axis=1, split=[1, 3]),
    "old top k": one_node("TopK", MAP, opset=7, outputs=("a", "b"), k=2),
    "old dropout": one_node("Dropout", MAP, opset=7, ratio=0.5),
    "old upsample": one_node("Upsample", MAP, opset=7, scales=[1.0, 1, 2, 3], mode="linear"),
    "old resize": one_node("Resize", MAP, np.float32([1, 1, 0.6, 1.7]), opset=10),
    "old norm": one_node("BatchNormalization", MAP, *abs(normal(4, 4, 5, 6)), opset=7, spatial=0),
    "nearest": one_node(
        *("Resize", MAP, None, None, np.int64([2, 4, 35, 14])),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    "bilinear": one_node("Resize", MAP, None, np.float32([1, 1, 2, 2]), mode="linear"),
    "uneven": one_node("Resize", MAP, None, np.float32([1, 1, 1.5, 0.7]), mode="linear"),
    "backward slice": one_node("Slice", MAP, [-2], [-(2**62)], [3], [-2]),
    "transposed": one_node(
        *("ConvTranspose", MAP, normal(4, 3, 3, 2), normal(6)),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 1],
        output_padding=[1, 1],
    ),
    "pool": one_node(
        *("AveragePool", MAP),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[0, 1, 1, 0],
        ceil_mode=1,
        count_include_pad=1,
    ),
    "lstm lengths": recurrent("LSTM", 4, rest=[LENGTHS, normal(2, 3, 3), normal(2, 3, 3)], **BOTH),
    "lstm options": recurrent("LSTM", 4, 1, [None] * 3 + [normal(1, 9)], clip=0.7, input_forget=1),
    "lstm activations": recurrent(
        *("LSTM", 4),
        activations=["HardSigmoid", "Relu", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    "gru lengths": recurrent("GRU", 3, rest=[LENGTHS], linear_before_reset=1, **BOTH),
    "rnn reversed": recurrent("RNN", 1, rest=[LENGTHS], direction="reverse"),
    "BiasGelu": microsoft("BiasGelu", STEPS, normal(8)),
    "FastGelu": microsoft("FastGelu", STEPS, normal(8)),
    "QuickGelu": microsoft("QuickGelu", STEPS),
    "FusedMatMul": microsoft("FusedMatMul", STEPS, normal(2, 5, 8), transB=1, alpha=0.5),
    "FusedGemm": microsoft(
        "FusedGemm", STEPS[0], normal(8, 2), normal(2), activation="LeakyRelu", activation_alpha=0.2
    ),
    "FusedConv": microsoft(
        "FusedConv", MAP, normal(3, 4, 2, 2), activation="Clip", activation_params=[0.0, 2.0]
    ),
    "SkipLayerNormalization": microsoft(
        "SkipLayerNormalization", STEPS, normal(2, 3, 8), *normal(3, 8), outputs=("y", "", "", "s")
    ),
    "SkipSimplifiedLayerNormalization": microsoft(
        "SkipSimplifiedLayerNormalization", STEPS, normal(2, 3, 8), normal(8)
    ),
    "EmbedLayerNormalization": microsoft(
        *("EmbedLayerNormalization", np.int32([[1, 4, 2], [3, 0, 0]]), MASK),
        *(normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8), MASK),
        outputs=("y", "lengths"),
    ),
    "Attention": microsoft("Attention", STEPS, normal(8, 24), normal(24), MASK, num_heads=2),
    "Attention by lengths": microsoft(
        *("Attention", STEPS, normal(8, 24), normal(24), np.int32([3, 2])),
        num_heads=2,
        unidirectional=1,
    ),
    "MultiHeadAttention": microsoft(
        *("MultiHeadAttention", STEPS, *normal(2, 2, 3, 8), normal(24), MASK, normal(1, 2, 3, 3)),
        num_heads=2,
    ),
    "RotaryEmbedding": microsoft("RotaryEmbedding", STEPS, np.int64([1]), *normal(2, 6, 2)),
    "RotaryEmbedding in pairs": microsoft(
        "RotaryEmbedding", MAP, codes(2, 5).astype(int) % 7, *normal(2, 7, 3), interleaved=1
    ),
    "MatMulNBits": microsoft(
        *("MatMulNBits", normal(2, 40), codes(3, 3, 8), normal(3, 3), codes(3, 2)),
        K=40,
        N=3,
        bits=4,
        block_size=16,
    ),
    "DynamicQuantizeMatMul": microsoft(
        "DynamicQuantizeMatMul", STEPS, codes(8, 3), abs(normal(3)) / 50, codes(3), normal(3)
    ),
    "MatMulIntegerToFloat": microsoft(
        "MatMulIntegerToFloat", codes(2, 8), codes(8, 3), GRID[0], GRID[0], GRID[1], GRID[1]
    ),
    "DynamicQuantizeLSTM": microsoft(
        *("DynamicQuantizeLSTM", STEPS, codes(1, 8, 12), codes(1, 3, 12), *[None] * 5),
        *(np.float32([0.01]), np.uint8([50])) * 2,
        hidden_size=3,
    ),
    "QAttention": microsoft(
        *("QAttention", codes(2, 3, 8), codes(8, 24), normal(24), GRID[0], GRID[0] / 9, MASK),
        *(GRID[1], GRID[1]),
        num_heads=2,
    ),
    "QGemm": microsoft(
        *("QGemm", codes(2, 8), *GRID, codes(3, 8), *GRID, np.int32([900, -50, 70]), *GRID),
        transB=1,
        alpha=0.5,
    ),
    "QLinearAdd": microsoft("QLinearAdd", codes(2, 8), *GRID, codes(8), *GRID, *GRID),
    "QLinearMul": microsoft("QLinearMul", codes(2, 8), *GRID, codes(8), *GRID, GRID[0]),
    "QLinearSigmoid": microsoft("QLinearSigmoid", codes(2, 8), *GRID, GRID[0] / 9, GRID[1]),
    "QLinearSoftmax": one_node(
        "QLinearSoftmax", codes(2, 8), *GRID, np.float32(1 / 256), np.uint8(0), **MICROSOFT
    ),
    "QLinearAveragePool": microsoft(
        "QLinearAveragePool", codes(1, 4, 4, 3), *GRID, *GRID, kernel_shape=[2, 2], channels_last=1
    ),
    "Scaler": one_node("Scaler", STEPS[0], domain="ai.onnx.ml", offset=[1.0], scale=[2.0]),
    "Normalizer": one_node("Normalizer", STEPS[0], domain="ai.onnx.ml", norm="L1"),
    "LinearClassifier": one_node(
        *("LinearClassifier", STEPS[0]),
        outputs=("label", "scores"),
        domain="ai.onnx.ml",
        coefficients=normal(24),
        intercepts=normal(3),
        classlabels_ints=[5, 6, 7],
        post_transform="SOFTMAX",
    ),
}
CASES["QLinearSoftmax"][0].graph.node[0].attribute.append(helper.make_attribute("opset", 13))


@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_onnx_runtime(name):
    assert_agrees(*CASES[name])


LOOPING = """
looping (float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] trail) <int64 trips = {3}> {
    scale = Tanh(x)
    y, trail = Loop(trips, "", x) <body = step (int64 i, bool go, float[2, 3] state)
        => (bool again, float[2, 3] next, float[2, 3] seen) <int64 one = {1}> {
        again = Identity(go)
        is_second = Equal(i, one)
        next = If(is_second) <
            then_branch = a () => (float[2, 3] t) { t = Mul(state, scale) },
            else_branch = b () => (float[2, 3] e) { e = local.Twice <slope = 0.3> (state) }
        >
        seen = Sin(next)
    }>
}
<domain: "local", opset_import: ["": 17]>
Twice <slope> (a) => (b) {
    scale = LeakyRelu <alpha: float = @slope> (a)
    b = Add(scale, a)
}
"""


@pytest.mark.parametrize("name", ["loop", "transposed", "uneven", "lstm lengths", "Attention"])
def test_the_gradient_is_the_slope_in_onnx_runtime(name):
    model, x = CASES.get(name) or (parsed(LOOPING), normal(2, 3))
    twin, points, direction = assert_agrees(model, x), as_tensor(x), normal(*x.shape)
    outputs = twin({"x": points.requires_grad_()})["y"]
    weights = normal(*outputs.shape)
    (gradient,) = torch.autograd.grad(outputs, points, as_tensor(weights))
    ahead, behind = (in_runtime(model, x + step * direction)[0] for step in (1e-3, -1e-3))
    slope = ((ahead - behind) * weights).sum() / 2e-3
    assert (gradient.numpy() * direction).sum() == pytest.approx(slope, rel=0.02)


def test_a_loop_without_a_condition_of_its_own_ends_where_onnx_runtime_ends_it():
    assert_agrees(parsed(LOOPING.replace("Identity(go)", "Less(i, one)")), normal(2, 3))


def formula(body, opset=17):
    numbers = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "tiny": 1e-5}
    numbers |= {"cubic": 0.044715, "slope": 0.7978846}
    constants = ", ".join(f"float {name} = {{{value:.9f}}}" for name, value in numbers.items())
    return parsed(f"g (float[2, 3, 8] x) => (float[] y) <{constants}> {{ {body} }}", opset)


ATTENTION = "k = Transpose <perm = [0, 2, 1]> (x) s = MatMul(x, k) t = Div(s, root) "
NORM = "m = ReduceMean <axes = [{0}]> (x) c = Sub(x, m) p = Pow(c, two) "
NORM += "v = ReduceMean <axes = [-1]> (p) e = Add(v, tiny) r = Sqrt(e) y = Div(c, r)"


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "Gelu"),
        ("h = Mul(half, x) a = Div(x, root) b = Erf(a) c = Add(one, b) y = Mul(c, h)", "Gelu"),
        (
            "p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) s = Mul(r, slope) t = Tanh(s) "
            "u = Add(t, one) h = Mul(x, half) y = Mul(h, u)",
            "Gelu",
        ),
        ("s = Sigmoid(x) y = Mul(s, x)", "Swish"),
        ("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", "Mish"),
        (NORM.format(-1), "LayerNormalization"),
        ("b = Erf(x) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", None),
        ("s = Sigmoid(x) n = Neg(x) y = Mul(s, n)", None),
        (NORM.format(1), None),
    ],
)
def test_only_a_true_pattern_becomes_one_operator(body, fused):
    model = formula(body)
    operators = assert_agrees(model, STEPS).operators
    assert operators == ({fused} if fused else {node.op_type for node in model.graph.node})


@pytest.mark.parametrize(("axis", "opset"), [(-1, 17), (1, 17), (2, 11), (1, 11)])
def test_fused_attention_keeps_the_axis_of_its_softmax(axis, opset):
    model = formula(f"{ATTENTION} w = Softmax <axis = {axis}> (t) y = MatMul(w, x)", opset)
    assert assert_agrees(model, STEPS).operators == {"Transpose", "fused.Attention"}


def test_every_operator_that_cannot_run_is_named_with_the_remedy():
    body = "a = local.Odd(x) b = RandomNormalLike(a) y = Relu <fancy = 1> (b) z = local.Unused(x)"
    words = r"local.Odd, RandomNormalLike \(it is random\), Relu with the attribute fancy.\nExport"
    with pytest.raises(TwinError, match=words):
        Twin(formula(body))
