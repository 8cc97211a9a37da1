"""These tests need `-p tests.simulated_device`. `tests/test_on_device.py` starts them with it."""

import torch

collect_ignore_glob = [] if hasattr(torch, "simulated") else ["test_*.py"]
