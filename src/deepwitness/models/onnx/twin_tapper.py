"""Reading the neurons and gradients of an ONNX model from its twin, which is checked first.

One value that rounds the other way in a quantised model makes others do so in the next layer, so no
simulation stays exact. ONNX Runtime therefore *steers* such a twin: each quantised value is
replaced by the runtime's own, and only the gradient is the twin's. That is BPDA (Athalye, Carlini
and Wagner, 2018).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.tolerances import close
from deepwitness.models.onnx.outputs import logits_behind, quantised_values
from deepwitness.models.onnx.session import Session
from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.module import Twin
from deepwitness.models.onnx.twin.operators.casts import straight_through
from deepwitness.models.onnx.twin.program import Adjustment
from deepwitness.models.pytorch.surveyor import Surveyor
from deepwitness.models.pytorch.watcher import Watcher
from deepwitness.models.source import ViewError
from deepwitness.models.views.links import guess_link
from deepwitness.models.views.logit_check import SMALLEST_SOFTMAX
from deepwitness.models.views.taps import Survey, Visitor

AGREEMENT = 1e-3
"""How far the twin's outputs may lie from the runtime's, as a share of their size."""
COARSE_AGREEMENT = 2e-2
"""The same where the runtime rounds at places of its own choice: in float16, and in products with
quantised weights."""
MOST_STEPS = 2
"""How many steps a quantised value may lie from the runtime's, given the same operands."""
MEAN_STEPS = 1 / 3
"""The same for a tensor's mean. A twin that rounded down, or shifted values, would have 1/2."""
NOISE_FACTOR = 4
"""How many times further apart the two may lie than rounding alone moves either of them."""

Tensors = Mapping[str, Tensor]


class _Outputs(NamedTuple):
    """One output for one batch: the twin's, the twin's without rounding, and the runtime's."""

    ours: Array
    unrounded: Array
    theirs: Array

    def as_rows(self) -> "_Outputs":
        """Return matrices, with 0 wherever the runtime's value is not finite."""
        shape = len(self.theirs) if self.theirs.ndim > 1 else 1, -1
        is_finite = np.isfinite(self.theirs)
        return _Outputs(*(np.where(is_finite, x, 0).reshape(shape).astype(float) for x in self))


class TwinTapper:
    """Runs the twin of `model` for these `outputs`. A feed has the model's inputs by name."""

    def __init__(self, name: str, model: onnx.ModelProto, outputs: list[str]) -> None:
        self._name, self._model, self._outputs = name, model, outputs
        operators = {node.op_type for node in model.graph.node}
        self._quantised = quantised_values(model.graph)
        self.is_steered = bool(self._quantised) or any("DynamicQuantize" in op for op in operators)
        has_quantised_weights = bool(operators & {"DequantizeLinear", "MatMulNBits"})
        self.is_coarse = _has_halves(model.graph) or (has_quantised_weights and not self.is_steered)
        self._scores = list({*outputs, *(logits_behind(model.graph, name) for name in outputs)})
        self._shown = list({*self._quantised, *self._scores})
        self._showing_changes_answers = False
        """Whether the runtime picks other kernels, which round otherwise, to show inner values."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what a worker can build from the model again."""
        rebuilt = "_twin", "_showing_all", "_showing_scores"
        return {key: value for key, value in vars(self).items() if key not in rebuilt}

    def survey(
        self, feed: Tensors, varied: str, read: Callable[[Tensors], Tensor]
    ) -> tuple[Survey, Tensor]:
        """Run a batch, and return its taps, and what `read` makes of its outputs."""
        paths, twin = [""], self._twin
        context = [tensor for name, tensor in feed.items() if name != varied]
        with torch.no_grad(), Surveyor(paths, feed[varied], context) as surveyor:
            outputs = read(twin(feed, rounds=False, path=paths))
        if flow := surveyor.flow_of(outputs):
            surveyor.survey.flow = flow
        else:
            surveyor.survey.lost = True
        return surveyor.survey, outputs

    def tap(
        self, feed: Tensors, arrays: Callable[[], NamedArrays], visit: Visitor, leak: bool
    ) -> Tensors:
        """Run a batch, and show each tap's values to `visit`. `arrays` gives the runtime's feed."""
        paths, twin, steer = [""], self._twin, None
        if self.is_steered:
            device = next(iter(feed.values())).device
            steer = _steering(self._runtime_values(arrays()), device)
        with Watcher(paths, visit, leak):
            outputs: Tensors = twin(feed, adjust=steer, path=paths)
        return outputs

    def check(self, judge: Session, feeds: Sequence[tuple[Tensors, NamedArrays]]) -> None:
        """Raise `ViewError` unless the twin computes what ONNX Runtime does.

        `feeds` has each of some batches as the twin takes it, and as the runtime does.
        """
        runs = [self._run_both(judge, *feed) for feed in feeds]
        share = COARSE_AGREEMENT if self.is_coarse else AGREEMENT
        for name in self._outputs:
            _check_output([run[name] for run in runs], share)

    def _run_both(self, judge: Session, feed: Tensors, arrays: NamedArrays) -> dict[str, _Outputs]:
        """Run one batch, check each quantised value on the way, and return the outputs."""
        twin, inner = self._twin, {}
        expected = judged = judge.named(self._outputs, arrays)
        if any(name not in judged or judged[name].dtype.kind in "OU" for name in self._outputs):
            raise ViewError("gives names as its output")
        if self.is_steered:
            expected = self._showing_all.named(self._shown, arrays)
            inner = {name: expected[name] for name in self._quantised}
            same = all(np.array_equal(judged[name], expected[name]) for name in judged)
            self._showing_changes_answers |= not same
        steer = _steering(inner, torch.device("cpu"))

        def check_and_steer(name: str, values: Tensor) -> Tensor:
            if name in inner:
                _check_steps(name, to_numpy(values), inner[name])
            return steer(name, values)

        with torch.no_grad():
            rounded = twin(feed, adjust=check_and_steer)
            exact = twin(feed, adjust=steer, rounds=False) if self.is_steered else rounded
        return {
            name: _Outputs(to_numpy(rounded[name]), to_numpy(exact[name]), expected[name])
            for name in self._outputs
        }

    def _runtime_values(self, arrays: NamedArrays) -> dict[str, Array]:
        values = self._showing_all.named(self._shown, arrays)
        if self._showing_changes_answers:
            values |= self._showing_scores.named(self._scores, arrays)
        return values

    @cached_property
    def _twin(self) -> Twin:
        return Twin(self._model, self._outputs)

    @cached_property
    def _showing_all(self) -> Session:
        return Session.exposing(self._name, self._model, self._shown)

    @cached_property
    def _showing_scores(self) -> Session:
        return Session.exposing(self._name, self._model, self._scores)


def _steering(known: NamedArrays, device: torch.device) -> Adjustment:
    """Return the adjustment that gives these results their known values, and keeps gradients."""
    tensors = {name: as_tensor(values).to(device) for name, values in known.items()}

    def steer(name: str, values: Tensor) -> Tensor:
        if name not in tensors:
            return values
        return straight_through(values, lambda own: tensors[name].to(own))

    return steer


def _check_steps(name: str, ours: Array, theirs: Array) -> None:
    """Compare one quantised tensor. A type of 16 bits is compared as if it had 7, since the
    runtime may still compute with 8."""
    if ours.shape != theirs.shape:
        raise ViewError(f"has another shape of {name} in PyTorch than in ONNX Runtime")
    theirs = theirs.astype(np.float64)
    largest = np.abs(theirs).max(initial=0)
    steps = np.abs(ours - theirs) / (largest / 64 if largest > 255 else 1)
    chance = 1 / math.sqrt(max(steps.size, 1))
    if steps.size and not (steps.max() <= MOST_STEPS and steps.mean() <= MEAN_STEPS + chance):
        raise ViewError(
            f"differs from ONNX Runtime by up to {steps.max():.3g} steps in its quantised value "
            f"{name}, when it runs in PyTorch"
        )


def _check_output(batches: list[_Outputs], share: float) -> None:
    if any(batch.ours.shape != batch.theirs.shape for batch in batches):
        raise ViewError("has another shape of output in PyTorch than in ONNX Runtime")
    batches = [batch.as_rows() for batch in batches if batch.theirs.size]
    if all(_agree(batch.ours, batch.theirs, share) for batch in batches):
        return
    ours, unrounded, theirs = (
        np.concatenate([rows.ravel() for rows in kind]) for kind in zip(*batches, strict=True)
    )
    # A wrong twin lies far from the runtime, though one of the two lies near the unrounded result.
    noise = min(np.linalg.norm(ours - unrounded), np.linalg.norm(theirs - unrounded))
    if not np.linalg.norm(ours - theirs) <= NOISE_FACTOR * noise:
        largest = np.abs(ours - theirs).max()
        raise ViewError(f"differs from ONNX Runtime by up to {largest:.3g} when it runs in PyTorch")


def _agree(ours: Array, theirs: Array, share: float) -> bool:
    if share > AGREEMENT or guess_link(theirs) != "softmax":
        return close(ours, theirs, share)
    # Saturated probabilities hide wrong logits, which their logarithms still show.
    our_logs, their_logs = (np.log(rows.clip(min=SMALLEST_SOFTMAX)) for rows in (ours, theirs))
    return close(ours, theirs, share) and close(our_logs, their_logs, 10 * share)


def _has_halves(graph: onnx.GraphProto) -> bool:
    """Return whether a graph has inputs, weights or casts in a floating-point type of 16 bits."""
    types = {tensor.data_type for tensor in graph.initializer}
    types.update(value.type.tensor_type.elem_type for value in graph.input)
    types.update(entry.i for node in graph.node for entry in node.attribute if entry.name == "to")
    return bool(types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16})
