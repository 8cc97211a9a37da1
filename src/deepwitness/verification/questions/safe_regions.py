"""Safe regions (DeepSafe: Gopinath et al., 2018): balls in which a model gives only one label.

The data is clustered until each cluster has one label. Around each cluster's centre, branch and
bound then seeks the largest radius within which no input gets another label. The code treats each
centre as a seed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.lazy_inputs import in_pieces, mean_input, rows_on_demand
from deepwitness.core.region import Ball
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.questions import Answer, Question
from deepwitness.verification.radius_brackets import Bracketing, Surroundings
from deepwitness.verification.seed_graphs import SeedGraphs

MOST_REGIONS = 100
"""Only this many clusters are verified: those with the most members."""
LLOYD_STEPS = 20
"""Each run of k-means takes at most this many iterations."""


@dataclass(frozen=True)
class SafeRegions(Question):
    """Asks within what radius each cluster keeps its label, or never prefers the `target`."""

    mode = "safe-regions"

    region: dict[str, Any]
    """The description of a ball, which gives the norm, the range and the grid."""
    clusters: list[dict[str, Any]]
    """Each has a flat `centre`, a `label`, its `members` and their mean distance, the `radius`."""
    target: int | None

    @classmethod
    def of(cls, ball: Ball, labels: Array, target: int | None) -> Self:
        """Return the question for the clusters of the ball's centres."""
        clusters: list[dict[str, Any]] = []
        ball = ball.to(torch.device("cpu"))
        linf_ball = Ball.from_description(ball.describe() | {"norm": "linf"}, ball.centres)
        for rows in sorted(pure_clusters(ball.centres, labels), key=len, reverse=True):
            members, label = rows_on_demand(ball.centres, rows), int(labels[rows[0]])
            # The centre is rounded to the grid, and takes its frozen features from a member.
            centre = linf_ball.project(mean_input(members), rows[:1])
            around = Ball.from_description(ball.describe(), centre)
            distances = [around.distance(x, np.zeros(len(x), int)) for x in in_pieces(members)]
            if (radius := float(np.concatenate(distances).mean())) and label != target:
                summary = {"label": label, "members": len(rows), "radius": radius}
                clusters.append({"centre": centre.ravel().tolist(), **summary})
            if len(clusters) == MOST_REGIONS:
                break
        return cls(ball.describe(), clusters, target)

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        surroundings, nearest = self._around(model), dict[int, Tensor]()
        regions = [region | {"proved": 0.0, "falsified": None} for region in self.clusters]
        proofs: dict[str, str] = {}
        answer.figures = {"safe_regions": regions, "methods": proofs}

        def confirm(seed: int, points: Tensor) -> float:
            region, points = regions[seed], points.cpu()
            for point, distance in zip(points, self._failures(model, seed, points), strict=True):
                if distance < (math.inf if region["falsified"] is None else region["falsified"]):
                    region["falsified"], nearest[seed] = float(distance), point
            answer.witnesses = [nearest[seed] for seed in sorted(nearest)]
            return math.inf if region["falsified"] is None else float(region["falsified"])

        def record(seed: int, radius: float, method: str, *_: object) -> None:
            regions[seed]["proved"], proofs[str(seed)] = radius, method

        limits = [  # A centre that fails itself has no safe region.
            region["radius"] if confirm(seed, surroundings.region.centres[[seed]]) > 0 else 0.0
            for seed, region in enumerate(self.clusters)
        ]
        brackets = Bracketing(surroundings, np.array(limits), record)
        for seeds, points in brackets.run(budget):
            brackets.upper[seeds] = confirm(int(seeds[0]), points)
        answer.reason = budget.stop_reason

    def failing(self, model: LoadedModel, witnesses: Tensor) -> Array:
        near = [
            self._failures(model, index, witnesses) <= cluster["radius"]
            for index, cluster in enumerate(self.clusters)
        ]
        return np.asarray(np.any(near, 0))

    def faults(self, model: GraphModel, stored: Answer, budget: Budget) -> Iterator[str]:
        surroundings, witnesses = self._around(model), iter(stored.witnesses)
        for seed, region in enumerate(stored.figures.get("safe_regions", [])):
            method = stored.figures["methods"].get(str(seed))
            if region["proved"] and not surroundings.proves(seed, region["proved"], method, budget):
                yield f"region {seed} cannot be proved safe again"
            if region["falsified"] is not None:
                point = next(witnesses, None)
                if (
                    point is None
                    or self._failures(model, seed, point[None])[0] > region["falsified"]
                ):
                    yield f"the counterexample of region {seed} does not hold"

    def _ball(self, model: LoadedModel) -> Ball:
        centres = torch.tensor([cluster["centre"] for cluster in self.clusters])
        centres = centres.view(-1, *model.preprocessing.data_shape).to(model.device.home)
        return Ball.from_description(self.region, centres)

    def _around(self, model: GraphModel) -> Surroundings:
        labels = np.array([cluster["label"] for cluster in self.clusters])
        return Surroundings(SeedGraphs(model), self._ball(model), labels, target=self.target)

    def _failures(self, model: LoadedModel, seed: int, points: Tensor) -> Array:
        """Return each point's distance from a cluster's centre, or infinity if it does not fail."""
        label, answers = self.clusters[seed]["label"], model.original_answers(Batch(points))
        failing = answers != label
        if self.target is not None and model.outputs > 1:
            outputs = model.original_outputs(Batch(points))
            failing = outputs[:, self.target] > outputs[:, label]
        centre = torch.tensor(self.clusters[seed]["centre"]).view(points[:1].shape)
        around = Ball.from_description(self.region, centre)
        distances = around.distance(points, np.zeros_like(answers))
        return np.where(failing, distances, math.inf)


def pure_clusters(points: Tensor, labels: Array) -> Iterator[Array]:
    """Yield the rows of clusters that have one label each.

    It runs k-means with as many clusters as labels, and again within each cluster that is mixed.
    """
    waiting = [np.arange(len(points))]
    while waiting:
        rows = waiting.pop()
        kinds, groups = np.unique(labels[rows], return_inverse=True)
        if len(kinds) == 1:
            yield rows
            continue
        members, nearest = rows_on_demand(points, rows), groups
        for _ in range(LLOYD_STEPS):
            means, before = _means(members, nearest), nearest
            pieces = [
                torch.cdist(piece.flatten(1), means).argmin(1) for piece in in_pieces(members)
            ]
            nearest = torch.cat(pieces).numpy()
            if (nearest == before).all():
                break
        # Equal inputs with different labels are separated by their labels.
        nearest = groups if len(np.unique(nearest)) == 1 else nearest
        waiting += [rows[nearest == kind] for kind in np.unique(nearest)]


def _means(points: Tensor, groups: Array) -> Tensor:
    """Return the flat mean of each group that has points, in the order of the groups' numbers."""
    members = (np.flatnonzero(groups == group) for group in np.unique(groups))
    return torch.cat([mean_input(rows_on_demand(points, rows)) for rows in members]).flatten(1)
