"""The answers of a verdict on robustness: what was tested, found and proved, and what is open."""

from dataclasses import replace

from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.coverage import Coverage
from deepwitness.reports import stress_text, wording
from deepwitness.reports.classes import by_class, not_failing
from deepwitness.reports.region_text import RegionText
from deepwitness.reports.run_scope import (
    AroundSeeds,
    has_one_region,
    measures_robust_accuracy,
    only_proves,
    target_name,
)
from deepwitness.reports.seeds import SeedCounts, robust_seeds
from deepwitness.reports.verdict import (
    Answer,
    accuracy_sentence,
    coverage_sentences,
    open_requirements,
    source_sentence,
)
from deepwitness.reports.wording import are, count, were
from deepwitness.suite.reader import Suite

FEW_INPUTS = 30
"""With fewer inputs than this, the verdict warns that they say little about others."""


def what_was_tested(suite: Suite, criteria: dict[str, Coverage]) -> Answer:
    details = [source_sentence(suite), accuracy_sentence(suite)]
    if context := ", ".join(suite.context_names):
        details.append(f"Only {suite.model['input']} was changed in each, and not {context}.")
    region = RegionText.of(suite)
    if len(suite.regions) > 1:
        for region_id, seeds in suite.scopes.items():
            tested = f"{count(len(seeds), 'input')} {were(len(seeds))} tested"
            details.append(f"{tested} under {RegionText.of(suite, region_id)}.")
    elif not measures_robust_accuracy(suite):  # Otherwise the verdict has named the region.
        details.append(f"They were tested under {region}.")
    if statement := suite.oracle.get("statement"):
        statement = statement.replace("its seed's", "the original input's")
        details.append(f"A changed input fails if {statement}.")
    if (target := target_name(suite)) is not None:
        details.append(f"The attack aimed only at {target}. It sought no other failure.")
    details += coverage_sentences(criteria)
    if suite.runs[-1].command == "audit":
        warnings = len(suite.checks["warnings"])
        outcome = count(warnings, "warning") if warnings else "no warning"
        details.append(f"The check of the set-up gave {outcome}.")
    inputs = count(suite.data["inputs"], "input")
    is_plain_ball = region.region["kind"] == "ball" and not region.region.get("of_signal")
    if is_plain_ball and len(suite.regions) == 1:
        return Answer(f"{inputs}, {region.extent}", details)
    return Answer(inputs, details)


def what_was_found(suite: Suite, counts: SeedCounts) -> Answer:
    headline, details = "No failure", []
    if counts.broken:
        headline = f"Failures near {counts.broken:,} of {correct_inputs(suite, counts)}"
        tests = count(len(suite.failures), "failing test")
        details.append(f"The suite holds {tests}. Each was confirmed on the model itself.")
    elif counts.undecided:
        details.append("That does not prove that there is none.")
    if counts.misclassified:
        headline = headline if counts.broken else "No failure near a correct input"
        wrong = count(counts.misclassified, "input")
        verb = "gets nothing right" if suite.has_partial_answers else "is wrong"
        details.append(f"The model {verb} on {wrong} even without a change.")
    classes = by_class(suite) if counts.broken or counts.misclassified else []
    if len(classes) > 1:
        weakest = classes[0]
        failing = weakest.inputs - not_failing(weakest)
        wrong_or = f"{are(failing)} wrong or " if weakest.correct < weakest.inputs else ""
        details.append(
            f"The weakest class is {weakest.label}: {failing:,} of its "
            f"{count(weakest.inputs, 'input')} {wrong_or}can be made to fail."
        )
    return Answer(headline, details, alarming=bool(counts.broken) or not counts.correct)


def with_stress(found: Answer, result: AroundSeeds) -> Answer:
    """Add an audit's failures under natural conditions, which "No failure" must not hide."""
    if not (isinstance(result, AuditResult) and result.stress and result.stress.failing_seeds):
        return found
    headline = found.headline
    if not result.failures:
        headline += ", other than under natural conditions"
    details = [*found.details, stress_text.failing_inputs(result.stress)]
    return replace(found, headline=headline, details=details)


def what_was_proved(
    suite: Suite, counts: SeedCounts, result: AroundSeeds, criteria: dict[str, Coverage]
) -> Answer:
    region, details = RegionText.of(suite), []
    headline = "No input is proved robust"
    if counts.proved:
        inputs = count(counts.inputs, "input")
        headline = f"{counts.proved:,} of {inputs} {are(counts.proved)} robust"
        details.append("A proof shows that no allowed change makes these fail.")
        if not has_one_region(suite):
            details.append(f"That holds only for {region}.")
    elif obstacle := suite.checks.get("no_proofs"):
        details.append(f"No proof was tried: {obstacle}.")
    elif counts.undecided:
        details.append("A search that finds no failure is not a proof.")
    if reason := suite.findings.get("proofs_stopped"):
        details.append(f"The proofs stopped early, because {reason}.")

    smaller = suite.runs[-1].settings.get("until_radius")
    if isinstance(result, AuditResult):
        radii = [radius for radius, _, proved in result.curve[1:] if proved > counts.proved]
        smaller = max(radii, default=None)
    if smaller and (proved := len(robust_seeds(suite, smaller))) > counts.proved:
        details.append(
            f"Within the smaller {region.radius_name} {region.distance(smaller)}, "
            f"{count(proved, 'input')} {are(proved)} proved robust."
        )
    details += [
        f"{wording.criterion(key)}: no allowed input can meet "
        f"{count(coverage.unreachable, 'requirement')}."
        for key, coverage in criteria.items()
        if coverage.unreachable
    ]
    return Answer(headline, details)


def open_questions(
    suite: Suite, criteria: dict[str, Coverage], was_stressed: bool = False
) -> list[str]:
    """Return a sentence for each thing that a run around inputs has left unknown."""
    counts, gaps = SeedCounts.of(suite), []
    if only_proves(suite):
        if counts.undecided:
            gaps.append(
                "An undecided input has neither a proof nor a failure, so it may still fail."
            )
    else:
        if counts.left_out:
            gaps.append(unattacked_sentence(counts))
        if counts.on_target:
            gaps.append(
                f"The target is already the label of {count(counts.on_target, 'input')}, which "
                f"{were(counts.on_target)} therefore not attacked."
            )
        if counts.unbroken:
            gaps.append(
                f"No failure was found near {count(counts.unbroken, 'input')}, but that is no "
                "proof: a stronger attack may find one."
            )
        if counts.unknown:
            gaps.append(
                f"Near {count(counts.unknown, 'input')}, a test ended in a near tie, or gave "
                "outputs that were not finite."
            )
    gaps += open_requirements(criteria)
    if counts.inputs < FEW_INPUTS:
        gaps.append("So few inputs say little about others.")
    beside = " but for the natural conditions" if was_stressed else ""
    return [*gaps, f"Other inputs, and larger or other kinds of change{beside}, were not tested."]


def unattacked_sentence(counts: SeedCounts) -> str:
    inputs = f"{count(counts.left_out, 'input')} {were(counts.left_out)}"
    return f"{inputs} not attacked, or too briefly to count."


def correct_inputs(suite: Suite, counts: SeedCounts) -> str:
    """Return "38 correct inputs", without "correct" if no labels have shown that."""
    is_known = suite.data["correct"] == counts.correct and not suite.has_partial_answers
    return count(counts.correct, "correct input" if is_known else "input")
