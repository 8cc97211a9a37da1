"""A statistical oracle (ETSI TR 104 066, 6.2): an exact binomial test on repeated runs."""

import math
import zlib
from collections.abc import Iterator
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
MOST_VERDICTS = 10_000
"""The draws must suffice for a failure to be significant after this many verdicts of a run."""


@ORACLES.register("statistical")
class Statistical(Robustness):
    """A test fails if it keeps its seed's answer with a probability below `rate`, under the model's
    own randomness and Gaussian `noise`. The chance of any false alarm is at most `error`.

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
        fewest = math.ceil(math.log(error / MOST_VERDICTS**2) / math.log1p(-rate))
        require_parameter(
            fewest <= draws <= 10**6, "statistical:draws", f"from {fewest} to a million", draws
        )
        if noise is None:
            noise = 0.0 if self.model.noise else DEFAULT_NOISE
        if not noise and not self.model.noise:
            raise InputError(
                "the model is not random, so without noise every draw would be the same.\n"
                "Pass statistical:noise above 0, or use --oracle robustness."
            )
        self._rate, self._error, self._noise = rate, error, noise
        self._draws = self.runs = draws
        self._verdicts = 0
        self._p_values = _binomial_cdf(draws, rate)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        verdict_numbers = self._verdicts + 1 + np.arange(len(inputs), dtype=np.float64)
        self._verdicts += len(inputs)
        levels = self._error / (verdict_numbers * (verdict_numbers + 1))
        successes, wrong_answers = self._draw(inputs, seeds)
        failed = self._p_values[successes] <= levels
        answers = self.model.original_answers(self.batch(inputs, seeds))
        answers[failed] = wrong_answers[failed]
        details: list[dict[str, Any]] = [
            {"kept": int(k), "draws": self._draws, "p_value": self._p_values[k], "level": level}
            for k, level in zip(successes, levels, strict=True)
        ]
        return Verdicts(failed, answers, details)

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        """Keep a stored verdict unless new draws clearly contradict it, since they may differ."""
        successes, _ = self._draw(inputs, seeds)
        stored_p_values = np.array([entry.get("p_value", 1.0) for entry in stored.details or ()])
        level = np.minimum(stored_p_values, self._error / MOST_VERDICTS**2) ** 2
        below_rate = successes < self._rate * self._draws
        return np.where(stored.failed, below_rate, self._p_values[successes] < level)

    def statement(self) -> str:
        noise = f" under noise of {100 * self._noise:g} % of the range" if self._noise else ""
        return (
            f"it keeps its seed's answer{noise} with a probability below {self._rate:g}. The "
            f"probability that a run reports any failure falsely is at most {self._error:g}"
        )

    def _draw(self, inputs: Tensor, seeds: Array) -> tuple[Array, Array]:
        """Return for each input how many draws keep the answer, and the commonest wrong answer."""
        successes, wrong_answers = [], []
        for point, seed in zip(inputs.cpu(), seeds, strict=True):
            batches = (
                self.batch(copies, seed.repeat(len(copies))) for copies in self._noisy_copies(point)
            )
            answers = np.concatenate([*map(self.model.original_answers, batches)])
            expected = self.context.expected[seed.repeat(self._draws)]
            changed = self.task.differs(answers, expected)
            outcomes = self.task.outcomes(answers, expected)
            kinds, counts = np.unique(outcomes[changed], return_counts=True)
            commonest = np.argmax(outcomes == kinds[counts.argmax()]) if len(kinds) else 0
            successes.append(self._draws - int(changed.sum()))
            wrong_answers.append(answers[commonest])
        return np.array(successes), np.array(wrong_answers)

    def _noisy_copies(self, point: Tensor) -> Iterator[Tensor]:
        """Yield the draws in batches. They depend on the input alone, so a replay sees the same."""
        low, high = (torch.tensor(side, dtype=torch.float32) for side in self.context.valid_range)
        rng = np.random.default_rng(zlib.crc32(point.numpy().tobytes()))
        size = self.model.batch_size
        for start in range(0, self._draws, size):
            shape = min(size, self._draws - start), *point.shape
            noise = torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
            noisy = (point + self._noise * (high - low) * noise).clamp(low, high)
            if features := self.context.features:
                noisy = features.snap(noisy, high.expand_as(noisy))
                frozen = list(features.frozen)
                noisy.view(len(noisy), -1)[:, frozen] = point.ravel()[frozen]
            yield noisy


def _binomial_cdf(draws: int, rate: float) -> Array:
    """Return the probability of at most `k` successes, for each `k` from 0 to `draws`."""
    counts = torch.arange(draws + 1, dtype=torch.float64)
    log_ways = math.lgamma(draws + 1) - (counts + 1).lgamma() - (draws - counts + 1).lgamma()
    log_masses = log_ways + counts * math.log(rate) + (draws - counts) * math.log1p(-rate)
    return log_masses.logcumsumexp(0).exp().clamp(max=1).numpy()
