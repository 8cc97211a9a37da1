"""The detection task on hand-made boxes: suppression, failures, margins and metrics."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from deepwitness.core.answers import NO_LABEL, Reference, object_array
from deepwitness.core.detections import Detections
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks.boxes.failures import OUTCOMES
from deepwitness.tasks.choice import choose_task, with_parameters
from tests import independent_detection as independent

NAMES = ["cat", "dog", "ant"]
LEFT, RIGHT, BELOW = [0.1, 0.1, 0.3, 0.3], [0.6, 0.1, 0.8, 0.3], [0.1, 0.6, 0.3, 0.8]
CROWD = [0.5, 0.5, 1, 1]


def task_with(**options):
    return with_parameters(choose_task("detection", boxes="yolov8", **options), {"classes": 3})


TASK = task_with()


def scores_of(*boxes):
    """Return the scores of one picture with these (corners, class, score)."""
    rows = [[*corners, *(np.eye(3)[index] * score)] for corners, index, score in boxes]
    return np.array([*rows, [0] * 7], dtype=np.float32).reshape(1, -1)


def moved(corners, right):
    return np.add(corners, [right, 0, right, 0]).tolist()


def random_tables(rng, pictures, boxes):
    """Return tables of boxes that crowd around a few places, so that many of them overlap."""
    places = rng.uniform(0.2, 0.8, (pictures, 4, 2))
    centres = places[:, rng.integers(4, size=boxes)] + rng.normal(0, 0.03, (pictures, boxes, 2))
    halves = rng.uniform(0.08, 0.14, (pictures, boxes, 2))
    scores = rng.random((pictures, boxes, 3)) ** 6
    return np.concatenate([centres - halves, centres + halves, scores], 2).astype(np.float32)


@pytest.mark.parametrize(("nms", "confidence"), [(0.2, None), (0.7, None), (0.45, 0.6), (1, None)])
def test_suppression_keeps_what_a_plain_loop_keeps(nms, confidence):
    (table,) = random_tables(np.random.default_rng(0), 1, 400)
    (answer,) = task_with(nms=nms, confidence=confidence).answers(table.reshape(1, -1))
    boxes = [(row[:4], np.argmax(row[4:]), max(row[4:])) for row in table.tolist()]
    kept = independent.suppressed([box for box in boxes if box[2] >= (confidence or 0.001)], nms)
    corners, classes, scores = zip(*kept, strict=True)
    assert answer == Detections.of(np.clip(corners, 0, 1), classes, scores)


def test_boxes_are_clipped_only_where_their_usual_pipeline_does_that():
    scores = scores_of(([-0.5, 0.25, 0.5, 1.5], 0, 0.9))
    own = with_parameters(choose_task("detection", boxes=lambda output: output), {"classes": 3})
    assert TASK.answers(scores)[0].boxes.tolist() == [[0, 0.25, 0.5, 1]]
    assert own.answers(scores)[0].boxes.tolist() == [[-0.5, 0.25, 0.5, 1.5]]


LABEL = Detections.of([LEFT, RIGHT, CROWD], [0, 1, 2], ignored=[False, False, True])
CAT, WRONG_DOG = (LEFT, 0, 0.9), (BELOW, 1, 0.6)
"""The seed finds the cat, misses the dog, and sees a dog where there is none."""
ON_SEED = TASK.answers(scores_of(CAT, WRONG_DOG))
EXPECTED = TASK.expected(ON_SEED, object_array([LABEL]))


@pytest.mark.parametrize(
    ("boxes", "text", "margin"),
    [
        ([CAT, WRONG_DOG], "no failure", None),
        ([CAT], "no failure", None),
        ([CAT, (RIGHT, 1, 0.9)], "no failure", None),
        ([CAT, ([0.6, 0.6, 0.7, 0.7], 2, 0.9)], "no failure", None),
        ([CAT, (RIGHT, 2, 0.2)], "no failure", None),
        ([(LEFT, 0, 0.25)], "no failure", None),
        ([(LEFT, 0, 0.2), WRONG_DOG], "missed cat", 0.05),
        ([(LEFT, 1, 0.9)], "mislabelled cat as dog", 1),
        ([(moved(LEFT, 0.1), 0, 0.9)], "displaced cat", 1 / 2 - 1 / 3),
        ([CAT, (RIGHT, 2, 0.35), (BELOW, 2, 0.3)], "invented 2 ant", 0.1),
        ([(RIGHT, 0, 0.3)], "missed cat, invented cat", 0.5),
    ],
)
def test_a_test_fails_if_it_loses_what_was_right_on_its_seed(boxes, text, margin):
    scores = scores_of(*boxes)
    answers = TASK.answers(scores)
    assert TASK.failure_text(answers[0], EXPECTED[0], NAMES) == text
    assert TASK.differs(answers, EXPECTED).tolist() == [margin is not None]
    outcome = OUTCOMES.index(text.split()[0]) if margin else 0
    assert TASK.outcomes(answers, EXPECTED).tolist() == [outcome]
    (margins,), passing = TASK.outcome_scores(torch.from_numpy(scores), EXPECTED)
    assert (int(margins.argmax()), int(passing)) == (outcome, 0)
    assert float(margins.max()) == pytest.approx(margin or 0, abs=1e-6)


def test_a_second_box_of_the_seed_that_slides_off_its_object_is_not_invented():
    seed, test = (TASK.answers(scores_of(CAT, (moved(LEFT, x), 0, 0.5))) for x in (0.06, 0.07))
    assert not TASK.differs(test, TASK.expected(seed, object_array([LABEL]))).any()
    assert TASK.differs(test, EXPECTED).all()


def test_a_seed_is_wrong_only_if_it_finds_none_of_its_objects():
    answers = np.concatenate([ON_SEED, *[TASK.answers(scores_of(WRONG_DOG))] * 2])
    labels = object_array([LABEL, LABEL, Detections.of([], 0)])
    assert TASK.differs(answers, TASK.expected(answers, labels)).tolist() == [False, True, False]
    assert TASK.differs(answers, labels).tolist() == [False, True, False]
    assert not TASK.differs(answers, TASK.expected(answers, None)).any()


def test_margins_agree_with_verdicts_and_clear_failures_survive_rounding():
    rng = np.random.default_rng(1)
    seeds = random_tables(rng, 150, 12)
    on_seeds = TASK.answers(seeds.reshape(len(seeds), -1))
    labels = object_array(Detections.of(found.boxes[::2], found.classes[::2]) for found in on_seeds)
    expected = TASK.expected(on_seeds, labels)
    assert not TASK.differs(on_seeds, expected).any()
    tests = seeds + rng.normal(0, 1, seeds.shape) * rng.choice([0.003, 0.02, 0.1], (150, 1, 1))
    # Coarse values make ties between scores, between classes, and with each threshold.
    tests = (np.round(tests * 40) / 40).astype(np.float32).reshape(len(seeds), -1)
    answers = TASK.answers(tests)
    margins = TASK.outcome_scores(torch.from_numpy(tests), expected)[0].numpy()
    assert margins.argmax(1).tolist() == TASK.outcomes(answers, expected).tolist()
    assert set(margins.argmax(1).tolist()) == set(range(len(OUTCOMES)))
    clear = margins.max(1) > TASK.tie_margins(tests)
    rounded = TASK.answers(tests + rng.normal(0, 1e-6, tests.shape).astype(np.float32))
    assert TASK.differs(rounded, expected)[clear].all()


@pytest.mark.parametrize(
    "table",
    [
        [[*LEFT, 0.9, 0.900001, 0]],
        [[*LEFT, 0.9, 0, 0], [*moved(LEFT, 0.1 - 1e-7), 0.900001, 0, 0]],
        [[*LEFT, 0.9, 0, 0], [*moved(LEFT, 0.2 * 0.75 / 1.25 + 1e-6), 0.8, 0, 0]],
    ],
    ids=["classes", "scores", "overlap"],
)
def test_a_failure_that_hangs_on_a_tie_has_next_to_no_margin(table):
    task, scores = task_with(nms=0.25), torch.tensor(table).reshape(1, -1)
    assert task.differs(task.answers(scores.numpy()), EXPECTED).all()
    assert 0 < task.outcome_scores(scores, EXPECTED)[0].max() < MARGIN


def test_each_outcome_has_a_gradient_before_it_comes_about():
    table = [[*moved(LEFT, 0.02), 0.9, 0.1, 0], [*RIGHT, 0, 0, 0.0001]]
    scores = torch.tensor(table).reshape(1, -1)
    slopes = torch.autograd.functional.jacobian(
        lambda scores: TASK.outcome_scores(scores, EXPECTED)[0][0], scores
    )
    _, missed, invented, mislabelled, displaced = slopes.reshape(len(OUTCOMES), 2, 7)
    assert missed[0].tolist() == [0, 0, 0, 0, -1, 0, 0]
    assert invented[1].tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert mislabelled[0].tolist() == [0, 0, 0, 0, -1, 1, 0]
    assert displaced[0, 0] > 0 < displaced[0, 2]


def test_map_equals_that_of_pycocotools():
    rng = np.random.default_rng(2)
    tables = random_tables(rng, 8, 60)
    answers = TASK.answers(tables.reshape(8, -1))
    labels = object_array(
        Detections.of(
            table[:count, :4] + 0.01, table[:count, 4:].argmax(1), 1, np.arange(count) == 4
        )
        for count, table in enumerate(tables)
    )
    annotations = [
        {"image_id": picture, "category_id": int(index), "iscrowd": int(is_crowd), "area": 1}
        | {"bbox": [*box[:2], *(box[2:] - box[:2])], "id": 10 * picture + number}
        for picture, label in enumerate(labels)
        for number, (box, index, _, is_crowd) in enumerate(zip(*vars(label).values(), strict=True))
    ]
    dataset = {
        "images": [{"id": picture} for picture in range(8)],
        "categories": [{"id": index} for index in range(3)],
        "annotations": annotations,
    }
    found = {
        picture: list(zip(a.boxes.tolist(), a.classes.tolist(), a.scores.tolist(), strict=True))
        for picture, a in enumerate(answers)
    }
    metrics = TASK.metrics(answers, TASK.expected(answers, labels))
    assert list(metrics) == ["map50", "map"]
    assert metrics == pytest.approx(independent.coco_map(dataset, found))
    assert 0.1 < metrics["map"] < metrics["map50"] < 0.9
    by_class = TASK.class_metrics(answers, labels)
    assert np.mean([value for value, _ in by_class.values()]) == pytest.approx(metrics["map50"])
    assert math.isnan(TASK.metrics(answers[:1], labels[:1])["map50"])


def test_a_given_confidence_counts_for_map_too():
    scores, labels = scores_of((LEFT, 0, 0.1)), object_array([Detections.of(LEFT, 0)])
    for confidence, map50, is_wrong in [(None, 1, True), (0.05, 1, False), (0.2, 0, True)]:
        task = task_with(confidence=confidence)
        assert task.metrics(task.answers(scores), labels)["map50"] == pytest.approx(map50)
        assert task.differs(task.answers(scores), labels).tolist() == [is_wrong]


def test_scores_that_are_not_finite_are_wrong():
    answers = TASK.answers(scores_of((LEFT, 0, math.nan)))
    assert answers.tolist() == [NO_LABEL]
    assert TASK.differs(answers, EXPECTED).all()
    assert TASK.damage(answers, EXPECTED).tolist() == [1]
    assert TASK.metrics(answers, EXPECTED) == {"map50": 0, "map": 0}


def test_damage_rises_until_no_object_is_matched():
    dog = (RIGHT, 1, 1)
    stages = [
        [(LEFT, 0, 1), dog],
        [(LEFT, 0, 0.2), dog],
        [(LEFT, 0, 0.2), dog, (BELOW, 0, 0.3)],
        [dog],
        [(RIGHT, 1, 0.002)],
        [WRONG_DOG],
    ]
    damages = [TASK.damage(TASK.answers(scores_of(*boxes)), EXPECTED)[0] for boxes in stages]
    assert (damages[0], damages[3], damages[-1]) == (0, 0.5, 1)
    assert (np.diff(damages) > 0).all()
    losses = [TASK.damage_loss(torch.tensor(scores_of(*boxes)), EXPECTED) for boxes in stages]
    assert losses[0] < losses[1] < losses[3] < losses[4] < losses[5]


def test_an_answer_repeats_despite_a_tie_but_not_with_other_boxes():
    def repeats(first, second):
        answers = (TASK.answers(scores_of(*boxes))[0] for boxes in (first, second))
        return TASK.repeats(*map(np.array, answers))

    twin = moved(LEFT, 0.01)
    assert repeats([CAT], [(LEFT, 0, 0.90001), (RIGHT, 1, 0.0010001)])
    assert repeats([CAT, (twin, 0, 0.900001)], [CAT, (twin, 0, 0.899999)])
    assert repeats([], [])
    for other in ([], [(LEFT, 0, 0.8)], [(RIGHT, 0, 0.9)], [CAT, (RIGHT, 1, 0.01)]):
        assert not repeats([CAT], other)


def test_objects_move_with_the_picture_and_those_that_leave_are_not_missed():
    mirror, shift = [[-1, 0, 1], [0, 1, 0]], [[1, 0, -0.4], [0, 1, 0]]
    expected = TASK.moved(EXPECTED.repeat(2), np.array([mirror, shift]))
    np.testing.assert_allclose(expected[0].label.boxes[0], [0.7, 0.1, 0.9, 0.3])
    assert expected[1].label.classes.tolist() == [1, 2]
    nothing, mirrored = (TASK.answers(scores_of(*b)) for b in ([], [(moved(LEFT, 0.6), 0, 0.9)]))
    assert TASK.differs(nothing.repeat(2), expected).tolist() == [True, False]
    assert not TASK.differs(mirrored, expected[:1]).any()


def test_only_confident_boxes_are_drawn_and_named():
    (answer,) = TASK.answers(scores_of(CAT, (RIGHT, 1, 0.1)))
    picture = Image.new("RGB", (201, 101))
    drawn = np.asarray(TASK.draw(picture, answer, NAMES)).any(2)
    assert drawn[30, 20:61].all()
    assert not drawn[31:].any()
    assert not drawn[:, 100:].any()
    assert not np.asarray(picture).any()
    assert TASK.answer_text(answer, Reference(None, answer), NAMES) == "1 cat"


def test_a_model_that_finds_nothing_is_useless():
    assert TASK.why_useless(TASK.answers(scores_of(WRONG_DOG)), ON_SEED, EXPECTED, True)
    assert not TASK.why_useless(TASK.answers(scores_of(CAT)), ON_SEED, EXPECTED, True)
