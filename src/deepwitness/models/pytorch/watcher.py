"""Reads the neuron values of any PyTorch module, by intercepting its calls while it runs.

To *tap* a call is to report the values that enter it. The set-up uses a subclass, which overrides
the `_tap` methods and `_unwatched` to decide which calls have neurons.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from deepwitness.graph.ops.activations import Activation, Clip, Relu
from deepwitness.graph.ops.curves import SIGMOID
from deepwitness.models.pytorch import fused_encoder, native_recurrent, recurrent
from deepwitness.models.pytorch.activations import ACTIVATIONS
from deepwitness.models.pytorch.calls import bare_name
from deepwitness.models.views.taps import Visitor

SOFTMAXES = {"softmax", "log_softmax"}
EXTREMA = {"maximum", "minimum", "max", "min"}
COMPARISONS = {"gt", "ge", "lt", "le", "greater", "less"}
_INTERNAL_MODULES = (
    "torch.",
    __name__,
    *(f"{__package__}.{name}" for name in ("surveyor", "activations")),
    *(module.__name__ for module in (recurrent, native_recurrent)),
)
"""The modules whose stack frames are skipped to find the line of the model that makes a call."""


class Watcher(TorchFunctionMode):
    """Passes the values that enter each activation function to `visit`, with a key for the call.

    `paths` has the running submodule's path on top. With `leak`, the flat pieces of ReLUs and clips
    get a gradient, so that a search can follow it.
    """

    _describes_calls = False
    """Whether `_tap` needs the activation, whose constants have to be copied to the host."""

    def __init__(self, paths: list[str], visit: Visitor, leak: bool = False) -> None:
        super().__init__()
        self._paths = paths
        self._visit = visit
        self._leak = leak
        self._call_counts: Counter[Hashable] = Counter()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self._handle(bare_name(func), func, args, kwargs or {})

    def _handle(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if func is recurrent.unroll:
            return self._unroll(*args)
        if name in native_recurrent.NAMES:
            if (result := native_recurrent.run(name, self._unroll, args, kwargs)) is not None:
                return result
            with native_recurrent.WithGradients():
                result = func(*args, **kwargs)
            return self._unwatched(name, result)
        if name == fused_encoder.FUSED_LAYER and not args[0].is_nested:
            with self:
                return fused_encoder.encoder_layer(*args, **kwargs)
        if name in COMPARISONS and len(args) == 2 and _is_float_tensor(args[0]):
            self._tap_comparison(name, *args)
        if name in EXTREMA and len(args) == 2 and all(map(_is_float_tensor, args)):
            # This may be a ReLU written by hand. Its bound is the smaller operand, or all zeros.
            operand, bound = sorted(args, key=lambda t: (t.numel(), bool(t.any())), reverse=True)
            self._tap_extremum(name, operand, bound)
        if name not in ACTIVATIONS and name not in SOFTMAXES and name != "glu":
            return func(*args, **kwargs)
        operand = args[0] if args else kwargs["input"]
        if not _is_float_tensor(operand):
            return func(*args, **kwargs)
        if name == "glu":
            half = operand.chunk(2, args[1] if len(args) > 1 else kwargs.get("dim", -1))[1]
            self._tap(name, SIGMOID, half.clone(), operand)
            return func(*args, **kwargs)
        settings = {key: value for key, value in kwargs.items() if key != "out"}
        needs_op = name in ACTIVATIONS and (self._leak or self._describes_calls)
        op = ACTIVATIONS[name](*args, **settings) if needs_op else None
        pre_activation = operand.clone()  # The module may change the tensor in place, now or later.
        self._tap(name, op, pre_activation, operand)
        if not (self._leak and isinstance(op, Relu | Clip) and pre_activation.requires_grad):
            return func(*args, **kwargs)
        in_place = kwargs.get("inplace") or func.__name__.split(".")[0].endswith("_")
        activated = op.leaky(pre_activation)
        if activated.requires_grad:
            # A later square root has an infinite slope at 0, which a plain ReLU would not pass on.
            activated.register_hook(_finite)  # type: ignore[no-untyped-call]
        return operand.copy_(activated) if in_place else activated

    def _unroll(
        self, sequence: Tensor, cell: recurrent.Cell, state: recurrent.State
    ) -> tuple[Tensor, recurrent.State, Tensor]:
        result = recurrent.unroll(sequence, cell, state)
        self._tap(cell.name, cell, result[2], sequence)
        return result

    def _tap(self, name: str, op: Activation | None, values: Tensor, origin: Tensor) -> None:
        """Report the `values` that enter an activation, which were taken from `origin`."""
        self._visit(self._key(name), values)

    def _tap_extremum(self, name: str, operand: Tensor, bound: Tensor) -> None:
        self._tap_candidate(name, operand)

    def _tap_comparison(self, name: str, operand: Tensor, bound: Any) -> None:
        """Report a comparison with a number, which may begin a ReLU that is written with a mask."""
        if not isinstance(bound, Tensor) or bound.dim() == 0:
            self._tap_candidate(name, operand)

    def _tap_candidate(self, name: str, operand: Tensor) -> None:
        """Report a call that has neurons only if it turns out to be part of an activation."""
        self._tap(name, None, operand.clone(), operand)

    def _unwatched(self, name: str, result: Any) -> Any:
        """Return the result of a recurrent call whose neurons could not be read."""
        return result

    def _key(self, name: str) -> Hashable:
        """Identify a call by its submodule, function and source line, and how often those recur."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_globals.get("__name__", "").startswith(
            _INTERNAL_MODULES
        ):
            frame = frame.f_back
        site = self._paths[-1], name, frame and frame.f_lineno
        self._call_counts[site] += 1
        return (*site, self._call_counts[site])


def _finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


def _is_float_tensor(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()
