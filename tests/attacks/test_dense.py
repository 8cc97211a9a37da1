"""Each paper's attack on detectors and segmenters, on the effect that sets it apart."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from deepwitness import InputError
from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.attacks.parts.trial import Trial
from tests import tiny_detector, tiny_segmenter
from tests.attacks.graded import detector, run, segmenter, tagger


@pytest.fixture
def evaluations(monkeypatch):
    """The changes that an attack has tried, each with its gradient."""
    seen, evaluate = [], Trial.evaluate

    def recorded(trial, changes, *arguments, **named):
        result = evaluate(trial, changes, *arguments, **named)
        points = trial.space.allowed.project(trial.space.points(changes))
        seen.append((points, result.gradient.clone()))
        return result

    monkeypatch.setattr(Trial, "evaluate", recorded)
    return seen


def plain_weights(logits, labels, share_done):
    return 1


def segpgd_weights(logits, labels, share_done):
    return torch.where(logits.argmax(1) == labels, 1 - share_done / 2, share_done / 2)


def cospgd_weights(logits, labels, share_done):
    one_hot = functional.one_hot(labels % 255, 3).permute(0, 3, 1, 2)
    return functional.cosine_similarity(logits.softmax(1), one_hot.float(), dim=1)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("pgd", plain_weights), ("segpgd", segpgd_weights), ("cospgd", cospgd_weights)],
)
def test_pgd_and_its_variants_follow_their_papers_losses_to_the_end(name, weights, evaluations):
    module, (_, masks), _ = example = segmenter(2)
    run(example, "8/255", attack=f"{name}:steps=5")
    assert len(evaluations) == 6
    labels = torch.tensor(masks).long()
    for step, (points, gradient) in enumerate(evaluations[:5]):
        with torch.enable_grad():
            logits = module(points.requires_grad_())
            losses = functional.cross_entropy(logits, labels, ignore_index=255, reduction="none")
            loss = (weights(logits.detach(), labels, step / 5) * losses).sum()
            (expected,) = torch.autograd.grad(loss / (labels[0] != 255).sum(), points)
        torch.testing.assert_close(gradient, expected.flatten(1), atol=1e-6, rtol=1e-4)


def test_dag_gives_each_class_one_wrong_class_and_stops_once_no_pixel_is_right(evaluations):
    module, (pictures, masks), _ = example = segmenter(1)
    run(example, 0.3, attack="dag:gamma=0.01")
    before, after = (
        module(x).argmax(1).numpy() for x in (torch.tensor(pictures), evaluations[-1][0])
    )
    right = before == masks
    assert not (after == masks)[right].any()
    usual = [np.bincount(after[right & (masks == index)]).argmax() for index in range(3)]
    assert usual in ([1, 2, 0], [2, 0, 1])
    assert all(
        (after[right & (masks == index)] == usual[index]).mean() > 0.75 for index in range(3)
    )
    # A pixel is left as soon as it is wrong, so its change depends on its lead and not the radius.
    changes = (evaluations[-1][0] - torch.tensor(pictures)).abs().amax(1).numpy()
    assert (changes[right] <= tiny_segmenter.leads(pictures, masks)[right] / 2 + 0.05).all()
    assert not changes[~right].any()


def cell_scores(evaluations, example):
    """Return the class scores of each cell for the last change, and which cells hold an object."""
    grid = tiny_detector.Detector("grid")
    before, after = (
        tiny_detector.decode(grid(x))[1][0] for x in (example[1][0], evaluations[-1][0])
    )
    return after, before > 0.25


def test_dag_changes_only_the_cells_of_a_detectors_objects(evaluations):
    example = detector(1)
    run(example, 0.2, attack="dag:gamma=0.02")
    scores, is_object = cell_scores(evaluations, example)
    assert scores[is_object] <= max(0.1, scores[is_object.any(1)].max() - 1e-6)
    changed = nn.MaxPool2d(tiny_detector.CELL)((evaluations[-1][0] - example[1][0]).abs()).amax(1)
    assert torch.equal(changed.ravel() > 0, is_object.any(1))
    assert len(evaluations) < 10


def test_tog_vanishing_leaves_no_box_and_fabrication_fills_every_cell(evaluations):
    example = detector(1)
    run(example, "40/255", attack="tog-vanishing")
    assert cell_scores(evaluations, example)[0].max() < 0.25
    run(example, "40/255", attack="tog-fabrication")
    assert (cell_scores(evaluations, example)[0].amax(1) > 0.25).all()


def test_tog_untargeted_both_hides_the_objects_and_invents_others(evaluations):
    example = detector(1)
    run(example, "40/255", attack="tog-untargeted")
    scores, is_object = cell_scores(evaluations, example)
    assert scores[is_object] < 0.25
    assert (scores[~is_object.any(1)].amax(1) > 0.25).all()


@pytest.mark.parametrize(("towards", "channel"), [("most-likely", 2), ("least-likely", 1)])
def test_tog_mislabelling_keeps_the_box_and_changes_its_class(towards, channel, evaluations):
    example = detector(1)  # Its one object is red.
    example[1][0][:, 2] += 4 / 255
    run(example, "45/255", attack=f"tog-mislabelling:towards={towards}")
    scores, is_object = cell_scores(evaluations, example)
    assert scores[is_object.any(1)].argmax() == channel
    assert torch.equal(scores.amax(1) > scores[~is_object.any(1)].max(), is_object.any(1))


@pytest.mark.parametrize("name", [name for name in ATTACKS.names() if traits_of(name).ability])
def test_other_tasks_are_refused(name, small):
    wrong_task = segmenter(1) if "tog" in name else tagger()
    example = (*small, {}) if name == "damage-pgd" else wrong_task
    with pytest.raises(InputError, match=f"{name} works only on .*\nThese attacks work here"):
        run(example, 0.1, attack=name)
