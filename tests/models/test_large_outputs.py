"""A model with very many outputs, such as a segmenter, keeps its batches and its record small."""

import numpy as np
import torch

from deepwitness.models.loader import load_model
from deepwitness.tasks.choice import choose_task

WEIGHTS = np.linspace(1, 2, 300_000, dtype=np.float32)
TAGGING = choose_task("multilabel")


def loaded(weights, task=TAGGING):
    def model(inputs):
        return inputs[:, :1] * weights

    return load_model(model, (4,), samples=torch.ones(2, 4), task=task)


def test_a_suite_recognises_the_model_by_a_few_of_its_outputs():
    model = loaded(WEIGHTS)
    record = model.describe()
    assert np.shape(record["probe"]) == (2, 2048)
    assert model.matches(record)
    assert not loaded(np.where(WEIGHTS > 1.99, 0, WEIGHTS)).matches(record)
    assert model.batch_size < loaded(WEIGHTS[:10]).batch_size


def test_the_record_of_a_regression_keeps_all_outputs():
    record = loaded(WEIGHTS, choose_task(tolerance=1)).describe()
    assert record["probe"] == [WEIGHTS.tolist()] * 2
