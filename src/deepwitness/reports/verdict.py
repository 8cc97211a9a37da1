"""The verdict that opens a report: what was tested, found and proved, and what remains unknown.

It is written for a reader who knows no term of the field, and it never overstates. Only a proof
makes an input robust. An input for which no failure was found belongs to what remains unknown.
This file has its form, and the sentences that the verdicts of several commands share.
"""

from dataclasses import dataclass, field

from deepwitness.core.results.coverage import Coverage
from deepwitness.reports import metric_text, metrics, wording
from deepwitness.reports.wording import are, count, percent
from deepwitness.suite.reader import Suite


@dataclass(frozen=True)
class Answer:
    """The answer to one of the four questions: a short headline, and whole sentences."""

    headline: str
    details: list[str] = field(default_factory=list)
    alarming: bool = False


@dataclass(frozen=True)
class RunVerdict:
    headline: str
    """The one sentence for a reader who reads no further."""
    explanation: str
    tested: Answer
    found: Answer
    proved: Answer
    unknown: Answer
    inputs_by_state: dict[str, int] = field(default_factory=dict)
    """The sizes of the segments of the report's bar."""

    @property
    def answers(self) -> dict[str, Answer]:
        return {
            "Tested": self.tested,
            "Found": self.found,
            "Proved": self.proved,
            "Unknown": self.unknown,
        }

    def lines(self) -> list[tuple[str, str]]:
        """Return each answer as its label and one line of text."""
        return [
            (label, " ".join([f"{answer.headline}.", *answer.details]))
            for label, answer in self.answers.items()
        ]


def cut_short(stop_reason: str) -> list[str]:
    """Return a sentence if a run did not end in the usual way, and else none."""
    if stop_reason not in wording.CUT_SHORT:
        return []
    return [f"The run was cut short, because {wording.STOP_REASONS[stop_reason]}."]


def accuracy_sentence(suite: Suite) -> str:
    correct, inputs = suite.data["correct"], suite.data["inputs"]
    if metric_text.says_more_than_accuracy(measured := metrics.labelled_metrics(suite)):
        return f"Unchanged, they give {metric_text.figures(measured or {})}."
    if correct is not None:
        return f"Unchanged, the model gets {correct:,} of them right ({percent(correct, inputs)})."
    if suite.data.get("held_to_labels") or not suite.oracle.get("keeps_labels", True):
        return "The model's accuracy on them was not measured."
    return "Accuracy was not measured, and the model's own answers served as labels."


def source_sentence(suite: Suite) -> str:
    return f"They come from {wording.without_folders(suite.data['name'])}."


def coverage_sentences(criteria: dict[str, Coverage]) -> list[str]:
    return [f"{wording.criterion(key)}: {wording.coverage(c)}." for key, c in criteria.items()]


def open_requirements(criteria: dict[str, Coverage]) -> list[str]:
    return [
        f"{wording.criterion(key)}: {count(coverage.open, 'requirement')} {are(coverage.open)} "
        "neither covered nor proved unreachable."
        for key, coverage in criteria.items()
        if coverage.open
    ]
