"""What an attack reads from a whole batch of a segmenter's scores, against one mask at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from deepwitness.core.masks import IGNORED
from deepwitness.tasks.masks.scored_pixels import ScoredPixels
from tests.tasks.test_segmentation import fitted, masks, upsampled

MASK_SIZE = (12, 10)


def example(channels, size, kind):
    """Return a task, what it expects, and scores. One picture has no label, one no right pixel."""
    torch.manual_seed(0)
    task, logits = fitted(channels, size, MASK_SIZE, 0.2, kind), torch.randn(6, channels, *size)
    moved = logits + torch.linspace(0.05, 2, 6).view(-1, 1, 1, 1) * torch.randn_like(logits)
    if kind == "probabilities" and channels > 1:
        logits, moved = logits.softmax(1), moved.softmax(1)
    answers = task.answers(logits.flatten(1).numpy())
    labels, rng = np.stack([mask.classes for mask in answers]), np.random.default_rng(0)
    is_relabelled = rng.random(labels.shape) < 0.3
    is_relabelled[4] = True
    labels[is_relabelled] = (labels[is_relabelled] + 1) % max(channels, 2)
    labels[rng.random(labels.shape) < 0.2] = labels[3] = IGNORED
    return task, task.expected(answers, masks(*labels)), moved.flatten(1).requires_grad_()


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
@pytest.mark.parametrize("size", [MASK_SIZE, (5, 4)])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_batch_is_graded_as_its_masks_are(channels, size, kind):
    task, expected, scores = example(channels, size, kind)
    pixels = ScoredPixels(task.seed_pixels(expected, scores.device), scores)
    answers = task.answers(scores.detach().numpy())
    wrong = task.differs(answers, expected)
    assert 1 < wrong.sum() < 5
    assert pixels.are_wrong().tolist() == wrong.tolist()
    np.testing.assert_allclose(pixels.damage(), task.damage(answers, expected))
    margins = pixels.margins(), task.outcome_scores(scores, expected)[0][:, 1]
    torch.testing.assert_close(*margins)
    assert (margins[0] > 0).tolist() == wrong.tolist()
    weights = torch.arange(1.0, 7.0)
    torch.testing.assert_close(*(torch.autograd.grad(m @ weights, scores)[0] for m in margins))


@pytest.mark.parametrize("scale", [1, 10])
def test_the_damage_loss_is_the_cross_entropy_even_of_sure_pixels(scale):
    task, expected, scores = example(4, (5, 4), "logits")
    labels, weights = task.pixel_labels(expected, scores.device), torch.arange(1.0, 7.0)
    logits = upsampled(scale * scores.double().view(6, 4, 5, 4), MASK_SIZE)
    each = functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")
    means = each.sum((1, 2)) / (labels != IGNORED).sum((1, 2)).clamp(min=1)
    losses = task.damage_loss(scale * scores, expected), means.float()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(own @ weights, scores)[0] for own in losses))


def test_a_picture_with_a_nan_is_not_usable():
    task, expected, scores = example(4, MASK_SIZE, "logits")
    scores = scores.detach()
    scores[1, 7], scores[2, 7], scores[5, 7] = torch.nan, -torch.inf, torch.inf
    pixels = ScoredPixels(task.seed_pixels(expected, scores.device), scores)
    assert pixels.are_usable().tolist() == [True, False, True, True, True, False]
    assert len(pixels.damage()) == 6
