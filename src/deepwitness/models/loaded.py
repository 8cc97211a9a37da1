"""What all kinds of loaded model share. By itself it is a black box."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.budget import Cost
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.model import Access, Layer
from deepwitness.core.task import Task
from deepwitness.core.tolerances import close
from deepwitness.core.trace import Trace
from deepwitness.data.labels import class_key, is_number, places
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.network import CALL_COST, VALUE_COST
from deepwitness.models.devices import CPU_VALUES, Device
from deepwitness.models.links import LABELS, LINKS, undo_link
from deepwitness.models.source import Source
from deepwitness.tasks.choice import describe_task

MAX_POSITIONS = 1_000_000
"""A model with more counts channels by default. Fixed, so results do not depend on the machine."""

MAX_CLASSES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Runs in the data's own layout and scale. Subclasses see inside the model."""

    view: ClassVar[str] = "black box"

    source: Source
    preprocessing: Preprocessing
    task: Task
    link: str | None
    """The softmax, log-softmax or sigmoid that the original ends in, or `labels`."""
    outputs: int
    class_names: list[str] = field(default_factory=list)
    """A model that gives names as labels adds each new one."""
    neurons: str = "position"
    noise: float = 0.0
    """By how much the scores of one input were seen to differ between runs."""
    difference: float = 0.0
    """The largest that was seen between our outputs and the original's."""
    notes: list[str] = field(default_factory=list)
    """A run may add warnings."""
    witnesses: Tensor | None = None
    """Inputs whose scores tell a black box from another one."""
    device: Device = field(default_factory=Device)
    """Of its passes. Proofs, and the original model, never run there."""

    @property
    def access(self) -> Access:
        return Access.LABELS if self.link == LABELS else Access.LABELS | Access.SCORES

    @property
    def layers(self) -> tuple[Layer, ...]:
        return ()

    @property
    def classes(self) -> int:
        """For regression, the number of outputs."""
        return max(self.outputs, 2) if self.task.has_classes else self.outputs

    @property
    def batch_size(self) -> int:
        return batch_size_for(16 * int(np.prod(self.preprocessing.data_shape)))

    @property
    def input_gain(self) -> float:
        """By how much inputs are scaled before anything is computed, as far as that can be seen."""
        return 1.0

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, which may lie on this process's device."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def counting(self, layers: Sequence[str] = (), neurons: str | None = None) -> Self:
        """The same model with the chosen layers (default: all) and kind of neuron."""
        choose_sites([], layers)
        return replace(self)

    def watching(self, nodes: Iterable[int], activations: bool = False) -> Self:
        """The same model, whose traces also hold these nodes of its graph, and each `v`."""
        return self

    def run(self, inputs: Tensor, upto: int | None = None) -> Trace:
        outputs = torch.from_numpy(self.original_outputs(inputs))
        return Trace([], self.scores_from_outputs(outputs), inputs=inputs)

    def run_for_gradients(
        self, inputs: Tensor, upto: int | None = None, leak: bool = True
    ) -> Trace:
        return self.run(inputs, upto)

    def scores(self, inputs: Tensor, leak: bool = False) -> Tensor:
        trace = (
            self.run_for_gradients(inputs, leak=leak) if inputs.requires_grad else self.run(inputs)
        )
        assert trace.scores is not None
        return trace.scores

    def nudged(self, inputs: Tensor, sign: int) -> Trace:
        """The trace if each pre-activation were off by its margin, as in another runtime."""
        return Trace([])

    def cost(self, upto: int | None = None) -> Cost:
        return Cost(VALUE_COST * float(np.prod(self.preprocessing.data_shape)), CALL_COST)

    def original_outputs(self, inputs: Tensor) -> Array:
        outputs = np.concatenate(
            self.device.in_pieces(self.source.run, self.preprocessing(inputs.numpy()))
        )
        if self.link == LABELS:
            return self._indices(outputs[:, 0])[:, None]
        outputs = outputs.astype(np.float64, copy=False)
        if self.link == "sigmoid" and ((outputs < -1e-3) | (outputs > 1.001)).any():
            raise InputError(
                f"the output of {self.source.name} looked like a probability, but now lies outside "
                "0..1.\nReturn a score for each class, or labels as integers."
            )
        return outputs

    def original_answers(self, inputs: Tensor) -> Array:
        outputs = self.original_outputs(inputs)
        if self.link == LABELS:
            return outputs[:, 0]
        if self.outputs == 1 and self.task.has_classes:
            label = outputs[:, 0] > (0.5 if self.link == "sigmoid" else 0.0)
            return np.where(np.isfinite(outputs[:, 0]), label, NO_LABEL)
        return self.task.answers(outputs)

    def describe(self) -> dict[str, Any]:
        """What a suite keeps, to find the model again and set it up in the same way."""
        return {
            "kind": self.source.kind,
            "name": self.source.name,
            **vars(self.source.origin),
            "fingerprint": self.source.fingerprint,
            "probe": self._probe().tolist(),
            "runtime": self.source.runtime,
            "view": self.view,
            "link": self.link,
            "classes": self.class_names,
            "task": describe_task(self.task),
            "preprocessing": self.preprocessing.describe(),
            "processor": self.source.processor and asdict(self.source.processor),
            "neurons": self.neurons,
            "layers": [layer.name for layer in self.layers],
            "shapes": {layer.name: list(layer.shape) for layer in self.layers},
        }

    def matches(self, description: dict[str, Any]) -> bool:
        """Whether this is the model that a suite describes.

        A fingerprint may cover weights but not code, so some scores must agree too.
        """
        if self.source.fingerprint != description["fingerprint"]:
            return False
        if "probe" not in description:  # The first release kept no scores.
            return True
        stored = np.array(description["probe"])
        return self.noise > 0 or close(self._probe()[: len(stored)], stored, 1e-4)

    def _probe(self) -> Array:
        assert self.witnesses is not None
        return np.nan_to_num(self.original_outputs(self.witnesses).astype(np.float64))

    def _fixed_inputs(self) -> Tensor:
        """Stored suites depend on these two inputs staying the same."""
        shape = (2, *self.preprocessing.data_shape)
        return torch.from_numpy(np.arange(np.prod(shape)).reshape(shape) * 157 % 256 / 255).float()

    def _scores(self, logits: Tensor) -> Tensor:
        if not self.task.has_classes:
            return LINKS[self.link](logits)
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.outputs == 1 else logits

    def scores_from_outputs(self, outputs: Tensor) -> Tensor:
        if self.link == LABELS:
            labels = outputs[:, 0].long()
            return functional.one_hot(labels, max(self.classes, int(labels.max()) + 1)).float()
        if not self.task.has_classes:
            return outputs
        return self._scores(undo_link(outputs, self.link))

    def _indices(self, labels: Array) -> Array:
        """Class indices, from labels that are indices or names."""
        # Numbers are names if the classes are other numbers than the indices, such as -1 and 1.
        keys = set(map(class_key, self.class_names))
        numbered = all(map(is_number, keys)) and keys != {
            class_key(str(i)) for i in range(len(keys))
        }
        if labels.dtype.kind in "fiub" and not numbered:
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
    """The sites with these names, in execution order; all of them if there are no names."""
    known = [site.layer.name for site in sites]
    for name in names:
        if name not in known:
            raise unknown_name("layer", name, known)
    return tuple(site for site in sites if not names or site.layer.name in names)


def by_channel(layer: Layer, shape: Shape) -> Layer:
    """A channel's mean is both its `u` and its `v`."""
    return replace(layer, shape=shape, rising=torch.positive)


def default_neurons(sizes: Iterable[int]) -> str:
    return "channel" if sum(sizes) > MAX_POSITIONS else "position"


def batch_size_for(values: int, room: int = CPU_VALUES) -> int:
    """A power of two, for a model that holds this many values per input."""
    return int(np.clip(1 << (room // max(values, 1)).bit_length() >> 1, 1, 512))


def channel_means(values: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean over every axis but the batch and `axes`, which do not count the batch."""
    others = [axis for axis in range(1, values.dim()) if axis - 1 not in axes]
    return values.mean(others) if others else values
