"""Testing Python code is optional: network commands do not import it, and little of it needs Z3."""

import sys
from pathlib import Path

import pytest
from torch import nn

from deepwitness import InputError, code, replay
from tests import networks
from tests.programs.writing import python, run, write

SUBJECT = "def sign(x: int):\n    if x > 0 and x < 0:\n        return 0\n    return 1"
WITHOUT_Z3 = "import sys; sys.modules['z3'] = None; import deepwitness\n"


def test_only_generation_needs_z3_and_networks_need_no_programs():
    write("subject.py", SUBJECT)
    module = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    networks.to_onnx(module, "model.onnx", (2,))
    script = """
import numpy as np
import deepwitness.cli.app, deepwitness.cli.main, deepwitness.pytest_plugin

inputs = np.random.default_rng(0).random((4, 2), dtype=np.float32)
deepwitness.cover("model.onnx", inputs, out="network")
deepwitness.report("network")
assert deepwitness.replay("network").passed
for name in deepwitness.__all__:
    getattr(deepwitness, name)
assert not [name for name in sys.modules if name.startswith("deepwitness.programs")]

assert "mcdc" in deepwitness.list().code_criteria
command = [sys.executable, "-c", "import subject; subject.sign(1)"]
assert deepwitness.code.cover("subject.py", command, out="program").passed
assert deepwitness.report("program").report.exists()
assert deepwitness.replay("program").passed
assert deepwitness.code.translate("model.onnx", "network.py").neurons == 3
"""
    finished = run(python(WITHOUT_Z3 + script))
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("generate", [code.test, code.mutate])
def test_generation_gives_the_install_command_before_any_work(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "z3", None)
    with pytest.raises(InputError, match=r"needs z3.*\nRun: pip install 'deepwitness\[code\]'"):
        generate("missing.py:f", out="run")
    assert not Path("run").exists()


def test_replay_needs_z3_only_for_proofs(monkeypatch):
    write("subject.py", SUBJECT)
    code.test("subject.py:sign", max_steps=20, out="run")
    monkeypatch.setitem(sys.modules, "z3", None)
    assert replay("run", case=1).passed
    with pytest.raises(InputError, match=r"proofs.*\n.*deepwitness\[code\]"):
        replay("run")
