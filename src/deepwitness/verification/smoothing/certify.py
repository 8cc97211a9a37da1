"""Counting the votes around one input, and what a finished count certifies.

Every draw is fixed in advance by the random seed and the input's row, and only a full count
certifies anything. So a run may stop and go on at any time, and that cannot bias the bound.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.model import Access
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.verification.smoothing.ballots import Ballot, Selection, ballot_for
from deepwitness.verification.smoothing.noise import Noise
from deepwitness.verification.smoothing.radii import certified_radius

SELECTING_DRAWS = 100
BLOCK = 512
"""This many draws share a stream of random numbers. Stored suites depend on both numbers."""

CERTIFIED, BELOW_EPS, WRONG, ABSTAINED, UNFINISHED = (
    "certified",
    "below eps",
    "wrong",
    "abstained",
    "unfinished",
)
"""The states of an input. The smoothed model's answer is right in the first two."""


@dataclass(frozen=True)
class Votes:
    """The count around one input, so far."""

    selected: Selection
    is_right: bool
    """Whether the selected vote is for the expected answer."""
    counts: list[int]
    """The votes for it. The lowest count decides, and a finished count keeps only that."""
    drawn: int = 0
    spoilt: int = 0
    """How many of the draws had no finite answer."""


@dataclass(frozen=True, kw_only=True)
class Certify:
    """All that is fixed before the first draw."""

    noise: Noise
    draws: int
    alpha: float
    """The probability that one input's certificate is wrong is at most this."""
    random_seed: int

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        fields: dict[str, Any] = description | {"noise": Noise(**description["noise"])}
        return cls(**fields)

    @property
    def largest_radius(self) -> float:
        """Return the radius that is certified if all draws agree."""
        return self.noise.sigma * (certified_radius(self.draws, self.draws, self.alpha) or 0)

    def outcome(self, votes: Votes | None, eps: float) -> tuple[str, float]:
        """Return an input's state, and the radius within which its answer is certified right."""
        if votes is None or votes.drawn != self.draws:
            return UNFINISHED, 0.0
        if (radius := certified_radius(min(votes.counts), self.draws, self.alpha)) is None:
            return ABSTAINED, 0.0
        if not votes.is_right:
            return WRONG, 0.0
        radius *= self.noise.sigma
        # The theorem's ball is open, and that of --eps is closed.
        return CERTIFIED if radius > eps else BELOW_EPS, radius

    def count(
        self,
        model: LoadedModel,
        row: int,
        seed: Batch,
        expected: Array,
        budget: Budget,
        votes: Votes | None = None,
    ) -> Iterator[Votes]:
        """Go on from the earlier `votes`, and yield the count after each block of draws."""
        ballot = ballot_for(model, expected)

        def batches(block: int, draws: int) -> Iterator[Batch]:
            rng = np.random.default_rng([self.random_seed, row, block])
            return self.noise.batches(seed, draws, model.batch_size, rng)

        def cast(block: int, draws: int, on_device: bool) -> Array | None:
            cast_votes = []
            for batch in batches(block, draws):
                if budget.expired:
                    return None
                cast_votes.append(ballot.cast(batch, on_device))
            return np.concatenate(cast_votes)

        if (selecting := cast(0, SELECTING_DRAWS, on_device=False)) is None:
            return
        # The copy was checked only on clean inputs, so it must first repeat these noisy ones.
        on_device = _has_copy_on_device(model)
        if on_device and (repeated := cast(0, SELECTING_DRAWS, on_device=True)) is not None:
            on_device = np.array_equal(repeated, selecting, equal_nan=True)
        if votes is None:
            selected = ballot.select(selecting)
            yield (votes := Votes(selected, selected == ballot.right, counts=[0]))
        while votes.drawn < self.draws:
            draws = min(BLOCK, self.draws - votes.drawn)
            if (block := cast(1 + votes.drawn // BLOCK, draws, on_device)) is None:
                return
            yield (votes := self._with_block(votes, ballot, block))

    def _with_block(self, votes: Votes, ballot: Ballot, block: Array) -> Votes:
        counts = (ballot.count(block, votes.selected) + votes.counts).tolist()
        drawn = votes.drawn + len(block)
        return replace(
            votes,
            counts=[min(counts)] if drawn == self.draws else counts,
            drawn=drawn,
            spoilt=votes.spoilt + ballot.spoilt(block),
        )


def _has_copy_on_device(model: LoadedModel) -> bool:
    """Return whether an accelerator can run the model. A quantised one would round differently."""
    is_copied = Access.GRADIENTS in model.access and model.score_step is None
    return is_copied and model.device.place.type != "cpu"


def stored_votes(claim: dict[str, Any]) -> dict[int, Votes]:
    """Return the counts in a suite's claim, by each input's position in the run."""
    return {int(row): Votes(**votes) for row, votes in claim["votes"].items()}
