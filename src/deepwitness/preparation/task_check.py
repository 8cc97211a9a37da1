"""The check that a model's outputs are the scores of one label, before they are read as that.

The highest output of a multi-label head, a per-pixel map, a list of top-k values or a regression
hardly ever changes. Read as a classifier, such a model would seem perfectly robust.

A model's `link` is the softmax or sigmoid that it ends in, or `LABELS` if it gives no scores. A
*doubt* is the reason, in words, why it may not be a classifier.
"""

from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.data.dataset import Dataset
from deepwitness.data.label_names import places
from deepwitness.data.label_sets import joined_label
from deepwitness.models.loader import sample_count
from deepwitness.models.probing import PROBES
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.tasks.choice import AS_REGRESSION

LARGEST_USUAL_LOGIT = 50
"""A logit, or a lead between two logits, of this size means odds of about 10^21 to 1."""
CLEAR_LEAD = 2
"""Between two logits, this lead means a probability of 88 %."""
LARGEST_USUAL_LABEL = 25_000
"""ImageNet-21k has fewer classes than this."""
SOFTMAXES = ("softmax", "log_softmax")


TaskChoice: TypeAlias = Literal["given", "open", "any"]
"""`--task` was `given` or is `open`, or `any` will do since only raw outputs and neurons count."""

_FOR_ROWS = (
    "If it gives one label for each input, pass --task classification. If it gives any number of "
    "labels, pass --task multilabel, and for embeddings --task embedding. If its outputs are "
    f"quantities, {AS_REGRESSION}."
)
_FOR_MAPS = (
    "If it gives a class for each pixel, pass --task segmentation. If it finds objects, pass their "
    "format as --boxes. If another output holds class scores or embeddings, pick it with --output. "
    f"For a map of quantities, {AS_REGRESSION}."
)


class UnclearTaskError(InputError):
    """A model whose task nothing settles, so that the user has to say."""

    def __init__(self, model: str, doubt: str, is_labelled: bool, remedy: str = _FOR_ROWS) -> None:
        self.doubt, self.is_labelled = doubt, is_labelled
        super().__init__(f"the task of {model} is not clear: {doubt}.\n{remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling would call `__init__` with the message alone, so it becomes an `InputError`.
        return InputError, self.args


def require_classifier(model: LoadedModel, data: Dataset, task_choice: TaskChoice) -> None:
    """Refuse outputs that cannot be class scores, and ask for --task where they may not be."""
    source, is_labelled = model.source, data.labels is not None
    if (doubt := doubt_from_shape(model)) and (task_choice != "any" or is_labelled):
        if task_choice == "given":
            raise InputError(f"{source.name} is not a classifier: {doubt}.\n{_FOR_MAPS}")
        raise UnclearTaskError(source.name, doubt, is_labelled, _FOR_MAPS)
    if source.output_is_sorted and model.link != LABELS and not doubt:
        raise InputError(
            f"{source.name} gives sorted top-k results, whose places do not stand for classes.\n"
            "Make it return the scores of all classes, as they are before they are sorted. If it "
            "also returns one label, pick that with --output."
        )
    if task_choice != "open" or source.declared_task == "classification":
        return
    doubt = _doubt_from_labels(model, data) or _doubt_from_metadata(model, data)
    if doubt := doubt or _doubt_from_outputs(model, data):
        raise UnclearTaskError(source.name, doubt, is_labelled)


def doubt_from_shape(model: LoadedModel) -> str | None:
    """Return why outputs with several axes are not the scores of one label, if they have those."""
    shape = model.source.output_shape
    if model.link == LABELS or sum(size > 1 for size in shape) < 2:
        return None
    return f"it gives {shape_text(shape)} values for each input, and not one score for each class"


def _doubt_from_labels(model: LoadedModel, data: Dataset) -> str | None:
    """Return why labels that are text may be several for one input, if they may."""
    if data.labels is None or model.link in (LABELS, *SOFTMAXES):
        return None
    joined = joined_label(data.labels.names)
    if joined is None or places([joined], model.class_names) != [None]:
        return None
    return f"the label {joined!r} seems to join several others"


def _doubt_from_metadata(model: LoadedModel, data: Dataset) -> str | None:
    """Return why the way in which the model was trained speaks against one label, if it does."""
    source = model.source
    if model.link in (LABELS, *SOFTMAXES):
        return None
    if source.declared_task == "multilabel" and model.outputs > 1:
        return "it was trained on a multi-label loss" if data.labels is None else None
    # Labels do not say where a lone raw output that was fitted to 0 and 1 has its threshold.
    labels_settle_it = data.labels is not None and (model.outputs > 1 or model.link == "sigmoid")
    if source.declared_task == "regression" and not labels_settle_it:
        return "it was trained on a regression loss"
    return None


def _doubt_from_outputs(model: LoadedModel, data: Dataset) -> str | None:
    """Return why the outputs do not look like one label's scores, if they do not."""
    is_black_box = type(model) is LoadedModel
    if not is_black_box and model.link in SOFTMAXES:
        return None
    if model.link == LABELS and (data.labels is not None or model.class_names):
        return None
    # The rows are spread over the data, which may be sorted by class.
    count = min(len(data), max(sample_count(data.shape), PROBES))
    inputs = data.model_rows(np.linspace(0, len(data) - 1, count).round().astype(int))
    outputs = _outputs(model, inputs)
    if outputs.dtype.kind not in "fiub" or not np.isfinite(outputs.max(1)).all():
        return None  # Names are labels, and NaN is refused later with its row.
    outputs = outputs.astype(np.float64)
    if is_black_box and _are_sorted(outputs):
        return "its outputs are sorted for every input, as top-k values are"
    if model.link in SOFTMAXES:
        return None
    if _have_unit_length(outputs):
        return "its outputs have unit length, as embeddings do"
    if data.labels is not None:
        return None
    if model.outputs == 1 or model.link == LABELS:
        return _doubt_about_one_output(model, outputs[:, 0])
    if model.link == "sigmoid" or _are_separate_probabilities(model, inputs, outputs):
        return (
            "its outputs lie in 0..1 but do not add up to 1, as with the sigmoids of multi-label "
            "classification"
        )
    if _are_quantities(outputs):
        return (
            f"there are no labels, and its outputs, from {outputs.min():.6g} to "
            f"{outputs.max():.6g}, look more like quantities than like logits"
        )
    return None


def _doubt_about_one_output(model: LoadedModel, values: Array) -> str | None:
    """Return why one output may be a quantity. A logit is of moderate size, and has both signs."""
    if model.link == "sigmoid" or model.class_names or model.source.declared_task == "multilabel":
        return None  # A multi-label head with one output is a binary classifier.
    usual_size = np.median(np.abs(values))
    if model.link == LABELS:
        plausible = usual_size <= LARGEST_USUAL_LABEL
    else:
        plausible = values.min() < 0 < values.max() and usual_size <= LARGEST_USUAL_LOGIT
    if plausible:
        return None
    return (
        f"there are no labels, and its one output, from {values.min():.6g} to {values.max():.6g}, "
        "could be a quantity"
    )


def _outputs(model: LoadedModel, inputs: Batch) -> Array:
    run, prepare = model.source.run, model.preprocessing
    batches = inputs.split(model.batch_size)
    return np.concatenate([run(prepare(batch.inputs.numpy()), batch.context) for batch in batches])


def _are_sorted(outputs: Array) -> bool:
    """Return whether every row descends, although its columns vary enough to change places."""
    if len(outputs) < PROBES or outputs.shape[1] < 3:
        return False
    earlier, later = outputs[:, :-1], outputs[:, 1:]
    return bool((earlier >= later).all() and (earlier.min(0) < later.max(0)).any())


def _have_unit_length(outputs: Array) -> bool:
    if outputs.shape[1] == 1 or _add_up_to_one(outputs):
        return False
    return bool(np.allclose(np.linalg.norm(outputs, axis=1), 1, atol=1e-3))


def _add_up_to_one(outputs: Array) -> bool:
    """Return whether each row is a distribution, with room for a quantised softmax's rounding."""
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=0.05))


def _are_separate_probabilities(model: LoadedModel, inputs: Batch, outputs: Array) -> bool:
    if outputs.min() < 0 or outputs.max() > 1 or _add_up_to_one(outputs):
        return False
    if model.source.takes_text:
        return True
    # Small logits may lie in 0..1 by chance. Far from the data, only probabilities stay there.
    with suppress(InputError), np.errstate(all="ignore"):
        probes = inputs[:PROBES]
        scaled = [probes.with_inputs(probes.inputs * scale) for scale in (100, -100)]
        far = _outputs(model, Batch.join(scaled))
        return bool(((far >= 0) & (far <= 1)).all())
    return True


def _are_quantities(outputs: Array) -> bool:
    """Return whether several outputs are unlike logits, even logits that are scaled or shifted."""
    second, first = np.sort(outputs, axis=1)[:, -2:].T
    lead = np.median(first - second)
    far_apart = lead > LARGEST_USUAL_LOGIT
    same_winner = len(outputs) >= PROBES and len(np.unique(outputs.argmax(1))) == 1
    # A classifier is surer of some inputs than of others, even within one class.
    steady_lead = same_winner and np.ptp(first - second) < lead / 2
    all_positive = np.median(outputs.min(1)) > 1
    signs = far_apart, same_winner, steady_lead, all_positive
    return bool(lead > CLEAR_LEAD and sum(map(bool, signs)) >= 2)
