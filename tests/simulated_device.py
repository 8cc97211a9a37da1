"""A pytest plugin that sends every model to a device which, as a GPU does, refuses host tensors.

    pytest -p tests.simulated_device tests/attacks

Like Apple's MPS, it also refuses float64. The CPU still computes, so it says nothing of a real
device's arithmetic, memory or speed. PyTorch cannot unregister it, so it needs its own process.
`torch.utils.checkpoint` aborts on a back end in Python, so halved passes cannot be tried on it.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from deepwitness.models.devices import CPU_VALUES, Device

_setup_privateuseone_for_python_backend("simulated")
PLACE, HOST, aten = torch.device("simulated", 0), torch.device("cpu"), torch.ops.aten
CROSSING = aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        own = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=PLACE
        )
        own.held = held
        return own

    def __repr__(self):
        return f"Away({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, operands=(), options=None):
        options = options or {}
        _require_one_device(operator, operands, options)
        held, chosen = tree_map_only(Away, lambda own: own.held, (operands, options))
        target = chosen.get("device") or PLACE
        result = operator(*held, **tree_map_only(torch.device, lambda _: HOST, chosen))
        if operator.overloadpacket is aten.copy_:
            return operands[0]
        if target == HOST:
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
        torch.is_tensor(own) and not isinstance(own, Away) and own.dim()
        for own in tree_leaves((operands, options))
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def _refuse_float64(operator, result):
    if any(torch.is_tensor(own) and own.dtype == torch.float64 for own in tree_leaves(result)):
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

Device.place, Device.batch_values = PLACE, CPU_VALUES
