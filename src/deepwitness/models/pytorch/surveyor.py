"""A watcher for the set-up, which also follows what each tensor is computed from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from deepwitness.graph.builder import clipping
from deepwitness.graph.ops.activations import Activation, Clip
from deepwitness.models.pytorch import native_recurrent
from deepwitness.models.pytorch.calls import ESCAPES, MOVES, RESHAPES, tensors_in
from deepwitness.models.pytorch.recurrent import Cell
from deepwitness.models.pytorch.watching import SOFTMAXES, Watcher
from deepwitness.models.taps import Flow, Survey

_PERMUTES = {"permute", "transpose", "movedim", "swapaxes", "mT"}
_ARRANGING = {
    *(*RESHAPES, *MOVES, *SOFTMAXES, *_PERMUTES),
    *("cat", "concat", "stack", "dropout", "log", "neg", "type", "setitem"),
    *("add", "iadd", "radd", "sub", "isub", "rsub", "mul", "imul", "rmul", "div", "truediv"),
}
_SCALING = {"mul", "imul", "rmul", "div", "truediv", "itruediv"}
_BY_HAND = "an activation that is written with a mask or a maximum has no neurons"
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum"}
_RANKING = {"topk", "sort", "argsort", "max"}
_SELECTING = {"getitem", "narrow", "slice", "cat", "concat"}
GUARD = 1e-3
"""A clamp from below at a positive bound up to this guards a division, and is no activation."""


class Surveyor(Watcher):
    def __init__(self, paths: list[str], inputs: Tensor) -> None:
        super().__init__(paths, lambda key, values: None)
        self.survey = Survey()
        self._flows = WeakIdKeyDictionary({inputs: Flow()})
        self._flow = Flow()
        """Of the call that is running."""

    def flow_of(self, tensor: Tensor) -> Flow | None:
        """None for a tensor that does not depend on the input."""
        flows = [
            self._flows[t] for t in (tensor, tensor._base) if t is not None and t in self._flows
        ]
        if not flows and self.survey.lost and not isinstance(tensor, torch.nn.Parameter):
            return Flow(raw=False)
        return Flow.joined(flows) if flows else None

    def _handle(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operands = tensors_in([args, kwargs])
        flows = [flow for flow in map(self.flow_of, operands) if flow is not None]
        self._flow = Flow.joined(flows or [Flow()])
        taps = len(self.survey.taps)
        result = super()._handle(name, func, args, kwargs)
        results = operands[:1] if name == "setitem" else tensors_in(result)
        if not flows or name.endswith("_like") or name.startswith("new_"):
            return result
        if not results:
            if name in ESCAPES:
                self.survey.branches = self.survey.lost = True
            return result
        flow = self._after(name, operands, results[0], tapped=len(self.survey.taps) > taps)
        flow = replace(flow, ranked=self._is_ranked(name, operands[0], results))
        in_place = any(results[0] is operand for operand in operands)
        for tensor in results:
            self._flows[tensor] = flow
            if in_place and tensor._base is not None:
                self._flows[tensor._base] = flow
        return result

    def _is_ranked(self, name: str, operand: Tensor, results: list[Tensor]) -> bool:
        """Whether a call sorts rows of scores, or keeps the order of rows that were sorted."""
        if name in _RANKING and (name != "max" or len(results) == 2):
            return operand.dim() == 2
        if name in _PRODUCTS or "conv" in name or name.startswith("scatter"):
            return False
        return self._flow.ranked and (name in _SELECTING or results[0].numel() == operand.numel())

    def _after(self, name: str, operands: list[Tensor], result: Tensor, tapped: bool) -> Flow:
        flow, fan_in = self._flow, 1
        if "conv" in name and len(operands) > 1 and result.dim() > 2:
            flow, fan_in = flow.computed((result.shape[1], False)), operands[1][0].numel()
        elif name in _PRODUCTS and result.dim():
            flow, fan_in = flow.computed((result.shape[-1], True)), operands[-1].shape[-1]
            fan_in = operands[0].shape[-1] if name == "linear" else fan_in
        elif name in native_recurrent.NAMES or name == "unroll":
            flow, fan_in = flow.computed((result.shape[-1], True)), 8 * result.shape[-1]
        elif name in _PERMUTES:
            flow = flow.permuted()
        elif name not in _ARRANGING and not tapped:
            flow = flow.computed()
        elif flow.raw and name in _SCALING and (before := float(operands[0].abs().max())):
            self.survey.input_gain *= float(result.abs().max()) / before
        is_view = result._base is not None and name in _ARRANGING
        self.survey.add_call(0 if is_view else result.numel(), fan_in)
        return self._masked(name, operands, flow)

    def _masked(self, name: str, operands: list[Tensor], flow: Flow) -> Flow:
        """What a mask does that was computed from the input."""
        masked = any(tensor.dtype == torch.bool and self.flow_of(tensor) for tensor in operands)
        finds_indices = name in ("nonzero", "where") and len(operands) == 1
        if finds_indices or (masked and name in ("getitem", "masked_select")):
            self.survey.branches = True
            return replace(flow, ragged=True)
        if name.startswith(("setitem", "index_add", "index_put", "index_copy", "scatter")):
            return replace(flow, ragged=False)
        if masked and name in ("where", "mul", "imul", "masked_fill"):
            self._warn(_BY_HAND)
        return flow

    def _tap(self, name: str, op: Activation | None, values: Tensor, origin: Tensor) -> None:
        key = self._key(name)
        guard = isinstance(op, Clip) and op.local() and 0 < op.low <= GUARD < 1e30 < op.high
        if guard or (self.flow_of(origin) is None and not isinstance(op, Cell)):
            self.survey.passed_over.add(key)
        elif self._flow.ragged:
            self.survey.passed_over.add(key)
            self._warn("neurons on values that a mask selects are not counted")
        else:
            self._flow = self.survey.add_tap(key, self._paths[-1] or name, op, values, self._flow)

    def _tap_extremum(self, name: str, operand: Tensor, bound: Tensor) -> None:
        if self.flow_of(bound) is None and (bound == bound.max()).all():
            op = clipping(
                **{"low" if name.startswith("max") else "high": float(bound.detach().max())}
            )
            self._tap(name, op, operand.clone(), operand)
        else:
            self.survey.passed_over.add(self._key(name))
            if bound is not operand and self.flow_of(bound):
                self._warn(_BY_HAND)

    def _unwatched(self, name: str, result: Any) -> Any:
        self._warn("the neurons behind packed sequences of different lengths are not counted")
        return result

    def _warn(self, finding: str) -> None:
        if not any(finding in warning for warning in self.survey.warnings):
            self.survey.warnings.append(
                f"Warning: {finding}, as in {self._paths[-1] or 'forward'}."
            )
