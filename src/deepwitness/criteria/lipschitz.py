"""Lipschitz coverage (Sun et al., Concolic Testing for Deep Neural Networks, 2018).

There is one requirement per seed. It is met by a *steep pair*: two tests in the seed's region whose
scores differ by more than `c` times their distance. A `Trace` holds the layers' values for a batch,
and a *hit* is a row of it that meets an open requirement. A *goal* states a requirement as
inequalities, for a search to aim at.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.criterion import CoverageState, Criterion, Hits, Learned, NewCoverage, Sample
from deepwitness.core.errors import InputError
from deepwitness.core.goals import Goal, Inequalities
from deepwitness.core.model import Access, Model, require
from deepwitness.core.norms import NORM_BOXES, NORMS, ON_GRID, NormBox
from deepwitness.core.region import Ball, Region
from deepwitness.core.registry import require_parameter
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA

SCREENING_FEATURES = 32
"""This many of the most varied features rule regions out cheaply, before the rest are checked."""
MOST_VALUES = 2**29
"""The regions are held in memory, so of more values than this only a fixed draw is measured."""


@CRITERIA.register("lipschitz")
class Lipschitz(Criterion):
    """Each seed's region holds two tests whose scores differ by more than `c` times their distance.

    Both are measured in the run's norm, but under L0 the scores are measured in L-infinity. They
    are taken before any final softmax.
    """

    needs = ("regions",)
    takes_pairs = has_conjunctions = True
    has_linear_goals = False

    def __init__(self, model: Model, *, c: float = 1.0) -> None:
        super().__init__()
        require(model, Access.SCORES, "lipschitz")
        require_parameter(c >= 0, "lipschitz:c", "at least 0", c)
        self.c = c

    def fit(self, learned: Learned) -> None:
        self._lower, self._upper = learned["regions"]
        """The sides of the box around each region, shape (seeds, features)."""
        self.groups = {"regions": len(self._lower)}
        self._seeds = learned.get("regions/seeds", np.arange(len(self._lower)))
        """The seed of each region."""
        if "regions/population" in learned:
            size = len(self._seeds)
            self.sample = Sample(size, int(learned["regions/population"][0]), size)
        self.bytes_per_test = 4 * self._lower.shape[1] + 200
        self._screening = np.argsort(-(self._lower + self._upper).var(0))[:SCREENING_FEATURES]
        self._balls: NormBox | None = None
        self.score_norm = math.inf
        if "regions/norm" in learned:
            norm_index, radius = learned["regions/norm"].tolist()
            norm = NORMS[int(norm_index)]
            self._balls = NORM_BOXES[norm](
                torch.tensor(self._lower),
                torch.tensor(self._upper),
                radius=radius,
                centres=torch.tensor(learned["regions/centres"]),
                units=torch.tensor(learned["regions/units"]),
                pixels=torch.tensor(learned["regions/pixels"]),
            )
            self.score_norm = math.inf if norm == "l0" else float(norm.removeprefix("l"))

    def new_coverage(self) -> CoverageState:
        return _RegionCoverage(self)

    def describe(self, requirement: int) -> str:
        return f"the region of seed {self._seeds[requirement]}"

    def regions_containing(self, point: Array, candidates: Array) -> Array:
        """Return those of the candidate regions that contain this flattened input."""
        for feature in self._screening:
            lower, upper = self._lower[candidates, feature], self._upper[candidates, feature]
            candidates = candidates[(lower <= point[feature]) & (point[feature] <= upper)]
            if len(candidates) < 8:  # So few are cheaper to check in full.
                break
        inside = (self._lower[candidates] <= point) & (point <= self._upper[candidates])
        candidates = candidates[inside.all(1)]
        if self._balls is None:
            return np.asarray(candidates)
        sizes = self._balls[candidates].size(torch.tensor(point).expand(len(candidates), -1))
        return np.asarray(candidates[sizes.numpy() <= self._balls.radius * ON_GRID])

    def distances(self, points: Tensor, others: Tensor) -> Tensor:
        """Return the distances between flattened inputs, in the run's norm."""
        if self._balls is None:
            return (points.double() - others).abs().amax(1)
        units, pixels = self._balls.units.to(points.device), self._balls.pixels.to(points.device)
        return replace(self._balls, centres=others, units=units, pixels=pixels).size(points)

    def home(self, requirements: Array) -> Array:
        """Return the seed of each requirement."""
        return np.asarray(self._seeds[requirements])

    def goal(self, requirement: int, start: Trace) -> Goal:
        """Return the inequality under which an input forms a steep pair with `start`."""
        assert start.inputs is not None
        origin, scores = start.inputs.flatten(1), start.scores

        def steepness(trace: Trace) -> Tensor:
            assert trace.inputs is not None
            assert trace.scores is not None
            assert scores is not None
            change: Tensor = torch.linalg.vector_norm(trace.scores - scores, self.score_norm, dim=1)
            return (change - self.c * self.distances(trace.inputs.flatten(1), origin))[:, None]

        return (Inequalities(steepness, np.zeros((1, 1), np.int64), np.ones((1, 1)), np.zeros(1)),)


def describe_regions(region: Region) -> Learned:
    """Return the seeds' regions as arrays, which a suite stores and `Lipschitz.fit` reads."""
    if not isinstance(region, Ball) or region.of_signal or region.norm not in NORMS:
        raise InputError("lipschitz measures distances in the norm of --eps.\nPass that.")
    count, most = len(region.centres), max(MOST_VALUES // region.centres[0].numel(), 1)
    seeds = np.sort(np.random.default_rng(0).permutation(count)[:most])
    box = region.box(seeds).taken(lambda side: side.flatten(1))
    learned: Learned = {"regions": np.stack([to_numpy(box.lower), to_numpy(box.upper)])}
    if len(seeds) < count:
        learned |= {"regions/seeds": seeds, "regions/population": np.array([count])}
    if isinstance(box, NormBox):
        learned["regions/norm"] = np.array([NORMS.index(region.norm), box.radius])
        learned["regions/centres"] = to_numpy(box.centres)
        learned["regions/units"] = to_numpy(box.units.reshape(-1))
        learned["regions/pixels"] = to_numpy(box.pixels)
    return learned


class _Test(NamedTuple):
    id: int
    point: Array
    scores: Array


class _RegionCoverage(CoverageState):
    """Keeps the distinct tests of each region that is still open, to pair later tests with."""

    depends_on_order = True
    criterion: Lipschitz

    def __init__(self, criterion: Lipschitz) -> None:
        super().__init__(criterion)
        self._tests: dict[int, list[_Test]] = {}

    def hits(self, trace: Trace) -> Hits:
        return self._search(trace, np.arange(len(trace)), None).hits

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        return self._search(trace, rows, names)

    def _search(self, trace: Trace, rows: Array, test_ids: Array | None) -> NewCoverage:
        """Find the steep pairs of these rows. With `test_ids`, also add the rows as tests."""
        assert trace.inputs is not None
        assert trace.scores is not None
        points, scores = to_numpy(trace.inputs.flatten(1)), to_numpy(trace.scores.double())
        pairs, remembered = [], set()
        for index, row in enumerate(rows.tolist()):
            test_id = -1 if test_ids is None else int(test_ids[index])
            test = _Test(test_id, points[row].copy(), scores[row].copy())
            still_open = np.flatnonzero(~self.covered.mask())
            for region in self.criterion.regions_containing(test.point, still_open).tolist():
                partner, is_new = self._compare(test, self._tests.get(region, []))
                if partner is not None:
                    pairs.append((row, region, partner))
                if test_ids is None or not is_new:
                    continue
                remembered.add(row)
                self._tests.setdefault(region, []).append(test)
                if partner is not None:
                    self.covered.add(np.array([region]))
                    del self._tests[region]
        hits = Hits(*np.array(pairs, dtype=np.int64).reshape(-1, 3).T)
        return NewCoverage(hits, np.array(sorted(remembered), dtype=np.int64))

    def _compare(self, test: _Test, earlier: list[_Test]) -> tuple[int | None, bool]:
        """Return the id of an earlier test that makes a steep pair, and whether `test` is new."""
        if not earlier:
            return None, True
        ids, points, scores = zip(*earlier, strict=True)
        others, point = torch.from_numpy(np.array(points)), torch.from_numpy(test.point[None])
        distances = self.criterion.distances(others, point).numpy()
        changes = np.linalg.norm(np.array(scores) - test.scores, self.criterion.score_norm, axis=1)
        # Between two inputs that are all but equal, rounding alone would make a steep pair.
        steep = (changes > self.criterion.c * distances) & (changes > MARGIN / 10) & (distances > 0)
        return ids[steep.argmax()] if steep.any() else None, bool(distances.all())
