"""Bisection of the inputs of second-layer neurons, beside a MILP and beside enumeration."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.bounds.relu_sums import PatchMap, ReluSums
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.region import Ball
from deepwitness.models.loader import load_model
from deepwitness.verification import bisection, goal_screening, goals
from deepwitness.verification.bisection import Bisection
from deepwitness.verification.goal_pairs import GoalPairs
from deepwitness.verification.goal_schedule import LayerWork
from tests.verification import exact


def decided(module, limits, budget=None):
    """Return for each limit whether the output is proved to stay below it, from -1 to 1."""
    first, _, last = module
    rows = last.weight[0], first.bias, torch.ones(first.in_features)
    layer = PatchMap(first.weight.double().T, first.in_features)
    sums = ReluSums(layer, *(row.double().repeat(len(limits), 1) for row in rows))
    search, worths = Bisection(sums, torch.tensor(limits) - last.bias), np.ones(len(limits))
    budget = budget or Budget()
    while search.price(worths) < np.inf and not budget.expired:
        search.step(worths, budget)
    return search.proved.tolist()


@pytest.mark.parametrize("seed", range(6))
def test_it_proves_the_limits_above_the_optimum_of_a_milp_and_no_others(seed):
    module = exact.network(6, 14, 1, seed=seed)
    limits = exact.by_milp(module) + np.array([0.3, -1e-4, 1e-3, -0.3, 1e-3, -1e-4])
    assert decided(module, limits) == [True, False, True, False, True, False]


def test_a_problem_that_outgrows_the_memory_is_not_proved(monkeypatch):
    module = exact.network(6, 14, 1)
    monkeypatch.setattr(bisection, "QUEUED_VALUES", 1)
    assert decided(module, exact.by_milp(module) + np.array([1e-3, 9])) == [False, True]


def test_a_bisection_that_the_budget_cuts_short_proves_nothing():
    module = exact.network(6, 14, 1)
    limits = exact.by_milp(module) + np.array([1e-3, 9])
    assert decided(module, limits, Budget(most_work=1)) == [False, True]


def test_a_pair_that_two_provers_rule_out_counts_once():
    pairs = GoalPairs(seeds=2, goals=1)
    for seed, is_proved in (0, False), (0, False), (1, True):
        pairs.rule_out(np.array([seed]), np.array([0]))
        assert pairs.proved.tolist() == [is_proved]


def convex_network():
    """Return a network whose second layer is convex, and its highest values in some boxes."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(1, 8, 2, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, 2))
    body.requires_grad_(False)[2].weight.abs_()
    body[0].bias.copy_(-body[0].weight.sum((1, 2, 3)) / 2)
    seeds = torch.rand(2, 1, 4, 3) * 0.2 + 0.4
    corners = torch.tensor([*itertools.product((-0.3, 0.3), repeat=12)]).view(-1, 1, 1, 4, 3)
    return body, seeds, body((seeds + corners).flatten(0, 1)).amax(0).flatten()


@pytest.mark.parametrize("sign", [1, -1])
def test_goals_are_ruled_out_around_all_seeds_without_branch_and_bound(sign, monkeypatch):
    body, seeds, highest = convex_network()
    body[2].weight *= sign
    body[2].bias *= sign
    module = nn.Sequential(*body, nn.ReLU(), nn.Flatten(), nn.Linear(4, 2)).eval()
    ends = sign * torch.cat([highest + 1e-3, highest - 1e-3]).numpy()
    beyond, neurons = np.full_like(ends, sign * np.inf), np.arange(8) % 4
    ranges = (ends, beyond) if sign > 0 else (beyond, ends)
    wanted = Goals(
        requirement=np.arange(8),
        layer=np.ones(8, int),
        neuron=neurons,
        lower=ranges[0],
        upper=ranges[1],
    )
    monkeypatch.setattr(LayerWork, "job_price", np.inf)
    region = Ball(seeds, 0.3, np.array(0.0), np.array(1.0))
    prover = goals.ReachabilityProver(load_model(module, (1, 4, 3)), region, wanted, Budget())
    with torch.no_grad():
        assert not any(prover.search())
    assert prover.proved.tolist() == [True] * 4 + [False] * 4


@pytest.fixture
def proved_by_bisection(monkeypatch):
    """Return a module and a suite with proofs for its second layer, made without any jobs."""
    body, seeds, highest = convex_network()
    body[2].bias -= highest.view(2, 2).amax(1) + 1e-3
    module = nn.Sequential(*body, nn.ReLU(), nn.Flatten(), nn.Linear(4, 2)).eval()
    with monkeypatch.context() as patched:
        patched.setattr(LayerWork, "job_price", np.inf)
        result = deepwitness.test(module, seeds, 0.3, task="classification", max_steps=60)
    assert result.criteria["nc"].layers["relu2"].unreachable == 4
    return module, result.suite


def test_replay_waits_for_room_for_each_bisection(proved_by_bisection, monkeypatch):
    module, suite = proved_by_bisection
    monkeypatch.setattr(LayerWork, "job_price", np.inf)
    monkeypatch.setattr(goal_screening, "KEPT_VALUES", 0)
    monkeypatch.setattr(goal_screening, "MOST_PAIRS", 1)
    assert deepwitness.replay(suite, model=module).passed


def test_replay_tries_branch_and_bound_if_bisections_take_all_work(
    proved_by_bisection, monkeypatch
):
    module, suite = proved_by_bisection
    monkeypatch.setattr(Bisection, "step", lambda self, worths, budget: budget.spend(np.inf))
    assert deepwitness.replay(suite, model=module).passed
