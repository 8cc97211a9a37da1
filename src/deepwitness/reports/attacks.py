"""The result of `attack`, read from its suite, and the sentences about it.

A correct input is *broken* if a stored test near it fails. It is *unattacked* if it had less than
the minimum of attack, and *unknown* after a near tie or outputs that were not finite.
"""

from collections import Counter
from dataclasses import replace
from statistics import median

import numpy as np

from deepwitness.core.patches import PATCH, patch_radii
from deepwitness.core.rates import wilson
from deepwitness.core.results.attack import AttackResult, Break, Universal
from deepwitness.core.results.audit import AuditResult, ClassTally
from deepwitness.core.source_rows import source_row
from deepwitness.reports import metrics, wording
from deepwitness.reports.classes import not_failing
from deepwitness.reports.patch_picture import patch_success
from deepwitness.reports.region_text import RegionText
from deepwitness.reports.run_scope import target_name
from deepwitness.reports.seeds import (
    DISTANCE_ALLOWANCE,
    Standing,
    count_standings,
    nearest_failures,
    unreached_seeds,
)
from deepwitness.reports.summary import shared_figures
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict

CURVE_STEPS = 8
"""The curve of accuracy against radius divides the radius into this many steps."""


def summarise_attack(suite: Suite) -> AttackResult:
    run, seeds = suite.runs[-1], suite.seeds
    (region,) = suite.regions.values()
    inputs, radius = suite.data["inputs"], region["effective_radius"]
    wrong_rows = [suite.row(seed) for seed in seeds if seed.verdict is Verdict.MISCLASSIFIED]
    queries = suite.findings.get("queries", [0] * inputs)
    nearest = [case for _, case in sorted(nearest_failures(suite).items())]
    breaks = [
        Break(
            row=source_row(suite.data, suite.row(case)),
            attack=case.generator,
            distance=case.distance,
            queries=queries[suite.row(case)],
        )
        for case in nearest
    ]

    counts = count_standings(suite)
    unattacked, unknown = counts[Standing.UNATTACKED], counts[Standing.UNKNOWN]
    correct = len(seeds) - len(wrong_rows)
    unbroken = correct - len(breaks) - unknown
    # The interval is widened by the inputs without a verdict, which could go either way.
    lowest = wilson((unbroken - unattacked) / inputs, inputs)[0]
    highest = wilson((unbroken + unknown) / inputs, inputs)[1]

    radii = np.linspace(0, radius, CURVE_STEPS + 1)
    if region.get("norm") == PATCH:
        radii = np.array(patch_radii(radius, region["proportions"], CURVE_STEPS))
    elif region.get("norm") == "l0" or ("edits" in region and not region["relative"]):
        radii = np.unique(radii.round())  # These radii count pixels or words.
    curve = [[smaller, correct - broken_within(breaks, smaller)] for smaller in radii[:-1].tolist()]
    shared = shared_figures(suite)
    # Without labels, the model's own answers serve as labels.
    shared.update(correct=correct, metrics=metrics.seed_metrics(suite))
    return AttackResult(
        **shared,
        inputs=inputs,
        attacked_metrics=metrics.attacked_metrics(suite),
        fully_attacked=not metrics.left_out(suite),
        class_metrics=metrics.class_metrics(suite),
        radius=radius,
        target=run.settings["target"],
        robust=unbroken - len(unreached_seeds(suite)),
        withstood=counts[Standing.PROVED] + counts[Standing.WITHSTOOD],
        interval=[lowest, highest],
        proved=counts[Standing.PROVED],
        unattacked=unattacked + counts[Standing.ON_TARGET],
        unknown=unknown,
        curve=[*curve, [radius, unbroken + unknown]],
        breaks=breaks,
        similarities=[
            case.details["similarity"] for case in nearest if "similarity" in case.details
        ],
        queries=sum(queries),
        universal=[Universal(**fields) for fields in suite.findings.get("universal", [])],
        failures=len(suite.failures),
        misclassified_seeds=[source_row(suite.data, row) for row in wrong_rows],
        search_seconds=run.search_seconds,
    )


def broken_within(breaks: list[Break], radius: float) -> int:
    """Return how many inputs have a stored failure within the radius."""
    return sum(nearest.distance <= radius * DISTANCE_ALLOWANCE for nearest in breaks)


def robustness(suite: Suite, result: AttackResult | AuditResult) -> str:
    """Say how many inputs stood up to the attack. One that was not attacked is not among them."""
    target = target_name(suite)
    outcome = "unbroken" if target is None else f"not driven to {target}"
    if suite.data["correct"] is not None and not suite.has_partial_answers:
        outcome = f"correct and {outcome}"
    # An input whose label is the target cannot be driven there, so it leaves nothing open.
    on_target = count_standings(suite)[Standing.ON_TARGET]
    withstood = result.withstood + on_target
    result = replace(result, withstood=withstood, unattacked=result.unattacked - on_target)
    inputs = wording.count(result.inputs, "input")
    text = f"{withstood:,} of {inputs} {wording.are(withstood)} {outcome}"
    if undecided := wording.unfinished(result.unattacked, result.unknown):
        text += f" after the attack, and {undecided}. That leaves {unbroken_share(result)}."
    else:
        text += f" ({unbroken_share(result)})."
    low, high = result.interval
    return (
        f"{text} For other inputs like these, expect {100 * low:.1f} to {100 * high:.1f} % against "
        "the same attack, with 95 % confidence."
    )


def unbroken_share(tally: AttackResult | AuditResult | ClassTally) -> str:
    """Return the share that is correct and unbroken, as a range if some have no verdict."""
    lowest = wording.percent(tally.withstood, tally.inputs)
    highest = wording.percent(not_failing(tally), tally.inputs)
    return highest if lowest == highest else f"{lowest} to {highest}"


def by_attack(suite: Suite, result: AttackResult) -> list[list[str]]:
    """Return a row for each attack: the inputs that it broke, and their medians."""
    region, rows = RegionText.of(suite), []
    for name, inputs in Counter(nearest.attack for nearest in result.breaks).most_common():
        breaks = [nearest for nearest in result.breaks if nearest.attack == name]
        distance = median(nearest.distance for nearest in breaks)
        queries = median(nearest.queries for nearest in breaks)
        rows.append([name, f"{inputs:,}", region.distance(distance), f"{queries:,.0f}"])
    return rows


def similarity(result: AttackResult) -> str:
    """Say how like their seeds the failing texts are, or nothing if that was not checked."""
    if not (found := result.similarities):
        return ""
    return (
        f"The failing texts have a median similarity of {median(found):.2f} to their seeds, and "
        f"the least is {min(found):.2f}."
    )


def universal(suite: Suite, perturbation: Universal) -> str:
    if perturbation.views is not None:
        return patch_success(suite, perturbation)
    return (
        f"{perturbation.attack} made one change for all inputs. It broke {perturbation.broken:,} "
        f"of {perturbation.unseen:,} correct inputs that it had not seen, where random noise of "
        f"its size broke {perturbation.broken_by_noise:,}."
    )
