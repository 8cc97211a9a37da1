"""Our reading of Keras files, against Keras 3 itself and against published accuracies."""

import copy
import gzip
import io
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from deepwitness.core.errors import InputError
from deepwitness.models.keras import hdf5, hdf5_process, shapes, translators
from deepwitness.models.keras.reader import NeedsKerasError, read_keras
from deepwitness.models.pytorch.activations import activate
from deepwitness.models.pytorch.recurrent import unroll

keras = pytest.importorskip("keras")
L, ops = keras.layers, keras.ops

FORMATS = ("keras", "h5")
VECTOR, SEQUENCE, IMAGE, VOLUME = (6,), (7, 4), (7, 6, 4), (5, 4, 5, 2)
FIRST = {"data_format": "channels_first"}


@pytest.fixture(autouse=True)
def _without_child(monkeypatch):
    """These files are sound, and starting a process for each would take most of the time."""

    def run(name, content, limit, skip):
        hdf5_process.dump(content, limit, skip, out := io.BytesIO())
        return out.getvalue()

    monkeypatch.setattr(hdf5, "_run", run)


def built(shape, *steps, seed=0):
    """A functional model of these steps, with weights far from their initial values."""
    x = start = keras.Input(shape)
    for step in steps:
        x = step(x)
    return randomised(keras.Model(start, x), seed)


def randomised(model, seed=0):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(random.uniform(0.5, 2, weight.shape))
        elif weight.name != "count":
            weight.assign(random.normal(0, 0.5, weight.shape))
    for layer in model._flatten_layers():
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    return model


def saved(model, suffix, folder):
    path = folder / f"model.{suffix}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(path)
    return path


def compare(model, folder, formats=FORMATS, x=None):
    if x is None:
        x = 2 * torch.randn(3, *model.input_shape[1:])
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        expected = keras.tree.flatten(model(x, training=False))
    for suffix in formats:
        network = read_keras(saved(model, suffix, folder))
        assert network.shape == tuple(model.input_shape[1:])
        for rows in (3, 1):
            result = network.module(x[:rows])
            found = list(result.values()) if isinstance(result, dict) else [result]
            for ours, theirs in zip(found, expected, strict=True):
                scale = max(1, float(theirs.abs().max()))
                torch.testing.assert_close(ours, theirs[:rows], rtol=1e-4, atol=2e-5 * scale)
    return network


def both(merge):
    return lambda x: merge([L.Dense(4)(x), L.Dense(4)(x)])


def with_state(layer, states):
    def step(x):
        summary = L.Flatten()(x)
        return layer(x, initial_state=[L.Dense(3)(summary) for _ in range(states)])

    return step


def attending(**options):
    call = {key: options.pop(key) for key in list(options) if key.startswith(("use_c", "return"))}
    return lambda x: L.MultiHeadAttention(2, 3, **options)(x, x, **call)


ACTIVATIONS = """celu elu exponential gelu hard_sigmoid hard_silu hard_tanh leaky_relu linear
    log_sigmoid log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign tanh"""
FORMS = {
    "activations": (VECTOR, lambda: [L.Dense(9, name) for name in ACTIVATIONS.split()]),
    "dense": (SEQUENCE, lambda: [L.Dense(3, use_bias=False), L.Dense(3, L.LeakyReLU(0.4))]),
    "activation layers": (
        IMAGE,
        lambda: [
            L.Activation("tanh"),
            L.ReLU(),
            L.ReLU(1.5),
            L.ReLU(negative_slope=0.2),
            L.ReLU(1.5, 0.2),
            L.ReLU(threshold=0.5),
            L.ReLU(2.0, 0.3, 0.7),
            L.LeakyReLU(0.15),
            L.ELU(0.7),
            L.PReLU(),
            L.PReLU(shared_axes=[1, 2]),
            L.Softmax(),
            L.Softmax(1),
        ],
    ),
    "convolutions 1d": (
        SEQUENCE,
        lambda: [
            L.Conv1D(3, 2, activation="relu"),
            L.Conv1D(3, 3, padding="causal", dilation_rate=2),
            L.Conv1D(3, 4, 2, "same", **FIRST),
            L.DepthwiseConv1D(3, 2, "same", 2),
            L.SeparableConv1D(3, 2, depth_multiplier=2),
            L.Conv1DTranspose(3, 3, 2, "same"),
        ],
    ),
    "convolutions 2d": (
        IMAGE,
        lambda: [
            L.Conv2D(3, (3, 2), activation="softmax"),
            L.Conv2D(3, 3, 2, "same", use_bias=False),
            L.Conv2D(3, 3, padding="same"),
            L.Conv2D(6, 2, padding="same", dilation_rate=(3, 2), groups=2),
            L.Conv2D(3, 2, (1, 2), "same", activation="softmax", **FIRST),
            L.DepthwiseConv2D(3, 2, "same", 3),
            L.DepthwiseConv2D(2, dilation_rate=2, **FIRST),
            L.SeparableConv2D(3, (2, 3), 2, "same", depth_multiplier=2, activation="elu"),
        ],
    ),
    "transposed convolutions": (
        (4, 3, 2),
        lambda: [
            *(
                L.Conv2DTranspose(2, size, stride, padding)
                for size, stride in [(3, 2), (4, 2), ((2, 1), 3), (2, 1)]
                for padding in ("valid", "same")
            ),
            L.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
            L.Conv2DTranspose(2, 4, 3, "same", output_padding=(0, 2)),
            L.Conv2DTranspose(2, 3, 2, output_padding=1, **FIRST),
            L.Conv2DTranspose(2, 2, padding="same", dilation_rate=3),
        ],
    ),
    "volumes": (
        VOLUME,
        lambda: [
            L.Conv3D(2, (2, 3, 2), 2, "same"),
            L.Conv3DTranspose(2, 2, 2),
            L.MaxPooling3D(2, padding="same"),
            L.AveragePooling3D(2, padding="same"),
            L.GlobalMaxPooling3D(),
            L.GlobalAveragePooling3D(),
            L.ZeroPadding3D(((1, 0), (0, 2), (1, 1))),
            L.Cropping3D(((1, 0), (0, 2), (1, 1))),
            L.UpSampling3D((1, 2, 3)),
        ],
    ),
    "pooling": (
        IMAGE,
        lambda: [
            layer
            for pool, whole in [
                (L.MaxPooling2D, L.GlobalMaxPooling2D),
                (L.AveragePooling2D, L.GlobalAveragePooling2D),
            ]
            for layer in (
                *(
                    pool(2),
                    pool(3, 2, "same"),
                    pool((2, 4), 1, "same"),
                    pool(2, 3, "same", **FIRST),
                ),
                *(whole(), whole(keepdims=True), whole(**FIRST)),
            )
        ],
    ),
    "sequences": (
        SEQUENCE,
        lambda: [
            L.MaxPooling1D(2, padding="same"),
            L.AveragePooling1D(4, 2, "same"),
            L.GlobalMaxPooling1D(),
            L.GlobalAveragePooling1D(**FIRST),
            L.ZeroPadding1D((1, 2)),
            L.Cropping1D((0, 2)),
            L.UpSampling1D(3),
        ],
    ),
    "normalisation": (
        IMAGE,
        lambda: [
            L.BatchNormalization(epsilon=0.1),
            L.BatchNormalization(1, scale=False),
            L.BatchNormalization(2, center=False),
            L.LayerNormalization(epsilon=0.1),
            L.LayerNormalization([1, 3], center=False),
            L.LayerNormalization(2, scale=False),
            L.Normalization(),
            L.Normalization(None),
            L.Normalization((1, 3), invert=True),
            L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
            L.Normalization(None, mean=0.5, variance=2.0),
            L.Rescaling(1 / 255, -1),
            L.Rescaling([1.0, 2.0, 3.0, 4.0], [0.0, 1.0, 0.0, 2.0]),
        ],
    ),
    "shapes": (
        IMAGE,
        lambda: [
            L.Flatten(),
            L.Flatten(**FIRST),
            L.Reshape((-1, 3)),
            L.Permute((3, 1, 2)),
            lambda x: L.RepeatVector(3)(L.Flatten()(x)),
            L.ZeroPadding2D(((1, 2), (0, 3))),
            L.ZeroPadding2D(1, **FIRST),
            L.Cropping2D(((1, 0), (2, 1))),
            L.Cropping2D(1, **FIRST),
            L.UpSampling2D((2, 3)),
            L.UpSampling2D(2, **FIRST),
            L.Identity(),
        ],
    ),
    "merging": (
        SEQUENCE,
        lambda: [
            *map(both, [L.Add(), L.Subtract(), L.Multiply(), L.Maximum(), L.Minimum()]),
            *map(both, [L.Concatenate(), L.Concatenate(1)]),
            lambda x: L.Average()([x, L.Dense(4)(x), L.Dense(4)(x)]),
            lambda x: L.Multiply()([x, L.GlobalAveragePooling1D()(x)]),
        ],
    ),
    "recurrent": (
        SEQUENCE,
        lambda: [
            L.LSTM(3),
            L.LSTM(3, "relu", "hard_sigmoid", use_bias=False, return_sequences=True),
            L.LSTM(3, go_backwards=True, return_sequences=True, return_state=True),
            L.GRU(3, dropout=0.5),
            L.GRU(3, reset_after=False, return_sequences=True),
            L.GRU(3, use_bias=False, return_state=True),
            L.SimpleRNN(3),
            L.SimpleRNN(3, None, go_backwards=True),
            with_state(L.LSTM(3), 2),
            with_state(L.GRU(3), 1),
        ],
    ),
    "wrappers": (
        SEQUENCE,
        lambda: [
            L.Bidirectional(L.LSTM(3)),
            L.Bidirectional(L.LSTM(3, return_state=True), None),
            *(L.Bidirectional(L.GRU(3, return_sequences=True), m) for m in ("sum", "ave", "mul")),
            L.Bidirectional(L.GRU(3), backward_layer=L.SimpleRNN(2, go_backwards=True)),
            with_state(L.Bidirectional(L.GRU(3)), 2),
            L.TimeDistributed(L.Dense(3, "softmax")),
            L.TimeDistributed(keras.Sequential([L.BatchNormalization(), L.Dense(2)])),
        ],
    ),
    "attention": (
        SEQUENCE,
        lambda: [
            attending(),
            attending(value_dim=5, output_shape=2, use_bias=False),
            attending(use_causal_mask=True, return_attention_scores=True),
            lambda x: L.MultiHeadAttention(2, 3)(query=x[:, :3], value=x, key=L.Dense(2)(x)),
        ],
    ),
    "arithmetic": (
        SEQUENCE,
        lambda: [
            lambda x: x / 127.5 - 1,
            lambda x: 1 - 2 * x + -x,
            lambda x: 3 / (x * x + 1) ** 2,
            lambda x: x - np.array([1, 2, 3, 4], "float32"),
            lambda x: ops.divide(ops.log(ops.exp(x) + 1), ops.sqrt(ops.square(x) + ops.abs(x) + 1)),
            *(ops.relu, ops.relu6, ops.sigmoid, ops.silu, ops.tanh, ops.gelu, ops.softmax),
            lambda x: ops.gelu(x, approximate=False),
            lambda x: ops.leaky_relu(x, 0.3),
            lambda x: ops.log_softmax(x, 1),
            lambda x: ops.clip(x, -1, 0.5),
            lambda x: ops.mean(x, 1),
            lambda x: ops.sum(x, (1, 2), keepdims=True),
            lambda x: ops.max(x, -1),
            lambda x: ops.concatenate([x, 2 * x], 1),
            lambda x: ops.stack([x[..., 2], x[..., 0]], -1),
            lambda x: ops.squeeze(ops.expand_dims(x, 2), 2),
            lambda x: ops.transpose(ops.reshape(x, (-1, 2, 14)), (0, 2, 1)),
            lambda x: x[:, 1:5:2, None, -1],
        ],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_layer_form_equals_keras(form, tmp_path):
    shape, branches = FORMS[form]
    model = built(shape, lambda x: keras.tree.flatten([branch(x) for branch in branches()]))
    network = compare(model, tmp_path)
    x = torch.randn(2, *shape, requires_grad=True)
    for output in network.module(x).values():
        assert torch.autograd.grad(output.sum(), x, retain_graph=True)[0].isfinite().all()


def test_embedding_with_a_free_length(tmp_path):
    start = keras.Input((None,), dtype="int32")
    model = randomised(keras.Model(start, L.GRU(2)(L.Embedding(9, 3)(start))))
    network = compare(model, tmp_path, x=torch.randint(9, (3, 5)).float())
    assert "int32" in network.notes[0]


def test_layers_for_training_do_nothing(tmp_path):
    needs = {"ActivityRegularization": (), "RandomFlip": (), "RandomGrayscale": ()}
    needs |= {"RandomTranslation": (0.5, 0.5)}
    needs |= {"RandomPosterization": (4,), "RandomColorJitter": ((0, 255), 0.5)}
    kinds = [kind for kind in shapes.TRAINING_ONLY if not kind.endswith(("1D", "3D"))]
    layers = [getattr(L, kind)(*needs.get(kind, (0.5,))) for kind in kinds]
    x = torch.rand(3, 6, 6, 3)
    network = compare(built((6, 6, 3), *layers), tmp_path, ["keras"], x)
    assert torch.equal(network.module(x), x)


def test_the_forms_above_cover_every_layer():
    models = []
    for shape, branches in FORMS.values():
        start = keras.Input(shape)
        models.append(keras.Model(start, keras.tree.flatten([b(start) for b in branches()])))
    seen = {type(layer).__name__ for model in models for layer in model._flatten_layers()}
    assert translators.LAYERS.keys() - seen - {*shapes.TRAINING_ONLY} == {"Embedding", "Model"}


def block(width=4):
    return built((width,), L.Dense(width, "tanh"), L.BatchNormalization(), L.Dense(width))


def test_sequential_with_and_without_an_input_layer(tmp_path):
    compare(randomised(keras.Sequential([keras.Input((4,)), block(), L.Dense(2)])), tmp_path)
    model = keras.Sequential([L.Dense(4), keras.Sequential([L.Dense(3)])])
    model.build((None, 5))
    compare(randomised(model), tmp_path)


def test_shared_layers_and_nested_models_called_twice(tmp_path):
    shared, inner, chain = L.Dense(4, "tanh"), block(), keras.Sequential([L.Dense(4, "tanh")])
    shared(keras.Input((4,)))
    compare(built((4,), shared, inner, chain, shared, chain, inner), tmp_path)
    compare(built((4,), inner, inner, chain), tmp_path)


def test_a_layer_shared_between_nested_models(tmp_path):
    shared = L.Dense(4, "tanh")
    compare(built((4,), built((4,), shared), L.Dense(4), built((4,), shared)), tmp_path)
    namesakes = [built((4,), L.Dense(4, name="same")) for _ in range(2)]
    compare(built((4,), *namesakes), tmp_path)


@pytest.mark.parametrize("frozen", ["layer", "inner", "outer", "outer but one"])
def test_frozen_parts_change_the_order_of_weights(frozen, tmp_path):
    inner = block()
    outer = built((4,), inner, L.BatchNormalization(), L.Dense(4))
    {"layer": inner.layers[1], "inner": inner}.get(frozen, outer).trainable = False
    if frozen == "outer but one":
        inner.layers[3].trainable = True
    compare(built((4,), outer), tmp_path)


def test_nested_models_with_several_inputs_and_outputs(tmp_path):
    b, a = keras.Input((4,), name="b"), keras.Input((4,), name="a")
    by_key = keras.Model({"b": b, "a": a}, {"z": L.Dense(4)(a - b), "y": L.Dense(4)(b)})
    by_place = keras.Model([b, a], [L.Dense(2)(a - b), L.Dense(3)(a)])

    def step(x):
        first = by_key({"b": x, "a": 2 * x})
        return by_place([first["z"], first["y"]])

    compare(built((4,), step), tmp_path)


def test_several_outputs_go_by_layer_name_and_odd_names_are_kept_apart(tmp_path):
    names = ["train", "a b", "a_b"]
    network = compare(built((4,), lambda x: [L.Dense(2, name=n)(x) for n in names]), tmp_path)
    assert list(network.module(torch.zeros(1, 4))) == names
    assert len(network.module.state_dict()) == 6


def test_a_trained_model_with_its_optimiser(tmp_path):
    model = built((4,), L.Dropout(0.5), L.Dense(2))
    model.compile("adam", "mse", metrics=["mae"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.train_on_batch(np.ones((2, 4)), np.ones((2, 2)))
    compare(model, tmp_path)


def random_step(random, tensors):
    """One more image, from any of those so far."""

    def pick(*options):
        return options[random.integers(len(options))]

    x = pick(*tensors)
    size = tuple(int(random.integers(1, min(3, length) + 1)) for length in x.shape[1:3])
    window = {"strides": pick(1, 2), "padding": pick("same", "valid")}
    after = pick(None, "relu", "tanh", "hard_sigmoid")
    alike = [other for other in tensors if other.shape == x.shape]
    shared = L.Dense(x.shape[-1], after)
    return pick(
        lambda: L.Conv2D(pick(1, 3), size, activation=after, use_bias=pick(True, False), **window)(
            x
        ),
        lambda: L.SeparableConv2D(2, size, depth_multiplier=pick(1, 2), **window)(x),
        lambda: L.Conv2DTranspose(2, size, **window)(x),
        lambda: pick(L.MaxPooling2D, L.AveragePooling2D)(size, **window)(x),
        lambda: L.BatchNormalization(pick(1, 2, -1), trainable=pick(True, False))(x),
        lambda: pick(L.Add, L.Maximum, L.Average, L.Concatenate)()([x, pick(*alike)]),
        lambda: L.Permute(pick((2, 1, 3), (3, 1, 2)))(x),
        lambda: shared(shared(x)),
        lambda: random_graph(random, x.shape[1:], 3)(x),
    )()


def random_graph(random, shape, steps):
    tensors = [keras.Input(shape)]
    for _ in range(steps):
        tensors.append(random_step(random, tensors[-3:]))
    return keras.Model(tensors[0], tensors[-1])


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_equal_keras(seed, tmp_path):
    random = np.random.default_rng(seed)
    shape = tuple(int(size) for size in random.integers(2, 8, 3))
    compare(randomised(random_graph(random, shape, 9), seed), tmp_path)


def test_calls_that_a_watcher_sees(tmp_path):
    steps = L.Conv1D(2, 2, activation="hard_sigmoid"), L.GRU(2), L.Dense(2, "relu"), L.Dense(2)
    module = read_keras(saved(built(SEQUENCE, *steps), "keras", tmp_path)).module
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (activate, unroll):
                seen.append((function, args[0].shape))
            return function(*args, **kwargs or {})

    x = torch.randn(5, *SEQUENCE)
    with Watcher():
        expected = module(x)
    assert seen == [(activate, (5, 6, 2)), (unroll, (5, 6, 2)), (activate, (5, 2))]
    assert [name for name, _ in module.named_children()][1:] == [step.name for step in steps]
    torch.testing.assert_close(copy.deepcopy(module).double()(x.double()).float(), expected)


class Dense(L.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


def relu(x):
    return x + 1


def test_all_that_we_lack_is_named_at_once(tmp_path):
    steps = [
        L.Lambda(lambda x: x + 1, name="shift"),
        Dense(4),
        L.Dense(4, relu),
        L.Dense(4, "sparsemax"),
        lambda x: L.Dropout(0.5)(x, training=True),
        L.LayerNormalization(axis=-1, center=False, dtype="bfloat16"),
        lambda x: L.MultiHeadAttention(1, 2)(
            x, x, attention_mask=ops.cos(x @ ops.swapaxes(x, 1, 2))
        ),
        L.LSTM(4, stateful=True),
        L.Embedding(4, 4, mask_zero=True),
        L.Masking(),
    ]
    x = start = keras.Input(batch_shape=(2, *SEQUENCE))
    for step in steps:
        x = step(x)
    with pytest.raises(NeedsKerasError, match="--trust") as caught:
        read_keras(saved(keras.Model(start, x), "keras", tmp_path))
    named = """Lambda (in 'shift')|custom class Dense|custom activation 'relu'|'sparsemax'|\
training=True|bfloat16|attention_mask|keras.ops.Cos|Masking|stateful=True|mask_zero=True"""
    assert [part for part in named.split("|") if part not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x - ops.mean(x, 0), "batch axis"),
        (lambda x: ops.mean(x), "batch axis"),
        (lambda x: x[:1, :], "batch axis"),
        (lambda x: ops.reshape(x, (-1, 4)), "batch axis"),
        (lambda x: x + np.ones((2, 1, 1, 1), "float32"), "batch axis"),
        (lambda x: L.Softmax(0)(x), "batch axis"),
        (lambda x: ops.softmax(x, None), "batch axis"),
        (lambda x: ops.transpose(x), "batch axis"),
        (lambda x: L.Softmax([1, 2])(x), "several axes"),
        (lambda x: ops.cast(x, "int32"), "int32"),
        (lambda x: L.UpSampling2D(interpolation="bilinear")(x), "interpolation='bilinear'"),
        (lambda x: L.Dense(2, lora_rank=1)(x), "lora_rank"),
    ],
)
def test_forms_that_are_refused(step, cause, tmp_path):
    with pytest.raises(NeedsKerasError, match=cause):
        read_keras(saved(built(IMAGE, step), "keras", tmp_path))


def test_quantised_models_are_refused_and_mixed_precision_is_noted(tmp_path):
    model = built(VECTOR, L.Dense(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.quantize("int8")
    with pytest.raises(NeedsKerasError, match="Quantiz"):
        read_keras(saved(model, "keras", tmp_path))
    mixed = built(VECTOR, L.Dense(2, dtype="mixed_float16"))
    assert "mixed_float16" in read_keras(saved(mixed, "keras", tmp_path)).notes[0]


def test_weights_only(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        block().save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(InputError, match=r"(?s)weights only.*load_weights.*--weights"):
        read_keras(path)


def test_the_content_decides_and_keras_is_not_imported(tmp_path):
    saved(block(), "keras", tmp_path).rename("model.h5")
    script = (
        "import json, pathlib, sys; from deepwitness.models.keras.reader import read_keras;"
        "shape = read_keras(pathlib.Path('model.h5')).shape;"
        "print(json.dumps([shape, [name for name in ('keras', 'h5py') if name in sys.modules]]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == [[4], []]


def accuracy(path, x, labels):
    network = read_keras(path)
    x = torch.tensor(x, dtype=torch.float32).reshape(-1, *network.shape)
    with torch.no_grad():
        predicted = torch.cat([network.module(batch).argmax(1) for batch in x.split(250)])
    return round(100 * float(np.mean(predicted.numpy() == labels)), 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("keras/deephunter/lenet1.h5", 97.55),
        ("keras/deephunter/lenet5.h5", 98.97),
        ("keras/testrnn/mnist_lstm.h5", 98.71),
        ("deepconcolic/mnist_complicated.h5", 99.38),
    ],
)
def test_published_mnist_accuracy(published, name, expected):
    def idx(kind, offset):
        content = gzip.decompress((published / f"mnist/t10k-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    x, labels = idx("images-idx3", 16).reshape(-1, 784) / 255, idx("labels-idx1", 8)
    assert accuracy(published / name, x, labels) == expected


def test_published_resnet_accuracy(published):
    with np.load(published / "cifar10/test_first1000.npz") as data:
        x = (data["x"] - [125.307, 122.95, 113.865]) / [62.9932, 62.0887, 66.7048]
        assert accuracy(published / "keras/deephunter/resnet.h5", x, data["y"]) == 91.5


def test_the_paper_network_equals_tensorflow(published):
    network = read_keras(published / "deepconcolic/mnist_complicated.h5")
    with np.load(published / "deepconcolic/mnist_complicated.reference.npz") as data:
        x = torch.tensor(data["x"]).reshape(-1, *network.shape)
        x = x.float() if x.is_floating_point() else x / 255
        np.testing.assert_allclose(network.module(x), data["outputs"], atol=1e-5)


def test_the_published_weights_only_file(published):
    with pytest.raises(InputError, match="weights only"):
        read_keras(published / "keras/deepxplore/Model3.h5")
