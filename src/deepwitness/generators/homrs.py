"""HOMRS (Tambon, Antoniol and Khomh, 2021): a small set of composed relations, by NSGA-II.

A *relation* is a composed transformation that should not change the answer. It is held as a row of
*amounts*, one per parameter. A population of sets has shape (population, size, amounts).
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.loops import LoopGenerator, in_batches
from deepwitness.generators.parts.transformations import TransformationSampler

NAME = "homrs"
SAMPLE = 24
"""Sets are compared on this many seeds."""


@GENERATORS.register(NAME)
def homrs(
    setting: Setting, *, size: int = 4, depth: int = 3, population: int = 12, generations: int = 12
) -> Generator:
    """Evolves `size` relations of up to `depth` transformations each, for failures, coverage and
    changed activations on some seeds. The best set is reported, and applied to every seed."""
    require_positive(NAME, size=size, depth=depth, generations=generations)
    require_parameter(population > 1, f"{NAME}:population", "at least 2", population)
    sampler = TransformationSampler(setting)

    def applied(search: Search, relations: Tensor, seeds: Array) -> Proposal:
        amounts = relations.repeat_interleave(len(seeds), dim=0)
        seeds = np.tile(seeds, len(relations))
        points = sampler.points(search, seeds, amounts)
        return Proposal(NAME, points, search.corpus.seed_tests[seeds], effort=1)

    def report_best(search: Search, sets: Tensor, scores: Array) -> Tensor:
        best: Tensor = sets[np.lexsort(scores.T[::-1])[-1]]
        search.findings["relations"] = [*dict.fromkeys(map(sampler.relations.words, best))]
        return best

    def loop(search: Search) -> Iterator[Proposal]:
        seeds, batch_size = np.arange(len(search.corpus.expected)), search.model.batch_size
        sample = search.rng.permutation(len(seeds))[: min(SAMPLE, batch_size)]
        seed_signs = _signs(search.run(search.region.centres[sample], sample))

        def fitness(candidates: Tensor) -> Array:
            tests = (applied(search, relations, sample) for relations in candidates)
            return np.array([_fitness(search, each, sample, seed_signs) for each in tests])

        sets = _random_sets(search, sampler, population, size, depth)
        scores = fitness(sets)
        for _ in range(generations):
            yield applied(search, report_best(search, sets, scores), sample)
            children = _breed(search, sampler, sets, scores, depth)
            sets, scores = torch.cat([sets, children]), np.concatenate([scores, fitness(children)])
            survivors = _nsga_order(scores)[:population]
            sets, scores = sets[survivors], scores[survivors]
        best = report_best(search, sets, scores)
        for batch in in_batches(seeds, batch_size):
            yield applied(search, best, batch)

    return LoopGenerator(loop)


def _random_sets(
    search: Search, sampler: TransformationSampler, population: int, size: int, depth: int
) -> Tensor:
    kinds = search.rng.integers(sampler.count, size=(population * size, depth))
    used = np.arange(depth) <= search.rng.integers(depth, size=(population * size, 1))
    return sampler.draw(search, np.where(used, kinds, -1)).view(population, size, -1)


def _breed(
    search: Search, sampler: TransformationSampler, sets: Tensor, scores: Array, depth: int
) -> Tensor:
    """Return as many children, by binary tournaments, uniform crossover and mutation."""
    population, size, _ = sets.shape
    winning_ranks = search.rng.integers(population, size=(2, 2, population)).min(0)
    mothers, fathers = _nsga_order(scores)[winning_ranks]
    children = torch.where(search.random(population, size, 1) < 0.5, sets[mothers], sets[fathers])
    rescaled = children * 2 ** (search.normal(*children.shape) / 2)
    switches = list(sampler.relations.switches)
    rescaled[..., switches] = children[..., switches]
    draws = search.random(population, size, 1)
    fresh = _random_sets(search, sampler, population, size, depth)
    children = torch.where(draws < 0.2, fresh, torch.where(draws < 0.5, rescaled, children))
    return children.clamp(*sampler.limits)


def _fitness(search: Search, tests: Proposal, sample: Array, seed_signs: Tensor) -> list[float]:
    """Return the share of the seeds that break, the coverage, and how many neurons change sign."""
    broken, changed, rows = np.zeros(len(sample), dtype=bool), 0.0, np.arange(len(sample))
    coverages = [criterion.new_coverage() for criterion in search.criteria[:1]]
    for points in torch.split(tests.points, len(sample)):
        if search.budget.expired:
            break
        trace = search.run(points, sample)
        margins = search.margins_of(trace, sample, points=points)
        broken |= to_numpy(margins) > search.oracle.tie_margins(sample)
        changed += float((_signs(trace) != seed_signs).sum())
        for coverage in coverages:
            coverage.add_tests(trace, rows, rows)
    covered = sum(coverage.covered.count() for coverage in coverages)
    return [float((broken & search.corpus.can_fail[sample]).mean()), covered, changed]


def _signs(trace: Trace) -> Tensor:
    layers = [layer.flatten(1) for layer in trace.pre_activations]
    assert trace.scores is not None
    return torch.cat([trace.scores[:, :0], *layers], dim=1) > 0  # A black box has no layers.


def _nsga_order(scores: Array) -> Array:
    """Order rows by Pareto front, and in each the least crowded first. Higher scores are better."""
    gaps = scores[:, None] - scores
    dominates: Array = (gaps.min(2) >= 0) & (gaps.max(2) > 0)
    left, order = np.arange(len(scores)), []
    while len(left):
        dominated = dominates[np.ix_(left, left)].any(0)
        front, left = left[~dominated], left[dominated]
        crowding_distance = np.zeros(len(front))
        for column in scores[front].T:
            by_score = np.argsort(column, kind="stable")
            ranked = np.r_[-np.inf, column[by_score], np.inf]
            crowding_distance[by_score] += (ranked[2:] - ranked[:-2]) / (np.ptp(column) or 1)
        order += front[np.argsort(-crowding_distance, kind="stable")].tolist()
    return np.array(order)
