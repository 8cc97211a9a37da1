"""Imports a PyTorch module by watching the functions that it calls on one input.

Watching calls, and not modules, gives in-place, shared and functional activations the same neurons
as their plain twins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from deepwitness.graph.builder import Builder
from deepwitness.graph.ops.rounding import FLOAT32, FLOAT64
from deepwitness.graph.wiring import UnsupportedError, Value
from deepwitness.models.pytorch.activations import ACTIVATIONS
from deepwitness.models.pytorch.calls import ESCAPES, MOVES, RESHAPES, bare_name, tensors_in
from deepwitness.models.pytorch.operators import OPERATORS
from deepwitness.models.pytorch.randomness import torch_state
from deepwitness.models.source import UnfitError, lacking

_WORDS = {"unroll": "a recurrent layer", "setitem": "assignment to a part of a tensor"}


@dataclass(frozen=True)
class _Computed:
    tensor: Tensor
    """Held so that its `id` is not reused."""
    version: int
    value: Value | None
    """None from the first unsupported call on."""


class Importer(TorchFunctionMode):
    def __init__(self, builder: Builder, example: Tensor, value: Value, paths: list[str]) -> None:
        super().__init__()
        self._builder, self._paths, self._device = builder, paths, example.device
        self._computed: dict[int, _Computed] = {}
        self._lacking: dict[str, None] = {}
        self._labels: set[int] = set()
        """The ids of the results of `argmax`."""
        self._bind(example, value)

    def value_of(self, output: Tensor) -> Value:
        entry = self._computed.get(id(output))
        self._check_unchanged([entry] if entry else [])
        if id(output) in self._labels:
            self._lacking["argmax"] = None
        if self._lacking:
            raise lacking(self._lacking)
        if entry is None or entry.value is None:
            raise UnfitError("does not compute its output by PyTorch calls that can be followed")
        return entry.value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        state = torch_state(self._device)
        result = self._follow(func, args, kwargs)
        # One draw would otherwise become a constant of the graph.
        has_generator = any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values()))
        if has_generator or state != torch_state(self._device):
            self._lacking[f"{bare_name(func)}, which is random"] = None
        return result

    def _follow(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        known = [
            self._computed[id(t)] for t in tensors_in([args, kwargs]) if id(t) in self._computed
        ]
        if not known:
            return func(*args, **kwargs)
        self._check_unchanged(known)
        name = "functional_batch_norm" if func is functional.batch_norm else bare_name(func)
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if not results and name not in ESCAPES | {"setitem"}:
            return result
        if name in RESHAPES and args and id(args[0]) not in self._computed:
            return result  # As in `constant.to(x)`, which takes only the type of `x`.
        if name == "argmax" or (name in RESHAPES and id(args[0] if args else None) in self._labels):
            # A label that is only returned beside the scores does not stand in the graph's way.
            self._labels.add(id(result))
            self._bind(result, None)
            return result
        values: list[Value] = []
        if not results or name not in {*OPERATORS, *ACTIVATIONS, *RESHAPES, *MOVES, "interpolate"}:
            self._lacking[_WORDS.get(name, name)] = None
        elif not self._lacking:
            self._builder.source = self._paths[-1] or name
            try:
                values = self._convert(name, func, args, kwargs, results, len(known))
            except UnsupportedError as error:
                self._lacking[f"{name} {error}"] = None
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):
                self._lacking[f"{name} with these arguments"] = None
        for index, tensor in enumerate(results):
            self._bind(tensor, values[index] if index < len(values) else None)
        return result

    def _convert(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        results: list[Tensor],
        computed: int,
    ) -> list[Value]:
        builder = self._builder
        if not results[0].is_floating_point():
            raise UnsupportedError("to integers")
        builder.roundoff = FLOAT64 if results[0].dtype == torch.float64 else FLOAT32
        if results[0].dtype not in (torch.float32, torch.float64):
            builder.low_precision = str(results[0].dtype).removeprefix("torch.")
        if name in OPERATORS and not _only_moves(name, args, kwargs):
            named = {key: self._translate(item) for key, item in kwargs.items()}
            return [OPERATORS[name](builder, *self._translate(args), **named)]
        first = args[0] if args else kwargs["input"]
        value = self._translate(first)
        if not isinstance(value, Value) or (computed > 1 and name not in RESHAPES):
            raise UnsupportedError("of two computed tensors")
        if name in RESHAPES:
            return [value.reshaped(results[0].shape)]
        if name in ACTIVATIONS:
            return [builder.activation(value, ACTIVATIONS[name](*args, **kwargs))]
        if not _only_moves(name, args, kwargs):
            raise UnsupportedError("in this mode")
        numbered = torch.from_numpy(value.numbered).double()
        moved = tensors_in(func(numbered, *args[1:], **kwargs))
        return [builder.select(value, indices.long().numpy()) for indices in moved]

    def _translate(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._translate(part) for part in item]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._computed:
            return item.detach().cpu().double().numpy()
        if (value := self._computed[id(item)].value) is None:
            raise UnsupportedError("of the positions of maxima")
        return value

    def _bind(self, tensor: Tensor, value: Value | None) -> None:
        self._computed[id(tensor)] = _Computed(tensor, tensor._version, value)

    def _check_unchanged(self, entries: list[_Computed]) -> None:
        if any(entry.version != entry.tensor._version for entry in entries):
            self._lacking["an in-place change through a view"] = None


def _only_moves(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    mode = kwargs.get("mode", args[2] if name == "pad" and len(args) > 2 else None)
    if name == "pad":
        return mode in ("reflect", "replicate", "circular")
    return name in MOVES or (name == "interpolate" and mode in ("nearest", "nearest-exact"))
