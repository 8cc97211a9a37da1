"""Checking a run's gates: the options, such as `--min-robust`, that set a threshold.

A gate is met, missed, or undecided because the run did too little to show that it is met.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deepwitness.core.results.coverage import Coverage, Estimate
from deepwitness.core.source_rows import inputs_not_run
from deepwitness.options.declaration import declarations
from deepwitness.options.runtime import GateOptions, StressGate
from deepwitness.reports import metric_text, metrics, wording
from deepwitness.reports.documents import FAILED, PASSED, Row
from deepwitness.reports.seeds import Standing, count_standings, standings
from deepwitness.suite.reader import Suite


@dataclass(frozen=True)
class Gates:
    """The gates that were not met. Each entry names a gate's option, and gives the reason."""

    missed: list[str]
    undecided: list[str] = field(default_factory=list)


def check_gates(suite: Suite, criteria: dict[str, Coverage]) -> Gates:
    """Check the gates of a suite's last run."""
    settings, counts = suite.runs[-1].settings, count_standings(suite)
    options = GateOptions.of(settings)
    drawn = {
        key: c.sample for key, c in criteria.items() if c.sample and c.sample.unit == "regions"
    }
    measured = {key: coverage for key, coverage in criteria.items() if key not in drawn}
    gates = Gates(missed_gates(measured, len(suite.failures), settings))
    if options.fail_under is not None:
        for key, sample in drawn.items():
            _check_drawn_regions(gates, key, sample, options.fail_under)
    if options.max_failures is not None and len(suite.failures) <= options.max_failures:
        _check_failures_were_sought(gates, suite, counts, options.max_failures)
    if options.min_robust is not None and suite.has_partial_answers:
        _check_attacked_metric(gates, suite, options.min_robust)
    elif options.min_robust is not None:
        _check_robust(gates, _among_correct(suite), suite.data["inputs"], options.min_robust)
    if options.min_accuracy is not None:
        check_accuracy(gates, metrics.labelled_metrics(suite), options.min_accuracy)
    return for_all_inputs(gates, suite)


def for_all_inputs(gates: Gates, suite: Suite) -> Gates:
    """Return the gates as they stand for all inputs, if `--budget` allowed only a sample of them.

    A sample settles nothing, except that there are too many failures.
    """
    if not (not_run := inputs_not_run(suite.data)):
        return gates
    settled = Gates([reason for reason in gates.missed if "--max-failures" in reason])
    why = f"{wording.count(not_run, 'input')} {wording.were(not_run)} not run"
    for option in [*declarations(GateOptions), *declarations(StressGate)]:
        value = suite.runs[-1].settings.get(option.name)
        if value is not None and not any(option.flag in reason for reason in settled.missed):
            settled.undecided.append(f"{why}, so {option.flag} {value:g} is not shown")
    return settled


def missed_gates(
    criteria: dict[str, Coverage], failures: int, settings: Mapping[str, Any]
) -> list[str]:
    """Return the missed gates on coverage and failures, which tests of Python code have too."""
    missed, options = [], GateOptions.of(settings)
    if (minimum := options.fail_under) is not None:
        for key, tally in criteria.items():
            if tally.total is None:
                continue
            reachable = tally.total - tally.unreachable
            if 100 * tally.covered < minimum * reachable:
                share = wording.percent(tally.covered, reachable)
                missed.append(f"{key} is at {share}, below --fail-under {minimum:g}")
    if (maximum := options.max_failures) is not None and failures > maximum:
        missed.append(f"{wording.count(failures, 'failure')}, above --max-failures {maximum}")
    return missed


def gate_rows(
    missed: Sequence[str], settings: Mapping[str, Any], undecided: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield a JUnit test for each gate. An undecided one fails, since a skipped test would pass."""
    unmet = [*missed, *(f"Undecided: {gate}" for gate in undecided)]
    for gate_option in [*declarations(GateOptions), *declarations(StressGate)]:
        if (value := settings.get(gate_option.name)) is not None:
            flag = gate_option.flag
            if reasons := [reason for reason in unmet if flag in reason]:
                yield "gates", flag, FAILED, "; ".join(reasons)
            else:
                yield "gates", flag, PASSED, f"{flag} {value:g} is met."


def _check_drawn_regions(gates: Gates, key: str, sample: Estimate, minimum: float) -> None:
    """Hold a criterion to `--fail-under`, if only some of the seeds' regions were measured."""
    gate = f"--fail-under {minimum:g}"
    if is_below(sample.high, minimum):
        gates.missed.append(f"{key} is at most {metric_text.share(sample.high)}, below {gate}")
    elif is_below(sample.low, minimum):
        measured = f"{sample.size:,} of {sample.population:,} regions"
        gates.undecided.append(f"{key} was measured on {measured}, so {gate} is not shown")


def _check_failures_were_sought(
    gates: Gates, suite: Suite, counts: Counter[Standing], maximum: int
) -> None:
    """Leave `--max-failures` undecided if there are few failures only for lack of searching."""
    gate = f"--max-failures {maximum}"
    if len(suite.seeds) < suite.data["inputs"] and suite.runs[-1].command != "combine":
        gates.undecided.append(f"not every input was run, so {gate} is not shown")
    elif counts[Standing.MISCLASSIFIED] == counts.total():
        gates.undecided.append(f"{gate} has no correct seed to judge")
    elif unfinished := _unfinished(counts):
        gates.undecided.append(f"{unfinished}, so {gate} is not shown")


def _among_correct(suite: Suite) -> Counter[Standing]:
    """Count the seeds' states, with each wrong seed as misclassified.

    An oracle that ignores the labels, such as that of `--against`, searches near wrong seeds too.
    """
    states = standings(suite)
    ignores_labels = not suite.oracle.get("keeps_labels", True)
    if ignores_labels and suite.data["correct"] not in (None, suite.data["inputs"]):
        for seed in (suite.cases[id_] for id_ in states):
            if suite.task.differs(np.array([seed.observed]), np.array([seed.expected]))[0]:
                states[seed.id] = Standing.MISCLASSIFIED
    return Counter(states.values())


def _check_robust(gates: Gates, counts: Counter[Standing], inputs: int, minimum: float) -> None:
    at_most = inputs - counts[Standing.MISCLASSIFIED] - counts[Standing.BROKEN]
    supported = counts[Standing.PROVED] + counts[Standing.WITHSTOOD] + counts[Standing.ON_TARGET]
    if 100 * at_most < minimum * inputs:
        share = wording.percent(at_most, inputs)
        gates.missed.append(f"robust accuracy is at most {share}, below --min-robust {minimum:g}")
    elif 100 * supported < minimum * inputs:
        why = _unfinished(counts) or "not every input was reached"
        gates.undecided.append(f"{why}, so --min-robust {minimum:g} is not shown")


def _check_attacked_metric(gates: Gates, suite: Suite, minimum: float) -> None:
    """Hold the main metric under attack to `--min-robust`, for a task that has no accuracy."""
    name, value = _gated_metric(metrics.upper_bounds(suite))
    gate = f"--min-robust {minimum:g}"
    if is_below(value, minimum):
        share = f"{'at most ' if metrics.left_out(suite) else ''}{metric_text.share(value)}"
        gates.missed.append(f"{name} under attack is {share}, below {gate}")
    elif math.isnan(value):
        gates.undecided.append(f"nothing is labelled, so there is no {name} for {gate}")
    elif suite.runs[-1].command not in ("attack", "audit"):
        gates.undecided.append(
            f"only `attack` and `audit` seek the lowest {name}, so {gate} is not shown"
        )
    elif left_out := metrics.left_out(suite):
        inputs = wording.count(left_out, "input")
        gates.undecided.append(f"the attack on {inputs} is unfinished, so {gate} is not shown")


def check_accuracy(gates: Gates, measured: metrics.Metrics | None, minimum: float) -> None:
    gate = f"--min-accuracy {minimum:g}"
    if measured is None:
        gates.undecided.append(f"not every input was run, so {gate} is not shown")
        return
    name, value = _gated_metric(measured)
    if is_below(value, minimum):
        gates.missed.append(f"{name} is {metric_text.share(value)}, below {gate}")
    elif math.isnan(value):
        gates.undecided.append(f"nothing is labelled, so there is no {name} for {gate}")


def _gated_metric(measured: metrics.Metrics) -> tuple[str, float]:
    """Return the title and the value of the accuracy, or for a task without one its main metric."""
    name = metrics.ACCURACY if metrics.ACCURACY in measured else next(iter(measured))
    return metric_text.title(name), measured[name]


def is_below(fraction: float, percent: float) -> bool:
    # In floating point, 100 * 0.57 is just below 57.
    return 100 * fraction < percent - 1e-9


def _unfinished(counts: Counter[Standing]) -> str:
    return wording.unfinished(counts[Standing.UNATTACKED], counts[Standing.UNKNOWN])
