"""Implements TorchScript's built-ins in Python, since `torch.ops` would change copies of lists."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return then() if condition else otherwise()


def loop(trips: int, condition: bool, *rest: Any) -> list[Any]:
    """Run `prim::Loop`. `rest` holds the values that the loop carries, and then its body."""
    *carried, body = rest
    for trip in range(trips):
        if not condition:
            break
        condition, *carried = body(trip, *carried)
    return carried


def identity(value: Any) -> Any:
    return value


def _raise(message: str, kind: str | None = None) -> None:
    raise RuntimeError(message)


def _tensor(data: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    if isinstance(dtype, int):  # TorchScript's code for it.
        dtype = torch.ops.aten.empty.memory_format([0], dtype=dtype).dtype
    return torch.tensor(data, dtype=dtype, device=device)


def _returning_self(method: str) -> Callable[..., Any]:
    """Wrap a method that returns nothing in Python, but returns its object in TorchScript."""

    def change(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return change


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::dict": dict,
    "aten::dim": Tensor.dim,
    "aten::format": lambda text, *values: text.format(*values),
    "aten::len": len,
    "aten::size": lambda tensor, *axis: tensor.size(*axis) if axis else list(tensor.shape),
    "aten::tensor": _tensor,
    "aten::warn": lambda *_: None,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::Print": lambda *_: None,
    "prim::RaiseException": _raise,
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::device": operator.attrgetter("device"),
    "prim::dtype": operator.attrgetter("dtype"),
    "prim::unchecked_cast": identity,
    # Without gradients, transformer layers take a fused path that hides their activations.
    "aten::is_grad_enabled": lambda: True,
    "prim::requires_grad": lambda tensor: True,
}
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    # A plain module makes these same calls, by which deepwitness sees that it may branch on values.
    "aten::Bool": bool,
    "aten::Float": float,
    "aten::FloatImplicit": float,
    "aten::Int": int,
    "aten::IntImplicit": int,
    "aten::ScalarImplicit": lambda tensor: tensor.item(),
    "prim::data": lambda tensor: tensor.detach(),
}
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::Delete": operator.delitem,
    "aten::__contains__": operator.contains,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _returning_self("__setitem__"),
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::all": all,
    "aten::any": any,
    "aten::copy": lambda container: container.copy(),
    "aten::eq": operator.eq,
    "aten::get": dict.get,
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::keys": list,
    "aten::list": list,
    "aten::mul": operator.mul,
    "aten::ne": operator.ne,
    "aten::pop": lambda container, *args: container.pop(*args),
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::values": lambda mapping: list(mapping.values()),
    **{
        f"aten::{method}": _returning_self(method)
        for method in ("append", "clear", "extend", "insert", "reverse", "update")
    },
}


def find(kind: str, first_type: str | None) -> Callable[..., Any] | None:
    """Return the Python version of a node, given its kind and the type of its first operand."""
    if first_type in ("ListType", "DictType") and kind in _ON_CONTAINERS:
        return _ON_CONTAINERS[kind]
    if first_type == "TensorType" and kind in _ON_TENSORS:
        return _ON_TENSORS[kind]
    return _ON_ANYTHING.get(kind)
