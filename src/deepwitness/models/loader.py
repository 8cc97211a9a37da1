"""Loading a model in the best *view*, or way of running it, that agrees with the original.

The views are tried in turn: deepwitness's own graph; the *tapped* view, which reads the neurons
while the model runs; and a black box. *Probes* are the few inputs on which a view is compared with
the original. A *link* is a final softmax or sigmoid, and the *context* is the inputs that no search
varies.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Shape, to_numpy
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.core.tolerances import close
from deepwitness.data.label_names import class_key
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.integer_inputs import check_inputs
from deepwitness.models.made_up_inputs import made_up_samples
from deepwitness.models.probing import AGREEMENT, PROBES, cropped, probe, run_original
from deepwitness.models.pytorch.module import TorchModule
from deepwitness.models.source import NO_ARRAYS, Source, ViewError
from deepwitness.models.source_choice import open_source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.links import LABELS, guess_link
from deepwitness.models.views.logit_check import check_logits
from deepwitness.models.views.sequence_model import sequence_model
from deepwitness.models.views.tapped_model import TappedModel
from deepwitness.tasks.choice import choose_task, describe_task, with_parameters

SAMPLES = 64
"""How many inputs a black box's kind of output is read from."""
LARGE_INPUT = 2**16
"""Inputs with more values get only two samples, since a model of them is slow."""


def sample_count(shape: Shape) -> int:
    """Return how many inputs of this shape `load_model` should get as its `samples`."""
    return 2 if math.prod(shape) > LARGE_INPUT else SAMPLES


def load_model(
    model: Any,
    data_shape: Shape | None = None,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    *,
    samples: Batch | Tensor | None = None,
    input_name: str | None = None,
    task: Task | None = None,
    classes: Sequence[str] = (),
    stored: dict[str, Any] | None = None,
) -> LoadedModel:
    """Load a model for inputs of `data_shape`, in the best view that agrees with the original.

    `samples` are some of the user's inputs, in their context. `input_name` names the input that a
    search varies. `stored` is a suite's description of its model: if this is that model, it is set
    up in the same way again.
    """
    _keep_freed_memory()
    source = open_source(model)
    task = as_declared(task or choose_task(), source)
    source.read_with(task)
    samples = None if samples is None else Batch.of(samples).to(torch.device("cpu"))
    if input_name is None and stored is not None and stored.get("input") in source.input_names:
        input_name = stored["input"]
    _choose_input(source, input_name, samples)
    if source.only_regresses and task.has_classes:
        raise InputError(
            f"{source.name} is a regression model.\n"
            "Pass --tolerance: the largest error of an output that is allowed, in its own units."
        )
    if stored is not None:
        source.neuron_rules = stored.get("neuron_rules", 1)
    if stored is not None and stored.get("link") == LABELS:
        source.keep_label_output()
    if stored is not None and stored["fingerprint"] != source.fingerprint:
        stored = None
    if stored is not None:
        source.arrange_as(stored["preprocessing"])
    preprocessing = source.fit(data_shape, samples).normalised(mean, std)
    preprocessing = replace(preprocessing, colours=source.colours)
    if preprocessing.normalises and source.takes_text:
        raise InputError("texts have no mean.\nLeave out --mean and --std.")
    source.prepare(preprocessing)
    if samples is None:
        samples = made_up_samples(source, preprocessing)
    elif source.integer_type is not None:
        check_inputs(source, preprocessing(samples.inputs.numpy()))
    loaded = _best_view(source, preprocessing, task, samples, stored)
    if type(loaded) is LoadedModel and _outputs_are_classes(loaded, samples, classes):
        loaded = replace(loaded, link=LABELS, outputs=len(classes))
    return replace(loaded, class_names=list(classes or source.class_names)).counting()


def as_declared(task: Task, source: Source) -> Task:
    """Return the task with the parameters that the model's metadata states, if it has those."""
    declared = source.declared_parameters
    if declared and declared.keys() <= describe_task(task)["parameters"].keys():
        return with_parameters(task, declared)
    return task


def _choose_input(source: Source, wanted: str | None, samples: Batch | None) -> None:
    """Settle which input is varied. By default it is the one that the samples' context lacks."""
    context = {} if samples is None else samples.context
    wanted = wanted or source.input_name
    if wanted is None and context:
        others = [entry for entry in source.inputs if entry.name not in context]
        required = [entry for entry in others if entry.required] or others[:1]
        wanted = required[0].name if len(required) == 1 else None
    source.choose_input(wanted, {name: to_numpy(values).dtype for name, values in context.items()})
    if unused := [name for name in context if name not in source.context_names]:
        source.notes.append(f"Warning: {source.name} has no input {' or '.join(unused)}.")


def _outputs_are_classes(model: LoadedModel, samples: Batch, classes: Sequence[str]) -> bool:
    """Return whether a black box's one output is always one of the user's classes, like -1 or 1."""
    if model.outputs > 1 or not classes or not model.task.has_classes:
        return False
    outputs = np.unique(run_original(model.source, model.preprocessing, samples))
    return {class_key(str(output)) for output in outputs} <= set(map(class_key, classes))


def _best_view(
    source: Source,
    preprocessing: Preprocessing,
    task: Task,
    samples: Batch,
    stored: dict[str, Any] | None,
) -> LoadedModel:
    """Return the first view that fits, starting at the one that a suite has stored."""
    view = GraphModel.view if stored is None else stored.get("view", GraphModel.view)
    probes = samples[:PROBES]
    reasons = []
    if source.variable_length and view != LoadedModel.view:
        reasons += source.prepare_taps(probes, stored)
        try:
            return sequence_model(source, preprocessing, task, samples)
        except ViewError as error:
            reasons.append(str(error))
            view = LoadedModel.view
    outputs, noise = probe(source, preprocessing, cropped(source, preprocessing, samples))
    if view == GraphModel.view:
        try:
            return graph_view(source, preprocessing, task, probes)
        except (ViewError, UnsupportedError) as error:
            reasons.append(str(error))
    if view != LoadedModel.view:
        prepared = probes.with_inputs(preprocessing.of_tensor(probes.inputs))
        reasons += source.prepare_taps(prepared, stored)
        try:
            return _tapped_view(source, preprocessing, task, samples, noise, reasons)
        except ViewError as error:
            reasons.append(str(error))
    link = source.link
    if not link and stored:
        link = stored["link"]
    elif not link and task.has_classes:
        link = guess_link(run_original(source, preprocessing, samples))
    if not task.has_classes and outputs.dtype.kind not in "fiub":
        raise InputError(f"{source.name} answers with names, not numbers.\nLeave --tolerance out.")
    if link == "logits" or not task.has_classes:
        link = None
    return LoadedModel(
        source=source,
        preprocessing=preprocessing,
        task=task,
        link=link,
        outputs=2 if link == LABELS else outputs.shape[1],
        noise=noise,
        notes=_limitation_notes(reasons, "coverage, gradient search, the LP step and proofs"),
        limitation=_limitation(reasons),
        probes=probes,
    )


def graph_view(
    source: Source,
    preprocessing: Preprocessing,
    task: Task,
    probes: Batch,
    context: Context = NO_ARRAYS,
    new_builder: Callable[[Shape], Builder] = Builder,
) -> GraphModel:
    """Return the model as a graph that agrees with the original on the probes.

    A model of several inputs has a graph only for one row of a `context`, which the probes share.
    """
    model = GraphModel.of(source, preprocessing, task, context, new_builder)
    # Blank or equal inputs would hide a misread weight.
    values = np.random.default_rng(0).permuted(probes.inputs.numpy().ravel())
    mixed = probes.with_inputs(torch.from_numpy(values).view_as(probes.inputs))
    difference = max(_difference(model, probes), _difference(model, mixed))
    return replace(model, difference=difference)


def _tapped_view(
    source: Source,
    preprocessing: Preprocessing,
    task: Task,
    samples: Batch,
    noise: float,
    reasons: list[str],
) -> TappedModel:
    probes = cropped(source, preprocessing, samples[:PROBES])
    model = replace(
        TappedModel.of(source, preprocessing, task, samples), probes=probes[:1]
    ).counting()
    if model.link == LABELS and not task.has_classes:
        model = replace(model, link=None)
    difference = 0.0 if noise else _difference(model, probes)
    model = replace(model, overwrites_saved=_overwrites_saved(model, probes[:1]))
    differentiable = has_gradients(model, probes)
    ruled_out = "the LP step and proofs"
    if source.context_names:  # Each seed's robustness may still be proved, on a graph of its own.
        ruled_out += " about neurons"
    if not differentiable:
        ruled_out = f"gradient search, {ruled_out}"
    notes = _limitation_notes(reasons, ruled_out) + model.notes
    return replace(
        model,
        noise=noise,
        difference=difference,
        differentiable=differentiable,
        notes=notes,
        limitation=_limitation(reasons),
    )


def _overwrites_saved(model: TappedModel, batch: Batch) -> bool:
    """Return whether a gradient fails on code such as `relu(x).mul_(2)`, which inference allows."""
    if not isinstance(model.source, TorchModule):
        return False
    try:
        with suppress(InputError), torch.enable_grad():
            points = batch.inputs.clone().requires_grad_()
            torch.autograd.grad(model.scores(batch.with_inputs(points)).sum(), points)
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


def has_gradients(model: LoadedModel, inputs: Batch | Tensor) -> bool:
    """Return whether the scores of any of the inputs have a usable gradient."""
    for batch in Batch.of(inputs).split(model.batch_size):
        with suppress(RuntimeError, InputError), torch.enable_grad():
            points = batch.inputs.clone().requires_grad_()
            scores = model.run_for_gradients(batch.with_inputs(points)).scores
            assert scores is not None
            # Unequal weights, since the plain sum of probabilities is constant.
            weights = torch.linspace(1, 2, scores.shape[1]).to(scores)
            (gradient,) = torch.autograd.grad((scores * weights).sum(), points)
            if gradient.nan_to_num(0, 0, 0).any():
                return True
    return False


def _limitation(reasons: list[str]) -> str:
    return f"The model {', and '.join(dict.fromkeys(reasons))}." if reasons else ""


def _limitation_notes(reasons: list[str], ruled_out: str) -> list[str]:
    """Return the notes that say why the model has no better view, and what that costs."""
    if not reasons:
        return []
    return [_limitation(reasons), f"That rules out {ruled_out}."]


def _difference(model: GraphModel | TappedModel, probes: Batch) -> float:
    """Return the largest gap between a view's outputs and the original's, or raise `ViewError`."""
    batches = probes.split(model.batch_size)
    viewed = torch.cat([model.view_outputs(batch) for batch in batches]).double().numpy()
    original = run_original(model.source, model.preprocessing, probes).astype(np.float64)
    difference = np.inf
    if viewed.shape == original.shape:
        viewed, original = map(model.source.comparable, (viewed, original))
        # The logarithm of a softmax that underflowed says no more than "very small".
        unknown = ~np.isfinite(original)
        viewed, original = np.where(unknown, 0, viewed), np.where(unknown, 0, original)
        difference = np.abs(viewed - original).max()
    # A view applies the last softmax or sigmoid exactly, and a quantised model rounds its result.
    is_rounding = model.link and difference <= 2 * (model.source.output_step or 0)
    is_checked_twin = model.source.is_rounded and not isinstance(model, GraphModel)
    if not (is_rounding or is_checked_twin or close(viewed, original, AGREEMENT)):
        how = "as deepwitness's graph" if isinstance(model, GraphModel) else "while it is watched"
        raise ViewError(f"differs from {model.source.runtime} by up to {difference:.3g} {how}")
    if isinstance(model, GraphModel):
        check_logits(model, probes, original, AGREEMENT)
    return float(difference)


def _keep_freed_memory() -> None:
    """Allocate one large block, and free it untouched.

    glibc keeps twice its largest freed block (up to 32 MiB) for reuse. Without this it hands each
    batch's tensors back to the system, and the page faults cost as much as the convolutions.
    """
    np.empty(31 << 20, dtype=np.uint8)
