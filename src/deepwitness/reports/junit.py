"""JUnit XML, for a CI server: a test case for each gate, criterion and seed."""

from collections.abc import Iterator

from deepwitness.core.results import VerifyResult
from deepwitness.reports import digest, wording
from deepwitness.reports.documents import FAILED, PASSED, SKIPPED, Row, junit
from deepwitness.reports.gates import gate_rows
from deepwitness.reports.seeds import Standing, standings
from deepwitness.suite.reader import Suite

UNBROKEN = {
    Standing.MISCLASSIFIED: (SKIPPED, "It is misclassified as it is."),
    Standing.PROVED: (PASSED, "It is proved robust."),
    Standing.UNKNOWN: (SKIPPED, "It is unknown, for a near tie or outputs that were not finite."),
    Standing.ON_TARGET: (SKIPPED, "Its label is the target already."),
    Standing.UNATTACKED: (SKIPPED, "It was not attacked."),
    Standing.WITHSTOOD: (PASSED, "No failure was found, which proves nothing."),
}
"""The outcome and message of a seed without a failure."""


def render(suite: Suite, result: digest.Stored) -> str:
    rows = [*_figures(suite, result), *_seeds(suite, isinstance(result, VerifyResult))]
    seconds = sum(run.search_seconds for run in suite.runs)
    return junit(digest.model_name(suite), rows, seconds, result.notes)


def _figures(suite: Suite, result: digest.Stored) -> Iterator[Row]:
    summary = "\n".join(f"{label}: {text}" for label, text in digest.lines(suite, result))
    outcome = PASSED
    if isinstance(result, VerifyResult) and suite.claim and not result.passed:
        outcome = FAILED if result.verdict == "falsified" else SKIPPED
    cut = result.stop_reason in ("interrupted", "unfinished", "error")
    yield "run", suite.runs[-1].command, FAILED if cut else outcome, summary
    if not isinstance(result, digest.Proofs):
        yield from gate_rows(result.missed_gates, suite.runs[-1].settings, result.undecided_gates)


def _seeds(suite: Suite, verifying: bool) -> Iterator[Row]:
    """`radius` looks for a failure at any distance, so there none is a fault."""
    if not suite.regions or suite.runs[-1].command == "radius":
        return
    names = suite.model.get("classes", [])
    nearest = {case.seed: case for case in sorted(suite.failures, key=lambda case: -case.distance)}
    for seed, standing in standings(suite).items():
        if standing is Standing.BROKEN:
            case = nearest[seed]
            where = f"at distance {case.distance:.4g}, by {case.generator}"
            command = wording.replay_command(suite, case)
            outcome, message = FAILED, f"{wording.failure(case, names)} {where}.\n{command}"
        elif verifying and standing is Standing.MISCLASSIFIED:
            outcome, message = FAILED, UNBROKEN[standing][1]
        elif verifying and standing is not Standing.PROVED:
            outcome, message = SKIPPED, "It is undecided."
        else:
            outcome, message = UNBROKEN[standing]
        yield "seeds", wording.origin(suite, suite.cases[seed]), outcome, message
