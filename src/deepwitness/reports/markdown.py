"""The summary of a suite in Markdown, for a pull request."""

from deepwitness.reports import attacks, digest, wording
from deepwitness.reports.classes import by_class
from deepwitness.reports.documents import markdown
from deepwitness.suite.reader import Suite

CLASSES_SHOWN = 5


def render(suite: Suite, result: digest.Stored) -> str:
    table = [["weakest classes", "inputs", "unbroken", "often taken for"]]
    table += [
        [tally.label, f"{tally.inputs:,}", attacks.unbroken_share(tally), tally.becomes or ""]
        for tally in by_class(suite)[:CLASSES_SHOWN]
        if tally.withstood < tally.inputs and suite.runs[-1].command != "radius"
    ]
    verdict = digest.verdict_of(suite, result)
    missed, undecided = [], []
    if not isinstance(result, digest.Proofs):
        missed = result.missed_gates
        undecided = [("Gate undecided", f"{gate}.") for gate in result.undecided_gates]
    title = f"{suite.runs[-1].command}: {wording.model_name(suite)}"
    lines = [*undecided, *verdict.lines(), *digest.further_figures(suite, result)]
    return markdown(
        title, missed, lines, table, result.notes, [verdict.headline, verdict.explanation]
    )
