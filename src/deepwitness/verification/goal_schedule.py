"""Chooses which of the provers of coverage goals takes the next step.

Each layer has two *screenings* by linear relaxation, *jobs* for branch and bound, and perhaps
*bisections*. Each makes an *offer*, whose *price* is the work that it is expected to take for one
goal that it settles.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from deepwitness.core.arrays import Array
from deepwitness.verification.goal_jobs import LEAST_COST, Job
from deepwitness.verification.goal_screening import PairBisection, Screening

TIGHT_SUCCESS = 0.25
"""A tight screening is at first expected to rule out this share of what a plain one has left."""


@dataclass
class LayerWork:
    """The work on one layer: first a plain screening, and then a tight one beside the jobs."""

    index: int
    screening: Screening
    unqueued: Array
    """The goals that are in no job yet."""
    queue: list[tuple[float, int, Job]] = field(default_factory=list)
    """A heap of jobs, each with its price and a serial number."""
    paused_bytes: int = 0
    wasted: float = 0.0
    """The work of its jobs since their last success, which counts against them, since no bounds may
    be tight enough for a deep layer."""
    tight: Screening | None = None

    @property
    def job_price(self) -> float:
        """The price of the next job. One that is not made yet is taken to be as cheap as any."""
        if self.queue:
            return self.queue[0][0] + self.wasted
        return LEAST_COST + self.wasted if len(self.unqueued) else math.inf


class Offer(NamedTuple):
    price: float
    layer: LayerWork
    method: Screening | PairBisection | None
    """What takes the step, or None for the layer's jobs."""


def best_offer(layers: list[LayerWork], screenings_first: bool) -> Offer | None:
    """Return the offer whose step is next, if any is left. Shallow layers are preferred.

    With `screenings_first`, a screening waits only while it has no room for more bisections. If it
    went on then, it would leave pairs without one.
    """
    offers = [offer for offer in _offers(layers) if offer.price < math.inf]
    if screenings_first:
        ready = [o for o in offers if isinstance(o.method, Screening) and not o.method.is_full]
        offers = ready or [o for o in offers if not isinstance(o.method, Screening)]
    return min(offers, key=lambda offer: offer.price * (1 + offer.layer.index) ** 2, default=None)


def _offers(layers: list[LayerWork]) -> Iterator[Offer]:
    success = 1.0
    for layer in layers:
        # A screening seldom does better than those of the layer before.
        success = layer.screening.success(default=success**2)
        if not layer.screening.finished:
            yield Offer(layer.screening.price(success), layer, layer.screening)
            continue
        if tight := layer.tight:
            yield Offer(tight.price(tight.success(default=TIGHT_SUCCESS)), layer, tight)
            yield from (Offer(each.price, layer, each) for each in tight.bisections)
            success = max(success, tight.success(default=0))
        yield Offer(layer.job_price, layer, None)
