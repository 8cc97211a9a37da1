import contextlib
import copy
import io
import json
import pickle
import random
import warnings
import zipfile
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.models.pytorch.program import from_exported, read_program
from tests.models import damage
from tests.models.stored_modules import SEEN, Cnn, Function, Lstm, Mlp, Transformer

GRAPH = "model/models/model.json"
WEIGHTS = "model/data/weights/model_weights_config.json"


def export(module, *example, free=None, decompose=False):
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, example, dynamic_shapes=free and (free,))
        return program.run_decompositions() if decompose else program


def save(program, folder):
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


@pytest.fixture(params=["file", "object"])
def read(request, tmp_path):
    if request.param == "object":
        return from_exported
    return lambda program: read_program(save(program, tmp_path), trust=False)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    torch.manual_seed(0)
    program = export(Cnn().eval(), torch.rand(2, *Cnn.shape))
    return save(program, tmp_path_factory.mktemp("sound"))


def edited(path, folder, change, member=GRAPH):
    contents = damage.members(path)
    document = json.loads(contents[member])
    change(document)
    return damage.write_zip(folder / "edited.pt2", contents | {member: json.dumps(document)})


def with_node(path, folder, target, **arguments):
    node = {
        "target": target,
        "inputs": [{"name": name, "arg": value} for name, value in arguments.items()],
        "outputs": [{"as_tensor": {"name": "added"}}],
    }
    return edited(path, folder, lambda d: d["graph_module"]["graph"]["nodes"].append(node))


@pytest.mark.parametrize("kind", SEEN)
@pytest.mark.parametrize("batch", [1, 2, None])
def test_equals_the_module_and_shows_its_calls(read, kind, batch):
    module = kind().eval()
    free = None if batch else {0: Dim.DYNAMIC}
    network = read(export(module, torch.rand(batch or 2, *kind.shape), free=free))
    assert (network.shape, network.notes) == (kind.shape, [])
    assert network.batch == (batch if kind is Transformer else None)
    for count in [network.batch] if network.batch else [1, 7]:
        inputs = torch.randn(count, *kind.shape, requires_grad=True)
        outputs = network.module.train().eval()(inputs), module(inputs)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(output[:, 0].sum(), inputs) for output in outputs))
    name, times = SEEN[kind]
    assert len(damage.calls_of(network.module, inputs).results(name)) == times


@pytest.mark.parametrize(("kind", "decompose"), [(Cnn, False), (Cnn, True), (Lstm, False)])
def test_training_mode_runs_in_eval_form(read, kind, decompose):
    module, inputs = kind(), torch.randn(4, *kind.shape)
    network = read(export(module, inputs, decompose=decompose))
    before = copy.deepcopy(network.module.state_dict())
    assert_close(network.module.train()(inputs), module.eval()(inputs))
    assert_close(network.module.state_dict(), before, rtol=0, atol=0)
    assert "training mode" in network.notes[0]


def test_norms_without_running_statistics_keep_using_the_inputs(read):
    module = nn.Sequential(nn.InstanceNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    inputs = torch.randn(3, 2, 5)
    network = read(export(module.eval(), inputs))
    assert_close(network.module(inputs), module(inputs))
    assert (network.batch, network.notes) == (3, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: x.softmax(0),
        lambda x: x.cumsum(0),
        lambda x: torch.where(x.max() > 1e6, x / 255, x),
        lambda x: x.flip(0) * 0,
        lambda x: x.sum(0),
    ],
)
def test_a_batch_stays_fixed_if_its_rows_may_mix(function):
    network = from_exported(export(Function(function), torch.rand(1, 6)))
    assert network.batch == 1
    with pytest.raises(ValueError, match="exported with size 1"):
        network.module(torch.rand(2, 6))


def test_free_axes_keep_their_range(read):
    def function(x):
        return x.reshape(x.shape[0], 3 * x.shape[2]) / (x.shape[2] // 2 + 1) ** 0.5

    free = {0: Dim.DYNAMIC, 2: Dim("length", min=6, max=40)}
    network = read(export(Function(function), torch.rand(2, 3, 8), free=free))
    assert (network.shape, network.batch) == ((3, None), None)
    inputs = torch.rand(5, 3, 21)
    assert_close(network.module(inputs), function(inputs))
    with pytest.raises(ValueError, match="sizes 6 to 40, not 41"):
        network.module(torch.rand(5, 3, 41))


def test_outputs_keep_their_structure(read):
    def function(x):
        return {"logits": x.clamp(max=float("inf")), "more": (x.max(1)[1], None, *x.chunk(2, 1))}

    inputs = torch.rand(2, 4)
    assert_close(read(export(Function(function), inputs)).module(inputs), function(inputs))


def test_a_named_tuple_is_a_tuple():
    pair, inputs = namedtuple("Pair", "a b"), torch.rand(2, 4)
    network = from_exported(export(Function(lambda x: pair(x + 1, x * 2)), inputs))
    assert_close(network.module(inputs), (inputs + 1, inputs * 2))


def test_the_input_is_converted_and_never_changed(read):
    network = read(export(Function(lambda x: x.view(-1, 6).sub_(1).float()), torch.rand(2, 2, 3)))
    for inputs in (torch.ones(4, 2, 3), torch.ones(4, 3, 2).mT, torch.ones(4, 2, 3).double()):
        assert_close(network.module(inputs), torch.zeros(4, 6))
        assert inputs.eq(1).all()


def test_a_file_and_its_object_have_the_same_weights(tmp_path):
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    module[1].weight = module[0].weight
    program = export(module, torch.rand(2, 3).double())
    networks = from_exported(program), read_program(save(program, tmp_path), trust=False)
    assert_close(*(list(network.module.state_dict().values()) for network in networks))


def test_takes_one_batch_of_real_numbers(read):
    class Scaled(nn.Module):
        def forward(self, x, factor):
            return x * factor

    inputs = torch.rand(2, 3)
    assert_close(read(export(Scaled(), inputs, 3)).module(inputs), inputs * 3)
    with pytest.raises(InputError, match=r"takes factor as a tensor of shape \(3,\)"):
        read(export(Scaled(), inputs, inputs[0].clone()))
    with pytest.raises(InputError, match="not a batch"):
        read(export(nn.ReLU(), inputs[0]))
    with pytest.raises(InputError, match=r"takes torch\.int64"):
        read(export(nn.Embedding(3, 2), inputs.long()))


def test_higher_order_operators_need_trust(tmp_path):
    def function(x):
        with torch.no_grad():
            scale = x.abs().sum(1, keepdim=True)
        return torch.cond(x.sum() > 0, lambda x: x.relu(), lambda x: x.tanh(), (x / scale,))

    path = save(export(Function(function), torch.rand(2, 3)), tmp_path)
    with pytest.raises(InputError, match=r"(?s)higher_order.*--trust"):
        read_program(path, trust=False)
    module, inputs = read_program(path, trust=True).module, torch.rand(2, 3)
    scaled = inputs / inputs.sum(1, keepdim=True)
    assert_close([module(inputs), module(-inputs)], [scaled, -scaled.tanh()])
    assert damage.calls_of(module, inputs).results("relu")


@pytest.mark.parametrize(
    "target",
    [
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten._print.default",
        "torch.ops.aten.set_.source_Tensor",
        "torch.ops.aten._reshape_alias.default",
        "torch.ops.aten.mul.left_t",
        "torch.ops.aten.relu.op",
        "torch.ops.prims.add.default",
        "torch.load",
        "_operator.attrgetter",
        "math.factorial",
    ],
)
def test_only_plain_operators_run_without_trust(sound, tmp_path, target):
    with pytest.raises(InputError, match="--trust"):
        read_program(with_node(sound, tmp_path, target), trust=False)


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        ("torch.ops.aten.ones.default", {"size": {"as_ints": [2**15, 2**15]}}),
        ("torch.ops.aten.arange.default", {"end": {"as_int": 2**33}}),
        (
            "torch.ops.aten.repeat.default",
            {"self": {"as_tensor": {"name": "x"}}, "repeats": {"as_ints": [1, 1, 2**12, 2**12]}},
        ),
        ("_operator.pow", {"a": {"as_int": 9}, "b": {"as_int": 2**60}}),
        ("_operator.mul", {"a": {"as_ints": [1]}, "b": {"as_int": 2**40}}),
    ],
)
def test_huge_results_are_refused_before_they_are_made(sound, tmp_path, target, arguments):
    with pytest.raises(InputError, match=r"the limit is|computes a size"):
        read_program(with_node(sound, tmp_path, target, **arguments), trust=False)


def test_limits_on_the_archive(sound, tmp_path, monkeypatch):
    contents = damage.members(sound)
    nested = damage.write_zip(tmp_path / "nested.pt2", contents | {GRAPH: "[" * 100_000})
    with pytest.raises(InputError, match="nested"):
        read_program(nested, trust=False)
    monkeypatch.setattr(limits, "NODES", 5)
    with pytest.raises(InputError, match="operators"):
        read_program(sound, trust=False)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    contents["model/extra/zeros"] = bytes(10**7)
    bomb = damage.write_zip(tmp_path / "bomb.pt2", contents, zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match="would unpack"):
        read_program(bomb, trust=True)


def test_no_pickle_runs_without_trust(sound, tmp_path):
    marker, contents = tmp_path / "marker", damage.members(sound)
    torch.save(damage.Payload(marker), saved := io.BytesIO())
    others = "data/weights/model.pt data/constants/model.pt data/constants/opaque_obj_0 data.pkl"
    for payload in (saved.getvalue(), pickle.dumps(damage.Payload(marker))):
        for member in (*contents, *(f"model/{name}" for name in others.split())):
            path = damage.write_zip(tmp_path / "laced.pt2", contents | {member: payload})
            with contextlib.suppress(InputError):
                read_program(path, trust=False)
    assert not marker.exists()

    config = json.loads(contents[WEIGHTS])
    entry = config["config"]["first.weight"]
    entry["use_pickle"] = True
    contents[WEIGHTS] = json.dumps(config)
    contents[f"model/data/weights/{entry['path_name']}"] = saved.getvalue()
    damage.write_zip(path, contents)
    with pytest.raises(InputError, match=r"(?s)pickled weights.*--trust"):
        read_program(path, trust=False)
    assert not marker.exists()
    with contextlib.suppress(InputError):
        read_program(path, trust=True)
    assert marker.exists()


def test_a_symbolic_size_is_never_evaluated(sound, tmp_path):
    def change(document):
        size = {"as_expr": {"expr_str": "open('marker', 'w')", "hint": {"as_int": 8}}}
        document["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][2] = size

    assert read_program(edited(sound, tmp_path, change), trust=False).shape == (2, None, 8)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["serialized_exported_program.json", "version"], "older PyTorch"),
        (["m/archive_format", "m/data/aotinductor/model/model.so"], "only compiled code"),
    ],
)
def test_other_layouts_need_trust(tmp_path, names, message, capfd):
    path = damage.write_zip(tmp_path / "other.pt2", dict.fromkeys(names, "pt2"))
    with pytest.raises(InputError, match=rf"(?s){message}.*--trust"):
        read_program(path, trust=False)
    with pytest.raises(InputError, match="cannot load it"):
        read_program(path, trust=True)
    assert capfd.readouterr() == ("", "")


def test_damaged_bytes_never_change_the_result(tmp_path):
    def read(path):
        return read_program(path, trust=False)

    damage.check_refuses_what_is_no_model(read, tmp_path)
    module, inputs = Mlp().eval(), torch.rand(2, 5)
    for network in damage.survivors(read, save(export(module, inputs), tmp_path)):
        assert_close(network.module(inputs), module(inputs))


def places(item):
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            if key not in ("metadata", "tensor_values"):
                yield item, key
                yield from places(item[key])


@pytest.mark.parametrize("member", [GRAPH, WEIGHTS])
def test_damaged_json_ends_in_our_error_or_a_module_that_runs(sound, tmp_path, member):
    rng = random.Random(0)

    def change(document):
        parent, key = rng.choice(list(places(document)))
        parent[key] = rng.choice([0, -1, 3, 2**31, 2**70, 0.5, None, True, "x", [], {}, [0]])

    for _ in range(150):
        with contextlib.suppress(InputError):
            network = read_program(edited(sound, tmp_path, change, member), trust=False)
            network.module(torch.rand(network.batch or 3, *network.shape))
