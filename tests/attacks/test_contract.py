"""What holds for every registered attack."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog, minimize
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.core.model import Access
from deepwitness.models.views.graph_model import GraphModel
from tests import networks
from tests.attacks.jobs import GENERAL_ATTACKS
from tests.independent import exported

NAMES = GENERAL_ATTACKS
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
RADII = {"linf": 0.25, "l2": 1.5, "l1": 8, "l0": 12}
BLIND = [name for name in NAMES if Access.GRADIENTS not in traits_of(name).needs]
SHORTER = {"steps": 30, "searches": 2, "rounds": 2, "epochs": 1}
every_attack = pytest.mark.parametrize("name", NAMES)


def with_norms(names):
    pairs = [(name, norm) for name in names for norm in traits_of(name).norms if norm in RADII]
    return pytest.mark.parametrize(("name", "norm"), pairs)


def short(name):
    own = ATTACKS.choose(name).parameters
    if name == "pdpgd":
        return "pdpgd:steps=150"
    return name + "".join(f":{key}={value}" for key, value in SHORTER.items() if key in own)


def attack(name, model, data, eps=None, **options):
    """In its first norm, and cut short."""
    norm = options.setdefault("norm", traits_of(name).norms[0])
    return deepwitness.attack(model, data, eps or RADII[norm], attack=short(name), **options)


def pixels(count=6):
    return np.random.default_rng(0).integers(256, size=(count, *networks.IMAGE), dtype=np.uint8)


def failures(result):
    arrays = exported(result)
    return [arrays[key][arrays["failed"]] for key in ("x", "seed_x", "y")]


@with_norms(NAMES)
def test_failures_lie_in_region_and_grid_and_a_run_repeats_and_leaves_the_model_alone(name, norm):
    module = nn.Sequential(nn.Dropout(0.5), networks.build("residual")).train().requires_grad_()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    result, again = (attack(name, module, pixels(), norm=norm, random_seed=2) for _ in range(2))
    np.testing.assert_equal(exported(result), exported(again))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(part.training for part in module.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)

    x, seeds, labels = failures(result)
    assert 0 < len(x) == len(result.breaks) == result.correct - result.robust
    changes = (x.astype(float) - seeds).reshape(len(x), 2, -1)
    changes = changes.any(1) if norm == "l0" else changes.reshape(len(x), -1)
    distances = np.linalg.norm(changes, ORDERS[norm], axis=1)
    assert distances.max() <= RADII[norm] * (1 + 1e-6)
    np.testing.assert_allclose(sorted(own.distance for own in result.breaks), sorted(distances))
    saved = torch.stack([through_png(one) for one in x])
    assert torch.equal(saved, torch.tensor(x))
    assert (module.eval()(saved).argmax(1).numpy() != labels).all()
    assert deepwitness.replay(result.suite, model=module).problems == []


def through_png(values):
    picture = Image.fromarray((255 * values).round().clip(0, 255).astype(np.uint8).reshape(20, 9))
    picture.save(stream := io.BytesIO(), "PNG")
    return torch.tensor(np.array(Image.open(stream))).view(values.shape) / 255


@every_attack
@pytest.mark.parametrize("queries", [0, 1, 5, 63])
def test_no_input_gets_more_queries_than_allowed(name, queries, monkeypatch):
    runs, scores = [], GraphModel.scores
    monkeypatch.setattr("deepwitness.attacks.parts.target.round_size", lambda size: size)
    monkeypatch.setattr(GraphModel, "scores", lambda *a: runs.append(len(a[1])) or scores(*a))
    result = attack(name, networks.build("dense"), pixels(1), queries=queries)
    assert result.queries <= queries
    if "universal" not in name:  # Those learn on other inputs too.
        assert sum(runs) == 1 + result.queries
    if not queries:
        assert (result.stop_reason, result.robust, result.unattacked) == ("queries", 1, 1)
        assert any("did not search" in note for note in result.notes)


@every_attack
def test_the_size_of_the_logits_and_a_last_softmax_change_nothing(name):
    module, found = networks.build("pooled"), []
    for end in (
        nn.Identity(),
        nn.Softmax(1),
        nn.LogSoftmax(1),
        networks.Function(lambda x: 128 * x),
    ):
        result = attack(name, nn.Sequential(module, end), pixels(4) / 255)
        found.append([(own.row, pytest.approx(own.distance, rel=0.02)) for own in result.breaks])
    assert [[(row, far.expected) for row, far in own] for own in found[1:]] == [found[0]] * 3


@every_attack
def test_any_range_gives_the_same(name):
    module, data, norm = (
        networks.build("dense"),
        torch.tensor(pixels(4) / 256).float(),
        traits_of(name).norms[0],
    )
    plain = attack(name, module, data)
    factor = 1 if norm == "l0" else 64
    options = {"range": (-32, 32), "mean": -32, "std": 64}
    wide = attack(name, module, 64 * data - 32, factor * RADII[norm], **options)
    assert plain.breaks
    assert [own.row for own in wide.breaks] == [own.row for own in plain.breaks]
    ratios = [
        a.distance / b.distance / factor for a, b in zip(wide.breaks, plain.breaks, strict=True)
    ]
    assert np.median(ratios) == pytest.approx(1, rel=0.1)


@every_attack
@pytest.mark.parametrize(
    "end", [nn.Flatten(0), nn.Sigmoid(), nn.Linear(1, 2), nn.Linear(1, 3)], ids=str
)
def test_one_logit_one_sigmoid_two_and_three_classes(name, end):
    torch.manual_seed(1)
    body, data = networks.build("dense")[:-1], torch.tensor(pixels(12) / 255).float()
    score = nn.Linear(12, 1).requires_grad_(False)
    score.weight *= 30
    score.bias -= score(body(data)).mean()
    if isinstance(end, nn.Linear):
        end.weight.data[:, 0], end.bias.data[:] = torch.tensor([1.0, -1, 0])[: end.out_features], 0
    module = nn.Sequential(body, score, end)
    result = attack(name, module, data)
    assert result.robust < result.correct
    assert deepwitness.replay(result.suite, model=module).problems == []


@every_attack
def test_a_seed_of_zeros_stays_inside(name):
    module, seeds = networks.build("dense"), torch.zeros(2, *networks.IMAGE)
    module[-1].bias -= module(seeds)[0] - torch.tensor([0.002, 0, -0.001, -0.001])
    result, norm = attack(name, module, seeds), traits_of(name).norms[0]
    x = exported(result)["x"]
    assert 0 <= x.min() <= x.max() <= (RADII[norm] if norm == "linf" else 1)
    assert bool(result.breaks) == (traits_of(name).renderer is None)


@every_attack
def test_only_the_target_counts_or_it_is_refused(name):
    module = networks.build("dense")
    if not traits_of(name).targeted:
        with pytest.raises(InputError, match=f"{name} has no targeted mode.\n.*here: .*pgd|.*ddn"):
            attack(name, module, pixels(), target=2)
        return
    x, _, _ = failures(attack(name, module, pixels(12), target=2))
    assert set(module(torch.tensor(x)).argmax(1).tolist()) == {2}


@every_attack
def test_a_regression_moves_by_more_than_the_tolerance_or_it_is_refused(name):
    module = networks.build("dense")
    if not traits_of(name).regression:
        with pytest.raises(InputError, match="classes of which one is right"):
            attack(name, module, pixels(), tolerance=0.02)
        return
    x, seeds, _ = failures(attack(name, module, pixels(), tolerance=0.02))
    assert len(x)
    assert ((module(torch.tensor(x)) - module(torch.tensor(seeds))).abs().amax(1) > 0.02).all()


@every_attack
def test_a_table_keeps_its_constraints_or_it_is_refused(name):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(20, 60, 16), rng.normal(size=(16, 2)) * [500, 1]])
    rows = np.hstack([rows, np.eye(3)[rng.integers(3, size=16)]]).astype(np.float32)
    mean, std, weights = rows.mean(0), rows.std(0), torch.tensor([1.0, -1, 1, 0.3, 0, -0.3])
    module = networks.dense(
        (torch.stack([weights, -weights]).tolist(), [0, 0]), (np.eye(2), [0, 0])
    )
    options = {
        "mean": mean.tolist(),
        "std": std.tolist(),
        "integer": 0,
        "frozen": 2,
        "one_hot": "3-5",
    }
    eps = 2 if traits_of(name).norms[0] == "l0" else "40%"
    if traits_of(name).pictures:
        with pytest.raises(InputError, match="only on pictures"):
            attack(name, module, rows, eps, **options)
        return
    x, seeds, _ = failures(attack(name, module, rows, eps, **options))
    assert len(x)
    assert (x[:, 0] % 1 == 0).all()
    assert (x[:, 2] == seeds[:, 2]).all()
    assert (np.sort(x[:, 3:]) == [0, 0, 1]).all()
    assert ((rows.min(0) <= x) & (x <= rows.max(0))).all()


@every_attack
@pytest.mark.parametrize("offers", ["scores", "labels"])
def test_a_black_box_is_broken_or_refused_with_those_that_work(name, offers):
    module, calls = networks.build("dense"), []

    def model(x):
        calls.append(len(x))
        scores = module(torch.tensor(x)).numpy()
        return scores if offers == "scores" else scores.argmax(1)

    if name not in BLIND or (offers == "labels" and traits_of(name).needs == Access.SCORES):
        with pytest.raises(InputError, match=f"{name} needs .*\nThese attacks work here: auto, "):
            attack(name, model, pixels())
        return
    attack(name, model, pixels(), queries=0)
    setting_up, calls[:] = sum(calls), []
    result = attack(name, model, pixels(), queries=400)
    assert result.breaks
    assert sum(calls) == setting_up + result.queries + 2 * len(result.breaks)
    assert result.queries <= 6 * 400


def optimum(weights, bias, seed, norm):
    """The distance to the nearest other class of a linear model, within the unit box."""
    scores, best = weights @ seed + bias, np.inf
    for rival in np.flatnonzero(scores < scores.max()):
        slope, gap = weights[rival] - weights[scores.argmax()], scores.max() - scores[rival]
        gains, room = np.abs(slope), np.where(slope > 0, 1 - seed, seed)
        bounds, ones = [(0, side) for side in room], np.ones(len(seed))
        if gains @ room < gap:
            continue
        if norm == "l0":
            found = 1 + np.searchsorted(np.sort(gains * room)[::-1].cumsum(), gap)
        elif norm == "l1":
            found = linprog(ones, -gains[None], [-gap], bounds=bounds).fun
        elif norm == "linf":
            rows = np.vstack([np.r_[-gains, 0], np.c_[np.eye(len(seed)), -ones]])
            found = linprog(
                np.r_[0 * ones, 1], rows, np.r_[-gap, 0 * ones], bounds=[*bounds, (0, 1)]
            ).fun
        else:
            met = {"type": "ineq", "fun": lambda z, g=gains, d=gap: g @ z - d}
            found = (
                minimize(lambda z: z @ z, room, bounds=bounds, constraints=met, tol=1e-12).fun
                ** 0.5
            )
        best = min(best, found)
    return best


@with_norms([name for name in NAMES if traits_of(name).minimal])
def test_a_minimal_attack_comes_near_the_optimum_of_a_linear_model(name, norm):
    module, seeds = nn.Linear(40, 4).requires_grad_(False), torch.rand(9, 40)
    module.weight.normal_()
    module.bias -= module(seeds).mean(0)
    result = deepwitness.attack(module, seeds, 40, norm=norm, attack=name)
    parts = module.weight.double().numpy(), module.bias.double().numpy()
    best = np.array([optimum(*parts, seed, norm) for seed in seeds.double().numpy()])
    ratios = [own.distance for own in result.breaks] / best
    assert ratios.min() > 0.999
    # A local search may end at another class than the nearest.
    assert np.median(ratios) < (1.25 if name in BLIND else 1.05)
    assert ratios.mean() < (1.25 if name in BLIND or norm == "l0" else 1.06)


@every_attack
def test_bad_parameters_and_norms_are_refused_before_a_file_is_written(name, small, tmp_path):
    for key in ATTACKS.choose(name).parameters:
        with pytest.raises(InputError, match=f"{name}:{key} must be"):
            deepwitness.attack(*small, 1, attack=f"{name}:{key}=-1")
    for norm in set(ORDERS) - set(traits_of(name).norms):
        with pytest.raises(InputError, match=f"{name} works with --norm .*\n.*here: .*auto"):
            deepwitness.attack(*small, 1, attack=name, norm=norm)
    assert not list(tmp_path.iterdir())
