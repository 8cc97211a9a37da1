"""Likelihood-based surprise coverage (Kim, Feldt and Yoo, 2019).

An input's *trace* is its activations in one layer. Its surprise is minus the logarithm of a
Gaussian kernel density over the training traces of its predicted class.
"""

import math

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Learned
from deepwitness.core.errors import InputError
from deepwitness.core.model import Model
from deepwitness.core.registry import require_parameter
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.surprise import Surprise, in_chunks

MOST_NEURONS = 300
"""The most dimensions of a density."""
LEAST_RESIDUAL = 1e-8
"""A neuron is left out if the others explain all but this share of its variance."""


@CRITERIA.register("lsc")
class LikelihoodSurprise(Surprise):
    """Tests fall into each of `n` buckets of likelihood-based surprise (LSA), which grows as an
    input's activations get rarer in the training data.

    Neurons whose variance in a class is below `variance` are left out. By default, `bound` is the
    largest leave-one-out surprise of a training trace.
    """

    def __init__(
        self,
        model: Model,
        *,
        n: int = 1000,
        bound: float | None = None,
        layer: str | None = None,
        variance: float = 1e-5,
    ) -> None:
        super().__init__(model, "lsc", n, layer)
        require_parameter(variance >= 0, "lsc:variance", "at least 0", variance)
        self._bound, self._variance = bound, variance

    def fit_traces(self, traces: Tensor, classes: Array, learned: Learned) -> None:
        self._traces = traces
        self._pooled: _Density | None = None
        labels, width = np.unique(classes).tolist(), traces.shape[1]
        fitted = {label: _Density(traces[classes == label], self._variance) for label in labels}
        self._densities = {label: density for label, density in fitted.items() if density.neurons}
        left_out = [width - len(density.neurons) for density in self._densities.values()]
        if any(left_out):
            self.note(
                f"Likelihood surprise leaves out up to {max(left_out):,} of {self.layer}'s "
                f"{width:,} neurons in a class: they are dead, follow from others, or "
                f"are more than its training inputs or {MOST_NEURONS}."
            )
        key = f"{self.needs[0]}/held out/{self._variance}"
        if key not in learned:
            densities = self._densities.values() or [self._density(labels[0])]
            surprises = np.concatenate([density.leave_one_out() for density in densities])
            learned[key] = np.array([surprises.min(), surprises.max()])
        least, largest = learned[key].tolist()
        # A density can exceed 1, which makes the surprise negative.
        self.lowest = lowest = min(least, 0.0)
        self.bound = max(largest, lowest + 1e-6) if self._bound is None else self._bound
        require_parameter(self.bound > lowest, "lsc:bound", f"above {lowest:g}", self.bound)

    def of_traces(self, traces: Tensor, classes: Array) -> Array:
        surprise = np.zeros(len(traces))
        for label in np.unique(classes).tolist():
            surprise[classes == label] = self._density(label).surprise(traces[classes == label])
        return surprise

    def _density(self, label: int) -> "_Density":
        """Return a class's density, or that of all classes if it has too few training traces."""
        if label in self._densities:
            return self._densities[label]
        self._pooled = self._pooled or _Density(self._traces, self._variance)
        if not self._pooled.neurons:
            raise InputError(
                f"no neuron of {self.layer} varies on --train, so it has no density.\n"
                "Give more training data, another layer, or a smaller lsc:variance."
            )
        self.note(
            f"Class {label} has too few different training traces, so its inputs' likelihood "
            "surprise is taken over those of all classes."
        )
        return self._pooled


class _Density:
    """A kernel density with Scott's bandwidth and full covariance, like SciPy's `gaussian_kde`."""

    def __init__(self, traces: Tensor, variance: float) -> None:
        count, self._centre = len(traces), traces.double().mean(0)
        self.neurons = _independent_neurons(traces.double() - self._centre, variance)
        if not (size := len(self.neurons)):
            return
        covariance = torch.cov(traces[:, self.neurons].double().T).reshape(size, size)
        self._cholesky = torch.linalg.cholesky(covariance) * count ** (-1 / (size + 4))
        self._points = self._whitened(traces)
        self._half_squares = self._points.square().sum(1) / 2
        log_determinant = float(self._cholesky.diagonal().log().sum())
        self._log_volume = log_determinant + size / 2 * math.log(2 * math.pi)

    def surprise(self, traces: Tensor) -> Array:
        return self._surprise(self._whitened(traces), leave_one_out=False)

    def leave_one_out(self) -> Array:
        """Return the surprise of each training trace under the density of the others."""
        return self._surprise(self._points, leave_one_out=True)

    def _whitened(self, traces: Tensor) -> Tensor:
        centred = (traces - self._centre)[:, self.neurons]
        whitened: Tensor = torch.linalg.solve_triangular(self._cholesky, centred.T, upper=False).T
        return whitened

    def _surprise(self, points: Tensor, leave_one_out: bool) -> Array:
        log_sums, start = [], 0
        for chunk in in_chunks(points, len(self._points)):
            exponents = torch.addmm(-self._half_squares, chunk, self._points.T)
            if leave_one_out:
                exponents.diagonal(start).fill_(-torch.inf)
            start += len(chunk)
            log_sums.append(exponents.logsumexp(1) - chunk.square().sum(1) / 2)
        kernels = len(self._points) - 1 if leave_one_out else len(self._points)
        return np.asarray(self._log_volume + math.log(kernels) - torch.cat(log_sums).numpy())


def _independent_neurons(centred: Tensor, least_variance: float) -> list[int]:
    """Return the neurons of largest variance, without those that depend linearly on the others."""
    if len(centred) < 2:
        return []
    variances = centred.square().mean(0)
    order = variances.argsort(descending=True, stable=True)
    order = order[(variances[order] >= least_variance) & (variances[order] > 0)][: 4 * MOST_NEURONS]
    # Gaussian elimination leaves on the diagonal what the chosen neurons do not explain.
    residual = (centred[:, order].T @ centred[:, order]).numpy()
    total, limit = residual.diagonal().copy(), min(len(centred) - 1, MOST_NEURONS)
    chosen: list[int] = []
    for rank in range(len(order)):
        if residual[rank, rank] > LEAST_RESIDUAL * total[rank] and len(chosen) < limit:
            chosen.append(int(order[rank]))
            rest = residual[rank:, rank:]
            rest -= np.outer(rest[0], rest[0] / rest[0, 0])
    return sorted(chosen)
