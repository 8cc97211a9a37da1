"""What proposes tests, and what it is handed."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.frontier import Frontier
from deepwitness.core.model import Model
from deepwitness.core.oracle import Oracle
from deepwitness.core.region import Region
from deepwitness.core.tolerances import neuron_margin


@dataclass(frozen=True)
class Search:
    """The state of a campaign. Generators draw from `rng`, charge `budget`, and read the rest."""

    model: Model
    region: Region
    oracle: Oracle
    corpus: Corpus
    frontier: Frontier
    budget: Budget
    rng: np.random.Generator
    doubt: float
    """An oracle's margin within this of zero could flip in another runtime or batch."""
    magnitudes: Array
    """Each layer's mean absolute value on the first seeds."""

    def margin(self, layer: int) -> float:
        """How far past a goal's threshold to aim."""
        return neuron_margin(float(self.magnitudes[layer]))

    def random_seeds(self, count: int) -> Array:
        return self.rng.integers(len(self.corpus.expected), size=count)


@dataclass(frozen=True)
class Proposal:
    """Candidate tests. Whether they cover anything or fail is for the campaign to say."""

    generator: str
    inputs: Tensor
    parents: Array
    """For each input, the stored test that it was made from, and whose seed it shares."""
    seeks_failures: bool = False

    @classmethod
    def empty(cls, generator: str) -> Self:
        """A step that came to nothing."""
        return cls(generator, torch.zeros(0), np.zeros(0, dtype=np.int64))


class Generator(Protocol):
    """Its factory takes the model, and refuses one that it cannot work on."""

    def propose(self, search: Search) -> Proposal | None:
        """Take one step, or return None if there is nothing to try."""
