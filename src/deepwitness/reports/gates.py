"""The gates that a run was given. Each is met, missed, or undecided for lack of work."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deepwitness.core.results import Coverage
from deepwitness.options.declaration import declarations
from deepwitness.options.runtime import GateOptions
from deepwitness.reports import wording
from deepwitness.reports.documents import FAILED, PASSED, Row
from deepwitness.reports.seeds import Standing, count_standings
from deepwitness.suite.reader import Suite


@dataclass(frozen=True)
class Gates:
    """Each entry names a gate's option, and says why the gate did not pass."""

    missed: list[str]
    undecided: list[str] = field(default_factory=list)


def check_gates(suite: Suite, criteria: dict[str, Coverage]) -> Gates:
    """Check the gates of a suite's last run."""
    settings, counts = suite.runs[-1].settings, count_standings(suite)
    options = GateOptions.of(settings)
    gates = Gates(missed_gates(criteria, len(suite.failures), settings))
    if (most := options.max_failures) is not None and len(suite.failures) <= most:
        if len(suite.seeds) < suite.data["inputs"] and suite.runs[-1].command != "combine":
            gates.undecided.append(
                f"not every input was run, so --max-failures {most} is not shown"
            )
        elif counts[Standing.MISCLASSIFIED] == counts.total():
            gates.undecided.append(f"--max-failures {most} has no correct seed to judge")
        elif unfinished := _unfinished(counts):
            gates.undecided.append(f"{unfinished}, so --max-failures {most} is not shown")
    if (least := options.min_robust) is not None:
        _check_robust(gates, counts, suite.data["inputs"], least)
    if (least := options.min_accuracy) is not None:
        _check_accuracy(gates, suite.data["correct"], suite.data["inputs"], least)
    return gates


def missed_gates(
    criteria: dict[str, Coverage], failures: int, settings: Mapping[str, Any]
) -> list[str]:
    """Return the missed gates on coverage and failures, which tests of Python code have too."""
    missed, options = [], GateOptions.of(settings)
    if (least := options.fail_under) is not None:
        for key, tally in criteria.items():
            if tally.total is None:
                continue
            reachable = tally.total - tally.unreachable
            if 100 * tally.covered < least * reachable:
                share = wording.percent(tally.covered, reachable)
                missed.append(f"{key} is at {share}, below --fail-under {least:g}")
    if (most := options.max_failures) is not None and failures > most:
        missed.append(f"{wording.count(failures, 'failure')}, above --max-failures {most}")
    return missed


def gate_rows(
    missed: Sequence[str], settings: Mapping[str, Any], undecided: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield a JUnit test for each gate. An undecided one fails, since a skipped test would pass."""
    unmet = [*missed, *(f"Undecided: {gate}" for gate in undecided)]
    for gate_option in declarations(GateOptions):
        if (value := settings.get(gate_option.name)) is not None:
            flag = gate_option.flag
            own = "; ".join(gate for gate in unmet if flag in gate)
            yield "gates", flag, FAILED if own else PASSED, own or f"{flag} {value:g} is met."


def _check_robust(gates: Gates, counts: Counter[Standing], inputs: int, least: float) -> None:
    at_most = inputs - counts[Standing.MISCLASSIFIED] - counts[Standing.BROKEN]
    shown = counts[Standing.PROVED] + counts[Standing.WITHSTOOD] + counts[Standing.ON_TARGET]
    if 100 * at_most < least * inputs:
        share = wording.percent(at_most, inputs)
        gates.missed.append(f"robust accuracy is at most {share}, below --min-robust {least:g}")
    elif 100 * shown < least * inputs:
        why = _unfinished(counts) or "not every input was reached"
        gates.undecided.append(f"{why}, so --min-robust {least:g} is not shown")


def _check_accuracy(gates: Gates, correct: int | None, inputs: int, least: float) -> None:
    if correct is None:
        gates.undecided.append(f"not every input was run, so --min-accuracy {least:g} is not shown")
    elif 100 * correct < least * inputs:
        share = wording.percent(correct, inputs)
        gates.missed.append(f"accuracy is {share}, below --min-accuracy {least:g}")


def _unfinished(counts: Counter[Standing]) -> str:
    return wording.unfinished(counts[Standing.UNATTACKED], counts[Standing.UNKNOWN])
