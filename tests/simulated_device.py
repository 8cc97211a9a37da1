"""A pytest plugin that adds a device which, as a GPU does, refuses to mix with host tensors.

    pytest -p tests.simulated_device tests/on_device

`--device auto` then means this device, and `--device mps` one that also lacks float64. It counts
the values that are copied to the host, and follows CUDA's kernels as far as `tests/cuda_kernels.py`
knows them. The CPU still computes, so it says nothing of a real device's memory or speed.
PyTorch cannot unregister it, so it needs its own process.
`torch.utils.checkpoint` aborts on a back end in Python, so halved passes cannot be tried on it.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from deepwitness.models.devices import CPU_VALUES, Device
from tests import cuda_kernels, transfers
from tests.transfers import HOST, aten

_setup_privateuseone_for_python_backend("simulated")
PLACE = torch.device("simulated", 0)
torch.simulated.get_rng_state = lambda _: torch.get_rng_state()

_state = SimpleNamespace(lacks_float64=False, rounds_differently=False)


@pytest.fixture(autouse=True)
def _as_at_the_start():
    _state.lacks_float64 = _state.rounds_differently = False


@pytest.fixture
def other_rounding():
    """Let sums and functions round otherwise than on the CPU, as they do on a real device."""
    _state.rounds_differently = True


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

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        transfers.note_copy(self)
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, operands=(), options=None):
        options = options or {}
        transfers.require_one_device(operator, operands, options)
        transfers.note(operator, operands, options)
        cuda_kernels.refuse_what_cuda_refuses(operator, operands, options)
        kernel, given = cuda_kernels.with_reciprocal(operator, operands, options)
        held, chosen = tree_map_only(Away, lambda tensor: tensor.held, (given, options))
        target = chosen.get("device") or PLACE
        chosen = tree_map_only(torch.device, lambda _: HOST, chosen)
        if _state.rounds_differently:
            result = cuda_kernels.rounded_differently(kernel, held, chosen)
        else:
            result = kernel(*held, **chosen)
        if operator.overloadpacket is aten.copy_:
            return operands[0]
        if target == HOST:
            return result
        _refuse_float64(operator, result)
        result = tree_map_only(torch.Tensor, Away, result)
        return return_and_correct_aliasing(operator, operands, options, result)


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
