"""Random small networks, imported and compared with their own runtime neuron by neuron."""

import keras
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from deepwitness.graph.fields import receptive_field
from deepwitness.models.loader import load_model
from tests import networks
from tests.independent import run_onnx


class OnnxGraph:
    """Grows a graph of (1, channels, height, width) maps, and asks ONNX Runtime for the shapes."""

    def __init__(self, rng, shape):
        self.rng, self.input_shape, self.nodes, self.constants = rng, shape, [], {}
        self.shapes = {"x": shape}

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weights(self, *shape):
        return self.constant(self.rng.normal(0, 0.5, shape).astype(np.float32))

    def add(self, op, *inputs, **attributes):
        self.nodes.append((op, " ".join(inputs), f"v{len(self.nodes)}", attributes))
        return self.nodes[-1][2]

    def write(self, output):
        nodes = [*self.nodes, ("Identity", output, "y", {})]
        return networks.write_onnx("m.onnx", nodes, list(self.input_shape), 22, **self.constants)

    def shape(self, name):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(self.write(name), options)
        return session.run(None, {"x": np.zeros(self.input_shape, np.float32)})[0].shape

    def grow(self, x):
        rng, (_, channels, *sides) = self.rng, self.shape(x)
        size = [int(rng.integers(1, min(side, 3) + 1)) for side in sides]
        window = {"kernel_shape": size, "strides": rng.integers(1, 3, 2).tolist()}
        pads = [int(rng.integers(extent)) for extent in size * 2]
        ints = lambda *values: self.constant(np.int64(values))  # noqa: E731
        steps = [
            lambda: self.add("Conv", x, self.weights(3, channels, *size), pads=pads, **window),
            lambda: self.add(
                *("Conv", x, self.weights(2 * channels, 1, *size), self.weights(2 * channels)),
                group=channels,
                auto_pad=rng.choice(["SAME_UPPER", "SAME_LOWER"]),
                **window,
            ),
            lambda: self.add(
                "Conv", x, self.weights(2, channels, 2, 2), dilations=[2, 2], pads=[1] * 4
            ),
            lambda: self.add("MaxPool", x, pads=pads, ceil_mode=int(rng.integers(2)), **window),
            lambda: self.add(
                "AveragePool", x, pads=pads, count_include_pad=int(rng.integers(2)), **window
            ),
            lambda: self.add(
                "BatchNormalization",
                *(x, *(self.weights(channels) for _ in range(3))),
                self.constant(rng.uniform(0.5, 2, channels).astype(np.float32)),
            ),
            lambda: self.add("Add", x, self.add("Conv", x, self.weights(channels, channels, 1, 1))),
            lambda: self.add("Mul", x, self.add("Sigmoid", self.add("GlobalAveragePool", x))),
            lambda: self.add("Sub", self.weights(1, sides[1]), x),
            lambda: self.add("Concat", x, self.add("Neg", x), axis=int(rng.integers(1, 4))),
            lambda: self.add("Transpose", x, perm=[0, *(rng.permutation(3) + 1).tolist()]),
            lambda: self.add("Slice", x, ints(-1), ints(-99), ints(rng.integers(1, 4)), ints(-2)),
            lambda: self.add(
                "Pad", x, ints(0, *rng.integers(2, size=3), 0, *rng.integers(2, size=3))
            ),
            lambda: self.add("MatMul", x, self.weights(sides[1], 3)),
            lambda: self.add("Reshape", x, ints(1, sides[0], -1, 1)),
            *[lambda: self.add(rng.choice(["Relu", "Tanh", "LeakyRelu"]), x)] * 5,
        ]
        return steps[rng.integers(len(steps))]()


@settings(max_examples=120, suppress_health_check=["function_scoped_fixture"])
@given(st.integers(0, 2**32))
def test_onnx_graphs_equal_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    graph, x = OnnxGraph(rng, (1, *rng.integers(1, 7, size=3).tolist())), "x"
    for _ in range(rng.integers(2, 8)):
        x = graph.grow(x)
    features = int(np.prod(graph.shape(x)))
    path = graph.write(graph.add("Gemm", graph.add("Flatten", x), graph.weights(features, 3)))
    inputs = rng.normal(size=(3, *graph.input_shape[1:])).astype(np.float32)
    model = load_model(path, inputs.shape[1:])
    assert model.view == "graph", model.notes
    trace, (scores, neurons) = model.run(torch.from_numpy(inputs)), run_onnx(path, inputs)
    ours = torch.cat([torch.zeros(3, 0), *(u.flatten(1) for u in trace.pre_activations)], 1)
    np.testing.assert_allclose(trace.scores, scores, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(ours, neurons, atol=1e-4, rtol=1e-4)
    if model.layers:
        box = torch.from_numpy(inputs - 0.01), torch.from_numpy(inputs + 0.01)
        bounds = zip(*model.intervals(box, len(model.layers) - 1), strict=True)
        lower, upper = (torch.cat(side, 1).numpy() for side in bounds)
        assert ((lower - 1e-5 <= neurons) & (neurons <= upper + 1e-5)).all()


def keras_step(x, rng):
    size, stride = int(rng.integers(1, min(*x.shape[1:3], 3) + 1)), int(rng.integers(1, 3))
    window = {"strides": stride, "padding": str(rng.choice(["same", "valid"]))}
    steps = [
        lambda: layers.Conv2D(int(rng.integers(1, 4)), size, **window)(x),
        lambda: layers.DepthwiseConv2D(size, depth_multiplier=2, **window)(x),
        lambda: layers.Conv2D(2, 2, dilation_rate=2, padding="same")(x),
        lambda: layers.MaxPooling2D(size, **window)(x),
        lambda: layers.AveragePooling2D(size, stride)(x),
        lambda: layers.BatchNormalization()(x),
        lambda: layers.Add()([x, layers.Conv2D(x.shape[3], 3, padding="same")(x)]),
        lambda: layers.Concatenate()([x, layers.Conv2D(2, 1)(x)]),
        lambda: layers.ZeroPadding2D(((0, 1), (2, 0)))(x),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_keras_graphs_equal_keras_and_their_windows_equal_the_whole(seed):
    rng = np.random.default_rng(seed)
    x = first = keras.Input((7, 6, int(rng.choice([1, 3]))))
    entering = []
    for _ in range(3):
        entering.append(x := keras_step(keras_step(x, rng), rng))
        x = layers.Activation(str(rng.choice(["relu", "tanh", "gelu"])))(x)
    pooled = layers.GlobalAveragePooling2D()(x) if seed % 2 else layers.Flatten()(x)
    logits = layers.Dense(3)(pooled)
    whole = keras.Model(first, layers.Softmax()(logits))
    whole.set_weights([rng.uniform(-0.6 * (w.ndim > 1), 0.7, w.shape) for w in whole.get_weights()])
    whole.save(path := "m.h5" if seed % 3 else "m.keras")

    inputs = torch.from_numpy(rng.random((2, *first.shape[1:]), dtype=np.float32))
    model = load_model(path, tuple(first.shape[1:]), mean=[0.5], std=[0.25])
    assert model.view == "graph", model.notes
    trace = model.run(inputs)
    expected = keras.Model(first, [*entering, logits]).predict_on_batch((inputs - 0.5) / 0.25)
    for ours, theirs in zip([*trace.pre_activations, trace.scores], expected, strict=True):
        np.testing.assert_allclose(ours.flatten(1), theirs.reshape(2, -1), atol=1e-4, rtol=1e-4)
    for site, values in zip(model.sites, expected, strict=False):
        if field := receptive_field(model.graph, site.node, site.turn):
            channels, positions = field.locate(np.arange(site.layer.size))
            found = field.run(inputs[0].take(field.features(positions)[0]), positions)
            chosen = found[np.arange(len(channels)), channels]
            np.testing.assert_allclose(chosen, values[0].ravel(), atol=1e-4, rtol=1e-4)
