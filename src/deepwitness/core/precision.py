"""PyTorch's numerical settings, which apply to the whole process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_GROUPS = _BACKENDS, _BACKENDS.cudnn, _BACKENDS.mkldnn
"""An operator whose own `fp32_precision` is "none" inherits it from these."""
_OPERATORS = (
    _BACKENDS.cuda.matmul,
    _BACKENDS.cudnn.conv,
    _BACKENDS.cudnn.rnn,
    _BACKENDS.mkldnn.matmul,
    _BACKENDS.mkldnn.conv,
    _BACKENDS.mkldnn.rnn,
)


@contextmanager
def default_dtype(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Shield a job from its caller's PyTorch modes.

    Inference mode would deny the search its gradients, and autocast or TF32 would change the
    values.
    """
    with torch.inference_mode(False), default_dtype(), full_precision(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off and make cuDNN repeatable. Afterwards, undo whatever the code inside has done
    to those switches.

    With `benchmark`, which many training scripts set, cuDNN would time all its algorithms for each
    new batch size. An attack's batch shrinks with every input that it breaks.
    """
    with ExitStack() as stack:
        _turn_off_reduced_precision(stack)
        stack.enter_context(cudnn_switch("benchmark", False))
        stack.enter_context(cudnn_switch("deterministic", True))
        yield


@contextmanager
def cudnn_switch(name: str, value: bool) -> Iterator[None]:
    """Set one switch within the block. PyTorch's own `cudnn.flags` would also turn TF32 on."""
    before = getattr(_BACKENDS.cudnn, name)
    setattr(_BACKENDS.cudnn, name, value)
    try:
        yield
    finally:
        setattr(_BACKENDS.cudnn, name, before)


def _turn_off_reduced_precision(stack: ExitStack) -> None:
    """Turn off TF32 and bfloat16 in float32 operators. Closing the stack restores every switch.

    PyTorch has an older and a newer set of switches, and raises an error when an older one is read
    while the two disagree. `cudnn.flags` reads one, so both sets are changed.
    """
    for owners, exact in ((_GROUPS, "none"), (_OPERATORS, "ieee")):
        for owner in owners:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = exact
    try:
        cudnn_allowed_tf32 = _BACKENDS.cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the newer switches, which are off by now.
        cudnn_allowed_tf32 = True
    stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", cudnn_allowed_tf32)
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    _BACKENDS.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
