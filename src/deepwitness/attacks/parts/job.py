"""All inputs under attack: who is broken, what each has cost, and who is attacked next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from deepwitness.attacks import ATTACKS, traits_of
from deepwitness.attacks.parts.landing import land
from deepwitness.attacks.parts.space import Amounts, Space
from deepwitness.attacks.parts.target import Target
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.model import Access
from deepwitness.core.region import Ball
from deepwitness.core.registry import Choice
from deepwitness.regions.rendered import Rendered

MOST_ROWS = 512
MOST_VALUES = 2**23
"""Of an attack's own state, for one trial."""
LANDING = 12
"""Queries that a minimal attack leaves over, to bring its result onto the grid."""


class Counterexamples(NamedTuple):
    """What one batch of an attack has found, which may be nothing.

    An attack yields these. Before it goes on, the judge has closed the seeds that are broken.
    """

    attack: str
    seeds: Array
    points: Tensor


@dataclass
class AttackJob:
    target: Target
    open: Array
    """For each seed, whether it is still to be broken."""
    prove: Callable[[Array], Array]
    """Which of these seeds are proved robust."""
    train: Callable[[int], Tensor] | None = None
    """Up to so many training inputs."""
    findings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    tried: dict[str, set[int]] = field(default_factory=dict)
    """For each attack, the seeds that it has had."""

    def unattacked(self) -> Array:
        """Return the open seeds that have not yet had the minimum of attack."""
        return np.flatnonzero(self.open & (self.target.effort < effort.MINIMUM))

    def launch(
        self,
        attack: str | Choice[Any],
        seeds: Array | None = None,
        aims: Array | None = None,
        thrifty: bool = False,
    ) -> Iterator[Counterexamples]:
        """Run an attack on those of the `seeds` that are open, which may repeat with other `aims`.

        If `thrifty`, a minimal attack leaves an input once it is within the radius, and the failure
        of any other is brought nearer.
        """
        choice = ATTACKS.choose(attack) if isinstance(attack, str) else attack
        traits, target = traits_of(choice), self.target
        if traits.whole:
            if self.open.any() and not target.out_of_time():
                self.tried[choice.short_name] = set(np.flatnonzero(self.open).tolist())
            yield from choice.build(self)
            return
        seeds = np.arange(len(self.open)) if seeds is None else seeds
        values = traits.width * target.region.centres[0].numel()
        size = int(np.clip(MOST_VALUES // values, 1, MOST_ROWS))
        waiting = np.arange(len(seeds))
        while len(waiting := waiting[self.open[seeds[waiting]]]) and not target.out_of_time():
            rows, waiting = waiting[:size], waiting[size:]
            space = self._space(traits.renderer, choice.parameters, seeds[rows])
            trial = Trial(target, space, seeds[rows], None if aims is None else aims[rows])
            if traits.minimal:
                trial.roam(spare=min(LANDING, np.ceil(target.most_queries / 4)), thrifty=thrifty)
            start = trial.fork()
            self.tried.setdefault(choice.short_name, set()).update(trial.seeds.tolist())
            batch, queries = trial.seeds, target.queries[trial.seeds]
            try:
                choice.build(trial)
                if Access.GRADIENTS not in traits.needs:
                    tries = target.queries[batch] - queries
                    target.searched[batch] |= tries > 0
                    target.effort[batch] += tries
                if traits.minimal or thrifty:
                    land(start)
            finally:  # Also on Ctrl-C.
                yield Counterexamples(choice.short_name, *start.finds.failures())

    def _space(self, renderer: Any, parameters: dict[str, Any], seeds: Array) -> Space:
        region = self.target.region
        if isinstance(region, Rendered):
            return Amounts.through(region.renderer, region, seeds)
        assert isinstance(region, Ball)
        if renderer is None:
            return Space.of(region, seeds)
        own = renderer(self.target.pictures, (region.low, region.high), parameters)
        return Amounts.through(own, region, seeds)

    def trial(self, seeds: Array) -> Trial:
        return Trial(self.target, self._space(None, {}, seeds), seeds)

    def rehearsal(self, inputs: Tensor, expected: Array) -> Self:
        """The same job on other inputs. It has no limit on queries, and reaches no suite."""
        target, region = self.target, self.target.region
        assert isinstance(region, Ball)
        aims = None if target.aims is None else np.resize(target.aims, len(inputs))
        other = replace(
            target,
            region=replace(region, centres=inputs),
            expected=expected,
            aims=aims,
            tie_margins=np.full(len(inputs), np.median(target.tie_margins)),
            most_queries=np.inf,
            most_steps=np.inf,
        )
        return replace(self, target=other, open=np.ones(len(inputs), dtype=bool), tried={})
