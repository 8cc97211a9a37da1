"""A combined or minimised suite knows which of its seeds have been attacked."""

import numpy as np

import deepwitness
from deepwitness.reports.seeds import standings
from deepwitness.suite.reader import Suite


def threshold(inputs):
    """A black box, so that no proof can stand in for an attack."""
    return np.concatenate([np.full_like(inputs, 0.9), inputs], axis=1)


def attack(seeds, eps=0.05, **limits):
    return deepwitness.attack(
        threshold, np.float32(seeds), eps, task="classification", **limits
    ).suite


def combine(*suites):
    return deepwitness.combine(suites, model=threshold, max_failures=0)


def test_a_combination_passes_only_if_each_seed_was_attacked_in_each_region():
    whole, cut = attack([[0.2]]), attack([[0.2]], queries=1)
    assert combine(cut, whole).passed
    for other in (attack([[0.3]], queries=1), attack([[0.2]], eps=0.1, queries=1)):
        result = combine(whole, other)
        assert (result.passed, result.missed_gates, len(result.undecided_gates)) == (False, [], 1)


def test_minimising_keeps_each_seeds_standing(audited, forty):
    smaller = deepwitness.select(forty[0], audited.suite, minimise=True).out
    with Suite(audited.suite) as before, Suite(smaller) as after:
        assert [*standings(after).values()] == [*standings(before).values()]
