"""Keras files written by hand: the notations of Keras 2, and files that are damaged or hostile."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.models.keras import hdf5, hdf5_process
from deepwitness.models.keras.reader import NeedsKerasError, read_keras

X = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)
A, B = np.array([[1.0, 2.0], [3.0, -4.0]]), np.array([[0.0, 1.0], [-2.0, 0.5]])
RUN_CHILD = hdf5._run


@pytest.fixture(autouse=True)
def _without_child(monkeypatch):
    """A process for each file would take most of the time. Damaged HDF5 asks for `child`."""

    def run(name, content, limit, skip):
        hdf5_process.dump(content, limit, skip, out := io.BytesIO())
        return out.getvalue()

    monkeypatch.setattr(hdf5, "_run", run)


@pytest.fixture
def child(_without_child, monkeypatch):
    monkeypatch.setattr(hdf5, "_run", RUN_CHILD)


def layer(kind, name, nodes=(), **options):
    config = {"name": name, "trainable": True, **options}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": list(nodes)}


def dense(name, nodes=(), **options):
    return layer("Dense", name, nodes, units=2, use_bias=False, **options)


def start(*shape, name="in"):
    return layer("InputLayer", name, batch_input_shape=[None, *shape])


def sequential(*layers, name="chain", nodes=()):
    return layer("Sequential", name, nodes, layers=list(layers))


def functional(*layers, output, name="net", nodes=()):
    ends = {"input_layers": [[layers[0]["name"], 0, 0]], "output_layers": [output]}
    return layer("Model", name, nodes, layers=list(layers), **ends)


def on(*sources, call=0, **kwargs):
    return [[source, call, 0, kwargs] for source in sources]


def h5(config, weights=None, version="2.2.4", backend="tensorflow"):
    """`weights` holds the arrays of each outermost layer, by name."""
    with h5py.File(path := Path("model.h5"), "w") as file:
        text = config if isinstance(config, str) else json.dumps(config)
        file.attrs.update(model_config=text, keras_version=version, backend=backend)
        for name, arrays in (weights or {}).items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = np.array(list(arrays), "S")
            group.update(arrays)
    return path


def simple(kernel=A, **more):
    return h5(sequential(start(2), dense("d")), {"d": {"kernel": kernel, **more}})


def archive(config, arrays, compression=zipfile.ZIP_STORED):
    with h5py.File(weights := io.BytesIO(), "w") as file:
        file.update(arrays)
    with zipfile.ZipFile(path := Path("model.keras"), "w", compression) as out:
        out.writestr("metadata.json", '{"keras_version": "2.15.0"}')
        out.writestr("config.json", json.dumps(config))
        out.writestr("model.weights.h5", weights.getvalue())
    return path


def simple_archive(**options):
    return archive(sequential(start(2), dense("d")), {"layers/dense/vars/0": A}, **options)


def check(path, expected, x=X):
    np.testing.assert_allclose(read_keras(path).module(torch.tensor(x)), expected, rtol=1e-5)


def refused(path, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_keras(path)
    assert not isinstance(caught.value, NeedsKerasError)
    assert len(str(caught.value).splitlines()) == 2


def test_a_sequential_as_a_list_without_an_input_layer():
    config = {"class_name": "Sequential", "config": [dense("d", batch_input_shape=[32, 2])]}
    path = h5(config, {"d": {"d/kernel:0": A}}, "2.0.8")
    assert read_keras(path).shape == (2,)
    check(path, X @ A)


def test_a_sequential_that_does_not_state_its_shape():
    path = h5(sequential(dense("d")), {"d": {"kernel": A}})
    assert read_keras(path).shape is None
    check(path, X @ A)


@pytest.mark.parametrize(("version", "slope"), [("2.2.4-tf", 0.2), ("3.0.0", 1 / 6)])
def test_hard_sigmoid_goes_by_version(version, slope):
    config = sequential(start(2), layer("Activation", "a", activation="hard_sigmoid"))
    check(h5(config, version=version), np.clip(slope * X + 0.5, 0, 1))


def test_older_spellings_of_options():
    leaky = layer("LeakyReLU", "leaky", alpha=0.5)
    capped = layer("ReLU", "capped", max_value={"type": "ndarray", "value": 2.0})
    shape = layer("Reshape", "shape", target_shape={"class_name": "__tuple__", "items": [2, 1]})
    check(h5(sequential(start(2), leaky)), np.maximum(X, X / 2))
    check(h5(sequential(start(2), capped, shape)), X.clip(0, 2)[..., None])


@pytest.mark.parametrize("first", [0, 1])
def test_calls_of_a_nested_model_count_from_either_number(first):
    inner = sequential(dense("d"), nodes=[on("in"), on("chain", call=first)])
    both = layer("Subtract", "both", [[["chain", first + 1, 0, {}], ["chain", first, 0, {}]]])
    config = functional(start(2), inner, both, output=["both", 0, 0])
    check(h5(config, {"chain": {"d/kernel:0": A}}), X @ A @ A - X @ A)


def test_tensorflow_arithmetic():
    def op(name, function, node, kind="TFOpLambda"):
        return layer(kind, name, [node], function=function)

    backwards = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
    layers = [
        op("a", "math.truediv", ["in", 0, 0, {"y": 127.5, "name": None}]),
        op("b", "math.subtract", ["_CONSTANT_VALUE", -1, [1.0, 2.0], {"y": ["a", 0, 0]}]),
        op("c", "__operators__.getitem", ["b", 0, 0, {"slice_spec": backwards}], "SlicingOpLambda"),
        op("d", "nn.bias_add", ["c", 0, 0, {"bias": [3.0, 5.0], "data_format": "NHWC"}]),
        op("e", "concat", on("d", "in", axis=-1)),
    ]
    expected = np.hstack([([1, 2] - X / 127.5)[:, ::-1] + [3, 5], X])
    check(h5(functional(start(2), *layers, output=["e", 0, 0])), expected)


def test_a_frozen_layer_comes_last_in_its_nested_model():
    config = sequential(start(2), sequential(dense("a", trainable=False), dense("b"), name="inner"))
    check(h5(config, {"inner": {"first": B, "second": A}}), X @ A @ B)


def test_names_tell_what_an_older_file_does_not_record_as_frozen():
    outer = sequential(sequential(dense("a"), name="frozen"), dense("b"), name="outer")
    weights = {"outer": {"b/kernel:0": B, "a/kernel:0": A}}
    check(h5(sequential(start(2), outer), weights), X @ A @ B)


def test_bidirectional_of_keras_2_stores_one_direction():
    inner = layer("SimpleRNN", "rnn", units=1, activation="linear", use_bias=False)
    config = sequential(start(2, 1), layer("Bidirectional", "b", layer=inner, merge_mode="concat"))
    weights = {"b": {"p": [[1.0]], "q": [[2.0]], "r": [[1.0]], "s": [[3.0]]}}
    check(h5(config, weights), X @ [[2, 1], [1, 3]], X[..., None])


def test_idle_keywords_of_a_call():
    entry = dense("d", [on("in", training=False, mask=[None, None])])
    check(h5(functional(start(2), entry, output=["d", 0, 0]), {"d": {"kernel": A}}), X @ A)


def test_weight_names_split_over_attributes():
    with h5py.File(path := simple(), "a") as file:
        attributes = file["model_weights/d"].attrs
        attributes["weight_names0"] = attributes.pop("weight_names")
    check(path, X @ A)


def test_an_archive_written_on_windows():
    check(archive(sequential(start(2), dense("d")), {"layers\\dense/vars/0": A}), X @ A)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (dense("d", [on("in")], doubled=True), "Dense with doubled=True"),
        (dense("d", [on("in", training=True)]), "Dense called with training=True"),
        (dense("d", [on("in", mask=["in", 0, 0])]), "Dense called with mask"),
        (dense("d", [on("in")], activation="hard_swish"), "activation 'hard_swish'"),
        (dense("d", [on("in")]) | {"module": "__main__"}, "custom class Dense"),
        (layer("LSTM", "d", [on("in")], units=1, time_major=True), "time_major"),
        (layer("BatchNormalization", "d", [on("in")], axis=1, epsilon=1, renorm=True), "renorm"),
        (layer("TFOpLambda", "d", [["in", 0, 0, {}]], function="math.cos"), "tf.math.cos"),
        (layer("TensorFlowOpLayer", "d", [7]), "TensorFlowOpLayer"),
    ],
)
def test_what_only_keras_can_run(entry, cause):
    with pytest.raises(NeedsKerasError, match=cause):
        read_keras(h5(functional(start(2), entry, output=["d", 0, 0])))


def test_files_that_keras_3_would_misread_too():
    refused(h5(sequential(start(2)), version="1.2.2"), "Keras 1.2.2")
    convolution = layer("Conv1D", "c", filters=1, kernel_size=[2])
    refused(h5(sequential(start(2, 1), convolution), backend="theano"), "Theano")


def test_files_of_other_kinds():
    refused(Path("absent.h5"), "cannot be read")
    refused(Path(), "cannot be read")
    (path := Path("model.keras")).write_bytes(b"")
    refused(path, "is empty")
    path.write_text("a,b\n1,2\n")
    refused(path, "not a Keras model")
    with h5py.File(path, "w") as file:
        file["x"] = X
    refused(path, "holds no Keras model")
    np.savez("data.npz", x=X)
    refused(Path("data.npz"), "without config.json")


def test_weights_that_do_not_fit():
    refused(simple(np.ones((2, 3))), "kernel of 'd' is 2x3, not [?]x2")
    refused(simple(np.ones((3, 2))), "layer 'd' cannot run")
    refused(simple(np.ones((2, 2), np.int8)), "floating-point")
    refused(simple(np.array([[b"a", b"b"]] * 2)), "floating-point")
    refused(simple(bias=np.ones(2)), "'d' takes 1 arrays, and has 2")
    refused(h5(sequential(start(2)), {"gone": {"kernel": A}}), "no layer uses")
    refused(archive(sequential(start(2), dense("d")), {}), "kernel of 'd' is missing")
    broadcasting = h5(
        sequential(start(2), layer("PReLU", "p", shared_axes=None)), {"p": {"alpha": np.ones(1)}}
    )
    refused(broadcasting, "alpha has the shape")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_weights_that_are_not_finite(value):
    refused(simple(np.full((2, 2), value)), "NaN or infinite values in the kernel of 'd'")


def test_wiring_that_cannot_run():
    def wired(*layers):
        return h5(functional(start(2), *layers, output=["a", 0, 0]))

    refused(wired(layer("Add", "a", [on("in", "b")]), layer("Add", "b", [on("a")])), "own output")
    refused(wired(layer("Identity", "a", [on("absent")])), "absent")
    refused(wired(layer("Identity", "a", [on("in"), on("in")])), "never used")
    refused(wired(layer("Identity", "a", [on("in")]), layer("Identity", "a")), "same name")


@pytest.mark.parametrize(
    "growing",
    [
        layer("ZeroPadding1D", "x", padding=[0, 10**12]),
        layer("UpSampling1D", "x", size=10**12),
        layer("MaxPooling1D", "x", pool_size=[10**12], padding="same"),
        sequential(layer("Flatten", "f"), layer("RepeatVector", "x", n=10**12)),
    ],
)
def test_a_tensor_is_refused_before_it_is_made(growing):
    refused(h5(sequential(start(2, 1), growing)), "layer 'x' has a tensor of")
    module = read_keras(h5(sequential(start(None, 1), growing))).module
    with pytest.raises(InputError, match="layer 'x' has a tensor of"):
        module(torch.zeros(1, 2, 1))


def test_other_ways_to_a_huge_tensor():
    refused(h5(sequential(start(10**6, 10**6))), "has a tensor of")
    row, table = layer("Permute", "row", [on("in")], dims=[2, 1]), [on("in", "row")]
    config = functional(start(10**6, 1), row, layer("Add", "x", table), output=["x", 0, 0])
    refused(h5(config), "layer 'x' has a tensor of")
    for kind, option in [("Conv1D", "dilation_rate"), ("Conv1DTranspose", "strides")]:
        options = {"filters": 1, "kernel_size": [2], "padding": "same", option: [10**12]}
        config = sequential(start(2, 1), layer(kind, "x", use_bias=False, **options))
        refused(h5(config, {"x": {"kernel": np.ones((2, 1, 1))}}), "layer 'x' has a tensor of")


def test_limits_on_layers_and_steps(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 100)
    refused(h5(sequential(*[layer("Identity", "i")] * 101)), "101 operators")
    inner = layer("Identity", "m0")
    for level in range(8):
        name = inner["name"]
        inner["inbound_nodes"] = [on("in"), on(name)]
        inner = functional(start(None), inner, output=[name, 1, 0], name=f"m{level + 1}")
    refused(h5(inner), "operators, and the limit")
    rnn = layer("SimpleRNN", "r", units=1, use_bias=False)
    weights = {"r": {"kernel": np.ones((1, 1)), "recurrent": np.ones((1, 1))}}
    refused(h5(sequential(start(101, 1), rnn), weights), "unrolled, has 101")
    each = layer("TimeDistributed", "each", layer=layer("Identity", "i"))
    each = layer("TimeDistributed", "every", layer=each)
    refused(h5(sequential(start(20, 20, 1), each)), "unrolled, has 101")


def test_limits_on_nesting():
    config = start(2)
    for _ in range(limits.NESTING + 1):
        config = sequential(config)
    refused(h5(config), "nested 33 or more")
    refused(h5("[" * 100_000), "nested 33 or more")


@pytest.mark.usefixtures("child")
def test_limits_on_unpacked_size(monkeypatch):
    with h5py.File(path := simple(), "a") as file:
        file.create_dataset("huge", (10**6, 10**6), "f4", chunks=(100, 100))
    refused(path, "would unpack to 4,000,000,")
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10**6)
    with h5py.File(path := simple(), "a") as file:
        file.create_dataset("small", (1,), "f4", chunks=(10**7,), maxshape=(None,))
    refused(path, "would unpack to 40,000,")
    refused(archive({}, {"zeros": np.zeros(10**6)}, zipfile.ZIP_DEFLATED), "would unpack to 8,00")
    refused(simple_archive(compression=zipfile.ZIP_BZIP2), "compressed in a way")


def add_virtual(file):
    layout = h5py.VirtualLayout((2, 2), "f8")
    layout[:] = h5py.VirtualSource("other.h5", "kernel", (2, 2))
    file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.update(x=h5py.ExternalLink("other.h5", "kernel")), "an external link"),
        (lambda file: file.update(x=h5py.SoftLink("/x")), "a symbolic link"),
        (lambda file: file.update({"model_weights/x": file["/"]}), "a second link"),
        (lambda file: file.create_dataset("x", (4,), "f4", external="other"), "external storage"),
        (add_virtual, "a virtual data set"),
    ],
)
def test_content_from_elsewhere(change, cause):
    with h5py.File(path := simple(), "a") as file:
        change(file)
    refused(path, cause)


@pytest.mark.usefixtures("child")
@pytest.mark.parametrize(
    ("script", "cause"),
    [("import time; time.sleep(60)", "still reading"), ("import os; os._exit(139)", "code 139")],
)
def test_a_library_that_hangs_or_crashes(script, cause, monkeypatch):
    Path("script.py").write_text(script)
    monkeypatch.setattr(hdf5, "_SCRIPT", Path("script.py"))
    monkeypatch.setattr(hdf5, "SECONDS", 1.0 if "sleep" in script else 20.0)
    refused(simple(), cause)


@pytest.mark.usefixtures("child")
@pytest.mark.parametrize("write", [simple, simple_archive])
def test_truncated_and_mutated_files(write):
    path, random = write(), np.random.default_rng(0)
    check(path, X @ A)
    content = path.read_bytes()
    for length in (5, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        refused(path, "truncated or damaged")
    for _ in range(12):
        mutated = np.frombuffer(content, np.uint8).copy()
        mutated[random.choice(np.flatnonzero(mutated), 3)] = random.integers(256, size=3)
        path.write_bytes(mutated.tobytes())
        read_and_run(path)


def read_and_run(path):
    """Whatever is accepted must run."""
    try:
        network = read_keras(path)
    except InputError:
        return
    if network.shape is not None and None not in network.shape:
        network.module(torch.zeros(2, *network.shape))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_mutated_configurations():
    window = {"strides": [1], "padding": "same", "data_format": "channels_last"}
    steps = [
        layer("Conv1D", "c", filters=2, kernel_size=[2], use_bias=False, groups=1, **window),
        layer("AveragePooling1D", "p", pool_size=[2], **window),
        layer("Cropping1D", "x", cropping=[1, 0]),
        layer("Reshape", "r", target_shape=[-1, 2]),
        dense("d", activation="relu"),
    ]
    inner = sequential(*steps, nodes=[on("in")])
    joined = layer("Concatenate", "j", [on("chain", "chain", call=1)], axis=-1)
    text = json.dumps(functional(start(4, 1), inner, joined, output=["j", 0, 0]))
    weights = {"chain": {"c/kernel": np.ones((2, 1, 2)), "d/kernel": A}}
    assert read_keras(h5(text, weights)).module(torch.zeros(1, 4, 1)).shape == (1, 3, 4)
    values = [None, True, -1, 0, 3, 10**30, 0.5, "", "in", [], [0], [[]], {}, {"class_name": "x"}]
    random = np.random.default_rng(0)
    for _ in range(400):
        options = list(places(config := json.loads(text)))
        holder, key = options[random.integers(len(options))]
        holder[key] = values[random.integers(len(values))]
        read_and_run(h5(config, weights))
