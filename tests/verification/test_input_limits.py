"""Nothing is proved about inputs that an .nnet file would clip to its limits."""

from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness.core.errors import InputError

# The limits are 0 to 10 and 100 to 200. The outputs are the sum of the inputs, and 150.
NETWORK = "2,2,2,2,\n2,1,2,\n0,\n0,100,\n10,200,\n0,0,0,\n1,1,1,\n1,1,\n0,\n1,\n0,\n0,\n150,\n"


@pytest.fixture
def network(tmp_path):
    (path := tmp_path / "sum.nnet").write_text(NETWORK)
    return path


def verify(network, low, high):
    declared = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0"))
    box = f"(assert (and (>= X_0 0) (<= X_0 10) (>= X_1 {low}) (<= X_1 {high})))"
    Path("p.vnnlib").write_text(f"{declared}\n{box}\n(assert (>= Y_0 250))")
    return deepwitness.verify(network, property="p.vnnlib", max_steps=10)


@pytest.mark.parametrize(("low", "high"), [(0.3, 0.5), (300, 400), (50, 150), (150, 400)])
def test_a_box_that_leaves_the_limits_is_refused_with_both_ranges(network, low, high):
    with pytest.raises(InputError, match=f"input 1 runs from {low} to {high}.*100 to 200"):
        verify(network, low, high)


def test_a_box_that_reaches_the_limits_is_decided(network):
    assert verify(network, 100, 200.00001).verdict == "proved"


def test_a_domain_outside_the_limits_is_refused(network):
    with pytest.raises(InputError, match="clips it"):
        deepwitness.verify(network, mode="global", eps=0.1, tolerance=0.5, range=(0, 1))


def test_data_in_other_units_is_refused_and_a_single_outlier_is_not(network):
    rows, labels = np.float32([[1, 110], [2, 120], [3, 90]]), np.ones(3, int)
    assert deepwitness.verify(network, (rows, labels), 0.5, max_steps=20).verdict == "proved"
    with pytest.raises(InputError, match="input 1 runs from"):
        deepwitness.verify(network, (rows / 200, labels), 0.01)
