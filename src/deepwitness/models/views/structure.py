"""Finding the layers of a model that runs in its own runtime.

A tap is one call of an activation function, and a survey lists the taps of one run. The model is
surveyed on fixed inputs, so that its layers do not depend on the data at hand. Its link is the
softmax or sigmoid that it ends in. A site says how to read one layer's neurons at a tap. The
context is the inputs that no search varies.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Shape
from deepwitness.core.batch import Batch
from deepwitness.core.box_task import BoxTask
from deepwitness.core.budget import Cost
from deepwitness.core.errors import InputError
from deepwitness.core.model import Layer
from deepwitness.core.tolerances import close
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.curves import SIGMOID
from deepwitness.models.pytorch.recurrent import Cell
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import by_channel, layer_of
from deepwitness.models.views.links import LABELS, LINKS, guess_link
from deepwitness.models.views.taps import Survey, Tap

BATCH = 3
"""The number of fixed inputs, unless the model's batch size is fixed."""
BRANCH_SCALES = (-1, 0, 0.1, 10, -10, 255)
"""A model that branches is also run on the fixed inputs times these, to meet more of its calls."""
LINK_SAMPLES = 8
"""The number of samples whose outputs show whether they are probabilities."""
MOST_CONTEXTS = 16
"""A model that looks at values is also run in this many of the samples' contexts."""
_BOUNDED = ("sigmoid", "hardsigmoid", "tanh", "clip", "erf", "softsign")
"""The activations whose results could be turned into probabilities."""
BRANCHES = (
    "The model looks at values, and so may branch: it is run input by input, and a layer that an "
    "input does not reach covers nothing."
)


@dataclass(frozen=True)
class BatchAxis:
    """The axis of a tensor that holds the batch. It may be shared, as in (batch * steps)."""

    axis: int | None
    """The axis, or None if a single input has no batch axis."""
    outer: bool = True
    """Whether the batch is the slower index on a shared axis."""

    def __call__(self, values: Tensor, inputs: int) -> Tensor:
        """Return the values with the batch as their first axis."""
        if self.axis is None:
            return values.reshape(1, *(values.shape or (1,)))
        if values.shape[self.axis] == inputs and values.dim() > 1:
            return values.movedim(self.axis, 0)
        split = torch.unflatten(values, self.axis, (inputs, -1) if self.outer else (-1, inputs))
        return split.movedim(self.axis + (not self.outer), 0)


@dataclass(frozen=True)
class TapSite:
    """Says how to read one layer's neurons from the values that enter a tap."""

    layer: Layer
    key: Hashable
    op: Activation
    by_input: BatchAxis
    shape: Shape
    """The shape of one input's values."""
    channel_axes: tuple[int, ...]
    cost: Cost
    """The cost of a run that ends here."""
    pooled: bool = False
    """Whether each channel's mean is one neuron."""
    variable_length: bool = False
    """Whether the axes other than the channels depend on the input's length."""
    restore: Callable[[Tensor], Tensor] | None = None
    """Gives the pre-activations, if the tap is only a part of the activation function."""
    has_resting_level: bool = True
    """Whether a channel counts as active only above its activation at 0."""

    def by_channel(self) -> Self:
        shape = tuple(self.shape[axis] for axis in self.channel_axes)
        layer = by_channel(self.layer, shape, self.op if self.has_resting_level else None)
        return replace(self, layer=layer, pooled=True)

    def pre_activations(self, values: Tensor, inputs: int) -> Tensor:
        values = self.by_input(values, inputs).float()
        return values if self.restore is None else self.restore(values)

    def fits(self, values: Tensor, inputs: int) -> bool:
        return self.variable_length or values.numel() == inputs * math.prod(self.shape)


@dataclass(frozen=True)
class Structure:
    """What the surveys of a model have found."""

    sites: tuple[TapSite, ...]
    keys: frozenset[Hashable]
    """The keys of all calls that were seen, with neurons or not."""
    link: str | None
    link_key: Hashable
    """The call that the logits enter; None if there is no such call."""
    outputs: int
    cost: Cost
    values: int
    """The number of values that are computed for one input."""
    input_gain: float
    warnings: list[str]


def find_structure(source: Source, preprocessing: Preprocessing, samples: Batch) -> Structure:
    """Find a model's layers. If its batches cannot be split by input, set `source.batch` to 1."""
    count = source.batch or BATCH
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand((count, *preprocessing.data_shape), generator=generator, dtype=torch.float32)
    inputs = samples[torch.arange(count) % len(samples)].with_inputs(preprocessing.of_tensor(noise))
    survey = source.survey(inputs)
    # A second survey, with the inputs rolled by one, shows which axis of a tap holds the batch.
    rolled = {}
    if count > 1:
        rolled = {
            tap.key: tap.values for tap in source.survey(inputs[torch.arange(count).roll(1)]).taps
        }
    link, link_key = _find_link(survey, source, preprocessing, samples)
    # What turns a detector's last layer into boxes and scores belongs to its output too.
    probability = (link is not None and link_key is None) or isinstance(source.reader, BoxTask)
    hidden = {tap.key: tap for tap in survey.hidden(probability) if tap.key != link_key}
    keys = {tap.key for tap in survey.taps} | survey.passed_over
    others: list[Survey] = []
    if source.variable_size:
        # It looks at a picture's frame, and runs the same layers on a picture of any size.
        survey.branches = survey.reads_context = False
    if survey.branches and count == 1 and not source.variable_length:
        others += _survey_branches(source, inputs)
    if survey.reads_context and source.context_names and (count == 1 or not survey.branches):
        others += _survey_contexts(source, inputs, samples)
    resized = set()  # The keys of the taps whose shape depends on the context.
    for other in others:
        found = {tap.key: tap for tap in other.hidden(probability) if tap.key != link_key}
        survey.branches |= found.keys() != hidden.keys()
        if source.context_names:
            shared = found.keys() & hidden.keys()
            resized |= {
                key for key in shared if found[key].values.shape != hidden[key].values.shape
            }
        hidden |= {key: tap for key, tap in found.items() if key not in keys}
        keys |= {tap.key for tap in other.taps} | other.passed_over
    survey.branches |= bool(resized)
    taps = list(hidden.values())
    batch_axes = [_find_batch_axis(tap.values, rolled.get(tap.key), count) for tap in taps]
    if source.batch is None and (survey.branches or None in batch_axes):
        source.batch = 1
        return find_structure(source, preprocessing, samples)

    sites = []
    for number, (tap, batch_axis) in enumerate(zip(taps, batch_axes, strict=True), start=1):
        if batch_axis is None:
            raise InputError(
                f"{source.name} mixes the inputs of its fixed batch in {tap.source}.\n"
                "Export it with a free batch, or a batch of 1."
            )
        site = replace(
            _site(number, tap, batch_axis, survey, count), has_resting_level=source.neuron_rules > 1
        )
        is_resized = tap.key in resized or source.variable_size
        sites.append(replace(site.by_channel(), variable_length=True) if is_resized else site)
    assert survey.outputs is not None
    return Structure(
        sites=tuple(sites),
        keys=frozenset(keys),
        link=link,
        link_key=link_key,
        outputs=survey.outputs.shape[1],
        cost=survey.cost(count),
        values=survey.values // count,
        input_gain=survey.input_gain,
        warnings=[*survey.warnings, BRANCHES] if survey.branches else list(survey.warnings),
    )


def _site(number: int, tap: Tap, batch_axis: BatchAxis, survey: Survey, inputs: int) -> TapSite:
    assert tap.op is not None
    shape = tuple(batch_axis(tap.values, inputs).shape[1:])
    layer = layer_of(tap.op, number, tap.source, shape)
    share = min((tap.calls + 1) / max(survey.calls, 1), 1)
    whole = survey.cost(inputs)
    cost = Cost(whole.per_input * share, whole.per_call * share)
    return TapSite(
        layer,
        tap.key,
        tap.op,
        batch_axis,
        shape,
        _channel_axes(tap, shape),
        cost,
        restore=tap.restore,
    )


def _survey_branches(source: Source, batch: Batch) -> Iterator[Survey]:
    for scale in BRANCH_SCALES:
        with suppress(InputError):
            yield source.survey(batch.with_inputs(batch.inputs * scale))


def _survey_contexts(source: Source, batch: Batch, samples: Batch) -> Iterator[Survey]:
    """Survey the same inputs in each distinct context of the samples, such as each length."""
    distinct: dict[bytes, int] = {}
    for row in range(len(samples)):
        values = samples[row : row + 1].context.values()
        distinct.setdefault(b"".join(tensor.numpy().tobytes() for tensor in values), row)
    for row in list(distinct.values())[:MOST_CONTEXTS]:
        yield source.survey(samples[[row] * len(batch)].with_inputs(batch.inputs))


def _find_link(
    survey: Survey, source: Source, preprocessing: Preprocessing, samples: Batch
) -> tuple[str | None, Hashable]:
    """Return the link, and the key of its call if one call makes the outputs."""
    outputs = survey.outputs
    if outputs is None or source.variable_length:
        return None, None
    if not outputs.is_floating_point():
        return (LABELS if outputs.shape[1] == 1 else None), None
    for tap in reversed(survey.taps):
        if tap.op in (None, SIGMOID) and tap.values.numel() == outputs.numel():
            logits = tap.values.reshape(outputs.shape).float().cpu()
            for link in ("sigmoid",) if tap.op else ("softmax", "log_softmax"):
                linked = LINKS[link](logits)
                if close(linked.numpy(), outputs.where(outputs.isfinite(), linked).numpy(), 1e-2):
                    return link, tap.key
    # The outputs may be probabilities that no single call makes, as in `softmax(x)[:, 1]`.
    before_weights = survey.flow.weighted  # Bit i is set if a layer with weights follows tap i.
    final_taps = (tap for i, tap in enumerate(survey.taps) if not before_weights >> i & 1)
    is_bounded = any(tap.op is None or tap.op.name in _BOUNDED for tap in final_taps)
    if is_bounded and (source.reader is None or source.reader.has_classes):
        samples = samples[:LINK_SAMPLES]
        prepared = preprocessing(samples.inputs.numpy())
        outputs_seen = [source.run(prepared, samples.context), outputs.double().numpy()]
        with suppress(InputError):
            outputs_seen += [
                np.nan_to_num(source.run(prepared * scale, samples.context)) for scale in (10, -10)
            ]
        guess = guess_link(np.concatenate(outputs_seen))
        return (None if guess == LABELS else guess), None
    return None, None


def _find_batch_axis(values: Tensor, rolled: Tensor | None, inputs: int) -> BatchAxis | None:
    """Return the batch axis along which the values roll when the inputs are rolled, if any."""
    if inputs == 1:
        return BatchAxis(0 if values.dim() > 1 and len(values) == 1 else None)
    if rolled is None or rolled.shape != values.shape:
        return None
    axes = [axis for axis, size in enumerate(values.shape) if size % inputs == 0]
    axes.sort(key=lambda axis: values.shape[axis] != inputs)

    def mismatch(batch_axis: BatchAxis) -> float:
        moved = batch_axis(values, inputs).roll(1, 0) - batch_axis(rolled, inputs)
        return float(moved.float().nan_to_num(0, 0, 0).abs().mean())

    candidates = [BatchAxis(axis, outer) for axis in axes for outer in (True, False)]
    noise = 1e-4 * float(values.float().nan_to_num(0, 0, 0).abs().mean())
    return next((batch_axis for batch_axis in candidates if mismatch(batch_axis) <= noise), None)


def _channel_axes(tap: Tap, shape: Shape) -> tuple[int, ...]:
    """Return the axis of the preceding layer's filters or units, or a recurrent cell's last two."""
    axes = list(range(len(shape)))
    if isinstance(tap.op, Cell):
        return tuple(axes[-2:])
    width, may_be_last = tap.flow.channels
    # A feature map keeps its channels first, behind any axis that it shared with the batch.
    axes = axes[::-1] if may_be_last else axes[: max(len(shape) - 2, 1)]
    return (next((axis for axis in axes if shape[axis] == width > 1), axes[0]),)
