"""The verdict of `cover`, and of a suite that was combined from such runs."""

from deepwitness.core.results.coverage import CombineResult, CoverResult
from deepwitness.reports import measures, metric_text
from deepwitness.reports.verdict import (
    Answer,
    RunVerdict,
    coverage_sentences,
    cut_short,
    open_requirements,
    source_sentence,
)
from deepwitness.reports.wording import count, percent
from deepwitness.suite.reader import Suite


def coverage_verdict(suite: Suite, result: CoverResult | CombineResult) -> RunVerdict:
    """Return the verdict of a run that only measured the coverage of inputs as they are."""
    inputs = count(result.inputs, "input")
    if result.metrics and metric_text.says_more_than_accuracy(result.metrics):
        found = metric_text.figures(result.metrics)
        headline = f"On {inputs}, the model reaches {found}."
    elif result.correct is None:
        headline = f"The model was run on {inputs}, and its accuracy was not measured."
        found = "Coverage only"
    else:
        headline = f"The model is right on {result.correct:,} of {inputs}."
        found = f"{percent(result.correct, result.inputs)} accuracy"
    explanation = (
        "This run measured how much of the network these inputs exercise. It did not test "
        "robustness, and coverage does not show that a model is safe."
    )
    gaps = [
        *cut_short(result.stop_reason),
        "No changed input was tried, so nothing is known about how the model handles one.",
        *open_requirements(result.criteria),
    ]
    measured = [
        f"{measures.title(key)}: {measures.phrase(s)}." for key, s in result.measures.items()
    ]
    return RunVerdict(
        headline=headline,
        explanation=" ".join([explanation, *cut_short(result.stop_reason)]),
        tested=Answer(f"{inputs}, unchanged", [source_sentence(suite)]),
        found=Answer(found, [*coverage_sentences(result.criteria), *measured]),
        proved=Answer("Nothing", ["Measuring coverage involves no proofs."]),
        unknown=Answer("The model's robustness", gaps),
    )
