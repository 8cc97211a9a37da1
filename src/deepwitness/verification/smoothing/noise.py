"""The noise that defines a smoothed model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.audio import END_MARK
from deepwitness.core.batch import Batch, context_rows


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Gaussian noise on the data's scale. Its fields are JSON values, which the suite stores."""

    sigma: float
    widths: list[float] | None = None
    """If `sigma` and all radii are shares of each feature's range, the widths of those ranges."""
    held: list[int]
    """The flat indices of the features that get no noise, and that no certificate lets change."""
    is_audio: bool = False
    """Whether a recording's end mark and the padding behind it are held too."""
    grid: dict[str, Any] | None = None
    """For a model that takes only integers, the `levels` that a noisy input is rounded to, and the
    `range` that it is clipped to. Both steps count as part of the model."""

    def batches(
        self, seed: Batch, draws: int, size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yield noisy copies of a batch of one input. They do not depend on the batches' `size`."""
        centre = seed.inputs.numpy()
        scale = self._scale(centre.ravel()).reshape(centre.shape)
        for start in range(0, draws, size):
            count = min(size, draws - start)
            values = rng.standard_normal((count, *centre.shape[1:]), dtype=np.float32)
            values *= scale
            values += centre
            context = context_rows(seed.context, np.zeros(count, dtype=np.int64))
            yield Batch(torch.from_numpy(self._on_grid(values)), context)

    def _scale(self, centre: Array) -> Array:
        """Return the standard deviation of each feature of a flat input."""
        scale: Array = np.full(len(centre), self.sigma) * (self.widths or 1)
        scale[self.held] = 0
        if self.is_audio and len(marks := np.flatnonzero(centre == END_MARK)):
            scale[marks[0] :] = 0
        return scale.astype(np.float32)

    def _on_grid(self, values: Array) -> Array:
        if self.grid is None:
            return values
        values = (values * self.grid["levels"]).round() / self.grid["levels"]
        if self.grid["range"] is not None:
            values = values.clip(*np.array(self.grid["range"], dtype=np.float32))
        return np.asarray(values)
