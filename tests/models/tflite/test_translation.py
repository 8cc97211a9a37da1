"""Each operator's translation is run in ONNX Runtime, and compared with a bare LiteRT."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

from deepwitness.models.tflite.reader import read_tflite
from deepwitness.models.tflite.translation import RULES, translate
from tests.tflite_files import RELU, RELU6, RELU_N1_TO_1, SAME, TANH, VALID, Model, run_in_litert

SHAPE = 1, 6, 5, 4


def depthwise(m, x):
    filters = m.weights(m.random(1, 3, 2, 8) / 3, axis=3)
    options = schema.DepthwiseConv2DOptionsT(SAME, 2, 1, 2, RELU6)
    return m.op("DEPTHWISE_CONV_2D", x, filters, m.bias(m.random(8), x, filters), options=options)


def transposed(padding, size, result):
    def add(m, x):
        filters = m.weights(m.random(3, size, size, 4) / 4)
        options = schema.TransposeConvOptionsT(padding, 2, 2, RELU)
        bias = m.bias(m.random(3), x, filters)
        return m.op("TRANSPOSE_CONV", [1, *result, 3], filters, x, bias, options=options)

    return add


def dilated_by_blocks(m, x):
    blocks = m.op("SPACE_TO_BATCH_ND", x, [2, 2], [[2, 2], [2, 3]])
    convolved = m.conv(blocks, 3, 3, 3, 4, padding=VALID)
    return m.op("BATCH_TO_SPACE_ND", convolved, [2, 2], [[0, 0], [0, 1]])


def computed_reshape(m, x):
    shape = m.op("SHAPE", x, options=schema.ShapeOptionsT(schema.TensorType.INT32), dtype="int32")
    options = schema.StridedSliceOptionsT(shrinkAxisMask=1)
    batch = m.op("STRIDED_SLICE", shape, [0], [1], [1], options=options, dtype="int32")
    sizes = m.op("PACK", batch, np.int32(-1), options=schema.PackOptionsT(2, 0), dtype="int32")
    return m.op("RESHAPE", x, sizes)


def attention(m, x):
    scores = m.op("BATCH_MATMUL", x, x, options=schema.BatchMatMulOptionsT(adjY=True))
    return m.op("BATCH_MATMUL", m.softmax(scores, 0.5), x, options=schema.BatchMatMulOptionsT())


def lstm(time_major):
    def add(m, x):
        x, sequences = m.op("RESHAPE", x, [6, 5, 4]), 5 if time_major else 6
        states = [m.tensor((sequences, 3), "float32") for _ in range(2)]
        for state in states:
            m.graph.tensors[state].isVariable = True
        weights = [m.random(3, size) for size in (4, 4, 4, 4, 3, 3, 3, 3)]
        biases = [m.random(3) for _ in range(4)]
        operands = x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1
        options = schema.UnidirectionalSequenceLSTMOptionsT(TANH, 10.0, timeMajor=time_major)
        return m.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options=options)

    return add


def selected(m, x):
    def where(kind, *operands):
        return m.op(kind, *operands, dtype="bool")

    rounded, zero = m.op("ROUND", x), np.zeros(())
    tests = ["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"]
    masks = [where(kind, rounded, zero) for kind in tests]
    masks += [where("LOGICAL_AND", masks[1], masks[3]), where("LOGICAL_OR", masks[0], masks[4])]
    masks.append(where("LOGICAL_NOT", masks[0]))
    results = [m.op("SELECT_V2", mask, x, np.full((), 9.0)) for mask in masks]
    results += [m.op("SELECT", masks[0], x, rounded), m.op("CAST", masks[2])]
    return m.op("CONCATENATION", *results, options=schema.ConcatenationOptionsT(1))


def looked_up(kind):
    def add(m, x):
        options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
        ids = m.op("ARG_MAX", x, np.int32(3), options=options, dtype="int32")
        table = m.random(4, 3)
        if kind == "EMBEDDING_LOOKUP":
            return m.op(kind, m.op("RESHAPE", ids, [30], dtype="int32"), table)
        if kind == "GATHER_ND":
            return m.op(kind, table, m.op("RESHAPE", ids, [1, 30, 1], dtype="int32"))
        return m.op(kind, table, ids, options=schema.GatherOptionsT())

    return add


def four_bit_dense(m, x):
    packed = m.rng.integers(256, size=6, dtype=np.uint8)
    weights = m.tensor((3, 4), "int4", packed, [0.1, 0.2, 0.15])
    bias = m.bias(m.random(3), x, weights)
    return m.op("FULLY_CONNECTED", x, weights, bias, options=schema.FullyConnectedOptionsT())


def simple(kind, *operands, options=None, **result):
    return lambda m, x: m.op(kind, x, *operands, options=options, **result)


def binary(kind, options=None):
    """Combine the input with a constant row, and then with a tensor of lower rank."""

    def add(m, x):
        first = m.op(kind, np.float32([1, -2, 0.5, 1.5]), x, options=options)
        row = m.op("RESHAPE", m.op("SLICE", x, [0, 0, 0, 0], [1, 1, -1, -1]), [5, 4])
        return m.op(kind, first, row, options=options)

    return add


def of_positive(kind, *operands):
    def add(m, x):
        positive = m.op("ADD", m.op("ABS", x), np.ones(()), options=schema.AddOptionsT())
        return m.op(kind, positive, *operands)

    return add


def resized(kind, options_type):
    modes = {"plain": (False, False), "corners": (True, False), "centres": (False, True)}
    return {
        f"{kind} {name}": simple(kind, [9, 4], options=options_type(*flags))
        for name, flags in modes.items()
    }


def strided(begin, end, strides, **masks):
    options = schema.StridedSliceOptionsT(**masks)
    return simple("STRIDED_SLICE", begin, end, strides, options=options)


def joined(m, pieces, axis):
    return m.op("CONCATENATION", *pieces[::-1], options=schema.ConcatenationOptionsT(axis))


WIDTHS = [[0, 0], [1, 2], [2, 0], [0, 1]]
WEIGHTED = {
    "conv": lambda m, x: m.conv(x, 3, 3, 2, 4, stride=(1, 2), activation=RELU),
    "valid dilated conv": lambda m, x: m.conv(x, 3, 2, 3, 4, dilation=(1, 3), padding=VALID),
    "depthwise": depthwise,
    "dense": lambda m, x: m.dense(x, m.random(7, 120) / 9, m.random(7), RELU_N1_TO_1),
    "dense on rows": lambda m, x: m.dense(x, m.random(3, 4) / 2, keep_axes=True),
}
ANY_TYPE = {
    **WEIGHTED,
    "grouped conv": lambda m, x: m.conv(x, 6, 3, 3, 2),
    "transposed same": transposed(SAME, 3, (12, 10)),
    "transposed valid": transposed(VALID, 3, (14, 11)),
    "dilated by blocks": dilated_by_blocks,
    "average": simple("AVERAGE_POOL_2D", options=schema.Pool2DOptionsT(SAME, 2, 1, 2, 3)),
    "max": simple("MAX_POOL_2D", options=schema.Pool2DOptionsT(SAME, 2, 2, 3, 3, RELU)),
    "attention": attention,
    "add": binary("ADD", schema.AddOptionsT(RELU)),
    "sub": binary("SUB", schema.SubOptionsT()),
    "mul": binary("MUL", schema.MulOptionsT(RELU6)),
    **{kind: binary(kind) for kind in ("MAXIMUM", "MINIMUM")},
    "squared difference": simple("SQUARED_DIFFERENCE", np.float32([1, 0, 0.5, -1])),
    **{
        kind: simple(kind)
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LOGISTIC", "TANH", "ABS")
    },
    **{kind: simple(kind) for kind in ("HARD_SWISH", "ELU", "EXP", "LOG_SOFTMAX")},
    "gelu": simple("GELU", options=schema.GeluOptionsT()),
    "tanh gelu": simple("GELU", options=schema.GeluOptionsT(True)),
    "leaky": simple("LEAKY_RELU", options=schema.LeakyReluOptionsT(0.2)),
    "prelu": simple("PRELU", np.float32([[[0.25, 0.5, -0.5, 1]]])),
    "softmax": lambda m, x: m.softmax(x),
    "l2": simple("L2_NORMALIZATION", options=schema.L2NormOptionsT()),
    "rsqrt": of_positive("RSQRT"),
    "mean": simple("MEAN", [1, 2], options=schema.ReducerOptionsT()),
    "sum": simple("SUM", [-1, 0], options=schema.ReducerOptionsT(True)),
    **{k: simple(k, [2], options=schema.ReducerOptionsT()) for k in ("REDUCE_MAX", "REDUCE_MIN")},
    "computed reshape": computed_reshape,
    "squeeze": simple("SQUEEZE", options=schema.SqueezeOptionsT([0])),
    "expand": simple("EXPAND_DIMS", np.int32(-2)),
    "transpose": simple("TRANSPOSE", [0, 3, 1, 2]),
    "transpose the batch": simple("TRANSPOSE", [2, 0, 3, 1]),
    "pad": simple("PAD", WIDTHS),
    "pad with a value": simple("PADV2", [[1, 0], *WIDTHS[1:]], np.full((), 1.5)),
    **{
        f"mirror {mode}": simple("MIRROR_PAD", WIDTHS, options=schema.MirrorPadOptionsT(mode))
        for mode in (0, 1)
    },
    "constant token": lambda m, x: joined(m, [x, m.random(1, 1, 5, 4)], 1),
    "stack": lambda m, x: m.op("PACK", x, m.op("RELU", x), x, options=schema.PackOptionsT(3, -2)),
    "unstack": lambda m, x: joined(
        m, m.op("UNPACK", x, options=schema.UnpackOptionsT(5, 2), results=5), 0
    ),
    "split": lambda m, x: joined(
        m, m.op("SPLIT", np.int32(1), x, options=schema.SplitOptionsT(3), results=3), -1
    ),
    "uneven split": lambda m, x: joined(
        m, m.op("SPLIT_V", x, [1, -1], np.int32(3), options=schema.SplitVOptionsT(2), results=2), 3
    ),
    "backwards": strided([0, -1, 1, 0], [1, 0, 9, 0], [1, -2, 2, 1], endMask=8),
    "shrink": strided([0, -1, 0], [0, 0, 0], [1, 1, 1], beginMask=5, endMask=5, shrinkAxisMask=2),
    "ellipsis": strided([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    "gather": simple("GATHER", [[3, 0], [1, 1]], options=schema.GatherOptionsT(2)),
    "gather nd": simple("GATHER_ND", [[0, 4, 1], [0, 2, 2]]),
    "tile": simple("TILE", [2, 1, 2, 1]),
    "reverse": simple("REVERSE_V2", [2]),
    "broadcast": simple("BROADCAST_TO", [2, 3, 6, 5, 4]),
    "depth to space": simple("DEPTH_TO_SPACE", options=schema.DepthToSpaceOptionsT(2)),
    "space to depth": lambda m, x: m.op(
        "SPACE_TO_DEPTH", m.op("RESHAPE", x, [1, 6, 4, 5]), options=schema.SpaceToDepthOptionsT(2)
    ),
    **resized("RESIZE_BILINEAR", schema.ResizeBilinearOptionsT),
    **resized("RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT),
}
ONLY_FLOAT = {
    **{k: simple(k) for k in ("NEG", "SIN", "COS", "SQUARE", "FLOOR", "CEIL", "SIGN")},
    **{kind: of_positive(kind) for kind in ("SQRT", "LOG")},
    "pow": of_positive("POW", np.full((), 1.5)),
    "div": simple("DIV", np.float32([1, -2, 4, 3]), options=schema.DivOptionsT(RELU)),
    "product": simple("REDUCE_PROD", [3], options=schema.ReducerOptionsT()),
    "add n": lambda m, x: m.op("ADD_N", x, m.op("SIN", x), x),
    "computed weights": lambda m, x: m.op(
        "FULLY_CONNECTED",
        x,
        m.op("RESHAPE", x, [30, 4]),
        -1,
        options=schema.FullyConnectedOptionsT(),
    ),
    "constant matrix": lambda m, x: m.op(
        "BATCH_MATMUL", m.random(5, 2), x, options=schema.BatchMatMulOptionsT(adjX=True)
    ),
    "argmin": simple(
        "ARG_MIN",
        np.int32(1),
        options=schema.ArgMinOptionsT(schema.TensorType.INT32),
        dtype="int32",
    ),
    "selected": selected,
    **{f"{k} of ids": looked_up(k) for k in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")},
    "lstm": lstm(time_major=False),
    "time-major lstm": lstm(time_major=True),
}
ONLY_INTEGER = {
    "requantise": simple("QUANTIZE", grid=(0.03, 7)),
    "dequantise": simple("DEQUANTIZE", dtype="float32"),
    "four bits": four_bit_dense,
}
OPERATORS = ANY_TYPE | ONLY_FLOAT | ONLY_INTEGER
CASES = [
    *((name, "float32") for name in ANY_TYPE | ONLY_FLOAT),
    *((name, "int8") for name in ANY_TYPE | ONLY_INTEGER),
    *((name, form) for name in WEIGHTED for form in ("uint8", "float16", "dynamic")),
]


def write(path, name, form):
    model = Model(form)
    return model.save(path, OPERATORS[name](model, model.input(*SHAPE)))


@pytest.mark.parametrize(("name", "form"), CASES)
def test_a_translated_operator_computes_what_litert_does(tmp_path, name, form):
    network = read_tflite(path := write(tmp_path / "model.tflite", name, form))
    (first,), (last,) = network.inputs.values(), network.outputs.values()
    start, end = network.tensors[first], network.tensors[last]
    stored = start.stored(np.random.default_rng(1).normal(size=(3, *SHAPE)).astype(np.float32))
    expected = run_in_litert(path, stored)
    expected = expected if end.step is None else (expected - end.zero_points) * end.scales

    translation = translate(network, [last], {first: stored[0]})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(translation.model.SerializeToString(), options)
    (ours,) = session.run(None, {translation.inputs[first]: start.real(stored)})

    assert ours.shape == (3, *end.shape)
    assert np.ptp(expected) > 0
    # Integer kernels round at other points, and a dynamic one also rounds its input.
    steps = 2 if name in ("attention", "add", "sub", "mul") else 1
    allowed = 0.05 if form == "dynamic" else steps * (end.step or 0) + 2e-5
    np.testing.assert_allclose(ours.reshape(3, -1), expected, rtol=1e-5, atol=allowed)


def test_every_rule_has_a_case():
    tested = set()
    for name, form in CASES:
        model = Model(form)
        OPERATORS[name](model, model.input(*SHAPE))
        tested |= {code.builtinCode for code in model.model.operatorCodes}
    assert [name for name in RULES if getattr(schema.BuiltinOperator, name) not in tested] == []


def test_the_reference_lists_every_rule():
    page = (Path(__file__).parents[3] / "docs/reference/tflite.md").read_text(encoding="utf-8")
    rows = [line for line in page.split("## Operators")[1].splitlines() if line.startswith("|")]
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == set(RULES)
