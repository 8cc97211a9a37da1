"""Lipschitz coverage (Sun et al., Concolic Testing for Deep Neural Networks, 2018)."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Criterion, Hits, Learned, NewCoverage
from deepwitness.core.errors import InputError
from deepwitness.core.goals import Goal, Inequalities
from deepwitness.core.model import Access, Model, require
from deepwitness.core.norms import NORM_BOXES, NORMS, ON_GRID, NormBox
from deepwitness.core.region import Ball, Region
from deepwitness.core.registry import require_parameter
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA

SCREEN = 32
"""So many telling features rule regions out one by one, before all are checked for those left."""
_BALL = ("centres", "units", "pixels")


@CRITERIA.register("lipschitz")
class Lipschitz(Criterion):
    """Each seed's region holds two tests whose scores differ by more than `c` times their distance.

    Both are measured in the run's norm, but scores under L0 in L-infinity. They are taken before
    any final softmax.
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
        self.lower, self.upper = learned["regions"]
        """(seeds, features) each."""
        self.groups = {"regions": len(self.lower)}
        self.bytes_per_test = 4 * self.lower.shape[1] + 200
        self._telling = np.argsort(-(self.lower + self.upper).var(0))[:SCREEN]
        self._balls: NormBox | None = None
        self.order = math.inf
        """Of the scores' norm."""
        if "regions/norm" in learned:
            index, radius = learned["regions/norm"].tolist()
            parts = {key: torch.tensor(learned[f"regions/{key}"]) for key in _BALL}
            sides, norm = map(torch.tensor, (self.lower, self.upper)), NORMS[int(index)]
            self._balls = NORM_BOXES[norm](*sides, radius=radius, **parts)  # type: ignore[arg-type]
            self.order = float(norm[1]) or math.inf

    def new_coverage(self) -> CoverageState:
        return _RegionLedger(self)

    def describe(self, requirement: int) -> str:
        return f"the region of seed {requirement}"

    def regions_of(self, point: Array, candidates: Array) -> Array:
        for feature in self._telling:
            sides = self.lower[candidates, feature], self.upper[candidates, feature]
            candidates = candidates[(sides[0] <= point[feature]) & (point[feature] <= sides[1])]
            if len(candidates) < 8:
                break
        inside = (self.lower[candidates] <= point) & (point <= self.upper[candidates])
        candidates = candidates[inside.all(1)]
        if self._balls is None:
            return np.asarray(candidates)
        sizes = self._balls[candidates].size(torch.tensor(point).expand(len(candidates), -1))
        return np.asarray(candidates[sizes.numpy() <= self._balls.radius * ON_GRID])

    def distances(self, points: Tensor, others: Tensor) -> Tensor:
        """Between flat inputs."""
        if self._balls is None:
            return (points.double() - others).abs().amax(1)
        return replace(self._balls, centres=others).size(points)

    def home(self, requirements: Array) -> Array:
        return requirements

    def goal(self, requirement: int, start: Trace) -> Goal:
        """To form a steep pair with the start."""
        assert start.inputs is not None
        origin, scores = start.inputs.flatten(1), start.scores

        def steepness(trace: Trace) -> Tensor:
            assert trace.inputs is not None
            assert trace.scores is not None
            assert scores is not None
            change: Tensor = torch.linalg.vector_norm(trace.scores - scores, self.order, dim=1)
            return (change - self.c * self.distances(trace.inputs.flatten(1), origin))[:, None]

        return (Inequalities(steepness, np.zeros((1, 1), np.int64), np.ones((1, 1)), np.zeros(1)),)


def describe_regions(region: Region) -> Learned:
    """What the criterion needs to know of the seeds' regions."""
    if not isinstance(region, Ball) or region.of_signal:
        raise InputError("lipschitz measures distances in the norm of --eps.\nPass that.")
    box = region.box(np.arange(len(region.centres))).taken(lambda side: side.flatten(1))
    learned: Learned = {"regions": np.stack([box.lower.numpy(), box.upper.numpy()])}
    if isinstance(box, NormBox):
        learned["regions/norm"] = np.array([NORMS.index(region.norm), box.radius])
        parts = box.centres, box.units.reshape(-1), box.pixels
        learned |= {f"regions/{key}": part.numpy() for key, part in zip(_BALL, parts, strict=True)}
    return learned


class _RegionLedger(CoverageState):
    """It keeps the distinct tests of the regions that are still open."""

    depends_on_order = True
    criterion: Lipschitz

    def __init__(self, criterion: Lipschitz) -> None:
        super().__init__(criterion)
        self._tests: dict[int, list[tuple[int, Array, Array]]] = {}
        """By region: each one's name, input and scores."""

    def hits(self, trace: Trace) -> Hits:
        return self._search(trace, np.arange(len(trace)), None).hits

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        return self._search(trace, rows, names)

    def _search(self, trace: Trace, rows: Array, names: Array | None) -> NewCoverage:
        assert trace.inputs is not None
        assert trace.scores is not None
        points, scores = trace.inputs.flatten(1).numpy(), trace.scores.double().numpy()
        found, kept = [], set()
        for place, row in enumerate(rows.tolist()):
            test = (
                -1 if names is None else int(names[place]),
                points[row].copy(),
                scores[row].copy(),
            )
            still_open = np.flatnonzero(~self.covered.mask())
            for region in self.criterion.regions_of(points[row], still_open).tolist():
                partner, is_new = self._compare(self._tests.get(region, []), *test[1:])
                if partner is not None:
                    found.append((row, region, partner))
                if names is None or not is_new:
                    continue
                kept.add(row)
                self._tests.setdefault(region, []).append(test)
                if partner is not None:
                    self.covered.add(np.array([region]))
                    del self._tests[region]
        hits = Hits(*np.array(found, dtype=np.int64).reshape(-1, 3).T)
        return NewCoverage(hits, np.array(sorted(kept), dtype=np.int64))

    def _compare(
        self, earlier: list[tuple[int, Array, Array]], point: Array, scores: Array
    ) -> tuple[int | None, bool]:
        """A test that forms a steep pair with this one, and whether this one is new."""
        if not earlier:
            return None, True
        names, points, others = zip(*earlier, strict=True)
        pairs = torch.from_numpy(np.array(points)), torch.from_numpy(point[None])
        distances = self.criterion.distances(*pairs).numpy()
        changes = np.linalg.norm(np.array(others) - scores, self.criterion.order, axis=1)
        # Between two inputs that are all but equal, rounding alone would make a steep pair.
        steep = (changes > self.criterion.c * distances) & (changes > MARGIN / 10) & (distances > 0)
        return names[steep.argmax()] if steep.any() else None, bool(distances.all())
