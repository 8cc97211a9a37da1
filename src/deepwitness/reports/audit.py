"""An audit's figures, from its suite, and its answers to an assessor's first four questions."""

from dataclasses import dataclass, fields

import torch

from deepwitness.core.region import Ball
from deepwitness.core.results import AttackResult, AuditResult, Clause, Stage
from deepwitness.reports import etsi, wording
from deepwitness.reports.attacks import broken_within, summarise_attack
from deepwitness.reports.classes import by_class
from deepwitness.reports.seeds import robust_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Run

ENDS = ("interrupted", "unfinished", "error", "budget", "max-steps", "exhausted", "complete")
"""The first of these that any stage has is the audit's."""
FEW_INPUTS = 30


def summarise_audit(suite: Suite) -> AuditResult:
    attack, (region,) = summarise_attack(suite), suite.regions.values()
    stages = [
        Stage(
            name=run.settings["stage"],
            seconds=run.search_seconds,
            stop_reason=run.stop_reason or "unfinished",
        )
        for run in _last_runs(suite)
    ]
    curve: list[list[float]] = [[0.0, attack.correct, attack.correct]]
    for radius in Ball.from_description(region, torch.zeros(0)).smaller_radii()[1:]:
        unbroken = attack.correct - broken_within(attack.breaks, radius)
        curve.append([radius, unbroken, len(robust_seeds(suite, radius))])
    clauses, names = etsi.clauses(suite, attack), {field.name for field in fields(AuditResult)}
    shared = {key: value for key, value in vars(attack).items() if key in names}
    shared.update(
        curve=curve,
        stop_reason=min((stage.stop_reason for stage in stages), key=ENDS.index),
        search_seconds=sum(stage.seconds for stage in stages),
    )
    return AuditResult(
        **shared,
        distinct_failures=len(set(map(suite.kind, suite.failures))),
        classes=by_class(suite),
        untested=_untested(suite, attack, clauses),
        clauses=clauses,
        stages=stages,
    )


def _last_runs(suite: Suite) -> list[Run]:
    """The stages since it was last resumed."""
    names = [run.settings["stage"] for run in suite.runs]
    return suite.runs[-1 - names[::-1].index(names[0]) :]


def _untested(suite: Suite, attack: AttackResult, clauses: list[Clause]) -> list[str]:
    offers, obstacle = suite.checks["offers"], suite.checks["no_proofs"]
    withstood = attack.robust - attack.proved - attack.unattacked
    unfinished = wording.unfinished(attack.unattacked, attack.unknown)
    ran = [run.settings["stage"] for run in _last_runs(suite) if run.stop_reason in ENDS[3:]]
    gaps = {
        "The audit was cut short, and did not go through all its stages.": "search" not in ran,
        f"{unfinished}.": unfinished,
        f"{withstood:,} withstood the attacks, which proves nothing.": withstood,
        f"No proof was tried: {obstacle}.": obstacle,
        "The model gives no gradients, and attacks without them are weaker.": "gradients"
        not in offers,
        "No coverage was measured: the model shows no neurons.": not attack.criteria,
    }
    for key, own in attack.criteria.items():
        gaps[f"Open for {key}: {wording.count(own.open or 0, 'requirement')}."] = own.open
    missed = sum(not clause.run for clause in clauses)
    return [
        *(words for words, holds in gaps.items() if holds),
        "Anything beyond that radius around these inputs.",
        f"{missed} of the {len(clauses)} methods of ETSI TR 104 066.",
    ]


@dataclass(frozen=True)
class Answer:
    label: str
    question: str
    headline: str
    details: list[str]
    alarming: bool = False


def answers(suite: Suite, result: AuditResult) -> list[Answer]:
    undecided = result.robust + result.unknown - result.proved
    left = f"{wording.count(undecided, 'input')} undecided"
    left = left if undecided else "All inputs decided, within limits"
    return [
        _set_up(suite),
        _robustness(suite, result),
        _failures(result),
        Answer("Untested", "What was not tested?", left, result.untested),
    ]


def _set_up(suite: Suite) -> Answer:
    data, checks = suite.data, suite.checks
    doubts = [note.removeprefix("Warning: ") for note in checks["warnings"]]
    details = [doubt[:1].upper() + doubt[1:] for doubt in doubts]
    if data["correct"] is None:
        details.append("There are no labels, so accuracy could not confirm the set-up.")
    else:
        details.append(f"{wording.accuracy(data['correct'], data['inputs'])}.")
    if data["inputs"] < FEW_INPUTS:
        details.append("So few inputs say little about others.")
    if "activations" in checks["offers"]:
        runtime = suite.model["runtime"]
        details.append(f"As read here it agrees with {runtime}, to {checks['difference']:.1g}.")
    outputs = "deterministic" if checks["deterministic"] else "random"
    details.append(f"The outputs are {outputs}; the range is {wording.valid_range(data['range'])}.")
    headline = "Its checks passed" if data["correct"] is not None else "Checked, but for accuracy"
    headline = f"{wording.count(len(doubts), 'warning')} to check first" if doubts else headline
    return Answer("Set-up", "Can I trust this set-up?", headline, details, bool(doubts))


def _robustness(suite: Suite, result: AuditResult) -> Answer:
    unbroken, withstood = result.robust + result.unknown, result.robust - result.unattacked
    low, high = (wording.percent(own, result.inputs) for own in (result.proved, unbroken))
    if result.unattacked:
        headline = f"Not known: {wording.count(result.unattacked, 'input')} not attacked"
    elif result.proved == unbroken:
        headline = high
    else:
        headline = f"Between {low} and {high}" if result.proved else f"At most {high}"
    (region,), ends = suite.regions.values(), [100 * end for end in result.interval]
    details = [
        f"That is robust accuracy within {wording.region(region)}.",
        f"{withstood:,} of {wording.count(result.inputs, 'input')} are correct and unbroken after "
        f"the attacks, and {result.proved:,} proved.",
        f"Of other inputs like these, {ends[0]:.1f} to {ends[1]:.1f} % would be unbroken, with "
        "95 % confidence.",
    ]
    if result.unattacked:
        details.insert(1, f"It is at most {high}. A larger limit attacks the rest.")
    return Answer("Robust", "How robust is the model?", headline, details, bool(result.unattacked))


def _failures(result: AuditResult) -> Answer:
    unbroken = result.robust + result.unknown
    broken, wrong = result.correct - unbroken, len(result.misclassified_seeds)
    details = [f"Stored: {wording.count(result.failures, 'failing test')}. Each replays."]
    if not broken:
        details = ["That does not prove that there is none."] if result.proved < unbroken else []
    details += [f"Wrong already, with no change: {wording.count(wrong, 'input')}."] * bool(wrong)
    for own in result.classes[: len(result.classes) > 1 and bool(broken or wrong)]:
        unbroken = own.robust + own.unknown
        details.append(f"Weakest class: {own.label}, with {unbroken:,} of {own.inputs:,} unbroken.")
    headline = f"{broken:,} of {wording.count(result.correct, 'correct input')} broke"
    headline = headline if broken else "No failure was found"
    return Answer("Failures", "What failed?", headline, details, bool(broken))


def stop(result: AuditResult) -> str:
    ends = wording.STOP_REASONS | {"complete": "it was through"}
    stages = (
        f"{own.name} {own.seconds:.1f} s, until {ends[own.stop_reason]}"
        for own in result.stages[1:]
    )
    return f"after {result.search_seconds:.1f} s ({'; '.join(stages) or ends[result.stop_reason]})"
