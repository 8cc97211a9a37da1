"""Letting a task fit itself to the model and read its labels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.images import image_layout
from deepwitness.core.task import MeasuredTask, expected_for
from deepwitness.core.task_fitting import Fit, FittedTask, ModelFacts
from deepwitness.data.annotations.numbering import Numbering, UnclearNumberingError
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.data.pictures.placement import Placement
from deepwitness.models.loader import sample_count
from deepwitness.models.probing import PROBES
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.numbering_check import best_numbering
from deepwitness.tasks.choice import with_parameters

SAMPLED_SCORES = 2**24
"""A model with large outputs is sampled on fewer inputs, so that they give about this many."""
MOST_PICTURES = 16
"""How many pictures a model is run on to show which of its outputs is which class."""


def fit_task(model: LoadedModel, task: FittedTask, data: Dataset) -> tuple[LoadedModel, Fit]:
    """Return the model with its task fitted to it, and what the task has learned."""

    def scores(count: int) -> Array:
        size = model.batch_size
        starts = range(0, min(count, len(data)), size)
        batches = (data.model_batch(start, min(start + size, count)) for start in starts)
        return np.concatenate([model.original_outputs(batch) for batch in batches])

    def far_scores() -> Array | None:
        if model.source.takes_text:
            return None
        probes = data.model_batch(0, min(PROBES, sample_count(data.shape)))
        with suppress(InputError), np.errstate(all="ignore"):
            far = [probes.with_inputs(probes.inputs * scale) for scale in (100, -100)]
            return np.concatenate([model.original_outputs(batch) for batch in far])
        return None

    sample_scores = scores(min(sample_count(data.shape), max(SAMPLED_SCORES // model.outputs, 2)))
    may_be_pictures = not data.medium and not data.columns
    source_rows = [] if data.source_rows is None else data.source_rows.tolist()
    facts = ModelFacts(
        name=model.source.name,
        pictures=image_layout(data.shape, data.channels_last) if may_be_pictures else None,
        output_shape=model.source.output_shape,
        link=model.link,
        class_names=model.class_names,
        sample_scores=sample_scores,
        all_scores=lambda: scores(len(data)),
        far_scores=far_scores,
        input_names=data.files or [f"row {row}" for row in source_rows],
    )
    labels = data.labels
    if labels is not None and (layout := facts.pictures):
        labels = labels.placed([Placement.unchanged((layout.height, layout.width))] * len(data))
    try:
        fit = task.fit(facts, labels)
    except UnclearNumberingError as unclear:
        assert labels is not None
        measure = _class_metrics(model, task, facts, replace(data, labels=labels))
        fit = task.fit(facts, replace(labels, numbering=best_numbering(unclear, measure)))
    class_names = list(fit.class_names or model.class_names)
    return replace(model, task=with_parameters(task, fit.parameters), class_names=class_names), fit


def _class_metrics(
    model: LoadedModel, task: FittedTask, facts: ModelFacts, data: Dataset
) -> Callable[[Numbering], dict[int, float]]:
    """Run the model on some pictures. Return what gives its metric by class under a numbering."""
    rows = evenly_spaced(len(data), MOST_PICTURES)
    batches = data.model_rows(rows).split(model.batch_size)
    outputs = np.concatenate([model.original_outputs(batch) for batch in batches])

    def measure(numbering: Numbering) -> dict[int, float]:
        try:
            fit = task.fit(facts, data.labels and replace(data.labels, numbering=numbering))
        except InputError:  # The model gives a label that this numbering has no name for.
            return {}
        fitted = with_parameters(task, fit.parameters)
        if not isinstance(fitted, MeasuredTask) or fit.labels is None:
            return {}
        scores = replace(model, task=fitted).scores_from_outputs(torch.from_numpy(outputs))
        answers = fitted.answers(scores.numpy())
        by_class = fitted.class_metrics(answers, expected_for(fitted, answers, fit.labels[rows]))
        return {output: metric for output, (metric, _) in by_class.items()}

    return measure
