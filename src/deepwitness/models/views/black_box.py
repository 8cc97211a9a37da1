"""The black-box view of a model, which is also the base class of the views that see neurons.

A *view* is a way to run a model and to see inside it. It takes inputs in the data's own layout and
scale, and implements `core.model.Model`. Its `source` is the user's original model. A *site* says
where a view finds one layer's neurons. A *trace* holds the neuron values and scores of one batch.
The *task*, such as classification, turns outputs into answers.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array, NamedArrays, Shape, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Cost
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.model import Access, Layer, Prediction
from deepwitness.core.task import Task
from deepwitness.core.task_fitting import FittedTask
from deepwitness.core.task_link import task_link
from deepwitness.core.tolerances import close
from deepwitness.core.trace import Trace
from deepwitness.data.label_names import class_key, is_number, places
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.network import CALL_COST, VALUE_COST
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.curves import Curve
from deepwitness.models.devices import CPU_VALUES, Device, host_values
from deepwitness.models.output_reading import TASK_SCORES
from deepwitness.models.pytorch.recurrent import Cell
from deepwitness.models.source import Source
from deepwitness.models.views.links import LABELS, LINKS, undo_link
from deepwitness.tasks.choice import describe_task

MAX_POSITIONS = 1_000_000
"""A model with more neurons counts channels by default. No machine changes this limit."""

MAX_CLASSES = 1_000_000
"""A larger label is not taken for the index of a class."""

SMALL_BATCH = 32
"""On a CPU, a batch below this size may hold four times the usual number of values."""

MOST_PROBED = 2048
"""A suite recognises a detector or a segmenter with more outputs by this many of them."""


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model of which only the outputs are seen."""

    view: ClassVar[str] = "black box"

    source: Source
    preprocessing: Preprocessing
    task: Task
    link: str | None
    """The softmax, log-softmax or sigmoid that the original ends in, or `labels`."""
    outputs: int
    class_names: list[str] = field(default_factory=list)
    """The names in index order. A model that gives names as labels adds each new one."""
    neurons: str = "position"
    """What counts as a neuron: each `position` of a feature map, or each `channel`."""
    noise: float = 0.0
    """By how much the scores of one input were seen to differ between runs."""
    difference: float = 0.0
    """The largest difference that was seen between this view's outputs and the original's."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the report, to which a run may add warnings."""
    limitation: str = ""
    """A sentence that says why the model has no better view."""
    probes: Batch | None = None
    """A few of the user's inputs. A suite recognises a black box by their outputs."""
    device: Device = field(default_factory=Device)
    """Where the view runs. The original model always runs on the CPU."""
    only_measures: bool = False
    """Whether no gradients are taken, and `run` may give 0 for a pre-activation below 0."""

    @property
    def access(self) -> Access:
        return Access.LABELS if self.link == LABELS else Access.LABELS | Access.SCORES

    @property
    def layers(self) -> tuple[Layer, ...]:
        return ()

    @property
    def classes(self) -> int:
        """Return the number of classes, or of outputs for a regression."""
        return max(self.outputs, 2) if self.task.has_classes else self.outputs

    @property
    def batch_size(self) -> int:
        return self.device.fitting(self.usual_batch_size)

    @property
    def usual_batch_size(self) -> int:
        # The layers are hidden, so they are guessed to hold 16 times as many values as the input.
        # Large outputs are held several times over, in float64.
        inputs = int(np.prod(self.preprocessing.data_shape))
        return batch_size_for(max(16 * inputs, 4 * self.outputs), None)

    @property
    def input_gain(self) -> float:
        """Return the factor by which the model first scales its inputs, as far as that is seen."""
        return 1.0

    @property
    def score_step(self) -> float | None:
        """Return the distance between two neighbouring scores, if the model is quantised."""
        undoes_link = self.task.has_classes and self.link is not None
        return self.source.score_step if undoes_link else self.source.output_step

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached values, which may be on this process's device."""
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def counting(self, layers: Sequence[str] = (), neurons: str | None = None) -> Self:
        """Return a copy that counts these layers (default: all) and this kind of neuron."""
        choose_sites([], layers)  # A black box has no layers, so this refuses any name.
        return replace(self)

    def watching(self, nodes: Iterable[int], activations: bool = False) -> Self:
        """Return a copy whose traces also hold these nodes, and optionally each activation."""
        return self

    def for_measuring(self) -> Self:
        """Return a copy that needs less memory for an input, and so may take larger batches."""
        return replace(self, only_measures=True)

    def run(self, batch: Batch | Tensor, upto: int | None = None) -> Trace:
        """Return a batch's trace. A view that has layers stops after the one at index `upto`."""
        batch = Batch.of(batch)
        outputs = torch.as_tensor(self.original_outputs(batch), device=batch.inputs.device)
        scores = self.scores_from_outputs(outputs)
        return Trace([], scores, inputs=batch.inputs, context=batch.context)

    def run_for_gradients(
        self, batch: Batch | Tensor, upto: int | None = None, leak: bool = True
    ) -> Trace:
        """Run so that gradients reach the inputs. With `leak`, some also pass inactive neurons."""
        return self.run(batch, upto)

    def scores(self, batch: Batch | Tensor, leak: bool = False) -> Tensor:
        if Batch.of(batch).inputs.requires_grad:
            trace = self.run_for_gradients(batch, leak=leak)
        else:
            trace = self.run(batch)
        assert trace.scores is not None
        return trace.scores

    def nudged(self, batch: Batch | Tensor, sign: int) -> Trace:
        """Return the trace with each pre-activation moved by `sign` times its rounding margin.

        Another runtime could compute values that far off.
        """
        return Trace([])

    def cost(self, upto: int | None = None) -> Cost:
        return Cost(VALUE_COST * float(np.prod(self.preprocessing.data_shape)), CALL_COST)

    def original_outputs(self, batch: Batch | Tensor) -> Array:
        return self._task_outputs(self._named_outputs(Batch.of(batch)))

    def _named_outputs(self, batch: Batch) -> NamedArrays:
        """Run the original model, which is the one step that always happens on the host."""

        def run(piece: Batch) -> NamedArrays:
            return self.source.run_named(self.preprocessing(to_numpy(piece.inputs)), piece.context)

        pieces = self.device.in_pieces(run, batch)
        return pieces[0] if len(pieces) == 1 else self.source.join_outputs(pieces)

    def _task_outputs(self, named: NamedArrays) -> Array:
        """Return what the task reads of the original's outputs. Labels become class indices."""
        outputs = self.source.task_rows(named)
        if self.link == LABELS:
            return self._indices(outputs[:, 0])[:, None]
        outputs = outputs.astype(np.float64, copy=False)
        are_probabilities = "sigmoid" in (self.link, task_link(self.task))
        if are_probabilities and ((outputs < -1e-3) | (outputs > 1.001)).any():
            raise InputError(
                f"the output of {self.source.name} looked like a probability, but now lies outside "
                "0..1.\nReturn a score for each class, or labels as integers."
            )
        return outputs

    def original_scores(self, batch: Batch | Tensor) -> Array:
        outputs, step = self.original_outputs(batch), self.source.output_step
        if step and self.task.has_classes and self.link in ("softmax", "sigmoid"):
            # A probability that was rounded to 0 may have been up to half a step.
            outputs = outputs.clip(step / 2, 1 - step / 2)
        return self.scores_from_outputs(torch.from_numpy(outputs)).numpy()

    def predict(self, batch: Batch | Tensor) -> Prediction:
        named = self._named_outputs(Batch.of(batch))
        outputs = self._task_outputs(named)
        if self.source.reader is not None:
            named = {name: values for name, values in named.items() if name != TASK_SCORES}
        elif named[self.source.output_name].dtype.kind not in "fiub":
            named = {**named, self.source.output_name: outputs}  # Names become class indices.
        numbers = {name: values for name, values in named.items() if values.dtype.kind in "fiub"}
        return Prediction(self._answers(outputs), numbers)

    def original_answers(self, batch: Batch | Tensor) -> Array:
        return self.predict(batch).answers

    def _answers(self, outputs: Array) -> Array:
        if self.link == LABELS:
            return outputs[:, 0]
        if self.outputs == 1 and self.task.has_classes:
            label = outputs[:, 0] > (0.5 if self.link == "sigmoid" else 0.0)
            return np.where(np.isfinite(outputs[:, 0]), label, NO_LABEL)
        if task_link(self.task):
            outputs = self.scores_from_outputs(torch.from_numpy(outputs)).numpy()
        return self.task.answers(outputs)

    def describe(self) -> dict[str, Any]:
        """Return what a suite stores, to find the model again and set it up in the same way."""
        return {
            "kind": self.source.kind,
            "name": self.source.name,
            **vars(self.source.origin),
            "input": self.source.input_name,
            "context": list(self.source.context_names),
            "fingerprint": self.source.fingerprint,
            "probe": self._stored_probe.tolist(),
            "runtime": self.source.runtime,
            "view": self.view,
            "link": self.link,
            "classes": self.class_names,
            "task": describe_task(self.task),
            "preprocessing": self.preprocessing.describe(),
            "processor": self.source.processor and asdict(self.source.processor),
            "neurons": self.neurons,
            "neuron_rules": self.source.neuron_rules,
            "layers": [layer.name for layer in self.layers],
            "shapes": {layer.name: list(layer.shape) for layer in self.layers},
        }

    def matches(self, description: dict[str, Any]) -> bool:
        """Return whether this is the model that a suite describes.

        A fingerprint may cover weights but not code, so some outputs must agree too.
        """
        if self.source.fingerprint != description["fingerprint"]:
            return False
        if "probe" not in description:  # The first release kept no scores.
            return True
        stored = np.array(description["probe"])
        return self.noise > 0 or close(self._stored_probe[: len(stored)], stored, 1e-4)

    @cached_property
    def _stored_probe(self) -> Array:
        """Return the part of the probe that a suite stores. Stored suites depend on the choice."""
        rows = self.source.comparable(self._probe())
        if not isinstance(self.task, FittedTask) or rows.shape[1] <= MOST_PROBED:
            return rows
        # A large prime as the step lines up with no map's width and no number of classes.
        return np.asarray(rows[:, np.arange(MOST_PROBED) * 2_147_483_647 % rows.shape[1]])

    def _probe(self) -> Array:
        """Return the outputs by which a suite recognises the model."""
        assert self.probes is not None
        return np.nan_to_num(self.original_outputs(self.probes).astype(np.float64))

    def _fixed_batch(self) -> Batch:
        """Return two made-up inputs, both in the context of the first probe.

        Stored suites depend on these staying the same.
        """
        shape = (2, *self.preprocessing.data_shape)
        # A stride that is coprime to 256 scatters all 8-bit pixel values, without a generator.
        values = torch.from_numpy(np.arange(np.prod(shape)).reshape(shape) * 157 % 256 / 255)
        return Batch(values.float(), self.probes[[0, 0]].context if self.probes else {})

    def _scores(self, logits: Tensor) -> Tensor:
        """Return the task's scores for logits. A single logit becomes the scores (0, logit)."""
        if not self.task.has_classes:
            link = task_link(self.task)
            return logits if link == self.link else undo_link(LINKS[self.link](logits), link)
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.outputs == 1 else logits

    def scores_from_outputs(self, outputs: Tensor) -> Tensor:
        """Return the task's scores for the original's outputs. Labels become one-hot rows."""
        if self.link == LABELS:
            labels = outputs[:, 0].long()
            return functional.one_hot(labels, max(self.classes, int(labels.max()) + 1)).float()
        if not self.task.has_classes:
            return undo_link(outputs, task_link(self.task))
        return self._scores(undo_link(outputs, self.link))

    def _indices(self, labels: Array) -> Array:
        """Return the class indices of labels that are indices or names."""
        # Numbers are names if the classes are other numbers than the indices, such as -1 and 1.
        keys = set(map(class_key, self.class_names))
        index_keys = {class_key(str(index)) for index in range(len(keys))}
        numbers_are_names = all(map(is_number, keys)) and keys != index_keys
        if labels.dtype.kind in "fiub" and not numbers_are_names:
            if ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all():
                return labels.astype(np.int64)
            raise InputError(
                f"{self.source.name} gives labels that are not class indices from 0.\n"
                "List them with --classes, or pass --tolerance if the model is a regression."
            )
        distinct, inverse = np.unique(labels.astype(str), return_inverse=True)
        for name in distinct.tolist():
            if places([name], self.class_names) == [None]:
                self.class_names.append(name)
        return np.array(places(distinct.tolist(), self.class_names))[inverse]


class _HasLayer(Protocol):
    @property
    def layer(self) -> Layer: ...


SiteType = TypeVar("SiteType", bound=_HasLayer)


def choose_sites(sites: list[SiteType], names: Sequence[str]) -> tuple[SiteType, ...]:
    """Return the sites with these names in execution order, or all if there are no names."""
    known = [site.layer.name for site in sites]
    for name in names:
        if name not in known:
            raise unknown_name("layer", name, known)
    return tuple(site for site in sites if not names or site.layer.name in names)


def layer_of(op: Activation, number: int, source: str, shape: Shape) -> Layer:
    """Return the layer at a call of an activation function, with one neuron per position."""
    # A function such as GELU dips to a minimum before it rises.
    dip = (op, op.lowest_at) if isinstance(op, Curve) and math.isfinite(op.lowest_at) else None
    return Layer(f"{op.name}{number}", source, shape, op.rising, dip)


def by_channel(layer: Layer, shape: Shape, op: Activation | None) -> Layer:
    """Return a layer with one neuron per channel.

    A channel's mean activation serves as both its pre-activation and its activation. It counts as
    active above the value that `op` has at 0, since a sigmoid or a softplus is always positive.
    """
    resting = None
    if isinstance(op, Cell) or (isinstance(op, Curve) and op.rising):
        resting = op(torch.zeros(shape, dtype=torch.float32)).numpy().ravel()
    return replace(layer, shape=shape, rising=torch.positive, dip=None, resting=resting)


def default_neurons(sizes: Iterable[int]) -> str:
    return "channel" if sum(sizes) > MAX_POSITIONS else "position"


def batch_size_for(values: int, device: Device | None) -> int:
    """Return the largest power of two, up to 512, of inputs with this many values that fit into a
    batch. A black box has no `device`."""
    fitting = (device.batch_values if device else CPU_VALUES) // max(values, 1)
    if device and device.place.type == "cpu":
        # In a small batch, the calls cost more than the cache misses of a larger one would.
        fitting = max(fitting, min(4 * fitting, SMALL_BATCH))
    if device is None or device.place.type == "cpu":
        fitting = int(min(fitting, host_values() / max(values, 1)))
    return min(2 ** max(fitting.bit_length() - 1, 0), 512)


def channel_means(values: Tensor, axes: Sequence[int]) -> Tensor:
    """Average over every axis but the batch and `axes`, which are counted without the batch."""
    others = [axis for axis in range(1, values.dim()) if axis - 1 not in axes]
    return values.mean(others) if others else values
