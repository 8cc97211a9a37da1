"""`test --conditions`, against a search through a whole grid of severities."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.conditions.choice import choose_conditions
from deepwitness.core.errors import InputError
from deepwitness.data.sources import load_data
from deepwitness.suite.reader import Suite
from tests import networks, tiny_segmenter
from tests.small_batches import small_batches  # noqa: F401


def greys(*levels):
    return np.array(levels, dtype=np.float32).reshape(-1, 1, 1, 1).repeat(8, 2).repeat(8, 3)


def failing_where(margin):
    """Return a model whose class 1 wins where this function of a batch is positive."""
    return lambda x: np.stack([np.zeros(len(x)), margin(x)], axis=1).astype(np.float32)


def run(model, pictures, conditions, **options):
    labels = np.zeros(len(pictures), dtype=int)
    options = {"max_steps": 1, "task": "classification"} | options
    return deepwitness.test(model, (pictures, labels), conditions=conditions, **options)


def test_the_mildest_failure_is_that_of_a_whole_grid():
    module = networks.build("pooled")
    pictures = np.random.default_rng(1).integers(256, size=(4, *networks.IMAGE), dtype=np.uint8)
    data, names = load_data(pictures), ["underexposure", "sensor_noise"]
    with torch.no_grad():
        # Each picture is then near a boundary, as a trained model's are.
        list(module.parameters())[-1] -= module(data.batch()).mean(0)
    result = deepwitness.test(module, pictures, conditions=names, max_steps=3, out="suite")
    conditions, _ = choose_conditions(names, data)
    grid = np.array(list(itertools.product(np.arange(0, 5.1, 0.5), repeat=2)))
    least = {}
    for row, seed in enumerate(data.batch()):
        tests = conditions.apply(seed.expand(len(grid), *seed.shape), grid)
        answers = module(tests).argmax(1).numpy()
        if (failing := answers != answers[0]).any():
            least[row] = grid[failing].sum(1).min()
    found = {failure.row: failure.severity for failure in result.mildest}
    assert len(least) > 1
    assert found.keys() == least.keys()
    assert all(found[row] <= least[row] for row in least)
    assert result.criteria["nc"].covered
    assert deepwitness.replay("suite", model=module).passed


def test_a_failure_that_passes_again_at_higher_severities_is_found():
    """Severity s darkens by 2 ** (-s / 2.2), and only means from 0.38 to 0.4 fail."""
    model = failing_where(lambda x: 0.01 - np.abs(x.mean((1, 2, 3)) - 0.39))
    result = run(model, greys(0.5, 0.8, 0.3), "underexposure", out="suite", verbose=True)
    assert [failure.row for failure in result.mildest] == [0, 1]
    for failure, level in zip(result.mildest, (0.5, 0.8), strict=True):
        assert 0 <= failure.severity - 2.2 * np.log2(level / 0.4) <= 1 / 64 + 1e-3
    assert result.mildest[0].change == "underexposure at severity 0.719 (-0.719 EV)"
    assert result.mildest[0].conditions[0].strength == "-0.719 EV"
    assert result.mildest[0].change in result.report.read_text()
    assert (result.unattacked, result.unknown, result.robust_seeds) == (0, 0, [])


def test_a_failure_that_needs_two_conditions_is_found_at_its_corner():
    """It needs a median below 0.3 from 0.5, and a spread from noise of over 0.03."""
    pictures = greys(0.5).repeat(4, 2).repeat(4, 3)

    def margin(x):
        return np.minimum(0.3 - np.median(x, (1, 2, 3)), x.std((1, 2, 3)) - 0.03)

    result = run(failing_where(margin), pictures, "underexposure,sensor_noise,defocus", max_steps=3)
    severities = {part.condition: part.severity for part in result.mildest[0].conditions}
    # At 0.3 the noise is 0.82 of that at mid-grey, so sigma must be 0.0364.
    corner = {"underexposure": 2.2 * np.log2(0.5 / 0.3), "sensor_noise": 2.82}
    assert severities == pytest.approx(corner, abs=0.1)


def test_both_directions_of_a_movement_are_searched():
    pictures = np.zeros((2, 1, 20, 20), dtype=np.float32)
    pictures[0, 0, 10, 8], pictures[1, 0, 8, 10] = 1, 1
    model = failing_where(lambda x: x[:, 0, 10, 7] + x[:, 0, 10, 10] - 0.6)
    result = run(model, pictures, "translation")
    assert [f.conditions[0].strength.split()[1] for f in result.mildest] == ["left", "down"]


def test_a_table_fails_where_its_drift_reaches_the_boundary():
    rows = np.array([[-1], [0.3], [0.4], [0.45], [0.48], [2]], dtype=np.float32)
    result = run(failing_where(lambda x: x[:, 0] - 0.5), rows, "drift")
    sizes = {f.row: float(f.conditions[0].strength.split()[0]) for f in result.mildest}
    gaps = {row: (0.5 - rows[row, 0]) / rows.std() for row in (1, 2, 3, 4)}
    assert sizes == pytest.approx(gaps, abs=0.004)
    assert result.misclassified_seeds == [5]


def test_a_seed_that_was_not_searched_is_not_counted_as_withstanding():
    model = failing_where(lambda x: x.mean((1, 2, 3)) - 2)
    for limit in ({"max_steps": 0}, {"max_steps": None, "budget": 1e-6}):
        result = run(model, greys(0.5, 0.6), "camera", min_robust=50, out=str(limit), **limit)
        assert (result.unattacked, result.passed) == (2, False)


def test_a_run_resumes_only_with_the_same_conditions(small):
    options = {"max_steps": 2, "first": 1, "criterion": "nc:threshold=0.2", "out": "suite"}
    first = deepwitness.test(*small, conditions="dead_pixels", **options)
    again = deepwitness.test(*small, conditions="dead_pixels", resume=True, **options)
    assert again.criteria["nc"].covered >= first.criteria["nc"].covered > 0
    assert deepwitness.replay("suite").passed
    for other in ({"conditions": "defocus"}, {"conditions": "dead_pixels", "random_seed": 1}):
        with pytest.raises(InputError, match="--conditions or its --random-seed"):
            deepwitness.test(*small, resume=True, **options, **other)


def test_other_regions_and_unknown_names_are_refused(small):
    with pytest.raises(InputError, match="--eps and --conditions"):
        deepwitness.test(*small, 0.1, conditions="defocus")
    with pytest.raises(InputError, match="defocus"):
        deepwitness.test("missing.onnx", "missing.npy", conditions="defocuss")


def test_list_shows_the_conditions():
    assert "JPEG" in deepwitness.list().conditions["compression"].summary


class Fixed(nn.Module):
    """A segmenter that gives one mask whatever it sees, and so is wrong about a moved picture."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, pictures):
        return self.logits + 0 * pictures


@pytest.mark.parametrize("region", [{"conditions": "scale"}, {"relations": "translation,mirror"}])
def test_a_mask_that_rightly_moves_with_its_picture_is_no_failure(region):
    masks = np.zeros((1, 40, 60), dtype=np.uint8)
    masks[:, 10:30, 5:30] = 1
    pictures = np.eye(3, dtype=np.float32)[masks].transpose(0, 3, 1, 2)
    follows, stays = tiny_segmenter.network(), Fixed(torch.tensor(pictures))
    options = region | {"task": "segmentation", "max_steps": 1}
    right = deepwitness.test(follows, (pictures, masks), out="right", **options)
    assert (right.failures, right.unattacked, right.unknown) == (0, 0, 0)
    wrong = deepwitness.test(stays, (pictures, masks), out="wrong", **options)
    assert wrong.failing_seeds == [0]
    with Suite("wrong") as suite:
        assert all(case.wanted != case.expected for case in suite.failures)
    assert deepwitness.replay("right", model=follows).passed
    assert deepwitness.replay("wrong", model=stays).passed
    assert deepwitness.replay("wrong", model=follows).fixed == wrong.failures


class Outliner(nn.Module):
    """A detector that draws one box around the bright pixels, or with `box` always that one."""

    def __init__(self, box=None):
        super().__init__()
        self.box = box

    def forward(self, pictures):
        bright, rows = pictures[:, 0] > 0.5, []
        for mask in bright:
            ys, xs = mask.nonzero().T if mask.any() else torch.zeros(2, 1)
            box = self.box or [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            rows.append([[*box, 0.9, 0]])
        return torch.tensor(rows, dtype=torch.float32)


@pytest.mark.parametrize("box", [None, [10, 8, 16, 14]])
def test_a_box_fails_only_if_it_stays_behind(box):
    pictures = np.zeros((1, 3, 24, 32), dtype=np.float32)
    pictures[..., 8:14, 10:16] = 1
    options = {"conditions": "translation", "boxes": "end2end", "max_steps": 1}
    result = deepwitness.test(Outliner(box), pictures, **options)
    assert (result.unattacked, result.unknown) == (0, 0)
    # Boxes of 6 pixels overlap by less than half once they are 2 of the 32 pixels apart.
    shares = [float(f.conditions[0].strength.partition("%")[0]) for f in result.mildest]
    assert shares == pytest.approx([100 * 2 / 32] if box else [], abs=0.1)
