"""Noticing that a module draws random numbers, whichever function it draws them with."""

import pickle
import random

import numpy as np
import torch


def torch_state(device: torch.device) -> bytes:
    """Return the state of PyTorch's default generators, on the CPU and on the module's device."""
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(torch, device.type):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def python_state() -> bytes:
    """Return the state of the global generators of NumPy and of the `random` module."""
    return pickle.dumps((np.random.get_state(), random.getstate()))
