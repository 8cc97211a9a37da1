"""Figures and sentences that the terminal and the HTML report share."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.core.answers import answer_text
from deepwitness.core.results import Coverage, TestResult
from deepwitness.core.source_rows import source_row
from deepwitness.suite.database import FILE_NAME
from deepwitness.suite.records import Case

if TYPE_CHECKING:
    from deepwitness.suite.reader import Suite

STOP_REASONS = {
    "complete": "no requirement is open, and no search is left to do",
    "budget": "the time budget was spent",
    "max-steps": "the step limit was reached",
    "queries": "the queries were spent",
    "until": "it had reached what --until asked for",
    "exhausted": "the generator had nothing left to try",
    "interrupted": "it was interrupted",
    "error": "the user's code went wrong",
    "unfinished": "it was killed, or is still running",
}
NORMS = {"linf": "L-infinity", "l2": "L2", "l1": "L1", "l0": "L0"}
PICKLES = ("pkl", "pickle", "joblib")


def percent(part: int, whole: int | None) -> str:
    """Only all is 100 %, and only none is 0 %."""
    if not whole:
        return "n/a"
    share = 100 * part / whole
    return f"{min(max(share, 0.01), 99.99) if 0 < part < whole else share:.2f} %"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[object], shown: int) -> str:
    return ", ".join(map(str, items[:shown])) + (", ..." if len(items) > shown else "")


def coverage(tally: Coverage) -> str:
    if tally.total is None:
        return f"{tally.covered:,} distinct"
    text = f"{percent(tally.covered, tally.total)} covered"
    if tally.unreachable:
        reachable = percent(tally.covered, tally.total - tally.unreachable)
        text += f" ({reachable} of those not proved unreachable)"
    if sample := tally.sample:
        text += (
            f", in a sample of {sample.size:,} of {sample.population:,} neurons; of all, "
            f"{100 * sample.low:.1f} to {100 * sample.high:.1f} % with 95 % confidence"
        )
    return text


def accuracy(correct: int | None, inputs: int) -> str:
    if correct is None:
        return f"{count(inputs, 'input')}; accuracy not measured"
    return f"{correct:,} of {count(inputs, 'input')} correct ({percent(correct, inputs)})"


def valid_range(bounds: list[Any] | None) -> str:
    if bounds is None:
        return "not known"
    text = f"{np.min(bounds[0]):g} to {np.max(bounds[1]):g}"
    return f"per column, within {text}" if np.ndim(bounds[0]) else text


def region(description: dict[str, Any]) -> str:
    norm, radius = description.get("norm"), description["radius"]
    if description["kind"] == "relations":
        limits = [f"{name} {limit:g}" for name, limit in description["built_in"].items()]
        text = f"the relations {', '.join([*limits, *(f['name'] for f in description['own'])])}"
    elif description["kind"] == "latent":
        text = f"radius {radius:g} in the latent space of {description['decoder']['name']}"
    elif description["kind"] == "edits":
        what = (
            "places"
            if "typos" not in description["edits"] and not description["synonyms"]
            else "words"
        )
        most = f"{100 * radius:g} % of the" if description["relative"] else f"{radius:g}"
        text = f"{' and '.join(description['edits'])} in up to {most} {what}"
    elif description.get("of_signal"):
        decibels = -20 * math.log10(radius or 1e-99)
        text = f"noise {decibels:.4g} dB below the signal, or {radius:.3g} of it in L2"
    elif description["kind"] == "flow":
        text = f"a flow of up to {radius:g} pixels"
    elif description.get("relative"):
        text = f"{NORMS[description['norm']]} radius {100 * radius:.6g} % of each feature's range"
    else:
        text = f"{NORMS[description['norm']]} radius {radius:.6g}"
    if frozen := description.get("frozen"):
        text += f", with {count(len(frozen), 'feature')} frozen"
    if norm == "linf" and (levels := description["levels"]):
        steps = round(description["effective_radius"] * levels)
        text += f" ({steps}{'' if levels == 1 else f'/{levels}'} on the data's grid)"
    return text


def failures(result: TestResult) -> str:
    judged = result.inputs - len(result.misclassified_seeds)
    if not judged:
        return "None can be judged, because every seed is misclassified already."
    left = unfinished(result.unattacked, result.unknown)
    if not result.failures and left:
        return f"None found, but {left}."
    if not result.failures and len(result.robust_seeds) < judged:
        return "None found, which does not prove that there are none."
    if not result.failures:
        return "None found."
    return (
        f"{count(result.failures, 'failing test')}, near {len(result.failing_seeds):,} of "
        f"{count(judged, 'correct seed' if result.correct == judged else 'seed')} "
        f"({result.distinct_failures:,} distinct by seed and outcome)"
    ) + (f"; {left}." if left else ".")


def unfinished(unattacked: int, unknown: int) -> str:
    """Return a clause about the seeds that have no verdict, or nothing if there are none."""
    clauses = []
    if unattacked:
        verb = "was" if unattacked == 1 else "were"
        clauses.append(f"{count(unattacked, 'seed')} {verb} not attacked")
    if unknown:
        verb = "is" if unknown == 1 else "are"
        cause = "for near ties or outputs that were not finite"
        clauses.append(f"{count(unknown, 'seed')} {verb} unknown, {cause}")
    return " and ".join(clauses)


def failure(case: Case, classes: Sequence[str]) -> str:
    kind = "Output" if isinstance(case.expected, tuple) else "Label"
    wanted, observed = (answer_text(value, classes) for value in (case.wanted, case.observed))
    if "expected" in case.details:
        return f"{kind} {observed}, against {wanted}"
    if "broken" in case.details:
        return f"{case.details['broken']} does not hold ({kind.lower()} {observed})"
    if "draws" in case.details:
        kept = f"{case.details['kept']} of {case.details['draws']} draws"
        return f"{kind} {wanted} is kept in {kept} (p = {case.details['p_value']:.1g})"
    return f"{kind} {wanted} " + ("stays" if wanted == observed else f"becomes {observed}")


def validity(result: TestResult) -> str:
    assert result.valid is not None
    valid, totals = result.valid, {key: own.total for key, own in result.criteria.items()}
    shares = [
        f"{percent(number, totals[key]) if totals[key] else f'{number:,}'} of {key}"
        for key, number in valid.covered.items()
    ]
    return (
        f"{valid.tests:,} of {count(result.tests, 'test')} are valid by {valid.filter}. "
        + f"They cover {', '.join(shares)}. " * bool(shares)
        + f"Of them {valid.failures:,} fail ({valid.distinct_failures:,} distinct)."
    )


def misclassified(rows: list[int], shown: int = 10) -> str:
    where = f"{'row' if len(rows) == 1 else 'rows'} {listed(rows, shown)}"
    return f"{count(len(rows), 'seed')} misclassified already, not counted as failing ({where})."


def stop(result: TestResult) -> str:
    return (
        f"after {result.search_seconds:.1f} s and {count(result.steps, 'step')}, "
        f"because {STOP_REASONS[result.stop_reason]}"
    )


def origin(suite: Suite, case: Case) -> str:
    """Where its seed stands in the user's data."""
    files, row = suite.data.get("files"), suite.row(case)
    return str(files[row]) if files and row < len(files) else f"row {source_row(suite.data, row)}"


def replay_command(suite: Suite, case: Case | None = None) -> str:
    """To be run in the suite's folder."""
    place = "." if suite.file.name == FILE_NAME else suite.file.name
    if (location := suite.model["location"]) is None:
        return f"deepwitness.replay({place!r}, model=model{f', case={case.id}' if case else ''})"
    code = [suite.oracle.get("holds"), *(own.get("own") for own in suite.regions.values())]
    code += [own.get("decoder", {}).get("location") for own in suite.regions.values()]
    trust = " --trust" * (
        any(code) or location.rpartition(".")[2] in PICKLES or ":" in location[2:]
    )
    return f"deepwitness replay {shlex.quote(place)}{f' --case {case.id}' if case else ''}{trust}"
