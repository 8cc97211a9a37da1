"""Watches one run of a module during set-up, to find the calls that have neurons.

A tap is one call site of an activation function. Each tensor that depends on the input gets a
`Flow`, which records the taps and the layers with weights that it has come through. The *context*
is the inputs that no search varies. An activation is *written out* if it takes several calls, as
`x * sigmoid(x)` does.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from deepwitness.graph.builder import clipping
from deepwitness.graph.ops.activations import Activation, Clip
from deepwitness.models.pytorch import fused_encoder, native_recurrent
from deepwitness.models.pytorch.calls import ESCAPES, MOVES, RESHAPES
from deepwitness.models.pytorch.formula_tracker import FormulaTracker
from deepwitness.models.pytorch.nested import tensors_in
from deepwitness.models.pytorch.recurrent import Cell
from deepwitness.models.pytorch.watcher import EXTREMA, SOFTMAXES, Watcher
from deepwitness.models.source import NEURON_RULES
from deepwitness.models.views.taps import Flow, Survey
from deepwitness.models.views.written_activations import Formula, inverse

_PERMUTES = {"permute", "transpose", "movedim", "swapaxes", "mT"}
_ARRANGING = {
    *(*RESHAPES, *MOVES, *SOFTMAXES, *_PERMUTES),
    *("cat", "concat", "stack", "dropout", "log", "neg", "type", "setitem"),
    *("add", "iadd", "radd", "sub", "isub", "rsub", "mul", "imul", "rmul", "div", "truediv"),
}
"""These only move, scale or shift values, so an activation before them is not a hidden layer."""
_SCALING = {"mul", "imul", "rmul", "div", "truediv", "itruediv"}
_HAND_WRITTEN = "an unknown activation that is written with a mask or a maximum has no neurons"
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum"}
_RANKING = {"topk", "sort", "argsort", "max"}
_SELECTING = {"getitem", "narrow", "slice", "cat", "concat"}
_LARGEST_GUARD = 1e-3
"""A clamp from below at a positive bound up to this guards a division, and is no activation."""


class Surveyor(Watcher):
    """Fills in `survey`, the list of taps and the cost of a run, while the module runs.

    `paths` has the running submodule's path on top. `neuron_rules` is the version of the rules that
    say what a neuron is, since an older suite keeps its own.
    """

    _describes_calls = True

    def __init__(
        self,
        paths: list[str],
        inputs: Tensor,
        context: Iterable[Tensor] = (),
        neuron_rules: int = NEURON_RULES,
    ) -> None:
        super().__init__(paths, lambda key, values: None)
        self.survey = Survey()
        self._uses_version_1_rules = neuron_rules == 1
        self._flows = WeakIdKeyDictionary({inputs: Flow()})
        for tensor in context:
            self._flows[tensor] = Flow(varied=False)
        self._flow = Flow()
        """The joined flow of the running call's operands."""
        self._tracker = FormulaTracker(self._is_computed)
        self._call_key: Hashable = None
        """The key of the running call, if it is a tap or could become one."""
        self._candidates: dict[Hashable, Tensor] = {}
        """What has entered each call that has neurons only as a part of an activation."""

    def flow_of(self, tensor: Tensor) -> Flow | None:
        """Return a tensor's flow, or None if it does not depend on the input."""
        flows = [
            self._flows[t] for t in (tensor, tensor._base) if t is not None and t in self._flows
        ]
        if not flows and self.survey.lost and not isinstance(tensor, torch.nn.Parameter):
            return Flow(raw=False)
        return Flow.joined(flows) if flows else None

    def _is_computed(self, tensor: Tensor) -> bool:
        """Return whether a tensor is computed from the inputs. A scalar counts as a constant."""
        return tensor.dim() > 0 and self.flow_of(tensor) is not None

    def _varies(self, tensor: Tensor) -> bool:
        flow = self.flow_of(tensor)
        return flow is not None and flow.varied

    def _handle(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name == fused_encoder.FUSED_LAYER and not args[0].is_nested:
            return super()._handle(name, func, args, kwargs)  # Each of its parts comes back here.
        operands = tensors_in([args, kwargs])
        flows = [flow for flow in map(self.flow_of, operands) if flow is not None]
        self._flow = Flow.joined(flows or [Flow()])
        taps_before = len(self.survey.taps)
        formulas, self._call_key = self._tracker.before(name, operands), None
        result = super()._handle(name, func, args, kwargs)
        results = operands[:1] if name == "setitem" else tensors_in(result)
        if not flows or name.endswith("_like") or name.startswith("new_"):
            return result
        if name == "pack_padded_sequence" and self._has_context(operands):
            # Only sequences of one length are unrolled, so each input must be run alone.
            self.survey.branches = self.survey.reads_context = True
        if not results:
            if name in ESCAPES and self._flow.varied:
                self.survey.branches = self.survey.lost = True
            self.survey.reads_context |= name in ESCAPES
            return result
        found = self._tracker.after(
            name, (func, args, kwargs), formulas, results[0], self._call_key
        )
        is_activation = found is not None and self._add_written_out(*found)
        was_tapped = len(self.survey.taps) > taps_before
        flow = self._result_flow(name, operands, results[0], was_tapped)
        if not is_activation:
            flow = self._after_masking(name, operands, flow)
        flow = replace(flow, ranked=self._is_ranked(name, operands[0], results))
        in_place = any(results[0] is operand for operand in operands)
        for tensor in results:
            self._flows[tensor] = flow
            if in_place and tensor._base is not None:
                self._flows[tensor._base] = flow
        return result

    def _add_written_out(self, op: Activation, formula: Formula) -> bool:
        """Record that some calls make one activation. Return False if its input cannot be read."""
        survey, calls = self.survey, dict(formula.calls)
        tapped = [tap.key for tap in survey.taps if tap.key in calls]
        first = (tapped or list(calls))[0]
        restore = inverse(calls[first])
        if restore is None or self._flow.ragged or self._uses_version_1_rules:
            return False
        if not tapped:
            values = self._candidates[first]
            self._flow = survey.add_tap(first, self._paths[-1] or op.name, op, values, self._flow)
        tap = next(tap for tap in survey.taps if tap.key == first)
        survey.written_out |= dict.fromkeys(calls)
        survey.written_out[first] = replace(tap, op=op, restore=restore)
        return True

    def _is_ranked(self, name: str, operand: Tensor, results: list[Tensor]) -> bool:
        """Return whether a call sorts rows of scores, or keeps the order of sorted rows."""
        if name in _RANKING and (name != "max" or len(results) == 2):
            return operand.dim() == 2
        if name in _PRODUCTS or "conv" in name or name.startswith("scatter"):
            return False
        return self._flow.ranked and (name in _SELECTING or results[0].numel() == operand.numel())

    def _result_flow(
        self, name: str, operands: list[Tensor], result: Tensor, was_tapped: bool
    ) -> Flow:
        """Return the flow of a call's result, and add the call's cost to the survey."""
        flow, fan_in = self._flow, 1
        if "conv" in name and len(operands) > 1 and result.dim() > 2:
            flow = flow.computed((result.shape[1], False))
            fan_in = operands[1][0].numel()
        elif name in _PRODUCTS and result.dim():
            flow = flow.computed((result.shape[-1], True))
            fan_in = operands[0 if name == "linear" else -1].shape[-1]
        elif name in native_recurrent.NAMES or name == "unroll":
            flow = flow.computed((result.shape[-1], True))
            fan_in = 8 * result.shape[-1]  # An LSTM has four gates, each with two products.
        elif name == "embedding":
            flow = flow.computed((result.shape[-1], True))
        elif name in _PERMUTES:
            flow = flow.permuted()
        elif name not in _ARRANGING and not was_tapped:
            flow = flow.computed()
        elif flow.raw and name in _SCALING and not self._has_context(operands):
            magnitude = float(operands[0].abs().max())
            self.survey.input_gain *= float(result.abs().max()) / magnitude if magnitude else 1
        is_view = result._base is not None and name in _ARRANGING
        self.survey.add_call(0 if is_view else result.numel(), fan_in)
        return flow

    def _has_context(self, operands: list[Tensor]) -> bool:
        return any(self.flow_of(tensor) and not self._varies(tensor) for tensor in operands)

    def _after_masking(self, name: str, operands: list[Tensor], flow: Flow) -> Flow:
        """Return the flow after a call that may select values by a mask made from the input."""
        indices = operands if self._uses_version_1_rules else operands[1:]
        masked = any(tensor.dtype == torch.bool and self.flow_of(tensor) for tensor in indices)
        finds_indices = name in ("nonzero", "where") and len(operands) == 1
        if finds_indices or (masked and name in ("getitem", "masked_select")):
            self.survey.branches = True
            return replace(flow, ragged=True)
        if name.startswith(("setitem", "index_add", "index_put", "index_copy", "scatter")):
            return replace(flow, ragged=False)
        varied_types = [tensor.dtype for tensor in operands if self._varies(tensor)]
        gates = name in ("where", "mul", "imul", "masked_fill") and torch.bool in varied_types
        is_extremum = name in EXTREMA and len(operands) == 2 and operands[0] is not operands[1]
        if (gates or is_extremum) and len(varied_types) > 1:
            self._warn(_HAND_WRITTEN)
        return flow

    def _tap(self, name: str, op: Activation | None, values: Tensor, origin: Tensor) -> None:
        key = self._key(name)
        is_guard = (
            isinstance(op, Clip) and op.local() and 0 < op.low <= _LARGEST_GUARD and op.high > 1e30
        )
        flow = self.flow_of(origin)
        # Arithmetic on a mask, such as a clamp of its sum, is no layer of the network.
        is_layer = flow is not None and (flow.varied or flow.channels[0] > 0)
        if is_guard or not (is_layer or isinstance(op, Cell)):
            self.survey.passed_over.add(key)
        elif self._flow.ragged:
            self.survey.passed_over.add(key)
            self._warn("neurons on values that a mask selects are not counted")
        else:
            self._call_key = key
            self._flow = self.survey.add_tap(key, self._paths[-1] or name, op, values, self._flow)

    def _tap_extremum(self, name: str, operand: Tensor, bound: Tensor) -> None:
        if self.flow_of(bound) is None and (bound == bound.max()).all():
            limit = float(bound.detach().max())
            op = clipping(low=limit) if name.startswith("max") else clipping(high=limit)
            self._tap(name, op, operand.clone(), operand)
        else:
            self._tap_candidate(name, operand)

    def _tap_candidate(self, name: str, operand: Tensor) -> None:
        key = self._key(name)
        self.survey.passed_over.add(key)
        if self._varies(operand):
            self._call_key, self._candidates[key] = key, operand.clone()

    def _unwatched(self, name: str, result: Any) -> Any:
        self._warn("the neurons behind packed sequences of different lengths are not counted")
        return result

    def _warn(self, finding: str) -> None:
        if not any(finding in warning for warning in self.survey.warnings):
            self.survey.warnings.append(
                f"Warning: {finding}, as in {self._paths[-1] or 'forward'}."
            )
