"""Follows a module's elementwise calls, to find activation functions that it writes out by hand.

A tensor's *formula* gives it as a function of one earlier tensor, by that function's values at some
fixed points. A tensor is *computed* if it depends on the model's input.
"""

from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from deepwitness.graph.ops.activations import Activation
from deepwitness.models.pytorch.activations import ACTIVATIONS
from deepwitness.models.pytorch.nested import map_leaves, tensors_in
from deepwitness.models.pytorch.watcher import COMPARISONS, EXTREMA
from deepwitness.models.views.written_activations import Formula, Formulas, follow, recognise

_CASTS = {"to", "to_copy", "type", "type_as", "float", "double", "half", "clone", "contiguous"}
_ARITHMETIC = {
    *("add", "iadd", "radd", "sub", "isub", "rsub", "mul", "imul", "rmul", "neg", "pow", "ipow"),
    *("div", "truediv", "itruediv", "rtruediv", "multiply", "divide", "true_divide", "square"),
    *("exp", "expm1", "log", "log1p", "where", "masked_fill", *COMPARISONS, *EXTREMA),
}


class FormulaTracker:
    """Keeps the formulas of each computed tensor. `before` and `after` surround each call.

    A tensor has a formula for each earlier tensor that it is a function of, and one for itself,
    whose key is a new `object()`.
    """

    def __init__(self, is_computed: Callable[[Tensor], bool]) -> None:
        self._is_computed = is_computed
        self._formulas: MutableMapping[Tensor, Formulas] = WeakIdKeyDictionary()

    def before(self, name: str, operands: list[Tensor]) -> list[Formulas]:
        """Return the formulas of a call's computed operands, before it can change one in place."""
        if name not in _CASTS and name not in _ARITHMETIC and name not in ACTIVATIONS:
            return []
        return [
            self._formulas.setdefault(tensor, {object(): Formula()})
            for tensor in (operands[:1] if name in _CASTS else operands)
            if self._is_computed(tensor)
        ]

    def after(
        self,
        name: str,
        call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]],
        operands: list[Formulas],
        result: Tensor,
        key: Hashable,
    ) -> tuple[Activation, Formula] | None:
        """Record a call's result. Return the activation that it completes, and its formula.

        `key` identifies the call if it has neurons, or could have as part of an activation.
        """
        function, args, kwargs = call

        def on_points(*points: Tensor) -> Tensor:
            remaining = iter(points)

            def substitute(leaf: Any) -> Any:
                if not isinstance(leaf, Tensor):
                    return leaf
                return next(remaining) if self._is_computed(leaf) else _as_number(leaf)

            if name in _CASTS:
                return points[0].double() if result.is_floating_point() else points[0]
            new_args, new_kwargs = map_leaves(substitute, (args, kwargs))
            return function(*new_args, **new_kwargs)  # type: ignore[no-any-return]

        formulas: Formulas = {}
        tensors = tensors_in([args, kwargs])[: 1 if name in _CASTS else None]
        if operands and all(self._fits(tensor, result) for tensor in tensors):
            try:
                formulas = follow(operands, on_points, key)
            except (RuntimeError, TypeError, ValueError, IndexError, StopIteration):
                formulas = {}  # The call does more than its name suggests.
        self._formulas[result] = formulas | {object(): Formula()}
        found = recognise(formulas, operands, is_call=name in ACTIVATIONS)
        if found is None:
            return None
        root, activation = found
        return activation, formulas[root]

    def _fits(self, tensor: Tensor, result: Tensor) -> bool:
        """Return whether an operand has the result's shape, or is the same number everywhere."""
        if self._is_computed(tensor):
            return tensor.shape == result.shape
        return tensor.numel() > 0 and bool((tensor == tensor.reshape(-1)[0]).all())


def _as_number(constant: Tensor) -> Tensor:
    number = constant.detach().reshape(-1)[0].cpu()
    return number.to(torch.float64) if number.is_floating_point() else number
