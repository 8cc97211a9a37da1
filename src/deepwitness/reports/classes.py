"""The robustness figures for each class of a classifier.

A seed's *standing* is its state, such as broken or proved. A tally's counts mean the same as those
of an `AttackResult`.
"""

from collections import Counter, defaultdict

from deepwitness.core.answers import Answer
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult, ClassTally
from deepwitness.reports import wording
from deepwitness.reports.seeds import Standing, nearest_failures, standings, unreached_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict


def by_class(suite: Suite) -> list[ClassTally]:
    """Return a tally for each class, with the largest share of wrong and broken inputs first."""
    if not suite.has_classes or not suite.regions:
        return []
    states, nearest, unreached = standings(suite), nearest_failures(suite), unreached_seeds(suite)
    members: dict[Answer, list[Case]] = defaultdict(list)
    for seed_id in states:
        members[suite.cases[seed_id].expected].append(suite.cases[seed_id])

    tallies = []
    for label, seeds in members.items():
        wrong = [seed for seed in seeds if seed.verdict is Verdict.MISCLASSIFIED]
        broken = [nearest[seed.id] for seed in seeds if seed.id in nearest]
        confusions = Counter(case.observed for case in wrong + broken if case.observed != label)
        counts = Counter(states[seed.id] for seed in seeds)
        withstood = counts[Standing.PROVED] + counts[Standing.WITHSTOOD]
        unattacked = counts[Standing.UNATTACKED] + counts[Standing.ON_TARGET]
        tally = ClassTally(
            label=wording.answer(suite, label),
            inputs=len(seeds),
            correct=len(seeds) - len(wrong),
            robust=withstood + unattacked - sum(seed.id in unreached for seed in seeds),
            withstood=withstood,
            proved=counts[Standing.PROVED],
            unattacked=unattacked,
            unknown=counts[Standing.UNKNOWN],
            becomes=wording.answer(suite, confusions.most_common(1)[0][0]) if confusions else None,
        )
        tallies.append(tally)
    return sorted(tallies, key=lambda t: (not_failing(t) / t.inputs, -t.inputs, t.label))


def not_failing(tally: AttackResult | AuditResult | ClassTally) -> int:
    """Return how many inputs are correct and have no stored failure, attacked or not."""
    return tally.withstood + tally.unattacked + tally.unknown


def inputs_by_state(tally: ClassTally) -> dict[str, int]:
    """Return a class's counts under the names that the report's bars use."""
    return {
        "proved": tally.proved,
        "withstood": tally.withstood - tally.proved,
        "unattacked": tally.unattacked,
        "unknown": tally.unknown,
        "broken": tally.correct - not_failing(tally),
        "wrong": tally.inputs - tally.correct,
    }
