"""The local outlier factor as a validity filter (Breunig et al., 2000), as in DeepConcolic."""

import torch
from torch import Tensor

from deepwitness.validity import FILTERS
from deepwitness.validity.base import Filter

NEIGHBOURS = 20
CHUNK = 512
"""This many rows are compared with the training data at one time."""


@FILTERS.register("lof")
class LocalOutlierFactor(Filter):
    """An input is valid unless the training data is much sparser around it than around its 20
    nearest neighbours."""

    name = "lof"
    most_rows = 6000

    def train(self, rows: Tensor) -> dict[str, Tensor]:
        rows = torch.unique(rows, dim=0)  # Copies of one row would have an infinite density.
        self._set_rows(rows)
        distances, neighbours = self._nearest(rows, NEIGHBOURS + 1)
        if len(rows) > 1:  # Each row's nearest neighbour is itself.
            distances, neighbours = distances[:, 1:], neighbours[:, 1:]
        self._reach = distances[:, -1]
        """Each training row's distance to its farthest neighbour, the paper's k-distance."""
        return {"rows": rows, "reach": self._reach, "density": self._density(distances, neighbours)}

    def load(self, learned: dict[str, Tensor]) -> None:
        self._set_rows(learned["rows"])
        self._reach, self._densities = learned["reach"], learned["density"]

    def scores(self, rows: Tensor) -> Tensor:
        distances, neighbours = self._nearest(rows, NEIGHBOURS)
        return self._densities[neighbours].mean(1) / self._density(distances, neighbours)

    def _set_rows(self, rows: Tensor) -> None:
        self._centre = rows.mean(0)
        self._rows = rows - self._centre
        self._squares = self._rows.square().sum(1)

    def _density(self, distances: Tensor, neighbours: Tensor) -> Tensor:
        """Return the local reachability density of rows with these neighbours."""
        return 1 / (torch.maximum(distances, self._reach[neighbours]).mean(1) + 1e-10)

    def _nearest(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the distances to each row's `count` nearest training rows, and their indices."""
        distances, neighbours = [], []
        for chunk in torch.split(rows - self._centre, CHUNK):
            squares = torch.addmm(self._squares, chunk, self._rows.T, alpha=-2)
            least, indices = squares.topk(min(count, len(self._rows)), largest=False)
            distances.append((least + chunk.square().sum(1, keepdim=True)).relu().sqrt())
            neighbours.append(indices)
        return torch.cat(distances), torch.cat(neighbours)
