"""The result and the verdict of any suite about a network, whichever command wrote it."""

from dataclasses import replace
from typing import TypeAlias

from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.coverage import CombineResult, CoverResult
from deepwitness.core.results.generation import TestResult
from deepwitness.core.results.proofs import RadiusResult, VerifyResult
from deepwitness.core.source_rows import inputs_not_run
from deepwitness.reports import attacks, audit, comparison, proofs, stress_text, summary, wording
from deepwitness.reports.coverage_verdict import coverage_verdict
from deepwitness.reports.proof_verdicts import question_verdict, radius_verdict
from deepwitness.reports.proved_pixels import pixel_lines
from deepwitness.reports.robustness_verdict import robustness_verdict
from deepwitness.reports.verdict import Answer, RunVerdict
from deepwitness.suite.reader import Suite

Proofs: TypeAlias = VerifyResult | RadiusResult
Stored: TypeAlias = CoverResult | TestResult | CombineResult | AttackResult | AuditResult | Proofs
"""A result that can be read back from a suite."""


def summarise(suite: Suite) -> Stored:
    """Return what the suite's last command returned."""
    match suite.runs[-1].command:
        case "attack":
            return attacks.summarise_attack(suite)
        case "audit":
            return audit.summarise_audit(suite)
        case "combine":
            return summary.summarise_combine(suite)
        case "radius":
            return proofs.summarise_radius(suite)
        case "verify":
            return proofs.summarise_verify(suite)
    return summary.summarise_test(suite) if suite.regions else summary.summarise_cover(suite)


def verdict_of(suite: Suite, result: Stored) -> RunVerdict:
    verdict = _verdict_on_inputs_run(suite, result)
    if not (not_run := inputs_not_run(suite.data)):
        return verdict
    left_out = f"{wording.count(not_run, 'input')} {wording.were(not_run)} not run"
    gaps = [f"In the sample: {verdict.unknown.headline}.", *verdict.unknown.details]
    return replace(
        verdict,
        headline=wording.on_a_sample(verdict.headline, suite.data["inputs"], not_run),
        unknown=Answer(left_out, gaps, alarming=True),
    )


def _verdict_on_inputs_run(suite: Suite, result: Stored) -> RunVerdict:
    if isinstance(result, RadiusResult):
        return radius_verdict(suite, result)
    if isinstance(result, VerifyResult) and suite.claim:
        return question_verdict(suite, result)
    if isinstance(result, CoverResult) or (isinstance(result, CombineResult) and not suite.regions):
        return coverage_verdict(suite, result)
    return robustness_verdict(suite, result)


def further_figures(suite: Suite, result: Stored) -> list[tuple[str, str]]:
    """Return what a specialist wants to know beyond the verdict, each line with a label."""
    lines = []
    if isinstance(result, AttackResult | AuditResult):
        lines.append(("Attack", attacks.robustness(suite, result)))
    if isinstance(result, AuditResult) and result.stress:
        lines.append(("Stress", stress_text.in_brief(result.stress)))
    if isinstance(result, AttackResult):
        lines += [("Universal", attacks.universal(suite, change)) for change in result.universal]
    if isinstance(result, VerifyResult) and result.inputs and not result.smoothing:
        share = wording.percent(result.proved or 0, result.inputs)
        counts = f"{result.proved:,} proved, {result.falsified:,} falsified, {result.unknown:,}"
        measure = "share that is proved" if suite.has_partial_answers else "certified accuracy"
        lines.append(("Inputs", f"{counts} unknown. The {measure} is {share}."))
    lines += pixel_lines(suite)
    if isinstance(result, TestResult):
        if result.distinct_failures:
            lines.append(("Failures", _distinct_failures(result)))
        if result.valid:
            lines.append(("Valid", wording.validity(result)))
        if result.comparison:
            lines += comparison.comparison_lines(result.comparison)
        lines += [("Relation", relation) for relation in result.relations]
        lines += [("Mildest", f"Row {f.row} fails under {f.change}.") for f in result.mildest[:1]]

    run = suite.runs[-1]
    if run.command == "combine":
        lines.append(("Origin", f"It was combined from {run.settings['suites']}."))
    elif run.command == "select":
        lines.append(("Origin", f"It was minimised from {run.settings['suite']}."))
    elif not isinstance(result, CoverResult | CombineResult):
        lines.append(("Stopped", _stop(suite, result)))
    return lines


def _distinct_failures(result: TestResult) -> str:
    """Return a sentence on the distinct failures, and on how many of them are valid."""
    text = f"{result.distinct_failures:,} distinct by input and outcome"
    if valid := result.valid:
        text += f", of which {valid.filter} accepts {valid.distinct_failures:,} as valid"
    return f"{text}."


def _stop(suite: Suite, result: TestResult | AttackResult | AuditResult | Proofs) -> str:
    """Return a sentence on when and why the run stopped."""
    effort = f"{result.search_seconds:.1f} s"
    if isinstance(result, AuditResult) and result.stages[1:]:
        stages = [
            f"The {stage.name} stage ran for {stage.seconds:.1f} s, until "
            f"{wording.STOP_REASONS[stage.stop_reason]}."
            for stage in result.stages[1:]
        ]
        return " ".join([f"The audit took {effort}.", *stages])
    if isinstance(result, AttackResult):
        effort += f" and {result.queries:,} queries"
    if isinstance(result, TestResult):
        effort += f" and {wording.count(result.steps, 'step')}"
    resumed = len(suite.runs) > 1 and not isinstance(result, AuditResult)
    run = f"The last of {len(suite.runs)} runs" if resumed else "The run"
    return f"{run} ended after {effort}, because {wording.STOP_REASONS[result.stop_reason]}."
