"""Figures and phrases that the terminal and the reports share."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepwitness.core.answers import Answer, answer_text
from deepwitness.core.registry import is_in_file
from deepwitness.core.results.coverage import Coverage
from deepwitness.core.results.generation import TestResult
from deepwitness.core.source_rows import source_row
from deepwitness.core.task import answer_texts
from deepwitness.reports import metric_text
from deepwitness.reports.region_text import RegionText
from deepwitness.suite.database import FILE_NAME
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

STOP_REASONS = {
    "complete": "there was nothing left to do",
    "budget": "the time budget was spent",
    "max-steps": "the step limit was reached",
    "queries": "the queries were spent",
    "until": "it had reached what --until asked for",
    "exhausted": "the generator had nothing left to try",
    "interrupted": "it was interrupted",
    "error": "of an error",
    "unfinished": "it was killed, or is still running",
}
"""Each completes "It stopped because ..."."""
CUT_SHORT = "interrupted", "unfinished", "error"
"""The stop reasons of a run that ended neither by itself nor at one of its limits."""
NORMS = {"linf": "L-infinity", "l2": "L2", "l1": "L1", "l0": "L0"}
CRITERION_TITLES = {
    "nc": "Neuron coverage",
    "kmnc": "k-multisection neuron coverage",
    "nbc": "Neuron boundary coverage",
    "snac": "Strong neuron activation coverage",
    "tknc": "Top-k neuron coverage",
    "tknp": "Top-k neuron patterns",
    "lsc": "Likelihood-based surprise adequacy",
    "dsc": "Distance-based surprise adequacy",
    "bfc": "Bayesian-network feature coverage",
    "bfdc": "Bayesian-network feature-dependence coverage",
    "lstm-bc": "LSTM boundary coverage",
    "lstm-sc": "LSTM step-wise coverage",
    "lstm-tc": "LSTM temporal coverage",
}
PICKLE_SUFFIXES = ".pkl", ".pickle", ".joblib"
ROWS_LISTED = 10


def percent(part: int, whole: int | None) -> str:
    """Return a share. Only all of the whole shows as 100 %, and only none as 0 %."""
    if not whole:
        return "n/a"
    share = 100 * part / whole
    if 0 < part < whole:
        share = min(max(share, 0.01), 99.99)
    return f"{share:.2f} %"


def count(number: int, noun: str) -> str:
    """Return "1 test" or "1,200 tests"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def are(number: int) -> str:
    return "is" if number == 1 else "are"


def were(number: int) -> str:
    return "was" if number == 1 else "were"


def listed(items: Sequence[object], shown: int) -> str:
    """Return the first `shown` items with commas between them, and dots if there are more."""
    return ", ".join(map(str, items[:shown])) + (", ..." if len(items) > shown else "")


def model_name(suite: Suite) -> str:
    return without_folders(suite.model["name"])


def without_folders(path: str) -> str:
    """Return the last part of a path, which may have been written on another system."""
    return path.replace("\\", "/").rstrip("/").split("/")[-1]


def answer(suite: Suite, value: Answer) -> str:
    """Return a class by its name, if the suite knows one, or a regression's values."""
    return answer_text(value, suite.model.get("classes", []))


def answers(suite: Suite, case: Case) -> tuple[str, str]:
    """Return what is expected of a case, and what the model has answered."""
    if (task := suite.described_task) is None:
        return answer(suite, case.wanted), answer(suite, case.observed)
    return answer_texts(task, case.wanted, case.observed, suite.model.get("classes", []))


def misclassification(suite: Suite, seed: Case) -> str:
    """Return what is wrong with the answer for an unchanged input."""
    expected, observed = answers(suite, seed)
    return f"Label {expected}, taken for {observed}"


def criterion(key: str) -> str:
    """Return a coverage criterion's title, such as "Neuron coverage (nc)"."""
    return f"{CRITERION_TITLES.get(key.partition(':')[0], 'Coverage')} ({key})"


def coverage(tally: Coverage) -> str:
    """Return a phrase such as "93.60 % covered", or a count for a criterion without a total."""
    if tally.total is None:
        return f"{tally.covered:,} distinct"
    text = f"{percent(tally.covered, tally.total)} covered"
    if tally.unreachable:
        reachable = percent(tally.covered, tally.total - tally.unreachable)
        text += f" ({reachable} of those not proved unreachable)"
    if sample := tally.sample:
        text += f", in a sample of {sample.size:,} of {sample.population:,} {sample.unit}; "
        if sample.unit == "regions":
            return f"{text}the others were not measured"
        text += (
            f"for all neurons that means {100 * sample.low:.1f} to {100 * sample.high:.1f} % "
            "with 95 % confidence"
        )
    return text


def accuracy(correct: int | None, inputs: int, metrics: Mapping[str, float] | None) -> str:
    """Return how well the model does on the unchanged inputs, by the task's own measure."""
    if metrics and metric_text.says_more_than_accuracy(metrics):
        return f"{count(inputs, 'input')}, {metric_text.figures(metrics)}"
    if correct is None:
        return f"{count(inputs, 'input')}; accuracy not measured"
    return f"{correct:,} of {count(inputs, 'input')} correct ({percent(correct, inputs)})"


def valid_range(bounds: list[Any] | None) -> str:
    """Return the range of the inputs, whose two `bounds` are numbers or lists by column."""
    if bounds is None:
        return "not known"
    text = f"{np.min(bounds[0]):g} to {np.max(bounds[1]):g}"
    return f"per column, within {text}" if np.ndim(bounds[0]) else text


def region(description: dict[str, Any], radius_text: str | None = None) -> str:
    """Return the changes that a region allows, with the radius in the user's own spelling."""
    return str(RegionText(description, radius_text))


def failures(result: TestResult) -> str:
    """Return a sentence on the failing tests, which never implies that there are no others."""
    judged = result.inputs - len(result.misclassified_seeds)
    if not judged:
        return "None can be judged, because the model is wrong on every input as it is."
    undecided = unfinished(result.unattacked, result.unknown)
    if result.failures:
        seeds = count(judged, "correct input" if result.correct == judged else "input")
        text = (
            f"{count(result.failures, 'failing test')}, near {len(result.failing_seeds):,} of "
            f"{seeds} ({result.distinct_failures:,} distinct by input and outcome)"
        )
        return f"{text}; {undecided}." if undecided else f"{text}."
    if undecided:
        return f"None found, but {undecided}."
    if len(result.robust_seeds) < judged:
        return "None found, which does not prove that there are none."
    return "None found."


def unfinished(unattacked: int, unknown: int) -> str:
    """Return a clause about the inputs that have no verdict, or nothing if there are none."""
    clauses = []
    if unattacked:
        clauses.append(f"{count(unattacked, 'input')} {were(unattacked)} not attacked")
    if unknown:
        cause = "for near ties or outputs that were not finite"
        clauses.append(f"{count(unknown, 'input')} {are(unknown)} unknown, {cause}")
    return " and ".join(clauses)


def failure(suite: Suite, case: Case) -> str:
    """Return how a test fails, such as "Label cat becomes dog". Its oracle decides the form."""
    task, (wanted, observed) = suite.described_task, answers(suite, case)
    kind = "Output" if isinstance(case.expected, tuple) else "Label"
    if task is not None:
        kind = "Answer"
        if suite.oracle.get("keeps_labels", True) and case.has_own_answer:
            words = task.failure_text(case.observed, case.wanted, suite.model.get("classes", []))
            return words[:1].upper() + words[1:]
    details = case.details  # Their keys show the oracle: other models, a property, or random draws.
    if "expected" in details:
        closeness = {True: ": a near tie", False: ": a real change", None: ""}
        return f"{kind} {observed}, against {wanted}{closeness[details.get('near_tie')]}"
    if "broken" in details:
        return f"{details['broken']} does not hold ({kind.lower()} {observed})"
    if "draws" in details:
        draws = f"{details['kept']} of {details['draws']} draws"
        return f"{kind} {wanted} is kept in {draws} (p = {details['p_value']:.1g})"
    return f"{kind} {wanted} " + ("stays" if wanted == observed else f"becomes {observed}")


def validity(result: TestResult) -> str:
    """Return the figures for only those tests that the validity filter accepts."""
    valid = result.valid
    assert valid is not None
    shares = []
    for key, covered in valid.covered.items():
        total = result.criteria[key].total
        shares.append(f"{percent(covered, total)} of {key}" if total else f"{covered:,} of {key}")
    text = f"{valid.tests:,} of {count(result.tests, 'test')} are valid by {valid.filter}. "
    if shares:
        text += f"They cover {', '.join(shares)}. "
    return f"{text}Of them, {valid.failures:,} fail ({valid.distinct_failures:,} distinct)."


def rows(numbers: Sequence[int]) -> str:
    """Return "row 3" or "rows 3, 8, ..."."""
    return f"{'row' if len(numbers) == 1 else 'rows'} {listed(numbers, ROWS_LISTED)}"


def on_a_sample(headline: str, inputs: int, not_run: int) -> str:
    """Return a headline that says first if `--budget` allowed only a sample of the inputs."""
    if not not_run:
        return headline
    sample = f"The budget allowed only a sample: {inputs:,} of the {inputs + not_run:,} inputs."
    return f"{sample} On those, {headline[0].lower()}{headline[1:]}"


def origin(suite: Suite, case: Case) -> str:
    """Return the file or the row of the user's data that a test was made from."""
    files, row = suite.data.get("files"), suite.row(case)
    return str(files[row]) if files and row < len(files) else f"row {source_row(suite.data, row)}"


def replay_command(suite: Suite, case: Case | None = None) -> str:
    """Return the command that replays a suite, or one case of it, in the suite's folder."""
    path = "." if suite.file.name == FILE_NAME else suite.file.name
    if suite.model["location"] is None:  # The model was a Python object.
        return f"deepwitness.replay({path!r}, model=model{f', case={case.id}' if case else ''})"
    command = f"deepwitness replay {shlex.quote(path)}"
    if case:
        command += f" --case {case.id}"
    return f"{command} --trust" if _runs_user_code(suite) else command


def _runs_user_code(suite: Suite) -> bool:
    location = suite.model["location"]
    # The colon of FILE.py:NAME counts, but not that of a Windows drive.
    if location.endswith(PICKLE_SUFFIXES) or ":" in location[2:] or suite.oracle.get("holds"):
        return True
    methods = [suite.oracle["name"], suite.task_record["name"], *(c.name for c in suite.criteria)]
    methods += [value for value in suite.task_record["parameters"].values() if type(value) is str]
    if any(map(is_in_file, methods)):
        return True
    regions = suite.regions.values()
    if any("learned" not in function for region in regions for function in region.get("own", ())):
        return True
    return any(region.get("decoder", {}).get("location") for region in regions)
