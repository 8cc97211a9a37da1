import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from deepwitness.pytest_plugin.witness import Witness
from tests import networks

ROWS = np.array([[0.9, 0.1], [0.55, 0.45], [0.1, 0.9], [0.2, 0.8]], dtype=np.float32)
DATA = ROWS, np.array([0, 0, 1, 1])
"""The model prefers the larger feature, so the radii are 0.4, 0.05, 0.4 and 0.3."""


def model(bias=0.0):
    return networks.dense(
        ([[1, 0], [0, 1], [-1, -1]], [0, 0, 0]), ([[1, 0, 0], [0, 1, 0]], [bias, 0])
    )


@pytest.fixture
def witness(tmp_path):
    def fail(message):
        raise AssertionError(message)

    return Witness(tmp_path / "kept", tmp_path / "scratch", fail)


@pytest.mark.parametrize("proved", [False, True])
def test_robustness_is_asserted_of_all_inputs_or_of_a_share(witness, proved):
    options = {"proved": proved, "range": (0, 1)}
    witness.assert_robust(model(), DATA, 0.04, **options)
    witness.assert_robust(model(), DATA, 0.1, at_least=75, **options)
    with pytest.raises(
        AssertionError, match=r"75.00 % of 4 inputs .* 1 broke.\n  row 1: Label 0 becomes 1"
    ):
        witness.assert_robust(model(), DATA, 0.1, **options)
    with pytest.raises(AssertionError, match="below 51 %"):
        witness.assert_robust(model(), DATA, 0.35, at_least=51, **options)


def test_stored_failures_come_first_until_the_model_is_mended(witness):
    with pytest.raises(AssertionError, match="1 broke"):
        witness.assert_robust(model(), DATA, 0.1, range=(0, 1))
    with pytest.raises(AssertionError, match="Stored failures still break 1 input"):
        witness.assert_robust(model(-0.001), DATA, 0.1, range=(0, 1), max_steps=0)
    witness.assert_robust(model(0.2), DATA, 0.1, range=(0, 1))
    # They say nothing about another radius, or other data.
    witness.assert_robust(model(), DATA, 0.01, range=(0, 1))
    witness.assert_robust(model(), (ROWS[2:], DATA[1][2:]), 0.1, range=(0, 1))


@pytest.mark.filterwarnings("ignore:deepwitness")
def test_inputs_that_were_not_attacked_do_not_pass(witness):
    with pytest.raises(AssertionError, match="undecided"):
        witness.assert_robust(model(), DATA, 0.1, range=(0, 1), budget=0)


def test_coverage_leaves_out_what_is_proved_unreachable(witness):
    witness.assert_coverage(model(), DATA, 66)
    witness.assert_coverage(model(), DATA, 100, eps=0.01)
    with pytest.raises(AssertionError, match=r"nc is at 66.67 %, below 90.\n  Open: "):
        witness.assert_coverage(model(), DATA, 90)


def test_relations_are_asserted(witness, small):
    with pytest.raises(AssertionError, match="Relations: "):
        witness.assert_relations(*small, "all", max_steps=10)
    with pytest.raises(AssertionError, match="Stored failures still break"):
        witness.assert_relations(*small, "all", max_steps=10)
    constant = networks.build("pooled")
    constant[-1].bias[0] = 100
    witness.assert_relations(constant, np.load(small[1])["x"], "all", max_steps=3)


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_it_works_under_xdist_and_fails_briefly(small):
    Path("test_it.py").write_text(f"""
import pytest

@pytest.mark.parametrize("eps", [0, 0.2, 0.3])
def test_robust(witness, eps):
    witness.assert_robust(*{[*map(str, small)]}, eps)
""")
    output = run_pytest("-n", "2")
    assert "2 failed, 1 passed" in output
    assert "witness.py" not in output
    failures = output.split("short test summary")[0].split("_ test_robust[")[1:]
    assert len(failures) == 2
    assert all(len(own.splitlines()) <= 12 for own in failures)
    assert len([*Path(".deepwitness").glob("*/*/suite.db")]) == 2


def test_it_imports_nothing_heavy_until_it_is_used():
    Path("test_it.py").write_text("""
import sys

def test_light():
    assert "deepwitness.pytest_plugin" in sys.modules
    assert not {"torch", "numpy", "onnx"} & set(sys.modules)
""")
    assert "1 passed" in run_pytest()
