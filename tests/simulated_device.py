"""A pytest plugin that adds a device which, as a GPU does, refuses to mix with host tensors.

    pytest -p tests.simulated_device tests/on_device

`--device auto` then means this device, and `--device mps` one that also lacks float64. It counts
the values that are copied to the host. The CPU still computes, so it says nothing of a real
device's arithmetic, memory or speed. PyTorch cannot unregister it, so it needs its own process.
`torch.utils.checkpoint` aborts on a back end in Python, so halved passes cannot be tried on it.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from deepwitness.models.devices import CPU_VALUES, Device

_setup_privateuseone_for_python_backend("simulated")
PLACE, HOST, aten = torch.device("simulated", 0), torch.device("cpu"), torch.ops.aten
CROSSING = aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_

_state = SimpleNamespace(lacks_float64=False, copied=Counter())


@pytest.fixture(autouse=True)
def copied():
    """The number of values that each function of deepwitness has copied to the host."""
    _state.lacks_float64, _state.copied = False, Counter()
    return _state.copied


def _count_copy(tensor):
    frame = sys._getframe()
    while frame and not _is_ours(frame):
        frame = frame.f_back
    if frame:
        module = frame.f_globals["__name__"].removeprefix("deepwitness.")
        _state.copied[f"{module}:{frame.f_code.co_name}"] += tensor.numel()


def _is_ours(frame):
    is_helper = frame.f_code.co_name in ("to_numpy", "<genexpr>", "<listcomp>", "<dictcomp>")
    return frame.f_globals.get("__name__", "").startswith("deepwitness.") and not is_helper


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=PLACE
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Away({self.held})"

    def tolist(self):
        _count_copy(self.held)
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, operands=(), options=None):
        options = options or {}
        _require_one_device(operator, operands, options)
        held, chosen = tree_map_only(Away, lambda tensor: tensor.held, (operands, options))
        target = chosen.get("device") or PLACE
        result = operator(*held, **tree_map_only(torch.device, lambda _: HOST, chosen))
        if operator.overloadpacket is aten.copy_:
            return operands[0]
        if target == HOST:
            _count_copy(result)
            return result
        _refuse_float64(operator, result)
        result = tree_map_only(torch.Tensor, Away, result)
        return return_and_correct_aliasing(operator, operands, options, result)


def _require_one_device(operator, operands, options):
    if operator.overloadpacket in CROSSING:
        return
    if operator.overloadpacket in INDEXING and isinstance(operands[0], Away):
        operands = operands[2:]
    if any(
        torch.is_tensor(tensor) and not isinstance(tensor, Away) and tensor.dim()
        for tensor in tree_leaves((operands, options))
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def _refuse_float64(operator, result):
    types = {leaf.dtype for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
    if _state.lacks_float64 and torch.float64 in types:
        raise TypeError(f"The device has no float64, as MPS has none, in {operator}")


def _made_there(operator):
    return lambda *operands, **options: Away(operator(*operands, **options | {"device": HOST}))


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_kernels = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    _kernels.impl(factory, _made_there(factory), "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")


def _place(device):
    _state.lacks_float64 |= device.name == "mps"
    return HOST if device.name == "cpu" else PLACE


Device.place, Device.batch_values = property(_place), CPU_VALUES
Device.home = property(lambda device: HOST if device.name == "mps" else device.place)
