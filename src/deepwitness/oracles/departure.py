"""How far one model's scores depart from another's answer, where answers have many parts.

Boxes, masks, sets of labels and embeddings are never exactly equal. So two are compared by their
task's own rule for a failure, with one of them in the place of the label.
"""

import torch
from torch import Tensor

from deepwitness.core.answers import are_finite
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.gallery_task import GalleryTask
from deepwitness.core.task import Task, expected_for
from deepwitness.oracles.robustness import lead


def departure(
    task: Task, scores: Tensor, other_task: Task, other_scores: Tensor, expected: Array
) -> tuple[Tensor, Array]:
    """Return a margin per input that is positive where `scores` fail to give the other's answer,
    and what is expected if the other model is right.

    `expected` belongs to the inputs' seeds. It stands where the other model has no answer.
    """
    if isinstance(task, GalleryTask):
        assert isinstance(other_task, GalleryTask)
        return task.departure(scores, other_task, other_scores, expected)
    answers, wanted = other_task.answers(to_numpy(other_scores)), expected.copy()
    if (finite := are_finite(answers)).any():
        wanted[finite] = expected_for(task, answers[finite], None)
    return -lead(*task.outcome_scores(scores, wanted)), wanted


def own_margins(task: Task, scores: Tensor) -> Array:
    """Return by how much each input's scores must move for its answer to fail against itself."""
    with torch.no_grad():
        expected = expected_for(task, task.answers(to_numpy(scores)), None)
        if isinstance(task, GalleryTask):
            return -to_numpy(task.departure(scores, task, scores, expected)[0])
        return to_numpy(lead(*task.outcome_scores(scores, expected)))
