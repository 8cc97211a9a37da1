"""Letting a task fit itself to the model and read its labels."""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.images import image_layout
from deepwitness.core.task_fitting import Fit, FittedTask, ModelFacts
from deepwitness.data.dataset import Dataset
from deepwitness.models.loader import sample_count
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.tasks.choice import with_parameters


def fit_task(model: LoadedModel, task: FittedTask, data: Dataset) -> tuple[LoadedModel, Fit]:
    """Return the model with its task fitted to it, and what the task has learned."""

    def scores(count: int) -> Array:
        size = model.batch_size
        starts = range(0, min(count, len(data)), size)
        batches = (data.model_batch(start, min(start + size, count)) for start in starts)
        return np.concatenate([model.original_outputs(batch) for batch in batches])

    sample_scores = scores(sample_count(data.shape))
    may_be_pictures = not data.medium and not data.columns
    facts = ModelFacts(
        name=model.source.name,
        pictures=image_layout(data.shape, data.channels_last) if may_be_pictures else None,
        output_shape=model.source.output_shape,
        link=model.link,
        class_names=model.class_names,
        sample_scores=sample_scores,
        all_scores=lambda: scores(len(data)),
    )
    fit = task.fit(facts, data.labels)
    class_names = list(fit.class_names or model.class_names)
    return replace(model, task=with_parameters(task, fit.parameters), class_names=class_names), fit
