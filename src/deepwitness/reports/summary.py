"""The results of `test`, `cover` and `combine`, and the figures that other results share.

All are read from a suite. A *gate* is an option, such as `--fail-under`, whose threshold decides
whether the run has passed.
"""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from deepwitness.core.bits import Bits
from deepwitness.core.rates import wilson
from deepwitness.core.registry import short_name
from deepwitness.core.results.coverage import CombineResult, Coverage, CoverResult, Estimate, Tally
from deepwitness.core.results.generation import TestResult, Validity
from deepwitness.core.results.measures import MEASURES
from deepwitness.core.source_rows import inputs_not_run, source_row
from deepwitness.reports import wording
from deepwitness.reports.comparison import summarise_comparison
from deepwitness.reports.documents import report_file
from deepwitness.reports.gates import check_gates
from deepwitness.reports.measures import statistics_of
from deepwitness.reports.metrics import labelled_metrics
from deepwitness.reports.mildest import mildest_failures
from deepwitness.reports.seeds import Standing, count_standings, robust_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import StoredCriterion, Verdict

MISSING_SHOWN = 5
"""A result describes this many open requirements of each layer."""


def criteria_by_key(suite: Suite) -> dict[str, StoredCriterion]:
    """Return the criteria by name, or by their whole specification if one was chosen twice.

    Measures have no requirements, and are left out.
    """
    criteria = [criterion for criterion in suite.criteria if criterion.name not in MEASURES]
    uses = Counter(criterion.name for criterion in criteria)
    return {short_name(c.name) if uses[c.name] == 1 else c.text: c for c in criteria}


def summarise_cover(suite: Suite) -> CoverResult:
    return CoverResult(
        **shared_figures(suite), inputs=suite.runs[-1].steps, measures=statistics_of(suite)
    )


def summarise_combine(suite: Suite) -> CombineResult:
    return CombineResult(
        **shared_figures(suite),
        inputs=suite.data["inputs"],
        measures=statistics_of(suite),
        failures=len(suite.failures),
        distinct_failures=suite.distinct_failures,
    )


def summarise_test(suite: Suite) -> TestResult:
    run, counts = suite.runs[-1], count_standings(suite)
    seeds = [seed for seed in suite.seeds if seed.region is not None]
    failing = {case.seed for case in suite.failures}
    rows = {seed.id: source_row(suite.data, suite.row(seed)) for seed in seeds}
    return TestResult(
        **shared_figures(suite),
        inputs=suite.data["inputs"],
        radius=max(region["effective_radius"] for region in suite.regions.values()),
        failures=len(suite.failures),
        distinct_failures=suite.distinct_failures,
        failing_seeds=[rows[seed.id] for seed in seeds if seed.id in failing],
        misclassified_seeds=[rows[s.id] for s in seeds if s.verdict is Verdict.MISCLASSIFIED],
        steps=run.steps,
        search_seconds=run.search_seconds,
        valid=_validity(suite.valid_part(), suite.validity["name"]) if suite.validity else None,
        relations=suite.findings.get("relations", []),
        mildest=mildest_failures(suite),
        robust_seeds=[source_row(suite.data, row) for row in robust_seeds(suite)],
        unattacked=counts[Standing.UNATTACKED],
        unknown=counts[Standing.UNKNOWN],
        comparison=summarise_comparison(suite),
    )


def _validity(valid: Suite, name: str) -> Validity:
    return Validity(
        filter=name,
        tests=len(valid.cases),
        covered={key: valid.covered(c).count() for key, c in criteria_by_key(valid).items()},
        failures=len(valid.failures),
        distinct_failures=valid.distinct_failures,
    )


def shared_figures(suite: Suite) -> dict[str, Any]:
    """Return the fields that the results of all commands with coverage and gates have."""
    run = suite.runs[-1]
    criteria = {key: _coverage(suite, stored) for key, stored in criteria_by_key(suite).items()}
    gates = check_gates(suite, criteria)
    return {
        "criteria": criteria,
        "correct": None if suite.has_partial_answers else suite.data["correct"],
        "metrics": labelled_metrics(suite),
        "not_run": inputs_not_run(suite.data),
        "tests": len(suite.cases),
        "stop_reason": run.stop_reason or "unfinished",
        "passed": not gates.missed and not gates.undecided,
        "missed_gates": gates.missed,
        "undecided_gates": gates.undecided,
        "notes": [*suite.notes, *_contradicted_requirements(suite), *contradicted_seeds(suite)],
        "suite": suite.file.parent,
        "report": report_file(suite.file),
    }


def contradicted_seeds(suite: Suite) -> list[str]:
    """Return a warning if a stored failure lies within a radius that was proved robust."""
    proved_radii: dict[int, float] = defaultdict(float)
    for proof in suite.proofs:
        if proof.criterion is None:
            for seed in proof.seeds.tolist():
                proved_radii[seed] = max(proved_radii[seed], suite.proved_radius(proof))
    seeds = {case.seed for case in suite.failures if case.distance < proved_radii[case.seed]}
    if not seeds:
        return []
    return [
        f"Warning: stored failures contradict the proof for {wording.count(len(seeds), 'seed')}. "
        "The failures count. Run `deepwitness replay` to check the other proofs."
    ]


def _contradicted_requirements(suite: Suite) -> list[str]:
    """Return a warning for each criterion of which a test covers what was proved unreachable."""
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
    # The suite has words for some requirements that were open at the time. Some no longer are.
    described = np.array(sorted(criterion.missing), dtype=np.int64)
    still_open = described[~covered[described] & ~unreachable[described]]
    missing = []
    for start, stop in spans.values():
        in_layer = still_open[(still_open >= start) & (still_open < stop)]
        missing += [criterion.missing[id_] for id_ in in_layer[:MISSING_SHOWN].tolist()]
    overall = _tally(covered, unreachable, 0, criterion.total)
    sample = _estimate(criterion, overall.covered)
    return Coverage(**vars(overall), layers=layers, sample=sample, missing=missing)


def _tally(covered: Bits, unreachable: Bits, start: int, stop: int) -> Tally:
    """Count the requirements from `start` to `stop` in each state."""
    total = stop - start
    met, ruled_out = covered.count(start, stop), unreachable.count(start, stop)
    return Tally(total=total, covered=met, unreachable=ruled_out, open=total - met - ruled_out)


def _estimate(criterion: StoredCriterion, covered: int) -> Estimate | None:
    """Return Wilson's interval for sampled coverage. It takes each neuron as one draw, which errs
    on the wide side."""
    if (sample := criterion.sample) is None:
        return None
    if criterion.name == "lipschitz":
        # A search aims at the sampled regions alone, so they say nothing about the others.
        size, population = sample.size, sample.population
        low, high = covered / population, (covered + population - size) / population
        return Estimate(size=size, population=population, low=low, high=high, unit="regions")
    low, high = wilson(covered / criterion.total, sample.effective_size)
    return Estimate(size=sample.size, population=sample.population, low=low, high=high)
