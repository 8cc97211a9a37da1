"""HOMRS (Tambon, Antoniol and Khomh, 2021): a small set of composed relations, by NSGA-II."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.steps import Steps
from deepwitness.generators.parts.transforming import Transformer

NAME = "homrs"
SAMPLE = 24
"""Sets are compared on so many seeds."""


@GENERATORS.register(NAME)
def homrs(
    setting: Setting, *, size: int = 4, depth: int = 3, population: int = 12, generations: int = 12
) -> Generator:
    """Evolves `size` relations of up to `depth` transformations each, for failures, coverage and
    unlike activations on some seeds. The best set is reported, and applied to every seed."""
    for name, value in {"size": size, "depth": depth, "generations": generations}.items():
        require_parameter(value > 0, f"{NAME}:{name}", "above 0", value)
    require_parameter(population > 1, f"{NAME}:population", "at least 2", population)
    transformer = Transformer(setting)

    def loop(search: Search) -> Iterator[Proposal]:
        corpus, rng = search.corpus, search.rng
        sample = rng.permutation(len(corpus.expected))[: min(SAMPLE, search.model.batch_size)]
        original = _signs(search.run(search.region.centres[sample]))

        def relations(count: int) -> Tensor:
            kinds = rng.integers(transformer.count, size=(count, depth))
            used = np.arange(depth) <= rng.integers(depth, size=(count, 1))
            return transformer.draw(search, np.where(used, kinds, -1))

        def applied(own: Tensor, seeds: Array) -> Proposal:
            amounts, seeds = own.repeat_interleave(len(seeds), dim=0), np.tile(seeds, len(own))
            points = transformer.points(search, seeds, amounts)
            return Proposal(NAME, points, corpus.seed_tests[seeds], effort=1)

        def fitness(candidates: Tensor) -> Array:
            return np.array(
                [_fitness(search, applied(own, sample), sample, original) for own in candidates]
            )

        sets = relations(population * size).view(population, size, -1)
        scores = fitness(sets)
        for _ in range(generations):
            best = sets[np.lexsort(scores.T[::-1])[-1]]
            search.findings["relations"] = [*dict.fromkeys(map(transformer.relations.words, best))]
            yield applied(best, sample)
            # The order is by rank and crowding, so the lower of two random places wins a
            # tournament.
            order = _nsga_order(scores)
            mothers, fathers = order[rng.integers(population, size=(2, 2, population)).min(0)]
            children = torch.where(
                search.random(population, size, 1) < 0.5, sets[mothers], sets[fathers]
            )
            stretched = children * 2 ** (search.normal(*children.shape) / 2)
            stretched[..., list(transformer.relations.switches)] = children[
                ..., list(transformer.relations.switches)
            ]
            draws, anew = (
                search.random(population, size, 1),
                relations(population * size).view_as(sets),
            )
            children = torch.where(draws < 0.2, anew, torch.where(draws < 0.5, stretched, children))
            children = children.clamp(*transformer.relations.limits)
            sets, scores = torch.cat([sets, children]), np.concatenate([scores, fitness(children)])
            survivors = _nsga_order(scores)[:population]
            sets, scores = sets[survivors], scores[survivors]
        best = sets[np.lexsort(scores.T[::-1])[-1]]
        search.findings["relations"] = [*dict.fromkeys(map(transformer.relations.words, best))]
        for start in range(0, len(corpus.expected), search.model.batch_size):
            yield applied(
                best, np.arange(len(corpus.expected))[start : start + search.model.batch_size]
            )

    return Steps(loop)


def _fitness(search: Search, tests: Proposal, sample: Array, original: Tensor) -> list[float]:
    """The share of seeds that some relation breaks, the coverage, and how many signs change."""
    killed, changed, rows = np.zeros(len(sample), dtype=bool), 0.0, np.arange(len(sample))
    coverages = [criterion.new_coverage() for criterion in search.criteria[:1]]
    for points in torch.split(tests.points, len(sample)):
        if search.budget.expired:
            break
        trace = search.run(points)
        killed |= search.oracle.margin(trace, sample).numpy() > search.oracle.tie_margins(sample)
        changed += float((_signs(trace) != original).sum())
        for coverage in coverages:
            coverage.add_tests(trace, rows, rows)
    covered = sum(coverage.covered.count() for coverage in coverages)
    return [float((killed & search.corpus.can_fail[sample]).mean()), covered, changed]


def _signs(trace: Trace) -> Tensor:
    return (
        torch.cat([torch.zeros(len(trace), 0), *(u.flatten(1) for u in trace.pre_activations)], 1)
        > 0
    )


def _nsga_order(scores: Array) -> Array:
    """Front after front, and in each the least crowded first. Higher scores are better."""
    gaps = scores[:, None] - scores
    beats: Array = (gaps.min(2) >= 0) & (gaps.max(2) > 0)
    left, order = np.arange(len(scores)), []
    while len(left):
        beaten = beats[np.ix_(left, left)].any(0)
        front, left = left[~beaten], left[beaten]
        room = np.zeros(len(front))
        for column in scores[front].T:
            places = np.argsort(column, kind="stable")
            ranked = np.r_[-np.inf, column[places], np.inf]
            room[places] += (ranked[2:] - ranked[:-2]) / (np.ptp(column) or 1)
        order += front[np.argsort(-room, kind="stable")].tolist()
    return np.array(order)
