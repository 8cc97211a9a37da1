"""How each class fares around its seeds."""

from collections import Counter, defaultdict

from deepwitness.core.answers import Answer, answer_text
from deepwitness.core.results import ClassTally
from deepwitness.reports.seeds import Standing, standings
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict


def by_class(suite: Suite) -> list[ClassTally]:
    """Return a tally for each label, the one with the most wrong and broken inputs first."""
    if not suite.has_classes or not suite.regions:
        return []
    names, standing = suite.model.get("classes", []), standings(suite)
    nearest = {case.seed: case for case in sorted(suite.failures, key=lambda case: -case.distance)}
    members: dict[Answer, list[Case]] = defaultdict(list)
    for seed in suite.seeds:
        members[seed.expected] += [seed] * (seed.region is not None)

    def tally(label: Answer, seeds: list[Case]) -> ClassTally:
        wrong = [seed for seed in seeds if seed.verdict is Verdict.MISCLASSIFIED]
        broken = [nearest[seed.id] for seed in seeds if seed.id in nearest]
        others = Counter(case.observed for case in wrong + broken if case.observed != label)
        counts = Counter(standing[seed.id] for seed in seeds)
        return ClassTally(
            label=answer_text(label, names),
            inputs=len(seeds),
            correct=len(seeds) - len(wrong),
            robust=len(seeds) - len(wrong) - len(broken) - counts[Standing.UNKNOWN],
            proved=counts[Standing.PROVED],
            unattacked=counts[Standing.UNATTACKED] + counts[Standing.ON_TARGET],
            unknown=counts[Standing.UNKNOWN],
            becomes=answer_text(others.most_common(1)[0][0], names) if others else None,
        )

    tallies = [tally(label, seeds) for label, seeds in members.items() if seeds]
    return sorted(
        tallies, key=lambda own: ((own.robust + own.unknown) / own.inputs, -own.inputs, own.label)
    )
