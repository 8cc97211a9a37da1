"""Finding which output belongs to which label, where the usual ways to sort the labels disagree."""

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.data.label_names import are_numbered_names
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.preparation.pictures import answers_for
from deepwitness.preparation.sign_test import clearly_better

MOST_INPUTS = 64
"""How many inputs the model is run on to choose among the orders."""


def trained_order(model: LoadedModel, data: Dataset) -> list[str]:
    """Return the labels in the order of the model's outputs, or nothing for the default order.

    Torchvision, Keras and scikit-learn sort labels by code point, which puts `10` before `2` and
    `Yes` before `no`. A person who numbers them does not. Another order replaces the default only
    if the model's answers clearly follow it. If they merely lean towards it, the user is asked.
    """
    labels = data.labels
    if labels is None or not model.task.has_classes or not are_numbered_names(model.class_names):
        return []
    gives_only_labels = model.link == LABELS
    orders = labels.usual_orders(None if gives_only_labels else model.classes)
    if len(orders) < 2:
        return []
    indices = np.stack([labels.indices_in(order) for order in orders])
    disputed = np.flatnonzero((indices != indices[0]).any(0))
    if not len(disputed):
        return []
    rows = disputed[evenly_spaced(len(disputed), MOST_INPUTS)]
    answers = answers_for(model, data.model_rows(rows))
    if gives_only_labels and model.class_names:
        return []  # The model has answered with names, which need no order.
    correct = indices[:, rows] == answers
    best = int(correct.sum(1).argmax())
    if best == 0:
        return []
    if clearly_better(correct[best], correct[0]):
        return orders[best]
    raise InputError(
        f"the labels of {data.name} can be sorted as {listed(orders[0])} or as "
        f"{listed(orders[best])}, and the answers of {model.source.name} do not show which order "
        "it was trained with.\nList the labels with --classes, in the order of the model's outputs."
    )


def listed(names: list[str]) -> str:
    """Return the first few names, in brackets."""
    return f"({', '.join(names[:4])}{', ...' if len(names) > 4 else ''})"
