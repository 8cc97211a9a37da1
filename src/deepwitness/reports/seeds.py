"""Where each seed of a suite stands. Every figure and gate about robustness is read from here."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from deepwitness.core.effort import unattacked_rows
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict


class Standing(Enum):
    """The first of these that applies to a seed is its standing."""

    MISCLASSIFIED = auto()
    BROKEN = auto()
    PROVED = auto()
    UNKNOWN = auto()
    """An input near it failed too narrowly to be stored, or had outputs that were not finite."""
    ON_TARGET = auto()
    """Its label is already the target of the attack."""
    UNATTACKED = auto()
    """It has not had the minimum of attack."""
    WITHSTOOD = auto()


def standings(suite: Suite) -> dict[int, Standing]:
    """Return the standing of each seed that has a region, by the id of its case."""
    seeds, findings = suite.seeds, suite.findings
    widest = max((region["radius"] for region in suite.regions.values()), default=0)

    def ids_of(rows: Iterable[int]) -> set[int]:
        """A run that was interrupted has not stored all of its seeds."""
        return {seeds[row].id for row in rows if row < len(seeds)}

    ids = {
        Standing.MISCLASSIFIED: {s.id for s in seeds if s.verdict is Verdict.MISCLASSIFIED},
        Standing.BROKEN: {case.seed for case in suite.failures},
        Standing.PROVED: _proved_ids(suite, widest),
        Standing.UNKNOWN: ids_of(findings.get("set_aside", ())),
        Standing.ON_TARGET: ids_of(findings.get("on_target", ())),
        Standing.UNATTACKED: ids_of(unattacked_rows(findings, len(seeds))),
    }
    return {
        seed.id: next((own for own in ids if seed.id in ids[own]), Standing.WITHSTOOD)
        for seed in seeds
        if seed.region is not None
    }


def count_standings(suite: Suite) -> Counter[Standing]:
    return Counter(standings(suite).values())


def robust_seeds(suite: Suite, radius: float | None = None) -> list[int]:
    """Return the rows that are proved robust, by default as far as the last run asked."""
    widest = max(region["radius"] for region in suite.regions.values())
    radius = radius or suite.runs[-1].settings.get("until_radius") or widest
    return sorted(suite.cases[seed].data_row or 0 for seed in _proved_ids(suite, radius))


def _proved_ids(suite: Suite, radius: float) -> set[int]:
    seeds = set[int]()
    for proof in suite.proofs:
        reach = proof.details.get("radius", suite.regions[proof.region]["radius"])
        if proof.criterion is None and reach >= radius and "features" not in proof.details:
            seeds.update(proof.seeds.tolist())
    return seeds - {case.seed for case in suite.failures if case.distance <= radius * (1 + 1e-5)}
