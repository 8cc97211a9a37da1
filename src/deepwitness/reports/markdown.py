"""A summary for a pull request."""

from deepwitness.reports import attacks, digest
from deepwitness.reports.classes import by_class
from deepwitness.reports.documents import markdown
from deepwitness.suite.reader import Suite

CLASSES_SHOWN = 5


def render(suite: Suite, result: digest.Stored) -> str:
    weak = [
        [own.label, f"{own.inputs:,}", attacks.unbroken_share(own), own.becomes or ""]
        for own in by_class(suite)[:CLASSES_SHOWN]
        if own.robust - own.unattacked < own.inputs
    ]
    undecided = [("Gate undecided", f"{gate}.") for gate in getattr(result, "undecided_gates", ())]
    return markdown(
        f"{suite.runs[-1].command}: {digest.model_name(suite)}",
        getattr(result, "missed_gates", ()),
        [*undecided, *digest.lines(suite, result)],
        [["weakest classes", "inputs", "unbroken", "most often become"], *weak],
        result.notes,
    )
