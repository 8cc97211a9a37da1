"""The verdict that opens a report: what was tested, found and proved, and what remains unknown.

It is written for a reader who knows no term of the field, and it never overstates. Only a proof
makes an input robust. An input for which no failure was found belongs to what remains unknown.
"""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from deepwitness.core.region import encloses
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.audit import AuditResult
from deepwitness.core.results.coverage import CombineResult, Coverage, CoverResult
from deepwitness.core.results.generation import TestResult
from deepwitness.core.results.proofs import VerifyResult
from deepwitness.reports import measures, metric_text, metrics, stress_text, wording
from deepwitness.reports.classes import by_class, not_failing
from deepwitness.reports.region_text import RegionText
from deepwitness.reports.seeds import SeedCounts, robust_seeds
from deepwitness.reports.wording import are, count, percent, were
from deepwitness.suite.reader import Suite

FEW_INPUTS = 30
"""With fewer inputs than this, the verdict warns that they say little about others."""

COMPARING_ORACLES = "differential", "ensemble"
"""A failure under these shows that one of the models is wrong, but not which."""
TARGET_RULES = {"random": "a random wrong class", "least-likely": "the least likely class"}
"""The values of `--target` that give each input a target of its own."""

AroundSeeds: TypeAlias = AttackResult | AuditResult | CombineResult | TestResult | VerifyResult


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
    if counts.broken and counts.left_out and not _only_proves(suite):
        explanation.append(_unattacked(counts))
    return RunVerdict(
        headline=_headline(suite, counts),
        explanation=" ".join(explanation),
        tested=_tested(suite, criteria),
        found=_with_stress(_found(suite, counts), result),
        proved=_proved(suite, counts, result, criteria),
        unknown=Answer(
            undecided if counts.undecided else "No tested input is undecided",
            gaps,
            alarming=bool(counts.left_out) and not _only_proves(suite),
        ),
        inputs_by_state=counts.by_state(merge_undecided=_only_proves(suite)),
    )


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
        *_open_requirements(result.criteria),
    ]
    measured = [
        f"{measures.title(key)}: {measures.phrase(s)}." for key, s in result.measures.items()
    ]
    return RunVerdict(
        headline=headline,
        explanation=" ".join([explanation, *cut_short(result.stop_reason)]),
        tested=Answer(f"{inputs}, unchanged", [_source(suite)]),
        found=Answer(found, [*_coverage_sentences(result.criteria), *measured]),
        proved=Answer("Nothing", ["Measuring coverage involves no proofs."]),
        unknown=Answer("The model's robustness", gaps),
    )


def open_questions(
    suite: Suite, criteria: dict[str, Coverage], was_stressed: bool = False
) -> list[str]:
    """Return a sentence for each thing that a run around inputs has left unknown."""
    counts, gaps = SeedCounts.of(suite), []
    if _only_proves(suite):
        if counts.undecided:
            gaps.append(
                "An undecided input has neither a proof nor a failure, so it may still fail."
            )
    else:
        if counts.left_out:
            gaps.append(_unattacked(counts))
        if counts.on_target:
            gaps.append(
                f"The target is already the label of {count(counts.on_target, 'input')}, which "
                f"{were(counts.on_target)} therefore not attacked."
            )
        if counts.unbroken:
            gaps.append(
                f"No failure was found near {count(counts.unbroken, 'input')}, but that is no "
                "proof: a stronger attack may find one."
            )
        if counts.unknown:
            gaps.append(
                f"Near {count(counts.unknown, 'input')}, a test ended in a near tie, or gave "
                "outputs that were not finite."
            )
    gaps += _open_requirements(criteria)
    if counts.inputs < FEW_INPUTS:
        gaps.append("So few inputs say little about others.")
    beside = " but for the natural conditions" if was_stressed else ""
    return [*gaps, f"Other inputs, and larger or other kinds of change{beside}, were not tested."]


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


def target_name(suite: Suite) -> str | None:
    """Return a phrase for what an attack aimed at, or None if any wrong answer counted."""
    target = suite.runs[-1].settings.get("target")
    if target is None:
        return None
    name = str(target)
    if name not in suite.model.get("classes", []):
        if name in TARGET_RULES:
            return TARGET_RULES[name]
        if name.isdecimal():
            name = wording.answer(suite, int(name))
    return f"the target {name}"


def _headline(suite: Suite, counts: SeedCounts) -> str:
    inputs, correct = count(counts.inputs, "input"), _correct_inputs(suite, counts)
    if counts.misclassified == counts.inputs:
        return "The model is wrong on every input as it is, so its robustness could not be tested."
    if counts.broken and suite.oracle["name"] in COMPARING_ORACLES:
        return f"The models can be made to disagree on {counts.broken:,} of {correct}."
    if counts.broken:
        return f"The model can be made to fail on {counts.broken:,} of {correct}."
    if not counts.undecided and _has_one_region(suite):
        if not counts.misclassified:
            return f"The model is proved robust on {counts.proved:,} of {inputs}."
        return (
            f"The model is proved robust on {counts.proved:,} of {inputs}, and is wrong on the "
            "rest even without a change."
        )
    if counts.left_out and _only_proves(suite):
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
    if not _measures_robust_accuracy(suite):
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


def _tested(suite: Suite, criteria: dict[str, Coverage]) -> Answer:
    details = [_source(suite), accuracy_sentence(suite)]
    if context := ", ".join(suite.context_names):
        details.append(f"Only {suite.model['input']} was changed in each, and not {context}.")
    region = RegionText.of(suite)
    if len(suite.regions) > 1:
        for region_id, seeds in suite.scopes.items():
            tested = f"{count(len(seeds), 'input')} {were(len(seeds))} tested"
            details.append(f"{tested} under {RegionText.of(suite, region_id)}.")
    elif not _measures_robust_accuracy(suite):  # Otherwise the verdict has named the region.
        details.append(f"They were tested under {region}.")
    if statement := suite.oracle.get("statement"):
        statement = statement.replace("its seed's", "the original input's")
        details.append(f"A changed input fails if {statement}.")
    if (target := target_name(suite)) is not None:
        details.append(f"The attack aimed only at {target}. It sought no other failure.")
    details += _coverage_sentences(criteria)
    if suite.runs[-1].command == "audit":
        warnings = len(suite.checks["warnings"])
        outcome = count(warnings, "warning") if warnings else "no warning"
        details.append(f"The check of the set-up gave {outcome}.")
    inputs = count(suite.data["inputs"], "input")
    is_plain_ball = region.region["kind"] == "ball" and not region.region.get("of_signal")
    if is_plain_ball and len(suite.regions) == 1:
        return Answer(f"{inputs}, {region.extent}", details)
    return Answer(inputs, details)


def _found(suite: Suite, counts: SeedCounts) -> Answer:
    headline, details = "No failure", []
    if counts.broken:
        headline = f"Failures near {counts.broken:,} of {_correct_inputs(suite, counts)}"
        tests = count(len(suite.failures), "failing test")
        details.append(f"The suite holds {tests}. Each was confirmed on the model itself.")
    elif counts.undecided:
        details.append("That does not prove that there is none.")
    if counts.misclassified:
        headline = headline if counts.broken else "No failure near a correct input"
        wrong = count(counts.misclassified, "input")
        verb = "gets nothing right" if suite.has_partial_answers else "is wrong"
        details.append(f"The model {verb} on {wrong} even without a change.")
    classes = by_class(suite) if counts.broken or counts.misclassified else []
    if len(classes) > 1:
        weakest = classes[0]
        failing = weakest.inputs - not_failing(weakest)
        wrong_or = f"{are(failing)} wrong or " if weakest.correct < weakest.inputs else ""
        details.append(
            f"The weakest class is {weakest.label}: {failing:,} of its "
            f"{count(weakest.inputs, 'input')} {wrong_or}can be made to fail."
        )
    return Answer(headline, details, alarming=bool(counts.broken) or not counts.correct)


def _with_stress(found: Answer, result: AroundSeeds) -> Answer:
    """Add an audit's failures under natural conditions, which "No failure" must not hide."""
    if not (isinstance(result, AuditResult) and result.stress and result.stress.failing_seeds):
        return found
    headline = found.headline
    if not result.failures:
        headline += ", other than under natural conditions"
    details = [*found.details, stress_text.failing_inputs(result.stress)]
    return replace(found, headline=headline, details=details)


def _proved(
    suite: Suite, counts: SeedCounts, result: AroundSeeds, criteria: dict[str, Coverage]
) -> Answer:
    region, details = RegionText.of(suite), []
    headline = "No input is proved robust"
    if counts.proved:
        inputs = count(counts.inputs, "input")
        headline = f"{counts.proved:,} of {inputs} {are(counts.proved)} robust"
        details.append("A proof shows that no allowed change makes these fail.")
        if not _has_one_region(suite):
            details.append(f"That holds only for {region}.")
    elif obstacle := suite.checks.get("no_proofs"):
        details.append(f"No proof was tried: {obstacle}.")
    elif counts.undecided:
        details.append("A search that finds no failure is not a proof.")
    if reason := suite.findings.get("proofs_stopped"):
        details.append(f"The proofs stopped early, because {reason}.")

    smaller = suite.runs[-1].settings.get("until_radius")
    if isinstance(result, AuditResult):
        radii = [radius for radius, _, proved in result.curve[1:] if proved > counts.proved]
        smaller = max(radii, default=None)
    if smaller and (proved := len(robust_seeds(suite, smaller))) > counts.proved:
        details.append(
            f"Within the smaller {region.radius_name} {region.distance(smaller)}, "
            f"{count(proved, 'input')} {are(proved)} proved robust."
        )
    details += [
        f"{wording.criterion(key)}: no allowed input can meet "
        f"{count(coverage.unreachable, 'requirement')}."
        for key, coverage in criteria.items()
        if coverage.unreachable
    ]
    return Answer(headline, details)


def _source(suite: Suite) -> str:
    return f"They come from {wording.without_folders(suite.data['name'])}."


def _unattacked(counts: SeedCounts) -> str:
    inputs = f"{count(counts.left_out, 'input')} {were(counts.left_out)}"
    return f"{inputs} not attacked, or too briefly to count."


def _coverage_sentences(criteria: dict[str, Coverage]) -> list[str]:
    return [f"{wording.criterion(key)}: {wording.coverage(c)}." for key, c in criteria.items()]


def _open_requirements(criteria: dict[str, Coverage]) -> list[str]:
    return [
        f"{wording.criterion(key)}: {count(coverage.open, 'requirement')} {are(coverage.open)} "
        "neither covered nor proved unreachable."
        for key, coverage in criteria.items()
        if coverage.open
    ]


def _correct_inputs(suite: Suite, counts: SeedCounts) -> str:
    """Return "38 correct inputs", without "correct" if no labels have shown that."""
    is_known = suite.data["correct"] == counts.correct and not suite.has_partial_answers
    return count(counts.correct, "correct input" if is_known else "input")


def _only_proves(suite: Suite) -> bool:
    """Return whether the run was `verify`, which promises no minimum of attack."""
    return suite.runs[-1].command == "verify"


def _measures_robust_accuracy(suite: Suite) -> bool:
    return suite.oracle["name"] == "robustness" and _has_one_region(suite)


def _has_one_region(suite: Suite) -> bool:
    """Return whether the widest region holds all others, which a combined suite's may not."""
    widest = RegionText.of(suite).region
    return all(region is widest or encloses(widest, region) for region in suite.regions.values())
