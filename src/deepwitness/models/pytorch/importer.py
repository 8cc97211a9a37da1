"""Builds deepwitness's graph from the functions that a PyTorch module calls on one input.

Following calls rather than submodules gives in-place, shared and functional activations the same
neurons as ordinary ones. The *context* is the module's other inputs, which are constants here.
"""

import pickle
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from deepwitness.core.batch import Batch
from deepwitness.graph.builder import Builder
from deepwitness.graph.ops.rounding import FLOAT32, FLOAT64, adds_exactly
from deepwitness.graph.proof_builder import ProofBuilder
from deepwitness.graph.wiring import UnsupportedError, Value
from deepwitness.models.pytorch.activations import ACTIVATIONS
from deepwitness.models.pytorch.calls import ESCAPES, MOVES, RESHAPES, bare_name
from deepwitness.models.pytorch.nested import tensors_in
from deepwitness.models.pytorch.operators import OPERATORS
from deepwitness.models.pytorch.proof_operators import COMPARISONS, LOGIC, PROOF_OPERATORS
from deepwitness.models.source import ViewError, lacking

_WITHOUT_RULES = {*ACTIVATIONS, *RESHAPES, *MOVES, "interpolate"}
_EXACT = {
    *RESHAPES,
    *MOVES,
    *("cat", "concat", "concatenate", "stack", "permute", "transpose", "expand_as", "type"),
    *("embedding", "gather", "where", "masked_fill", "setitem", "copy"),
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
"""These functions only pick, move or cast values, so their result is the same in any batch."""
_NAMES = {functional.batch_norm: "functional_batch_norm", Tensor.where: "Tensor.where"}
"""These functions share their name with another, which takes its arguments in another order."""
_DESCRIPTIONS = {"unroll": "a recurrent layer", "setitem": "assignment to a part of a tensor"}


@dataclass(frozen=True)
class _Computed:
    """A tensor that depends on the input. It is held here so that its `id` is not reused."""

    tensor: Tensor
    version: int
    """PyTorch's count of the tensor's in-place changes when it was recorded."""
    value: Value | None
    """Its value in the graph, or None from the first unsupported call on."""


class Importer(TorchFunctionMode):
    """Adds each call on `example`, and on what is computed from it, to the builder's graph.

    `value` stands for the example in the graph. `paths` has the running submodule's path on top.
    """

    def __init__(self, builder: Builder, example: Batch, value: Value, paths: list[str]) -> None:
        super().__init__()
        self._builder = builder
        self._rules = PROOF_OPERATORS if isinstance(builder, ProofBuilder) else OPERATORS
        self._paths = paths
        self._device = example.inputs.device
        self._computed: dict[int, _Computed] = {}
        self._unsupported: dict[str, None] = {}
        self._label_ids: set[int] = set()
        """The ids of the results of `argmax`."""
        self._context: dict[int, Tensor] = {}
        """The tensors that hold only values of the context, by the address of their memory."""
        self._bind(example.inputs, value)
        self._mark_context(example.context.values())

    def value_of(self, output: Tensor) -> Value:
        """Return the output's value in the graph, or raise an error that names what is missing."""
        entry = self._computed.get(id(output))
        self._check_unchanged([entry] if entry else [])
        if id(output) in self._label_ids:
            self._unsupported["argmax"] = None
        if self._unsupported:
            raise lacking(self._unsupported)
        if entry is None or entry.value is None:
            raise ViewError("does not compute its output by PyTorch calls that can be followed")
        return entry.value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        state = _torch_random_state(self._device)
        result = self._follow(func, args, kwargs)
        # A random draw would otherwise become a constant of the graph.
        has_generator = any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values()))
        if has_generator or state != _torch_random_state(self._device):
            self._unsupported[f"{bare_name(func)}, which is random"] = None
        return result

    def _follow(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call, and add it to the graph if one of its operands depends on the input."""
        operands = tensors_in([args, kwargs])
        computed = [self._computed[key] for key in map(id, operands) if key in self._computed]
        if computed:
            self._check_unchanged(computed)
            return self._record(func, args, kwargs, func(*args, **kwargs), len(computed))
        if self._context and (context := [t for t in operands if _address(t) in self._context]):
            return self._follow_context(func, args, kwargs, context)
        return func(*args, **kwargs)

    def _follow_context(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: list[Tensor],
    ) -> Any:
        """Make a call whose only varying operands are the tensors of `context`.

        Its result is a constant if it is exact. Otherwise its rounding may depend on the batch, so
        it is added to the graph, which bounds that.
        """
        before = [tensor.clone() for tensor in context]  # The call may work in place.
        result, name = func(*args, **kwargs), bare_name(func)
        results = tensors_in(args[0] if name == "setitem" else result)
        is_exact = name in _EXACT or (name == "sum" and _is_exact_sum(before[0], result))
        if is_exact or not any(tensor.is_floating_point() for tensor in results):
            self._mark_context(results)
            return result
        for tensor, values in zip(context, before, strict=True):
            self._bind(tensor, self._builder.constant(self._translate(values)))
        self._record(func, args, kwargs, result, len(context))
        for key in set(map(id, context)) - set(map(id, results)):
            del self._computed[key]
        return result

    def _record(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        computed_operands: int,
    ) -> Any:
        """Add a call that has been made to the graph, and return its result."""
        name = _NAMES.get(func) or bare_name(func)
        results = tensors_in(result)
        if not results and name not in ESCAPES | {"setitem"}:
            return result
        if name in RESHAPES and args and id(args[0]) not in self._computed:
            return result  # As in `constant.to(x)`, which takes only the type of `x`.
        if name == "argmax" or (
            name in RESHAPES and id(args[0] if args else None) in self._label_ids
        ):
            # A label that is only returned beside the scores does not rule out the graph.
            self._label_ids.add(id(result))
            self._bind(result, None)
            return result
        values: list[Value] = []
        if not results or not (name in self._rules or name in _WITHOUT_RULES):
            self._unsupported[_DESCRIPTIONS.get(name, name)] = None
        elif not self._unsupported:
            self._builder.source = self._paths[-1] or name
            try:
                values = self._add_to_graph(name, func, args, kwargs, results[0], computed_operands)
            except UnsupportedError as error:
                self._unsupported[f"{name} {error}"] = None
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):
                self._unsupported[f"{name} with these arguments"] = None
        for index, tensor in enumerate(results):
            self._bind(tensor, values[index] if index < len(values) else None)
        return result

    def _add_to_graph(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
        computed_operands: int,
    ) -> list[Value]:
        builder = self._builder
        if isinstance(builder, ProofBuilder) and name not in (*RESHAPES, "log", "dropout"):
            self._carry_out_links(builder, tensors_in([args, kwargs]))
        if not (result.is_floating_point() or _gives_truth(name, result, [args, kwargs])):
            raise UnsupportedError("to integers")
        if name in LOGIC - COMPARISONS and result.dtype != torch.bool:
            raise UnsupportedError("of floats")  # In place, the result keeps its operand's type.
        builder.roundoff = FLOAT64 if result.dtype == torch.float64 else FLOAT32
        if result.dtype not in (torch.float32, torch.float64, torch.bool):
            builder.low_precision = str(result.dtype).removeprefix("torch.")
        if name in self._rules and not _only_moves(name, args, kwargs):
            named = {key: self._translate(item) for key, item in kwargs.items()}
            return [self._rules[name](builder, *self._translate(args), **named)]
        value = self._translate(args[0] if args else kwargs["input"])
        if not isinstance(value, Value) or (computed_operands > 1 and name not in RESHAPES):
            raise UnsupportedError("of two computed tensors")
        if name in RESHAPES:
            return [value.reshaped(result.shape)]
        if name in ACTIVATIONS:
            return [builder.activation(value, ACTIVATIONS[name](*args, **kwargs))]
        if not _only_moves(name, args, kwargs):
            raise UnsupportedError("in this mode")
        # Calling the function on a tensor of indices shows where it puts each value.
        numbered = torch.from_numpy(value.numbered).double()
        moved = tensors_in(func(numbered, *args[1:], **kwargs))
        return [builder.select(value, indices.long().numpy()) for indices in moved]

    def _carry_out_links(self, builder: ProofBuilder, operands: list[Tensor]) -> None:
        """Add each softmax to the graph that turns out not to be the model's last operator."""
        for key in self._computed.keys() & map(id, operands):
            entry = self._computed[key]
            self._computed[key] = replace(entry, value=builder.unlinked(entry.value))

    def _translate(self, item: Any) -> Any:
        """Replace computed tensors by their graph values, and constant tensors by arrays."""
        if isinstance(item, list | tuple):
            return [self._translate(element) for element in item]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._computed:
            is_mask = item.dtype == torch.bool and isinstance(self._builder, ProofBuilder)
            return item.detach().cpu().to(torch.bool if is_mask else torch.float64).numpy()
        value = self._computed[id(item)].value
        if value is None:
            raise UnsupportedError("of the positions of maxima")
        return value

    def _bind(self, tensor: Tensor, value: Value | None) -> None:
        self._computed[id(tensor)] = _Computed(tensor, tensor._version, value)

    def _mark_context(self, tensors: Iterable[Tensor]) -> None:
        self._context |= {_address(tensor): tensor for tensor in tensors}

    def _check_unchanged(self, entries: list[_Computed]) -> None:
        if any(entry.version != entry.tensor._version for entry in entries):
            self._unsupported["an in-place change through a view"] = None


def _address(tensor: Tensor) -> int:
    """Return what all views of a tensor have in common."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _gives_truth(name: str, result: Tensor, operands: Any) -> bool:
    """Return whether a call compares floats, or only combines or moves truth values."""
    if result.dtype != torch.bool:
        return False
    only_truths = all(tensor.dtype == torch.bool for tensor in tensors_in(operands))
    return name in COMPARISONS or (only_truths and name in LOGIC | RESHAPES | MOVES)


def _is_exact_sum(terms: Tensor, result: Tensor) -> bool:
    is_precise = result.dtype in (torch.float32, torch.float64)
    return is_precise and adds_exactly(terms.detach().cpu().double().numpy())


def _only_moves(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether every value of a call's result is a value of its first argument."""
    if name == "pad":
        mode = kwargs.get("mode", args[2] if len(args) > 2 else None)
        return mode in ("reflect", "replicate", "circular")
    if name == "interpolate":
        return kwargs.get("mode") in ("nearest", "nearest-exact")
    return name in MOVES


def _torch_random_state(device: torch.device) -> bytes:
    """Return the state of PyTorch's default generators, on the CPU and on the module's device."""
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(torch, device.type):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def python_random_state() -> bytes:
    """Return the state of the global generators of NumPy and of the `random` module."""
    return pickle.dumps((np.random.get_state(), random.getstate()))
