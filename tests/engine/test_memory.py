"""A run goes on with halved batches when memory runs out outside a forward pass."""

import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.attacks.parts.trial import Trial
from deepwitness.cli.main import main
from deepwitness.core import memory
from deepwitness.engine.recorder import Recorder
from deepwitness.engine.selection import Pool
from deepwitness.graph.network import Graph
from deepwitness.models import devices
from deepwitness.models.loader import load_model
from deepwitness.models.views import black_box
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.mutation.graph_mutants import GraphMutants
from deepwitness.verification import seed_bounds
from tests.engine.test_time_limits import network, pictures

ROOM = 8


class Allocator:
    """Runs out of memory, as a GPU does, for more than `room` rows."""

    def __init__(self, room=ROOM):
        self.room, self.refusals = room, 0

    def __call__(self, rows):
        if len(rows) > self.room:
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def in_backward_passes(monkeypatch):
    allocate, run = Allocator(), Graph.run

    def hooked(graph, inputs, *more):
        if inputs.requires_grad:
            inputs.register_hook(allocate)
        return run(graph, inputs, *more)

    monkeypatch.setattr(Graph, "run", hooked)
    return allocate


def test_an_attack_breaks_the_same_inputs(request):
    given = network(), pictures(40), 0.03
    whole = deepwitness.attack(*given, attack="bim")
    allocate = request.getfixturevalue("in_backward_passes")
    halved = deepwitness.attack(*given, attack="bim")
    assert allocate.refusals
    assert 0 < halved.robust < 40
    assert [each.row for each in halved.breaks] == [each.row for each in whole.breaks]
    assert (halved.unattacked, halved.stop_reason) == (0, "complete")


@pytest.mark.parametrize("generator", ["auto", "dlfuzz"])
def test_a_search_goes_on(in_backward_passes, generator):
    result = deepwitness.test(network(), pictures(40), 0.1, generator=generator, max_steps=4)
    assert in_backward_passes.refusals
    assert result.failures
    assert deepwitness.replay(result.suite, model=network()).passed


def test_training_goes_on(in_backward_passes):
    assert deepwitness.harden(network(), pictures(200), 0.1, max_steps=2, attacked=4).steps == 2
    assert in_backward_passes.refusals


def test_mutants_have_the_same_fate(monkeypatch):
    given = network(), pictures(20), 0.05
    options = {"mutants": 6, "max_steps": 10, "mutation_rate": 0.5}
    whole, in_pass, in_gradient = deepwitness.mutate(*given, **options), Allocator(), Allocator(4)
    run = GraphMutants.run

    def limited(mutants, batch):
        in_pass(batch)
        if batch.inputs.requires_grad:
            batch.inputs.register_hook(in_gradient)
        return run(mutants, batch)

    monkeypatch.setattr(GraphMutants, "run", limited)
    halved = deepwitness.mutate(*given, **options)
    assert min(in_pass.refusals, in_gradient.refusals, whole.killed) > 0
    assert [each.state for each in halved.details] == [each.state for each in whole.details]


def test_coverage_goes_on_where_the_traces_do_not_fit(monkeypatch):
    given, options = (network(), pictures(40)), {"criterion": "nc,kmnc", "train": pictures(30)}
    whole, allocate, run = deepwitness.cover(*given, **options), Allocator(), GraphModel.run
    monkeypatch.setattr(GraphModel, "run", lambda own, x, *more: allocate(x) or run(own, x, *more))
    assert deepwitness.cover(*given, **options).criteria == whole.criteria
    assert allocate.refusals


@pytest.mark.parametrize("by", ["margin", "coverage"])
def test_a_selection_goes_on_where_the_traces_do_not_fit(monkeypatch, by):
    given, allocate, run = (network(), pictures(20)), Allocator(), Pool.run
    whole = deepwitness.select(*given, by=by, top=1)
    monkeypatch.setattr(Pool, "run", lambda own, rows: allocate(rows) or run(own, rows))
    assert deepwitness.select(*given, by=by, top=1).rows == whole.rows
    assert allocate.refusals


def test_the_command_line_does_not_call_a_lack_of_memory_a_bug(monkeypatch, capsys):
    monkeypatch.setattr("deepwitness.cli.execution.call", lambda *_, **__: Allocator(0)([1]))
    with pytest.raises(SystemExit) as ending:
        main(["cover", "model.onnx", "data.npy"])
    assert ending.value.code == 2
    assert capsys.readouterr().err.startswith("error: memory has run out (CUDA out of memory")


@pytest.mark.parametrize(
    ("message", "is_about_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("Invalid buffer size: 18.00 GiB", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_libraries_of_a_gpu_have_their_own_words(message, is_about_memory):
    assert memory.lacks_memory(RuntimeError(message)) == is_about_memory


def test_an_attacks_state_is_halved_until_nothing_fits(monkeypatch):
    allocate, state = Allocator(), Trial.state
    monkeypatch.setattr(Trial, "state", lambda own, **more: allocate(own) or state(own, **more))
    assert deepwitness.attack(network(), pictures(40), 1, attack="apgd").robust == 0
    assert allocate.refusals
    allocate.room = 0
    with pytest.raises(InputError, match="too little memory for one input"):
        deepwitness.attack(network(), pictures(40), 1, attack="apgd")


def test_bounds_prove_the_same_inputs(monkeypatch):
    given = network(), pictures(20), "4/255"
    whole, allocate, bound = deepwitness.verify(*given), Allocator(2), seed_bounds.bound_roots
    monkeypatch.setattr(seed_bounds, "bound_roots", lambda *all_: allocate(all_[0]) or bound(*all_))
    assert deepwitness.verify(*given).verdicts == whole.verdicts
    assert allocate.refusals


def test_a_half_stored_batch_ends_the_run(monkeypatch):
    allocate = Allocator()
    monkeypatch.setattr(Recorder, "add_witnesses", lambda _, cases, *more: allocate(cases))
    with pytest.raises(InputError, match="memory"):
        deepwitness.test(network(), pictures(40), 0.1, max_steps=1)
    assert allocate.refusals == 1


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 8192),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                "sys/fs/cgroup/pod/memory.max": "5000",
                "sys/fs/cgroup/pod/memory.current": "4000",
                "sys/fs/cgroup/pod/memory.stat": "anon 3500\ninactive_file 500",
            },
            1500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
            },
            1200,
        ),
    ],
)
def test_free_memory_is_the_least_of_the_hosts_and_the_containers(tmp_path, files, free):
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.free_bytes(tmp_path) == free


def test_a_batch_fits_the_free_memory(monkeypatch):
    assert load_model(network(), (1, 8, 8)).batch_size == 512
    monkeypatch.setattr(black_box, "host_values", lambda: 2**17 / devices.BYTES_PER_VALUE)
    # One input has from 92 to 256 values in all its layers, and 4,096 values fit.
    assert load_model(network(), (1, 8, 8)).batch_size in (16, 32)
