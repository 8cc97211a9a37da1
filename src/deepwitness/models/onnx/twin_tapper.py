"""Reading the neurons and gradients of an ONNX model from its copy in PyTorch, its *twin*.

A *tap* is one call of an activation function, whose operand holds neurons. A *survey* lists the
taps of one run.

One value that rounds the other way in a quantised model makes others do so in the next layer, so no
simulation stays exact. ONNX Runtime therefore *steers* such a twin: each quantised value is
replaced by the runtime's own, and only the gradient is the twin's. That is BPDA (Athalye, Carlini
and Wagner, 2018). The scores of a float twin are steered too, once it has differed during a job.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.models.onnx.blocked_layout import without_blocks
from deepwitness.models.onnx.outputs import logits_behind, quantised_values
from deepwitness.models.onnx.session import Session
from deepwitness.models.onnx.twin.element_types import as_tensor
from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.graph import Node
from deepwitness.models.onnx.twin.module import Twin
from deepwitness.models.onnx.twin.operators.casts import straight_through
from deepwitness.models.onnx.twin.program import Adjustment
from deepwitness.models.onnx.twin_check import Outputs, check_output, check_steps
from deepwitness.models.pytorch.surveyor import Surveyor
from deepwitness.models.pytorch.watcher import Watcher
from deepwitness.models.views.taps import Survey, Visitor, read_nothing

Tensors = Mapping[str, Tensor]
Feeds = Sequence[tuple[Tensors, NamedArrays]]
Summary = Callable[[NamedArrays], Array]


class TwinTapper:
    """Runs the twin of `model` for these `outputs`. A feed has the model's inputs by name."""

    def __init__(self, name: str, model: onnx.ModelProto, outputs: list[str]) -> None:
        self._name, self._model, self._outputs = name, model, outputs
        operators = {node.op_type for node in model.graph.node}
        self._quantised = quantised_values(model.graph)
        self.is_steered = bool(self._quantised) or any("DynamicQuantize" in op for op in operators)
        has_quantised_weights = bool(operators & {"DequantizeLinear", "MatMulNBits"})
        self.is_coarse = _has_halves(model.graph) or (has_quantised_weights and not self.is_steered)
        """Whether the runtime rounds at places that the file does not record."""
        self._scores = list({*outputs, *(logits_behind(model.graph, name) for name in outputs)})
        self._shown = list({*self._quantised, *self._scores})
        """The values that the runtime shows as further outputs, in order to steer the twin."""
        self._showing_changes_answers = False
        """Whether showing inner values makes the runtime pick kernels that round differently."""
        self.gradient_stops: dict[str, str] = {}
        """For each operator that has stopped a gradient, the name of the first node that did."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what a worker can build from the model again."""
        rebuilt = "_twin", "_showing_all", "_showing_scores", "nodes_run"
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
        self, feed: Tensors, arrays: Callable[[], NamedArrays] | None, visit: Visitor, leak: bool
    ) -> Tensors:
        """Run a batch, and show each tap's values to `visit`.

        `arrays` gives the runtime's feed, and without it nothing is steered. With `leak`, a little
        gradient passes inactive neurons.
        """
        paths, twin, steer = [""], self._twin, None
        if self.is_steered and arrays is not None:
            device = next(iter(feed.values())).device
            steer = _steering(self._runtime_values(arrays()), device)
        with nullcontext() if visit is read_nothing else Watcher(paths, visit, leak):
            outputs: Tensors = twin(feed, adjust=steer, observe=self._observe, path=paths)
        return outputs

    def check(self, runtime: Session, feeds: Feeds, summary: Summary | None = None) -> None:
        """Raise `TwinError` unless the twin computes what ONNX Runtime does.

        Each entry of `feeds` is one batch, as tensors for the twin and as arrays for the runtime.
        With a `summary` of the outputs, only that is compared.
        """
        if not self.is_steered:
            self._compare(runtime, feeds, summary)
            return
        self._showing_changes_answers = any(self._differs(runtime, feed[1]) for feed in feeds)
        try:
            self._compare(self._showing_all, feeds, summary)
        except TwinError as disagreement:
            # An overflow in the runtime is no fault of the twin's, and steering passes it on.
            exact = Session.exposing(self._name, self._model, self._shown, exact=True)
            try:
                self._compare(exact, feeds, summary)
            except InputError:  # The runtime has no exact kernels for some types.
                raise disagreement from None

    def _compare(self, reference: Session, feeds: Feeds, summary: Summary | None) -> None:
        runs = [self._run_both(self._twin, reference, *feed) for feed in feeds]
        if summary is not None:
            runs = [{"summary": _summarised(run, summary)} for run in runs]
        for name in runs[0]:
            check_output([run[name] for run in runs], self.is_coarse)

    def _observe(self, node: Node, stops_gradient: bool) -> None:
        self.nodes_run.add(id(node))
        if stops_gradient:
            self.gradient_stops.setdefault(node.operator, node.name)

    def _differs(self, runtime: Session, arrays: NamedArrays) -> bool:
        plain, shown = (run.named(self._outputs, arrays) for run in (runtime, self._showing_all))
        return not all(np.array_equal(plain[name], shown[name]) for name in plain)

    def _run_both(
        self, twin: Twin, reference: Session, feed: Tensors, arrays: NamedArrays
    ) -> dict[str, Outputs]:
        """Run one batch, check each quantised value on the way, and return the outputs."""
        expected = reference.named([*{*self._outputs, *self._quantised}], arrays)
        inner = {name: expected[name] for name in self._quantised}
        steer = _steering(inner, torch.device("cpu"))

        def check_and_steer(name: str, values: Tensor) -> Tensor:
            if name in inner:
                check_steps(name, to_numpy(values), inner[name])
            return steer(name, values)

        with torch.no_grad():
            rounded = twin(feed, adjust=check_and_steer)
            exact = twin(feed, adjust=steer, rounds=False) if self.is_steered else rounded
        return {
            name: Outputs(to_numpy(rounded[name]), to_numpy(exact[name]), expected[name])
            for name in self._outputs
        }

    def _runtime_values(self, arrays: NamedArrays) -> dict[str, Array]:
        values = self._showing_all.named(self._shown, arrays)
        if self._showing_changes_answers:
            values |= self._showing_scores.named(self._scores, arrays)
        return values

    @cached_property
    def nodes_run(self) -> set[int]:
        """Return the identities of the nodes that `tap` has run, to which a new branch adds."""
        return set()

    @cached_property
    def _twin(self) -> Twin:
        return Twin(without_blocks(self._model), self._outputs)

    @cached_property
    def _showing_all(self) -> Session:
        return Session.exposing(self._name, self._model, self._shown)

    @cached_property
    def _showing_scores(self) -> Session:
        return Session.exposing(self._name, self._model, self._scores)


def _summarised(run: Mapping[str, Outputs], summary: Summary) -> Outputs:
    kinds = zip(*run.values(), strict=True)
    return Outputs(*(summary(dict(zip(run, arrays, strict=True))) for arrays in kinds))


def _steering(known: NamedArrays, device: torch.device) -> Adjustment:
    """Return the adjustment that gives these results their known values, and keeps gradients."""
    tensors = {name: as_tensor(values).to(device) for name, values in known.items()}

    def steer(name: str, values: Tensor) -> Tensor:
        # A list of boxes may have another length in the runtime.
        if name not in tensors or tensors[name].numel() != values.numel():
            return values
        return straight_through(values, lambda computed: tensors[name].to(computed))

    return steer


def _has_halves(graph: onnx.GraphProto) -> bool:
    """Return whether a graph has inputs, weights or casts in a floating-point type of 16 bits."""
    types = {tensor.data_type for tensor in graph.initializer}
    types.update(value.type.tensor_type.elem_type for value in graph.input)
    types.update(entry.i for node in graph.node for entry in node.attribute if entry.name == "to")
    return bool(types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16})
