"""Decides which functions a `.pt2` file may call without being trusted."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

_ATEN = re.compile(r"torch\.ops\.aten\.(\w+)\.(\w+)", re.ASCII)
_BARRED = re.compile(
    # These touch files, output or storage, or do not check the indices and layouts that they get.
    r"from_file|save|print|^warn|^set(_|$)|resize|record_stream|backward|unsafe|sparse|nested"
    r"|cudnn|miopen|mkldnn|fbgemm|quantized|thnn|slow_conv|overrideable|segment_reduce"
)
_ALLOWED_PRIVATE = re.compile(
    # Private operators may skip the public ones' checks, so only those that export writes pass.
    r"__(and|or|xor|iand|ior|ixor|lshift|rshift)__|_(log_|safe_)?softmax|_to_copy|_unsafe_view"
    r"|_adaptive_avg_pool[23]d|_native_batch_norm_legit(_functional|_no_training)?|_convolution"
    r"|_assert_(async|scalar|tensor_metadata)|_local_scalar_dense|_weight_norm|_prelu_kernel"
    r"|_upsample_(nearest_exact[123]d|bilinear2d_aa|bicubic2d_aa)|_fft_(r2c|c2r|c2c)|_is_all_true"
    r"|unsafe_(chunk|split|split_with_sizes)"
)
_ARITHMETIC = (
    "add sub mul truediv floordiv mod pow neg pos and_ or_ lshift rshift eq ne lt le gt ge"
)
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_ite": lambda condition, then, otherwise: then if condition else otherwise,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
    "torch.sym_sqrt": math.sqrt,
    "torch._sym_sqrt": math.sqrt,
}


def safe_function(target: str) -> Callable[..., Any] | None:
    """Return the function that a node names, or None unless it is safe to call."""
    if target in _ON_SIZES:
        return partial(_on_sizes, _ON_SIZES[target])
    match = _ATEN.fullmatch(target)
    if not match:
        return None
    name, overload = match.groups()
    if (name.startswith("_") or _BARRED.search(name)) and not _ALLOWED_PRIVATE.fullmatch(name):
        return None
    op = getattr(getattr(torch.ops.aten, name, None), overload, None)
    # The namespace also holds TorchScript's built-ins, which the dispatcher does not know.
    if isinstance(op, OpOverload) and torch._C._dispatch_has_kernel(op._name):
        return op
    return None


def _on_sizes(function: Callable[..., Any], *numbers: Any) -> Any:
    """Call a function on small numbers only. On anything else, `*` or `**` can exhaust memory."""
    if not all(isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**64) for n in numbers):
        raise ValueError("it computes a size from something other than sizes")
    if function in (operator.pow, operator.lshift) and numbers[1] > 64:
        raise ValueError("it computes a size that is too large")
    return function(*numbers)
