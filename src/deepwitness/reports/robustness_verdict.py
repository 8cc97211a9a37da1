"""The verdict of a run around inputs, with its headline and its bounds on robust accuracy."""

from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.proofs import VerifyResult
from deepwitness.reports import metric_text, metrics
from deepwitness.reports.region_text import RegionText
from deepwitness.reports.robustness_answers import (
    correct_inputs,
    open_questions,
    unattacked_sentence,
    what_was_found,
    what_was_proved,
    what_was_tested,
    with_stress,
)
from deepwitness.reports.run_scope import (
    AroundSeeds,
    has_one_region,
    measures_robust_accuracy,
    only_proves,
)
from deepwitness.reports.seeds import SeedCounts
from deepwitness.reports.verdict import Answer, RunVerdict, cut_short
from deepwitness.reports.wording import are, count, percent, were
from deepwitness.suite.reader import Suite

COMPARING_ORACLES = "differential", "ensemble"
"""A failure under these shows that one of the models is wrong, but not which."""


def robustness_verdict(suite: Suite, result: AroundSeeds) -> RunVerdict:
    """Return the verdict of a run that looked for failures, or for proofs, around each input."""
    counts = SeedCounts.of(suite)
    criteria = {} if isinstance(result, VerifyResult) else result.criteria
    if isinstance(result, AuditResult):
        gaps = result.untested
    else:
        gaps = [*cut_short(result.stop_reason), *open_questions(suite, criteria)]
    if isinstance(result, VerifyResult) and result.reason:
        gaps.insert(0, f"The proofs ended without an answer: {result.reason}.")
    undecided = f"{count(counts.undecided, 'input')} undecided"
    explanation = [
        *_metrics_under_attack(suite, result),
        *_robust_accuracy(suite, counts),
        *cut_short(result.stop_reason),
    ]
    if counts.broken and counts.left_out and not only_proves(suite):
        explanation.append(unattacked_sentence(counts))
    return RunVerdict(
        headline=_headline(suite, counts),
        explanation=" ".join(explanation),
        tested=what_was_tested(suite, criteria),
        found=with_stress(what_was_found(suite, counts), result),
        proved=what_was_proved(suite, counts, result, criteria),
        unknown=Answer(
            undecided if counts.undecided else "No tested input is undecided",
            gaps,
            alarming=bool(counts.left_out) and not only_proves(suite),
        ),
        inputs_by_state=counts.by_state(merge_undecided=only_proves(suite)),
    )


def _headline(suite: Suite, counts: SeedCounts) -> str:
    inputs, correct = count(counts.inputs, "input"), correct_inputs(suite, counts)
    if counts.misclassified == counts.inputs:
        return "The model is wrong on every input as it is, so its robustness could not be tested."
    if counts.broken and suite.oracle["name"] in COMPARING_ORACLES:
        return f"The models can be made to disagree on {counts.broken:,} of {correct}."
    if counts.broken:
        return f"The model can be made to fail on {counts.broken:,} of {correct}."
    if not counts.undecided and has_one_region(suite):
        if not counts.misclassified:
            return f"The model is proved robust on {counts.proved:,} of {inputs}."
        return (
            f"The model is proved robust on {counts.proved:,} of {inputs}, and is wrong on the "
            "rest even without a change."
        )
    if counts.left_out and only_proves(suite):
        undecided = f"{counts.undecided:,} of {inputs} {are(counts.undecided)} undecided"
        return f"The result is incomplete: {undecided}."
    if counts.left_out:
        left_out = f"{counts.left_out:,} of {inputs} {were(counts.left_out)} not attacked"
        return f"The result is incomplete: {left_out}."
    if counts.unknown:
        return (
            f"The result is inconclusive: near {counts.unknown:,} of {inputs}, a test ended in a "
            "near tie, or gave outputs that were not finite."
        )
    if counts.misclassified:
        return (
            f"The model is wrong on {counts.misclassified:,} of {inputs} even without a change, "
            "and is not proved robust on all the others."
        )
    if not suite.oracle.get("keeps_labels", True):  # Such an oracle is not about robustness.
        return "No failure was found, which does not prove that there is none."
    return "No failure was found, but the model is not proved robust."


def _metrics_under_attack(suite: Suite, result: AroundSeeds) -> list[str]:
    """Return what an attack has done to a task's own metrics, if the run was one."""
    if not isinstance(result, AttackResult | AuditResult):
        return []
    if not metric_text.says_more_than_accuracy(result.attacked_metrics):
        return []
    if unreached := metrics.unreached(suite):
        main = metric_text.title(next(iter(result.metrics)))
        inputs = count(unreached, "input")
        return [f"The attack did not reach {inputs}, so the {main} under attack is not known."]
    against = "" if suite.data["correct"] is not None else "and against its own answers, "
    changes = metric_text.changes(result.metrics, result.attacked_metrics)
    sentences = [f"Under attack, {against}{changes}."]
    if left_out := metrics.left_out(suite):
        inputs = count(left_out, "input")
        sentences.append(f"The attack on {inputs} is unfinished, so it may well fall further.")
    return sentences


def _robust_accuracy(suite: Suite, counts: SeedCounts) -> list[str]:
    """Return the bounds on robust accuracy in sentences, if the run tested that."""
    if not measures_robust_accuracy(suite):
        return []
    lowest = percent(counts.proved, counts.inputs)
    highest = percent(counts.proved + counts.undecided, counts.inputs)
    if not counts.undecided:
        bounds = f"is exactly {highest}"
    elif counts.proved:
        bounds = f"lies between {lowest} and {highest}"
    elif counts.undecided < counts.inputs:
        bounds = f"is at most {highest}, and may be as low as 0 %"
    else:
        bounds = "is not known"
    if suite.has_partial_answers:
        return [
            f"Under {RegionText.of(suite)}, the share of these inputs that keep what the model got "
            f"right on them {bounds}."
        ]
    outcome = "keep their answer" if suite.data["correct"] is None else "stay correct"
    return [
        f"Its robust accuracy {bounds}. That is the share of these inputs that {outcome} under "
        f"{RegionText.of(suite)}."
    ]
