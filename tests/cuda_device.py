"""A pytest plugin that runs the tests of `tests/on_device` on a real CUDA device.

    pytest -p tests.cuda_device tests/on_device

Batches keep the CPU's size, since the tests expect the same search on both.
"""

import pytest
import torch

from deepwitness.core.precision import full_precision
from deepwitness.models.devices import CPU_VALUES, Device
from tests import transfers

Device.batch_values = CPU_VALUES


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch finds no CUDA device. Use -p tests.simulated_device.")


@pytest.fixture(autouse=True)
def _counted():
    with full_precision(), transfers.Counting():
        yield


@pytest.fixture
def other_rounding():
    """A real device rounds in its own way without being asked."""
