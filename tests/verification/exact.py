"""Independent answers for small ReLU networks, which share no code with the provers."""

import itertools

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from torch import nn

from deepwitness.core.budget import Budget
from deepwitness.models.loader import load_model
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.problem import Problem


def network(*sizes, seed=0, activation=nn.ReLU):
    torch.manual_seed(seed)
    parts = [p for a, b in itertools.pairwise(sizes) for p in (nn.Linear(a, b), activation())]
    for linear in parts[::2]:
        nn.init.normal_(linear.weight, std=1.6 / linear.in_features**0.5)
    return nn.Sequential(*parts[:-1]).requires_grad_(False).eval()


def _arrays(module):
    return [(own.weight.double().numpy(), own.bias.double().numpy()) for own in module[::2]]


def by_enumeration(module):
    """The most that the least output can be in the box from -1 to 1: an LP for each pattern."""
    *hidden, (last, last_bias) = _arrays(module)
    inputs, best = hidden[0][0].shape[1], -np.inf
    patterns = (itertools.product((0, 1), repeat=len(bias)) for _, bias in hidden)
    for pattern in itertools.product(*patterns):
        values, rows = np.eye(inputs, inputs + 1), []
        for (weight, bias), active in zip(hidden, map(np.array, pattern), strict=True):
            values = weight @ values + np.outer(bias, np.eye(inputs + 1)[-1])
            rows.append(np.c_[(2 * active[:, None] - 1) * values, 0 * bias])
            values = values * active[:, None]
        values = last @ values + np.outer(last_bias, np.eye(inputs + 1)[-1])
        rows = np.vstack([*rows, np.c_[values, -np.ones(len(values))]])
        bounds = [(-1, 1)] * inputs + [(1, 1), (None, None)]
        found = linprog(-np.eye(inputs + 2)[-1], -rows, 0 * rows[:, 0], bounds=bounds)
        best = max(best, -found.fun) if found.success else best
    return best


def by_milp(module):
    """The same, with a binary variable for each ReLU."""
    layers = _arrays(module)
    inputs, units = layers[0][0].shape[1], sum(len(bias) for _, bias in layers[:-1])
    each = np.eye(inputs + 2 * units + 1)
    before, size, start, constraints = each[:inputs], np.ones(inputs), inputs, []
    for weight, bias in layers[:-1]:
        size = np.abs(weight) @ size + np.abs(bias)
        own, on = (each[first : first + len(bias)] for first in (start, start + units))
        gap, switch = own - weight @ before, size[:, None] * on
        constraints += [(gap, bias, np.inf), (gap + switch, -np.inf, bias + size)]
        constraints += [(own - switch, -np.inf, 0)]
        before, start = own, start + len(bias)
    constraints.append((each[-1] - layers[-1][0] @ before, -np.inf, layers[-1][1]))
    kinds = np.repeat(range(4), [inputs, units, units, 1])
    bounds = Bounds(np.array([-1, 0, 0, -np.inf])[kinds], np.array([1, np.inf, 1, np.inf])[kinds])
    rows, options = [LinearConstraint(*own) for own in constraints], {"mip_rel_gap": 1e-7}
    return -milp(
        -each[-1], constraints=rows, integrality=kinds == 2, bounds=bounds, options=options
    ).fun


def verdict(module, box, level, steps=150):
    """Whether all outputs can be at least `level` at once, by bounds and branching alone."""
    graph = load_model(module, tuple(box.lower.shape[1:])).graph_to_outputs
    clauses = torch.arange(graph.nodes[graph.output].size)[None]
    problem = Problem(graph, box, lambda _, outputs: outputs - level, clauses)

    attempt = Attempt(problem, attack=False)
    attempt._attack_work = np.inf
    for points, _, confirmed in attempt.run(Budget(max_steps=steps)):
        confirmed[:] = box[[0] * len(points)].holds(points) & (module(points).amin(1) >= level)
    return "proved" if attempt.proved.all() else "falsified" if attempt.falsified.any() else None
