"""The state of each seed in a suite, from which every figure and gate about robustness is read.

A seed is one of the user's inputs. Tests are made by changing it within its region.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from deepwitness.core.effort import unattacked_rows
from deepwitness.core.region import encloses
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict
from deepwitness.suite.remembering import remembered

DISTANCE_ALLOWANCE = 1 + 1e-5
"""A failure counts as within a radius if float32 has put it this factor beyond."""


class Standing(Enum):
    """The state of a seed, which is the first of these that applies to it."""

    MISCLASSIFIED = auto()
    BROKEN = auto()
    """A stored test in its region fails."""
    PROVED = auto()
    UNKNOWN = auto()
    """An input near it failed too narrowly to be stored, or had outputs that were not finite."""
    ON_TARGET = auto()
    """Its label is already the target of the attack."""
    UNATTACKED = auto()
    """It has not had the minimum of attack."""
    WITHSTOOD = auto()
    """It has had the minimum of attack, and no failure was found."""


@dataclass(frozen=True, kw_only=True)
class SeedCounts:
    """How many of the user's inputs are in each state."""

    inputs: int
    correct: int
    misclassified: int
    broken: int
    proved: int
    unbroken: int
    """How many withstood the attack, but have no proof."""
    unknown: int
    on_target: int = 0
    """How many of the unattacked ones have the target of the attack as their label."""

    @classmethod
    def of(cls, suite: Suite) -> Self:
        counts = count_standings(suite)
        return cls(
            inputs=suite.data["inputs"],
            correct=counts.total() - counts[Standing.MISCLASSIFIED],
            misclassified=counts[Standing.MISCLASSIFIED],
            broken=counts[Standing.BROKEN],
            proved=counts[Standing.PROVED],
            unbroken=counts[Standing.WITHSTOOD],
            unknown=counts[Standing.UNKNOWN],
            on_target=counts[Standing.ON_TARGET],
        )

    @property
    def undecided(self) -> int:
        """Return how many have neither a failure nor a proof."""
        return self.inputs - self.misclassified - self.broken - self.proved

    @property
    def unattacked(self) -> int:
        """Return how many were not attacked, with those that an interrupted run never stored."""
        return self.undecided - self.unbroken - self.unknown

    @property
    def left_out(self) -> int:
        """Return how many of the unattacked ones the run was meant to attack."""
        return self.unattacked - self.on_target

    def by_state(self, merge_undecided: bool = False) -> dict[str, int]:
        """Return the counts under the names that the report's bars use."""
        undecided = {
            "withstood": self.unbroken,
            "unattacked": self.unattacked,
            "unknown": self.unknown,
        }
        if merge_undecided:
            undecided = {"undecided": self.undecided}
        failing = {"broken": self.broken, "wrong": self.misclassified}
        return {"proved": self.proved} | undecided | failing


@remembered
def standings(suite: Suite) -> dict[int, Standing]:
    """Return the state of each seed that has a region, by the id of its case."""
    seeds, findings = suite.seeds, suite.findings
    widest = max((region["radius"] for region in suite.regions.values()), default=0)

    def ids_of(rows: Iterable[int]) -> set[int]:
        # A run that was interrupted has not stored all of its seeds.
        return {seeds[row].id for row in rows if row < len(seeds)}

    ids = {
        Standing.MISCLASSIFIED: {s.id for s in seeds if s.verdict is Verdict.MISCLASSIFIED},
        Standing.BROKEN: {case.seed for case in suite.failures},
        Standing.PROVED: _proved_ids(suite, widest),
        Standing.UNKNOWN: ids_of(findings.get("set_aside", ())),
        Standing.ON_TARGET: ids_of(findings.get("on_target", ())),
        Standing.UNATTACKED: ids_of(unattacked_rows(findings, len(seeds))),
    }
    states = {seed.id: Standing.WITHSTOOD for seed in seeds if seed.region is not None}
    for state, members in reversed(ids.items()):  # The first state that applies has the last word.
        states.update(dict.fromkeys(members & states.keys(), state))
    return states


@remembered
def count_standings(suite: Suite) -> Counter[Standing]:
    states = list(standings(suite).values())  # Hashing a member of an enumeration is slow.
    return +Counter({state: states.count(state) for state in Standing})


def never_queried(suite: Suite, rows: Iterable[int]) -> set[int]:
    """Return the ids of the seeds in these rows that an attack never came to.

    Under `--queries` it comes to each seed, even if it cannot afford a step there.
    """
    if suite.runs[-1].stop_reason == "queries":
        return set()
    seeds, queries = suite.seeds, suite.findings.get("queries", [])
    return {seeds[row].id for row in rows if row < len(seeds) and not any(queries[row : row + 1])}


def unreached_seeds(suite: Suite) -> set[int]:
    """Return the ids of the unattacked seeds on which the attack has not even begun."""
    if not (ids := never_queried(suite, unattacked_rows(suite.findings, len(suite.seeds)))):
        return ids
    return ids & {id_ for id_, state in standings(suite).items() if state is Standing.UNATTACKED}


@remembered
def nearest_failures(suite: Suite) -> dict[int, Case]:
    """Return the nearest failing test of each broken seed, by the seed's id."""
    nearest: dict[int, Case] = {}
    for case in sorted(suite.failures, key=lambda case: case.distance):
        nearest.setdefault(case.seed, case)
    return nearest


def robust_seeds(suite: Suite, radius: float | None = None) -> list[int]:
    """Return the rows that are proved robust, by default as far as the last run asked."""
    widest = max(region["radius"] for region in suite.regions.values())
    radius = radius or suite.runs[-1].settings.get("until_radius") or widest
    return sorted(suite.cases[seed].data_row or 0 for seed in _proved_ids(suite, radius))


def _proved_ids(suite: Suite, radius: float) -> set[int]:
    """Return the seeds that have a proof for this radius, which no stored failure contradicts."""
    seeds = set[int]()
    for proof in suite.proofs:
        widest = max(suite.regions.values(), key=lambda region: region["radius"])
        is_about_robustness = proof.criterion is None and "features" not in proof.details
        # A combined suite may have other regions of that radius, such as a patch that is turned.
        applies = is_about_robustness and encloses(widest, suite.regions[proof.region])
        if applies and suite.proved_radius(proof) >= radius:
            seeds.update(proof.seeds.tolist())
    broken = {case.seed for case in suite.failures if case.distance <= radius * DISTANCE_ALLOWANCE}
    return seeds - broken
