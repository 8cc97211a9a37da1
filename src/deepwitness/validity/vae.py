"""A variational autoencoder as a validity filter (Dola, Dwyer and Soffa, 2021).

Its decoder also makes the tests of `--latent`, where the user gives none.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.validity import FILTERS
from deepwitness.validity.base import Filter

HIDDEN = 256
MOST_WEIGHTS = 2**23
"""The most weights of one layer. Large inputs get fewer hidden units."""
MOST_CODE_SIZE = 24
STEPS = 1500
BATCH = 96
LEAST_DEVIATION = 0.03
"""The floor of the decoder's noise, without which a constant feature would outweigh all others."""


@FILTERS.register("vae")
class Autoencoder(Filter):
    """An input is valid if a variational autoencoder of the training data finds it likely."""

    name = "vae"
    most_rows = 30_000

    @property
    def size(self) -> int:
        """Return the number of values in a latent code."""
        return self._weights["expand"].shape[1]

    def encode(self, inputs: Tensor) -> Tensor:
        self.move_to(inputs.device)
        return self._posterior(self.scaled(inputs))[0]

    def decode(self, codes: Tensor) -> Tensor:
        self.move_to(codes.device)
        return self.unscaled(self._reconstruct(codes))

    def train(self, rows: Tensor) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        features = rows.shape[1]
        codes = min(MOST_CODE_SIZE, max(features // 2, 1))
        hidden = max(min(HIDDEN, MOST_WEIGHTS // features), 8)
        # The encoder is "read" and "code", and the decoder "expand" and "draw". Suites store these.
        sizes = {
            "read": (hidden, features),
            "code": (2 * codes, hidden),
            "expand": (hidden, codes),
            "draw": (features, hidden),
        }
        self._weights = {"noise": torch.full((features,), -1.5)}
        for name, (outputs, inputs) in sizes.items():
            weight = torch.randn(outputs, inputs, generator=generator) / math.sqrt(2 * inputs)
            self._weights |= {name: weight, f"{name} bias": torch.zeros(outputs)}
        self._weights["draw bias"] = rows.mean(0).logit(1e-2)
        parameters = [weight.requires_grad_() for weight in self._weights.values()]
        optimiser = torch.optim.Adam(parameters, lr=3e-3, fused=True)
        # A small training set gets fewer steps, or it would be memorised.
        steps = min(STEPS, 200 + len(rows))
        with torch.enable_grad():
            for step in range(steps):
                optimiser.param_groups[0]["lr"] = 3e-3 * min(1, 2 - 2 * step / steps)
                batch = rows[torch.randint(len(rows), (BATCH,), generator=generator)]
                optimiser.zero_grad()
                loss = self._loss(batch, torch.randn(BATCH, codes, generator=generator)).mean()
                loss.backward()  # type: ignore[no-untyped-call]
                optimiser.step()
        return {name: weight.detach() for name, weight in self._weights.items()}

    def load(self, learned: dict[str, Tensor]) -> None:
        self._weights = learned

    def scores(self, rows: Tensor) -> Tensor:
        """Return the loss at the posterior's mean, so that an input always gets the same score."""
        return self._loss(rows, rows.new_zeros(1))

    def _loss(self, rows: Tensor, draws: Tensor) -> Tensor:
        """Return minus the evidence lower bound, given standard normal `draws` for the codes."""
        mean, log_variance = self._posterior(rows)
        deviation = LEAST_DEVIATION + self._weights["noise"].exp()
        errors = (rows - self._reconstruct(mean + draws * (log_variance / 2).exp())) / deviation
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return errors.square().sum(1) / 2 + deviation.log().sum() + divergence

    def _posterior(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance of each row's code."""
        mean, log_variance = self._layer("code", self._layer("read", rows).relu()).chunk(2, dim=1)
        return mean, log_variance.clamp(-12, 6)

    def _reconstruct(self, codes: Tensor) -> Tensor:
        return self._layer("draw", self._layer("expand", codes).relu()).sigmoid()

    def _layer(self, name: str, values: Tensor) -> Tensor:
        return functional.linear(values, self._weights[name], self._weights[f"{name} bias"])
