"""An attack's figures, from its suite, and the sentences about them."""

from collections import Counter
from statistics import median

import numpy as np

from deepwitness.core.rates import wilson
from deepwitness.core.results import AttackResult, AuditResult, Break, ClassTally, Universal
from deepwitness.core.source_rows import source_row
from deepwitness.reports import wording
from deepwitness.reports.seeds import Standing, count_standings
from deepwitness.reports.summary import shared_figures
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict

CURVE_STEPS = 8


def summarise_attack(suite: Suite) -> AttackResult:
    run, seeds, (region,) = suite.runs[-1], suite.seeds, suite.regions.values()
    inputs, radius = suite.data["inputs"], region["effective_radius"]
    wrong = [seed.data_row or 0 for seed in seeds if seed.verdict is Verdict.MISCLASSIFIED]
    nearest: dict[int, Case] = {}
    for case in sorted(suite.failures, key=lambda case: case.distance):
        nearest.setdefault(case.seed, case)
    queries, rows = (
        suite.findings.get("queries", [0] * inputs),
        {s.id: s.data_row or 0 for s in seeds},
    )
    breaks = [
        Break(
            row=source_row(suite.data, rows[seed]),
            attack=case.generator,
            distance=case.distance,
            queries=queries[rows[seed]],
        )
        for seed, case in sorted(nearest.items())
    ]
    counts, correct = count_standings(suite), len(seeds) - len(wrong)
    unattacked, unknown = counts[Standing.UNATTACKED], counts[Standing.UNKNOWN]
    robust = correct - len(breaks) - unknown
    lowest = wilson((robust - unattacked) / inputs, inputs)[0]
    highest = wilson((robust + unknown) / inputs, inputs)[1]
    radii = np.linspace(0, radius, CURVE_STEPS + 1)
    counted = region.get("norm") == "l0" or ("edits" in region and not region["relative"])
    radii = np.unique(radii.round()) if counted else radii
    curve = [[r, correct - broken_within(breaks, r)] for r in radii.tolist()]
    shared = shared_figures(suite)
    shared["correct"] = correct
    return AttackResult(
        **shared,
        inputs=inputs,
        radius=radius,
        target=run.settings["target"],
        robust=robust,
        interval=[lowest, highest],
        proved=counts[Standing.PROVED],
        unattacked=unattacked + counts[Standing.ON_TARGET],
        unknown=unknown,
        curve=[*curve[:-1], [radius, robust + unknown]],
        breaks=breaks,
        queries=sum(queries),
        universal=[Universal(**own) for own in suite.findings.get("universal", [])],
        failures=len(suite.failures),
        misclassified_seeds=[source_row(suite.data, row) for row in wrong],
        search_seconds=run.search_seconds,
    )


def broken_within(breaks: list[Break], radius: float) -> int:
    return sum(own.distance <= radius * (1 + 1e-5) for own in breaks)


def robustness(result: AttackResult) -> str:
    """Say how many inputs stood up to the attack. One that was not attacked is not among them."""
    low, high = (100 * end for end in result.interval)
    what = "unbroken" if result.target is None else f"not driven to the target {result.target}"
    inputs, tested = wording.count(result.inputs, "input"), result.robust - result.unattacked
    confidence = f"{low:.1f} to {high:.1f} % with 95 % confidence"
    if not (left := wording.unfinished(result.unattacked, result.unknown)):
        share = wording.percent(result.robust, result.inputs)
        return f"{result.robust:,} of {inputs} are correct and {what} ({share}; {confidence})."
    return (
        f"{tested:,} of {inputs} are correct and {what} after the attack, and {left}. "
        f"That leaves {unbroken_share(result)} ({confidence})."
    )


def unbroken_share(tally: AttackResult | ClassTally) -> str:
    """Return the share that is correct and unbroken, as a range if some have no verdict."""
    counts = tally.robust - tally.unattacked, tally.robust + tally.unknown
    return " to ".join(dict.fromkeys(wording.percent(count, tally.inputs) for count in counts))


def evidence(result: AttackResult) -> str:
    """Say what lies behind the inputs that are correct and unbroken."""
    withstood = result.robust - result.proved - result.unattacked
    parts = {
        "proved": result.proved,
        "only withstood this attack, which proves nothing": withstood,
        "not attacked": result.unattacked,
    }
    return "; ".join(f"{number:,} {words}" for words, number in parts.items() if number) + "."


def bar_parts(tally: AttackResult | AuditResult | ClassTally) -> dict[str, int]:
    """Return the inputs by their state, under the names that the report's bars use."""
    return {
        "proved": tally.proved,
        "withstood": tally.robust - tally.proved - tally.unattacked,
        "unattacked": tally.unattacked,
        "unknown": tally.unknown,
        "broken": tally.correct - tally.robust - tally.unknown,
        "wrong": tally.inputs - tally.correct,
    }


def by_attack(result: AttackResult) -> list[tuple[str, str, str, str]]:
    """For each attack that broke something: how many, and the median distance and queries."""
    rows = []
    for name, number in Counter(own.attack for own in result.breaks).most_common():
        own = [each for each in result.breaks if each.attack == name]
        distance, queries = median(b.distance for b in own), median(b.queries for b in own)
        rows.append((name, f"{number:,}", f"{distance:.4g}", f"{queries:,.0f}"))
    return rows


def universal(own: Universal) -> str:
    return (
        f"The one change of {own.attack} broke {own.broken:,} of {own.unseen:,} correct inputs "
        f"that it had not seen. Random noise of its size broke {own.broken_by_noise:,}."
    )


def stop(result: AttackResult) -> str:
    reasons = wording.STOP_REASONS | {"complete": "every attack had run to its end"}
    return (
        f"after {result.search_seconds:.1f} s and {result.queries:,} queries, "
        f"because {reasons[result.stop_reason]}"
    )
