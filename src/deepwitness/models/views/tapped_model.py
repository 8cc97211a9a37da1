"""The tapped view: a model that runs in its own runtime, while its neurons are read.

It serves models that do not fit deepwitness's graph, and allows coverage but no proofs. To tap a
layer is to read the values that enter its activation function. A site says how to do that for one
layer. The link is the softmax or sigmoid that the model ends in. A trace holds the neuron values
and scores of one batch, and the context is the inputs that no search varies.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Cost
from deepwitness.core.model import Access, Layer
from deepwitness.core.task import Task
from deepwitness.core.tolerances import neuron_margin
from deepwitness.core.trace import Trace
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import (
    LoadedModel,
    batch_size_for,
    channel_means,
    choose_sites,
    default_neurons,
)
from deepwitness.models.views.links import LABELS, LINKS
from deepwitness.models.views.structure import Structure, TapSite, find_structure
from deepwitness.models.views.taps import Visitor, read_nothing

HELD_PART = 8
"""A run that keeps no layer is taken to hold one part in this many of its values at a time."""
EFFICIENT_BATCH = 4
"""A large model gains little speed from more inputs in a batch than this."""

UNSEEN = (
    "Warning: for some inputs the model calls activation functions that it did not call during the "
    "set-up, or calls them on other shapes. Their neurons are not counted."
)


class _StopRun(BaseException):
    """Ends a run at a layer. No `except Exception` in the user's code may catch it."""


def _plain_call(batch: Batch, visit: Visitor) -> AbstractContextManager[Visitor]:
    return nullcontext(visit)


@dataclass(frozen=True, kw_only=True)
class TappedModel(LoadedModel):
    view: ClassVar[str] = "tapped"

    structure: Structure
    """The layers and the link that the set-up has found."""
    sites: tuple[TapSite, ...] = ()
    """The sites of the layers that count for coverage."""
    differentiable: bool = True
    overwrites_saved: bool = False
    """Whether the model overwrites values that its gradient needs, so that those must be copied."""
    around_call: Callable[[Batch, Visitor], AbstractContextManager[Visitor]] = _plain_call
    """Encloses each call of the model, and gives the visitor for it. Mutants are made this way."""

    @classmethod
    def of(cls, source: Source, preprocessing: Preprocessing, task: Task, samples: Batch) -> Self:
        structure = find_structure(source, preprocessing, samples)
        return cls(
            source=source,
            preprocessing=preprocessing,
            task=task,
            link=structure.link,
            outputs=2 if structure.link == LABELS and task.has_classes else structure.outputs,
            structure=structure,
            notes=list(structure.warnings),
            probes=samples[:1],
        )

    @property
    def access(self) -> Access:
        gradients = Access.GRADIENTS if self.differentiable else Access(0)
        return super().access | Access.ACTIVATIONS | gradients

    @property
    def input_gain(self) -> float:
        return self.structure.input_gain / min(self.preprocessing.std)

    def counting(self, layers: Sequence[str] = (), neurons: str | None = None) -> Self:
        sites = list(self.structure.sites)
        neurons = neurons or default_neurons(site.layer.size for site in sites)
        if neurons == "channel":
            sites = [site.by_channel() for site in sites]
        return replace(self, sites=choose_sites(sites, layers), neurons=neurons)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(site.layer for site in self.sites)

    @cached_property
    def usual_batch_size(self) -> int:
        fitting = batch_size_for(self.structure.values, self.device)
        if self.only_measures and self.neurons == "channel":
            # Each layer's values are dropped once they are pooled, so few are held at a time.
            held = self.structure.values // HELD_PART
            fitting = max(fitting, min(batch_size_for(held, self.device), EFFICIENT_BATCH))
        return max(fitting, self.source.batch or 1)

    @cached_property
    def _device_source(self) -> Source:
        return self.source if self.device.place.type == "cpu" else self.source.on(self.device.place)

    @property
    def _needs_no_taps(self) -> bool:
        """Return whether the scores and their gradient can do without watching the model's calls.

        On a GPU, a recurrent layer has a gradient only while it is watched.
        """
        is_plain = self.structure.link_key is None and self.around_call is _plain_call
        return is_plain and self.device.place.type == "cpu"

    def run(self, batch: Batch | Tensor, upto: int | None = None) -> Trace:
        with torch.no_grad():
            return self._trace(Batch.of(batch), upto)

    def run_for_gradients(
        self, batch: Batch | Tensor, upto: int | None = None, leak: bool = True
    ) -> Trace:
        return self._trace(Batch.of(batch), upto, leak)

    def scores(self, batch: Batch | Tensor, leak: bool = False) -> Tensor:
        """Run the model without reading or keeping its neurons."""
        batch = Batch.of(batch)
        has_gradient = batch.inputs.requires_grad
        with nullcontext() if has_gradient else torch.no_grad():
            _, outputs, logits = self._run(batch, (), stop=False, leak=leak and has_gradient)
        return self.scores_from_outputs(outputs) if logits is None else self._scores(logits)

    def nudged(self, batch: Batch | Tensor, sign: int) -> Trace:
        with torch.no_grad():
            return self._trace(Batch.of(batch), None, nudge=sign)

    def view_outputs(self, batch: Batch) -> Tensor:
        """Return the outputs as rebuilt from the tapped values, to compare with the original's."""
        with torch.no_grad():
            _, outputs, logits = self._run(batch, (), stop=False)
        return outputs if logits is None else LINKS[self.link](logits)

    def cost(self, upto: int | None = None) -> Cost:
        return self.structure.cost if upto is None else self.sites[upto].cost

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self.source.uses_twin:
            description["twin"] = True
        if context := self._fixed_batch().context:
            rows = {name: context[name][0].tolist() for name in self.source.context_names}
            description["probe_context"] = rows
        return description

    def matches(self, description: dict[str, Any]) -> bool:
        """Run the fixed inputs in the suite's own context, whichever samples are at hand."""
        rows = description.get("probe_context", {})
        if set(rows) != set(self.source.context_names):
            return False
        assert self.probes is not None
        types = {name: values.dtype for name, values in self.probes.context.items()}
        context = {name: torch.tensor([row], dtype=types[name]) for name, row in rows.items()}
        probed = replace(self, probes=Batch(self.probes.inputs, context))
        return LoadedModel.matches(probed, description)

    def _probe(self) -> Array:
        batch = self._fixed_batch()
        outputs = self.source.run(self.preprocessing(batch.inputs.numpy()), batch.context)
        return np.nan_to_num(outputs.astype(np.float32)).astype(np.float64)

    def _trace(self, batch: Batch, upto: int | None, leak: bool = False, nudge: int = 0) -> Trace:
        sites = self.sites if upto is None else self.sites[: upto + 1]
        layers, outputs, logits = self._run(batch, sites, upto is not None, leak, nudge)
        if upto is not None:
            return Trace(layers)
        scores = self.scores_from_outputs(outputs) if logits is None else self._scores(logits)

        def activate(layer: int) -> Tensor:
            op = sites[layer].op
            if sites[layer].pooled:
                return layers[layer]
            return op.leaky(layers[layer]) if leak else op(layers[layer])

        by_position = self.neurons == "position"
        return Trace(
            layers,
            scores,
            activate if by_position else None,
            inputs=batch.inputs,
            context=batch.context,
        )

    def _run(
        self,
        batch: Batch,
        sites: Sequence[TapSite],
        stop: bool,
        leak: bool = False,
        nudge: int = 0,
    ) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """Return the sites' values, the outputs, and the logits if the link's own call was seen.

        With `stop`, the run ends once every site has been read. With `leak`, some gradient passes
        inactive neurons. A `nudge` of 1 or -1 moves each pre-activation by its rounding margin.
        """
        prepared = batch.with_inputs(self.preprocessing.of_tensor(batch.inputs))
        home = batch.inputs.device

        def run(piece: Batch) -> list[list[Tensor | None]]:
            calls = []
            for rows, count in self.source.calls(len(piece)):
                results = self._call(piece[rows], sites, stop, leak, nudge)
                calls.append(
                    [None if values is None else values[:count].to(home) for values in results]
                )
            return calls

        calls = [call for piece in self.device.in_pieces(run, prepared) for call in piece]
        *layers, outputs, logits = (_join(column) for column in zip(*calls, strict=True))
        return layers, outputs, logits  # type: ignore[return-value]

    def _call(
        self, batch: Batch, sites: Sequence[TapSite], stop: bool, leak: bool, nudge: int
    ) -> list[Tensor | None]:
        """Make one call of the model, and return the results of `_run` as a flat list."""
        wanted = {site.key: site for site in sites}
        seen: dict[Hashable, Tensor] = {}

        def visit(key: Hashable, values: Tensor) -> None:
            if key == self.structure.link_key:
                seen[key] = values.reshape(len(batch), -1).float()
            elif key in wanted and wanted[key].fits(values, len(batch)):
                seen[key] = _read(wanted[key], values, len(batch), nudge)
                if stop and len(seen) == len(wanted):
                    raise _StopRun
            elif (key in wanted or key not in self.structure.keys) and UNSEEN not in self.notes:
                self.notes.append(UNSEEN)

        outputs = None
        source = self._device_source
        copying = saved_tensors_hooks(_copy, _same) if self.overwrites_saved else nullcontext()
        with suppress(_StopRun), copying, self.around_call(batch, visit) as visitor:
            is_idle = not (sites or leak) and self._needs_no_taps and batch.inputs.requires_grad
            outputs = source.tap(batch, read_nothing if is_idle else visitor, leak)
        self.notes.extend(note for note in self.source.tap_warnings if note not in self.notes)
        # A branch that was not taken has no values, and NaN meets no requirement.
        for site in sites:
            if site.key not in seen:
                seen[site.key] = batch.inputs.new_full((len(batch), *site.layer.shape), math.nan)
        return [*(seen[site.key] for site in sites), outputs, seen.get(self.structure.link_key)]


def _copy(values: Tensor) -> Tensor:
    return values.detach().clone()


def _same(values: Tensor) -> Tensor:
    return values


def _read(site: TapSite, values: Tensor, inputs: int, nudge: int) -> Tensor:
    values = site.pre_activations(values, inputs)
    if nudge:
        values = values + nudge * neuron_margin(float(values.abs().mean()))
    return channel_means(site.op(values), site.channel_axes) if site.pooled else values


def _join(pieces: Sequence[Tensor | None]) -> Tensor | None:
    tensors = [piece for piece in pieces if piece is not None]
    if len(tensors) < len(pieces):
        return None
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
