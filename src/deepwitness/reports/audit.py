"""The result of `audit`, read from its suite, in which each stage is a run of its own."""

from dataclasses import fields

import torch

from deepwitness.core.region import Ball
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult, Clause, Stage
from deepwitness.core.results.stress import StressResult
from deepwitness.core.source_rows import inputs_not_run
from deepwitness.core.text import TEXT
from deepwitness.reports import etsi, wording
from deepwitness.reports.attacks import broken_within, summarise_attack
from deepwitness.reports.classes import by_class
from deepwitness.reports.gates import Gates
from deepwitness.reports.proved_pixels import certified_pixel_accuracy
from deepwitness.reports.robustness_answers import open_questions
from deepwitness.reports.seeds import robust_seeds
from deepwitness.reports.stress import check_stressed, stress_of_audit
from deepwitness.suite.reader import Suite
from deepwitness.suite.stress_record import SUBFOLDER

STOP_PRIORITY = (*wording.CUT_SHORT, "budget", "max-steps", "exhausted", "complete")
"""An audit's stop reason is the first of these that any of its stages has."""


def summarise_audit(suite: Suite) -> AuditResult:
    attack, stages = summarise_attack(suite), _stages(suite)
    (region,) = suite.regions.values()
    # Each row holds a radius, and how many inputs are unbroken and proved robust within it.
    curve: list[list[float]] = [[0.0, attack.correct, attack.correct]]
    if "edits" in region:
        radii = [radius for radius, _ in attack.curve]
    else:
        radii = Ball.from_description(region, torch.zeros(0)).smaller_radii()
    for radius in radii[1:]:
        unbroken = attack.correct - broken_within(attack.breaks, radius)
        curve.append([radius, unbroken, len(robust_seeds(suite, radius))])
    stress, stop_reasons = stress_of_audit(suite), [stage.stop_reason for stage in stages]
    clauses = etsi.clauses(suite, attack, stress)
    audit_fields = {field.name for field in fields(AuditResult)}
    shared = {name: value for name, value in vars(attack).items() if name in audit_fields}
    if stress and stress.stop_reason == "interrupted":
        stop_reasons.append(stress.stop_reason)
    missed, undecided = _stress_gate(suite, stress)
    shared.update(
        curve=curve,
        passed=attack.passed and not missed and not undecided,
        missed_gates=[*attack.missed_gates, *missed],
        undecided_gates=[*attack.undecided_gates, *undecided],
        stop_reason=min(stop_reasons, key=STOP_PRIORITY.index),
        search_seconds=sum(stage.seconds for stage in stages),
    )
    return AuditResult(
        **shared,
        distinct_failures=suite.distinct_failures,
        classes=by_class(suite),
        untested=[
            *_not_stressed(suite, stress),
            *_untested(suite, attack, stages, clauses, stress),
        ],
        clauses=clauses,
        stages=stages,
        certified_pixel_accuracy=certified_pixel_accuracy(suite),
        stress=stress,
    )


def _stress_gate(suite: Suite, stress: StressResult | None) -> tuple[list[str], list[str]]:
    """Return `--min-stressed` among the missed gates, among the undecided ones, or in neither."""
    minimum = suite.runs[-1].settings.get("min_stressed")
    if minimum is None or inputs_not_run(suite.data):  # The attack's gates then include it.
        return [], []
    gates, stressed = Gates([]), stress.stressed if stress else None
    check_stressed(gates, stressed, minimum, bool(stress and stress.labelled))
    return gates.missed, gates.undecided


def _not_stressed(suite: Suite, stress: StressResult | None) -> list[str]:
    """Return a sentence if the natural conditions were left out, wholly or in part."""
    if "no_stress" not in suite.checks:  # An earlier release had none.
        return []
    if stress is None:
        missing = f"the folder {SUBFOLDER} beside the suite has no results for this model and data"
        return [f"No natural condition is reported: {suite.checks['no_stress'] or missing}."]
    if stress.stressed is None and stress.strengths:
        return ["Not every input was run under every natural condition."]
    return []


def _stages(suite: Suite) -> list[Stage]:
    """Return the stages that ran since the audit was last resumed."""
    stages: list[Stage] = []
    for run in suite.runs:
        name, stop_reason = run.settings["stage"], run.stop_reason or "unfinished"
        if name == suite.runs[0].settings["stage"]:
            stages.clear()
        stages.append(Stage(name=name, seconds=run.search_seconds, stop_reason=stop_reason))
    return stages


def _untested(
    suite: Suite,
    attack: AttackResult,
    stages: list[Stage],
    clauses: list[Clause],
    stress: StressResult | None,
) -> list[str]:
    """Return a sentence for each thing that the audit did not or could not test."""
    gaps = []
    if not any(s.name == "search" and s.stop_reason not in wording.CUT_SHORT for s in stages):
        gaps.append("The audit was cut short, and did not go through all its stages.")
    if suite.checks["no_proofs"]:
        gaps.append("No proof was tried, so no input is known to be robust.")
    if suite.data.get("medium") == TEXT:
        gaps.append("The edits were chosen greedily, so others may still make a text fail.")
    elif "gradients" not in suite.checks["offers"]:
        gaps.append("The model gives no gradients, and attacks without them are weaker.")
    if not attack.criteria:
        gaps.append("No coverage was measured, because the model shows no neurons.")
    not_run = sum(not clause.run for clause in clauses)
    return [
        *gaps,
        *open_questions(suite, attack.criteria, was_stressed=bool(stress and stress.rows)),
        f"{not_run} of the {len(clauses)} methods in ETSI TR 104 066 were not run.",
    ]
