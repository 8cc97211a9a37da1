"""The base of the validity filters, which give each input an outlier score.

An input is *valid* if its score is at most a threshold. That is set so that the share `keep` of
held-out training inputs is valid.
"""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.criterion import Learned
from deepwitness.core.errors import InputError
from deepwitness.core.registry import require_parameter

FEWEST_ROWS = 50
MOST_VALUES = 2**25
"""The most values of training inputs that are held at one time."""
MOST_HELD_OUT = 2000


class Filter:
    """A subclass implements `train`, `load` and `scores`, on flat rows that are scaled to 0..1."""

    name: ClassVar[str]
    most_rows: ClassVar[int]
    """The most training inputs that it learns from."""

    def __init__(self, *, keep: float = 0.98, only: bool = False) -> None:
        require_parameter(0 < keep < 1, f"{self.name}:keep", "between 0 and 1", keep)
        self._keep = keep
        self.only = only
        """Whether invalid tests are left out of the suite."""
        self._device: torch.device | None = None

    def learn(
        self, count: int, rows: Callable[[Array], Tensor], valid_range: tuple[Array, Array]
    ) -> Learned:
        """Learn from a fixed sample of `count` training inputs, which `rows` reads by index.

        Returns the arrays for a suite to store. Every key starts with the filter's name.
        """
        if count < FEWEST_ROWS:
            raise InputError(
                f"{self.name} cannot learn what is valid from {count} inputs.\n"
                f"Give at least {FEWEST_ROWS} as --train."
            )
        shape = rows(np.zeros(1, dtype=np.int64)).shape[1:]
        low, high = (np.broadcast_to(side, shape).astype(np.float32) for side in valid_range)
        arrays: Learned = {"low": low, "span": np.where(high > low, high - low, 1)}
        self._low, self._span = torch.tensor(arrays["low"]), torch.tensor(arrays["span"])
        size = min(max(MOST_VALUES // math.prod(shape), FEWEST_ROWS), self.most_rows, count)
        rng = np.random.default_rng(0)
        chosen = rows(np.sort(rng.permutation(count)[:size])).cpu()
        sample = self.scaled(chosen)[rng.permutation(size)]
        held_out = min(size // 4, MOST_HELD_OUT)
        arrays |= {key: to_numpy(tensor) for key, tensor in self.train(sample[held_out:]).items()}
        self._arrays, self._device = arrays, None
        self.move_to(sample.device)
        arrays["held out"] = np.sort(to_numpy(self.scores(sample[:held_out])))
        return {f"{self.name}/{key}": array for key, array in arrays.items()}

    def fit(self, learned: Learned) -> None:
        """Set the filter and its threshold up from what `learn` returned."""
        prefix = f"{self.name}/"
        arrays = {k.removeprefix(prefix): v for k, v in learned.items() if k.startswith(prefix)}
        self._arrays, self._device = arrays, None
        self.move_to(torch.device("cpu"))
        # A new input lies below the k-th of n held-out scores with probability k / (n + 1).
        scores = arrays["held out"]
        rank = min(math.ceil(self._keep * (len(scores) + 1)), len(scores))
        self.threshold = float(scores[rank - 1])

    def outlier_scores(self, inputs: Tensor) -> Array:
        """Return each input's outlier score. It is valid if that is at most `threshold`."""
        self.move_to(inputs.device)
        return to_numpy(self.scores(self.scaled(inputs)))

    def move_to(self, device: torch.device) -> None:
        """Load what was learned onto a device, unless it is there already."""
        if device != self._device:
            tensors = {k: torch.tensor(array, device=device) for k, array in self._arrays.items()}
            self._device, self._low, self._span = device, tensors["low"], tensors["span"]
            self.load(tensors)

    def scaled(self, inputs: Tensor) -> Tensor:
        return ((inputs - self._low) / self._span).flatten(1)

    def unscaled(self, rows: Tensor) -> Tensor:
        return self._low + rows.view(-1, *self._low.shape) * self._span

    def train(self, rows: Tensor) -> dict[str, Tensor]:
        """Return the tensors that the filter learns from these training rows."""
        raise NotImplementedError

    def load(self, learned: dict[str, Tensor]) -> None:
        """Set the filter up from what `train` returned."""
        raise NotImplementedError

    def scores(self, rows: Tensor) -> Tensor:
        """Return each row's outlier score, which is higher for a stranger row."""
        raise NotImplementedError
