"""A suite's figures as a result, with the gates that its last run was given."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Sample
from deepwitness.core.rates import wilson
from deepwitness.core.registry import short_name
from deepwitness.core.results import (
    CombineResult,
    Coverage,
    CoverResult,
    Estimate,
    Tally,
    TestResult,
    Validity,
)
from deepwitness.core.source_rows import source_row
from deepwitness.reports import wording
from deepwitness.reports.documents import report_file
from deepwitness.reports.gates import check_gates
from deepwitness.reports.seeds import Standing, count_standings, robust_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import StoredCriterion, Verdict

MISSING_SHOWN = 5
"""For each layer."""


def criteria_by_key(suite: Suite) -> dict[str, StoredCriterion]:
    """Under the bare name, or the whole specification where a criterion was chosen twice."""
    uses = Counter(criterion.name for criterion in suite.criteria)
    return {short_name(c.name) if uses[c.name] == 1 else c.text: c for c in suite.criteria}


def summarise_cover(suite: Suite) -> CoverResult:
    return CoverResult(**shared_figures(suite), inputs=suite.runs[-1].steps)


def summarise_combine(suite: Suite) -> CombineResult:
    failures = suite.failures
    return CombineResult(
        **shared_figures(suite),
        inputs=suite.data["inputs"],
        failures=len(failures),
        distinct_failures=len(set(map(suite.kind, failures))),
    )


def summarise_test(suite: Suite) -> TestResult:
    run, failures = suite.runs[-1], suite.failures
    seeds = [seed for seed in suite.seeds if seed.region is not None]
    failing, counts = {case.seed for case in failures}, count_standings(suite)
    rows = {seed.id: source_row(suite.data, suite.row(seed)) for seed in seeds}
    return TestResult(
        **shared_figures(suite),
        inputs=suite.data["inputs"],
        radius=max(region["effective_radius"] for region in suite.regions.values()),
        failures=len(failures),
        distinct_failures=len(set(map(suite.kind, failures))),
        failing_seeds=[rows[seed.id] for seed in seeds if seed.id in failing],
        misclassified_seeds=[rows[s.id] for s in seeds if s.verdict is Verdict.MISCLASSIFIED],
        steps=run.steps,
        search_seconds=run.search_seconds,
        valid=_validity(suite.valid_part(), suite.validity["name"]) if suite.validity else None,
        relations=suite.findings.get("relations", []),
        robust_seeds=[source_row(suite.data, row) for row in robust_seeds(suite)],
        unattacked=counts[Standing.UNATTACKED],
        unknown=counts[Standing.UNKNOWN],
    )


def _validity(part: Suite, name: str) -> Validity:
    return Validity(
        filter=name,
        tests=len(part.cases),
        covered={
            key: part.covered(stored).count() for key, stored in criteria_by_key(part).items()
        },
        failures=len(part.failures),
        distinct_failures=len(set(map(part.kind, part.failures))),
    )


def shared_figures(suite: Suite) -> dict[str, Any]:
    run = suite.runs[-1]
    criteria = {key: _coverage(suite, stored) for key, stored in criteria_by_key(suite).items()}
    gates = check_gates(suite, criteria)
    return {
        "criteria": criteria,
        "correct": suite.data["correct"],
        "tests": len(suite.cases),
        "stop_reason": run.stop_reason or "unfinished",
        "passed": not gates.missed and not gates.undecided,
        "missed_gates": gates.missed,
        "undecided_gates": gates.undecided,
        "notes": [*suite.notes, *_contradictions(suite), *contradicted_seeds(suite)],
        "suite": suite.file.parent,
        "report": report_file(suite.file),
    }


def contradicted_seeds(suite: Suite) -> list[str]:
    reach: dict[int, float] = {}
    for proof in suite.proofs:
        radius = proof.details.get("radius", suite.regions[proof.region]["radius"])
        for seed in proof.seeds.tolist() if proof.criterion is None else ():
            reach[seed] = max(reach.get(seed, 0), radius)
    wrong = {case.seed for case in suite.failures if case.distance < reach.get(case.seed, 0)}
    return [
        f"Warning: stored failures contradict the proof for {wording.count(len(wrong), 'seed')}. "
        "The failures count. Run `deepwitness replay` to check the other proofs."
    ] * bool(wrong)


def _contradictions(suite: Suite) -> list[str]:
    return [
        f"Warning: stored tests contradict the proof for {wording.count(number, 'requirement')} "
        f"of {key}. They count as covered; run `deepwitness replay` to check the other proofs."
        for key, stored in criteria_by_key(suite).items()
        if (number := suite.contradicted(stored).count())
    ]


def _coverage(suite: Suite, criterion: StoredCriterion) -> Coverage:
    covered, unreachable = suite.covered(criterion), suite.unreachable(criterion)
    if criterion.groups is None:
        return Coverage(total=None, covered=covered.count(), unreachable=0, open=None, layers={})
    starts = np.cumsum([0, *criterion.groups.values()]).tolist()
    spans = dict(zip(criterion.groups, pairwise(starts), strict=True))
    layers = {name: _tally(covered, unreachable, *span) for name, span in spans.items()}
    described = np.array(sorted(criterion.missing), dtype=np.int64)
    described = described[~covered[described] & ~unreachable[described]]
    shown = (
        described[(described >= a) & (described < b)][:MISSING_SHOWN] for a, b in spans.values()
    )
    whole = _tally(covered, unreachable, 0, criterion.total)
    return Coverage(
        **vars(whole),
        layers=layers,
        sample=_estimate(criterion.sample, whole.covered / criterion.total),
        missing=[criterion.missing[id_] for ids in shown for id_ in ids.tolist()],
    )


def _tally(covered: Bits, unreachable: Bits, start: int, stop: int) -> Tally:
    met, ruled_out, total = covered.count(start, stop), unreachable.count(start, stop), stop - start
    return Tally(total=total, covered=met, unreachable=ruled_out, open=total - met - ruled_out)


def _estimate(sample: Sample | None, share: float) -> Estimate | None:
    """Wilson's interval, with each neuron as one draw. That errs on the wide side."""
    if sample is None:
        return None
    low, high = wilson(share, sample.effective_size)
    return Estimate(size=sample.size, population=sample.population, low=low, high=high)
