import copy
import pickle
import warnings

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from deepwitness.core.errors import InputError
from deepwitness.models.pytorch.script import from_script, read_script
from tests.models import damage
from tests.models.stored_modules import SEEN, Cnn, Lstm, Mlp


def compiled(module, how="script", path=None):
    with warnings.catch_warnings(action="ignore"):
        if how == "trace":
            result = torch.jit.trace(module, torch.rand(2, *module.shape), check_trace=False)
        else:
            result = torch.jit.script(module)
        if how == "freeze":
            result = torch.jit.freeze(result)
        if path:
            torch.jit.save(result, path)
    return result


@pytest.mark.parametrize("kind", SEEN)
@pytest.mark.parametrize("how", ["trace", "script", "freeze"])
def test_equals_the_module_and_shows_its_calls(tmp_path, kind, how):
    module, path = kind().eval(), tmp_path / "model.pt"
    for network in (from_script(compiled(module, how, path)), read_script(path, trust=True)):
        assert (network.shape, network.batch, network.notes) == (None, None, [])
        inputs = torch.randn(5, *kind.shape, requires_grad=True)
        outputs = network.module.train().eval()(inputs), module(inputs)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(output[:, 0].sum(), inputs) for output in outputs))
        name, times = SEEN[kind]
        assert len(damage.calls_of(network.module, inputs).results(name)) == times


@pytest.mark.parametrize("kind", [Cnn, Lstm])
@pytest.mark.parametrize("how", ["trace", "script"])
def test_training_mode_runs_in_eval_form_and_changes_nothing(kind, how):
    module, inputs = kind(), torch.randn(4, *kind.shape)
    script = compiled(module, how)
    before = copy.deepcopy(script.state_dict())
    network = from_script(script)
    assert_close(network.module(inputs), module.eval()(inputs))
    assert "training mode" in network.notes[0]
    assert script.training
    assert_close(script.state_dict(), before, rtol=0, atol=0)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.sizes = nn.GRUCell(3, 4), [2, 2]

    def forward(self, x: Tensor, scale: float = 2.0, state: Tensor | None = None):
        if x.dim() != 3:
            raise ValueError(f"expected 3 axes, not {x.dim()}")
        x -= torch.tensor([0.1, 0.2, 0.3], dtype=torch.float32)
        if state is None:
            state = torch.zeros(x.size(0), 4, dtype=x.dtype, device=x.device)
        states: list[Tensor] = []
        for step in range(x.size(1)):
            state = self.cell(x[:, step], state)
            states.append(state.relu() if bool(state.sum() > 0) else -state)
        while scale < 100:
            scale *= 3
            if int(scale) % 9 == 0:
                break
        left, right = torch.stack(states[1:], 1).split(self.sizes, -1)
        outputs = {"left": left * scale}
        outputs["right"] = right.reshape(x.shape[:1] + (-1,)).to(torch.float64)  # noqa: RUF005
        return outputs, len(states)


def test_control_flow_and_containers():
    module = Flow().eval()
    network = from_script(compiled(module))
    assert not network.notes
    for steps in (2, 5):
        inputs = torch.randn(3, steps, 3)
        assert_close(network.module(inputs), module(inputs.clone()))
    with pytest.raises(RuntimeError, match="expected 3 axes, not 2"):
        network.module(torch.rand(2, 3))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.drop, self.linear = 0, nn.Dropout(), nn.Linear(3, 2)

    def forward(self, x):
        self.calls += 1
        return self.linear(self.drop(x))


def test_what_cannot_be_interpreted_runs_as_a_copy():
    module, inputs = Counting(), torch.rand(2, 3)
    script = compiled(module)
    network = from_script(script)
    assert isinstance(network.module.module, torch.jit.ScriptModule)
    assert "prim::SetAttr" in network.notes[-1]
    assert_close(network.module(inputs), module.linear(inputs))
    assert (script.training, script.calls) == (True, 0)


class Repeated(nn.Module):
    def forward(self, x, times: int):
        return x * times


def test_takes_only_tensors():
    with pytest.raises(InputError, match="times: int"):
        from_script(compiled(Repeated()))
    with pytest.raises(InputError, match="no forward method"):
        from_script(compiled(nn.Module()))


def test_nothing_runs_without_trust(tmp_path):
    path, marker = tmp_path / "model.pt", tmp_path / "marker"
    compiled(Mlp(), path=path)
    contents = damage.members(path)
    for member in contents:
        damage.write_zip(path, contents | {member: pickle.dumps(damage.Payload(marker))})
        with pytest.raises(InputError, match=r"(?s)is TorchScript.*--trust"):
            read_script(path, trust=False)
    assert not marker.exists()


def test_damaged_bytes_never_change_the_result(tmp_path):
    def read(path):
        return read_script(path, trust=True)

    damage.check_refuses_what_is_no_model(read, tmp_path)
    module, inputs, path = Mlp().eval(), torch.rand(2, 5), tmp_path / "model.pt"
    compiled(module, path=path)
    for network in damage.survivors(read, path, 300):
        assert_close(network.module(inputs), module(inputs))
