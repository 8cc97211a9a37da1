"""A statistical oracle (ETSI TR 104 066, 6.2): an exact binomial test on repeated runs."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.oracle import OracleContext, Verdicts
from deepwitness.core.registry import require_parameter
from deepwitness.oracles import ORACLES
from deepwitness.oracles.robustness import Robustness

DEFAULT_NOISE = 0.05
VERDICTS = 10_000
"""There must be enough draws for a verdict to be possible this far into a run."""


@ORACLES.register("statistical")
class Statistical(Robustness):
    """A test keeps its seed's answer with a probability of at least `rate`, under the model's own
    randomness and Gaussian `noise`. That any reported failure is false has probability `error`.

    `noise` is a share of the range: by default none for a random model, and else 0.05. Verdict `k`
    of a run is a one-sided binomial test on fresh draws, at the level `error / (k * (k + 1))`.
    These levels add up to `error`, however the search chose its inputs.
    """

    confirm_overrides = True
    has_ties = False

    def __init__(
        self,
        context: OracleContext,
        *,
        rate: float = 0.9,
        error: float = 0.01,
        draws: int = 200,
        noise: float | None = None,
    ) -> None:
        super().__init__(context)
        require_parameter(0 < rate < 1, "statistical:rate", "between 0 and 1", rate)
        require_parameter(0 < error < 1, "statistical:error", "between 0 and 1", error)
        require_parameter(noise is None or noise >= 0, "statistical:noise", "at least 0", noise)
        fewest = math.ceil(math.log(error / VERDICTS**2) / math.log1p(-rate))
        require_parameter(
            fewest <= draws <= 10**6, "statistical:draws", f"from {fewest} to a million", draws
        )
        self._noise = noise if noise is not None else 0.0 if self.model.noise else DEFAULT_NOISE
        if not self._noise and not self.model.noise:
            raise InputError(
                "the model is not random, so without noise every draw would be the same.\n"
                "Pass statistical:noise above 0, or use --oracle robustness."
            )
        self._rate, self._error, self._draws, self._verdicts = rate, error, draws, 0
        self._p_values = _binomial_distribution(draws, rate)
        self.runs = draws

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        numbers = self._verdicts + 1 + np.arange(len(inputs), dtype=np.float64)
        self._verdicts += len(inputs)
        levels, (kept, typical) = self._error / (numbers * (numbers + 1)), self._draw(inputs, seeds)
        failed, answers = self._p_values[kept] <= levels, self.model.original_answers(inputs)
        answers[failed] = typical[failed]
        details: list[dict[str, Any]] = [
            {"kept": int(k), "draws": self._draws, "p_value": self._p_values[k], "level": level}
            for k, level in zip(kept, levels, strict=True)
        ]
        return Verdicts(failed, answers, details)

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        """A random model draws anew, so a verdict stands unless the draws clearly contradict it."""
        kept, _ = self._draw(inputs, seeds)
        before = np.array([own.get("p_value", 1.0) for own in stored.details or ()])
        clearly = self._p_values[kept] < np.minimum(before, self._error / VERDICTS**2) ** 2
        return np.where(stored.failed, kept < self._rate * self._draws, clearly)

    def statement(self) -> str:
        noise = f" under noise of {100 * self._noise:g} % of the range" * bool(self._noise)
        return (
            f"it keeps its seed's answer{noise} with a probability below {self._rate:g}. The "
            f"probability that a run reports any failure falsely is at most {self._error:g}"
        )

    def _draw(self, inputs: Tensor, seeds: Array) -> tuple[Array, Array]:
        """For each input, how many draws keep the answer, and a typical one of the others."""
        low, high = (torch.tensor(side, dtype=torch.float32) for side in self.context.valid_range)
        kept, typical, size = [], [], self.model.batch_size
        for point, expected in zip(inputs, self.context.expected[seeds], strict=True):
            # The noise depends on the input alone, so a replay sees the same.
            rng, parts = np.random.default_rng(zlib.crc32(point.numpy().tobytes())), []
            for start in range(0, self._draws, size):
                shape = min(size, self._draws - start), *point.shape
                noise = torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
                noisy = (point + self._noise * (high - low) * noise).clamp(low, high)
                if features := self.context.features:
                    noisy = features.snap(noisy, high.expand_as(noisy))
                    frozen = list(features.frozen)
                    noisy.view(len(noisy), -1)[:, frozen] = point.ravel()[frozen]
                parts.append(self.model.original_answers(noisy))
            answers = np.concatenate(parts)
            wanted = np.repeat(expected[None], self._draws, axis=0)
            changed, outcomes = (
                self.task.differs(answers, wanted),
                self.task.outcomes(answers, wanted),
            )
            kinds, counts = np.unique(outcomes[changed], return_counts=True)
            kept.append(self._draws - int(changed.sum()))
            typical.append(
                answers[np.argmax(outcomes == kinds[counts.argmax()]) if len(kinds) else 0]
            )
        return np.array(kept), np.array(typical)


def _binomial_distribution(draws: int, rate: float) -> Array:
    """For each count, the probability of so many successes or fewer."""
    counts = torch.arange(draws + 1, dtype=torch.float64)
    ways = math.lgamma(draws + 1) - (counts + 1).lgamma() - (draws - counts + 1).lgamma()
    logarithms = ways + counts * math.log(rate) + (draws - counts) * math.log1p(-rate)
    return logarithms.logcumsumexp(0).exp().clamp(max=1).numpy()
