"""Any suite's result, and the few lines that say what it found."""

from collections.abc import Callable
from typing import TypeAlias

from deepwitness.core.results import (
    AttackResult,
    AuditResult,
    CombineResult,
    CoverResult,
    RadiusResult,
    TestResult,
    VerifyResult,
)
from deepwitness.reports import attacks, audit, proofs, summary, wording
from deepwitness.suite.reader import Suite

Proofs: TypeAlias = VerifyResult | RadiusResult
Stored: TypeAlias = CoverResult | TestResult | CombineResult | AttackResult | AuditResult | Proofs


def summarise(suite: Suite) -> Stored:
    """What its last command returned."""
    searched = summary.summarise_test if suite.regions else summary.summarise_cover
    by_command: dict[str, Callable[[Suite], Stored]] = {
        "attack": attacks.summarise_attack,
        "audit": audit.summarise_audit,
        "combine": summary.summarise_combine,
        "radius": proofs.summarise_radius,
        "verify": proofs.summarise_verify,
    }
    return by_command.get(suite.runs[-1].command, searched)(suite)


def lines(suite: Suite, result: Stored) -> list[tuple[str, str]]:
    """Each with a label."""
    if isinstance(result, VerifyResult | RadiusResult):
        return proofs.sentences(result)
    covered = [(key, f"{wording.coverage(own)}.") for key, own in result.criteria.items()]
    if isinstance(result, AuditResult):
        answers = audit.answers(suite, result)
        said = [(own.label, " ".join([f"{own.headline}.", *own.details])) for own in answers]
        return [*said, *covered, ("Stopped", audit.stop(result))]
    said = [("Data", f"{wording.accuracy(suite.data['correct'], result.inputs)}.")]
    said += [("Region", wording.region(region)) for region in suite.regions.values()] + covered
    if isinstance(result, AttackResult):
        said += [("Robust", attacks.robustness(result))]
        said += [("Unbroken", attacks.evidence(result))] * bool(result.robust)
        return [*said, ("Stopped", attacks.stop(result))]
    if isinstance(result, TestResult):
        return [*said, ("Failures", wording.failures(result)), ("Stopped", wording.stop(result))]
    if isinstance(result, CombineResult):
        return [*said, ("Failures", f"{wording.count(result.failures, 'failing test')}.")]
    unfinished = result.stop_reason != "complete"
    return said + [("Stopped", wording.STOP_REASONS[result.stop_reason])] * unfinished


def model_name(suite: Suite) -> str:
    """Without its folders."""
    return str(suite.model["name"].replace("\\", "/").rstrip("/").split("/")[-1])
