"""Models of several inputs and outputs. Each form computes the same formula, known in NumPy."""

import json
import threading
import warnings
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from deepwitness import InputError
from deepwitness.core.batch import Batch
from deepwitness.core.model import Access
from deepwitness.models.loader import load_model
from deepwitness.models.source_choice import open_source
from deepwitness.tasks.classification import Classification

RANDOM = np.random.default_rng(0)
FIRST, TABLE, LAST = (
    RANDOM.normal(size=shape).astype(np.float32) for shape in ((4, 6), (5, 6), (6, 3))
)
X, IDS = RANDOM.random((9, 4), np.float32), RANDOM.integers(5, size=9)
BATCH = Batch(torch.from_numpy(X), {"ids": torch.from_numpy(IDS)})


def formula(ids, x):
    hidden = x @ FIRST + TABLE[ids]
    return {"hidden": hidden, "logits": np.maximum(hidden, 0) @ LAST}


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.Parameter(torch.tensor(own)) for own in (FIRST, LAST))
        self.table = nn.Embedding.from_pretrained(torch.tensor(TABLE))
        self.eval()

    def forward(self, ids: Tensor, x: Tensor, gain: float = 1.0, bias: Tensor | None = None):
        hidden = x @ self.first + self.table(ids)
        logits = hidden.relu() @ self.last * gain
        if bias is not None:
            logits = logits + bias
        return {"hidden": hidden, "logits": logits}


def keras_model(as_dict):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    ids = keras.Input((), dtype="int64", name="ids")
    x = keras.Input((4,), name="x")
    first, table = layers.Dense(6, use_bias=False), layers.Embedding(5, 6)
    last = layers.Dense(3, use_bias=False, name="c" if as_dict else "logits")
    hidden = layers.Add(name="d" if as_dict else "hidden")([first(x), table(ids)])
    logits = last(layers.ReLU()(hidden))
    for layer, weight in ((first, FIRST), (table, TABLE), (last, LAST)):
        layer.set_weights([weight])
    if as_dict:
        return keras.Model({"x": x, "ids": ids}, {"logits": logits, "hidden": hidden})
    return keras.Model([ids, x], [hidden, logits])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        ids = {"name": "ids", "datatype": "INT64", "shape": [-1, 1]}
        self.reply({"inputs": [ids, {"name": "x", "datatype": "FP32", "shape": [-1, 4]}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ids, x = (np.reshape(own["data"], own["shape"]) for own in request["inputs"])
        outputs = [
            {"name": name, "datatype": "FP32", "shape": values.shape, "data": values.tolist()}
            for name, values in formula(ids[:, 0], x).items()
        ]
        self.reply({"outputs": outputs})

    def reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v2/models/m"
        server.shutdown()


@pytest.fixture(scope="module")
def forms(url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")

    def exported():
        return torch.export.export(Shop(), (BATCH.context["ids"][:2], BATCH.inputs[:2]))

    def saved_program():
        torch.export.save(exported(), folder / "m.pt2")
        return folder / "m.pt2"

    def saved_keras(suffix):
        keras_model(as_dict=False).save(folder / f"m.{suffix}")
        return folder / f"m.{suffix}"

    def untranslated():
        model = keras_model(as_dict=True)
        model.save = None
        return model

    return {
        "module": Shop,
        "program": exported,
        "pt2": saved_program,
        "script": lambda: torch.jit.script(Shop()),
        "keras": lambda: saved_keras("keras"),
        "keras list": lambda: keras_model(as_dict=False),
        "keras dict": lambda: keras_model(as_dict=True),
        "keras untranslated": untranslated,
        "function": lambda: formula,
        "keywords": lambda: lambda x, /, unused=0, *, ids: formula(ids, x),
        "served": lambda: url,
    }


BLACK_BOXES = ["function", "keywords", "served"]
DECLARING = ["program", "pt2", "keras", "keras list", "keras dict", "keras untranslated", "served"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", sorted({"module", "script", *DECLARING, *BLACK_BOXES}))
def test_each_form_runs_in_its_context(forms, form):
    source, expected = open_source(forms[form]()), formula(IDS, X)
    if form in DECLARING:
        assert load_model(source).preprocessing.data_shape == (4,)
    source.choose_input(None, {"x": X.dtype, "ids": IDS.dtype, "unrelated": X.dtype})
    assert (source.input_name, source.context_names) == ("x", ("ids",))
    model = load_model(source, (4,), samples=BATCH)
    assert Access.GRAPH not in model.access
    assert source.batch is None

    outputs = model.predict(BATCH).outputs
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, atol=1e-5)
    np.testing.assert_allclose(model.scores(BATCH), expected["logits"], atol=1e-5)
    with pytest.raises(InputError, match="the data has no ids"):
        model.scores(BATCH.inputs)
    with pytest.raises(InputError, match=r"ids.*shape 2"):
        model.predict(Batch(BATCH.inputs, {"ids": torch.zeros(9, 2, dtype=torch.int64)}))
    if form in BLACK_BOXES:
        return

    points = BATCH.inputs.clone().requires_grad_()
    trace = model.run_for_gradients(BATCH.with_inputs(points), leak=False)
    (gradient,) = torch.autograd.grad(trace.scores[:, 0].sum(), points)
    np.testing.assert_allclose(trace.pre_activations[0].detach(), expected["hidden"], atol=1e-5)
    by_hand = ((expected["hidden"] > 0) * LAST[:, 0]) @ FIRST.T
    np.testing.assert_allclose(gradient, by_hand, atol=1e-5)


def test_a_suite_recognises_its_model_whichever_rows_come_first():
    stored = json.loads(json.dumps(load_model(Shop(), (4,), samples=BATCH).describe()))
    later = BATCH[IDS[0] != IDS]
    assert (stored["input"], stored["context"]) == ("x", ["ids"])
    assert load_model(Shop(), (4,), samples=later, stored=stored).matches(stored)

    class Shifted(Shop):
        def forward(self, ids, x):
            return super().forward((ids + 1) % 5, x)

    assert not load_model(Shifted(), (4,), samples=later, stored=stored).matches(stored)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["module", "script"])
def test_an_input_with_a_default_is_used_if_the_data_has_it(forms, form):
    source, bias = open_source(forms[form]()), RANDOM.normal(size=(9, 3)).astype(np.float32)
    arrays = {"x": X.dtype, "ids": IDS.dtype, "bias": bias.dtype}
    with pytest.raises(InputError, match=r"(?s)ids, x, bias, of which x, bias are.*--input"):
        source.choose_input(None, arrays)
    with pytest.raises(InputError, match="no input of Shop named"):
        source.choose_input("image", arrays)
    batch = Batch(torch.from_numpy(bias), {"x": BATCH.inputs, **BATCH.context})
    model = load_model(source, (3,), samples=batch, input_name="bias")
    np.testing.assert_allclose(model.scores(batch), formula(IDS, X)["logits"] + bias, atol=1e-5)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.last = nn.Linear(4, 5), nn.Linear(2, 7), nn.Linear(12, 3)

    def forward(self, x, extra):
        return self.last(torch.cat([self.left(x).relu(), self.right(extra).tanh()], 1))


def test_a_context_in_float64_reaches_a_module_in_float32():
    module, extra = Towers().eval(), torch.rand(9, 2, dtype=torch.float64)
    batch = Batch(BATCH.inputs, {"extra": extra})
    model = load_model(module, (4,), samples=batch)
    torch.testing.assert_close(model.scores(batch), module(BATCH.inputs, extra.float()))


def test_only_the_inputs_that_need_it_are_cast():
    class Timed(Shop):
        def forward(self, ids, x, gain, time):
            return super().forward(ids, x * gain)["logits"] + (time - 2**30).float()

    context = {
        "ids": BATCH.context["ids"].to(torch.int8),
        "gain": torch.ones(9, 1, dtype=torch.float64),
        "time": torch.full((9, 1), 2**30 + 1, dtype=torch.float64),
    }
    source = load_model(Timed(), (4,), samples=Batch(BATCH.inputs, context)).source
    assert source.run(X, context) == pytest.approx(formula(IDS, X)["logits"] + 1, abs=1e-5)


def test_a_number_in_a_trace_does_not_set_the_type_of_its_inputs():
    class Halved(Shop):
        def forward(self, ids, x):
            return super().forward(ids, x * 0.5)["logits"]

    with warnings.catch_warnings(action="ignore"):
        trace = torch.jit.trace(Halved(), (BATCH.context["ids"], BATCH.inputs))
    outputs = load_model(trace, (4,), samples=BATCH).source.run(X, BATCH.context)
    assert outputs == pytest.approx(formula(IDS, X / 2)["logits"], abs=1e-5)


@pytest.mark.parametrize("lengths", [[4, 2, 3], [4] * 10 + [2] * 10], ids=["mixed", "sorted"])
def test_a_model_that_cuts_a_batch_to_its_longest_row_is_run_row_by_row(lengths):
    def total(x, length):
        return x[:, : length.max()].sum(1, keepdims=True) * [1, -1]

    batch = Batch(torch.ones(len(lengths), 4), {"length": torch.tensor(lengths)})
    source = load_model(total, (4,), samples=batch).source
    assert source.run(batch.inputs.numpy(), batch.context)[:, 0].tolist() == lengths


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_layer_computes_with_an_input_of_whole_numbers():
    keras = pytest.importorskip("keras")
    x, age = keras.Input((4,), name="x"), keras.Input((1,), dtype="int32", name="age")
    joined = keras.layers.Concatenate()([x, keras.layers.BatchNormalization()(age)])
    keras.Model([x, age], last := keras.layers.Dense(2)(joined)).save("m.keras")
    batch = Batch(BATCH.inputs, {"age": BATCH.context["ids"]})
    expected = keras.Model([x, age], last).predict_on_batch([X, IDS[:, None]])
    scores = load_model("m.keras", (4,), samples=batch).scores(batch)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_large_ids_are_not_rounded():
    ids = torch.tensor([2**40 + 1, 2**40 + 2])
    batch = Batch(torch.ones(2, 2), {"ids": ids})
    model = load_model(lambda x, ids: x * np.eye(2)[ids % 2], (2,), samples=batch)
    assert model.original_answers(batch).tolist() == [1, 0]


def test_a_context_that_the_declared_type_cannot_hold_is_refused(url):
    with pytest.raises(InputError, match=r"input ids .* takes int64, which cannot hold .* 0\.5"):
        load_model(url, (4,), samples=Batch(BATCH.inputs, {"ids": torch.full((9,), 0.5)}))


@dataclass
class Result:
    hidden: Tensor
    logits: Tensor


@pytest.mark.parametrize(
    ("pack", "names"),
    [(Result, ["hidden", "logits"]), (lambda hidden, logits: (hidden, logits), ["0", "1"])],
)
def test_outputs_are_named_by_their_container(pack, names):
    class Packed(Shop):
        def forward(self, ids, x):
            return pack(**super().forward(ids, x))

    prediction = load_model(Packed(), (4,), samples=BATCH).predict(BATCH)
    assert list(prediction.outputs) == names
    assert prediction.answers.tolist() == formula(IDS, X)["logits"].argmax(1).tolist()


class Summed(Classification):
    def read_outputs(self, outputs):
        return outputs["logits"] + outputs["hidden"][:, :3]


@pytest.mark.parametrize("form", ["module", "function", "served"])
def test_a_task_may_read_several_outputs(forms, form):
    model, outputs = load_model(forms[form](), (4,), samples=BATCH, task=Summed()), formula(IDS, X)
    expected = outputs["logits"] + outputs["hidden"][:, :3]
    np.testing.assert_allclose(model.scores(BATCH), expected, atol=1e-5)
    assert model.original_answers(BATCH).tolist() == expected.argmax(1).tolist()
    assert (Access.GRADIENTS in model.access) == (form == "module")
    assert not any("is taken" in note for note in model.source.notes)
