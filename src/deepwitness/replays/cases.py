"""Running a suite's cases again, to check its record or to test another model.

A *case* is a stored seed or test. The suite's *oracle* decides whether one fails; without an
oracle, it fails if its answer differs from its seed's label.
"""

from dataclasses import replace

import numpy as np

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.gallery_task import GalleryTask
from deepwitness.core.results.mutation import EQUIVALENT
from deepwitness.core.results.suites import Replayed, ReplayResult
from deepwitness.core.source_rows import source_row
from deepwitness.core.task import DescribedTask, RelativeTask, Task, answer_texts, expected_for
from deepwitness.core.tolerances import MARGIN
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.options.proofs import SMOOTHING
from deepwitness.options.suites import ReplayOptions
from deepwitness.preparation.data_origin import supply_seeds
from deepwitness.preparation.oracles import ConfiguredOracle
from deepwitness.preparation.rendered_regions import stored_renderers
from deepwitness.replays.certificates import ProofChecks
from deepwitness.replays.claims import replay_claim
from deepwitness.replays.moved_labels import moved_labels
from deepwitness.replays.record_check import check_record, failing_now
from deepwitness.replays.smoothing import finished_counts, replay_smoothing
from deepwitness.replays.stored_model import model_for, source_for_data, with_gallery_of_seeds
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict

STATES = {
    (False, True): "newly failing",
    (True, True): "still failing",
    (True, False): "fixed",
    (False, False): "passing",
}
"""The state of a case, by whether it failed before and whether it fails now."""


def replay(whole: Suite, options: ReplayOptions, only: int | None = None) -> ReplayResult:
    """Run all cases of a suite again, or `only` the one with this id."""
    model = model_for(whole, options.model, options.weights, options.trust)
    reason = None
    if whole.absent and (only in (None, *whole.absent) or isinstance(model.task, GalleryTask)):
        reason = supply_seeds(whole, source_for_data(whole, model, options.trust), options.data)
    at_hand = whole.at_hand()
    if only is not None:
        return _replay(whole.one_case(only), at_hand, model, options, only)
    result = _replay(at_hand, at_hand, model, options, None)
    if reason is None:
        return result
    note = (
        f"Warning: {len(whole.absent):,} of the seeds were not run. The suite only refers to them, "
        f"and {reason}. Pass the data as --data."
    )
    result = replace(result, seeds_left_out=len(whole.absent), notes=[note])
    if result.same_model and (unchecked := _unchecked_proofs(whole, at_hand)):
        problem = f"{unchecked:,} of the proofs cannot be checked without the data"
        result = replace(result, problems=[*result.problems, problem])
    elif result.same_model and options.data is None:
        return result
    # Another model may fail on any of those seeds, and whoever passes --data wants all checked.
    return replace(result, passed=False, needs_data=result.passed)


def _unchecked_proofs(whole: Suite, at_hand: Suite) -> int:
    """Return how many proofs are about seeds that are not at hand."""

    def count(suite: Suite) -> int:
        if suite.claim and suite.claim["mode"] == SMOOTHING:
            return len(finished_counts(suite))
        return len(suite.proofs) + len(suite.findings.get("proved_pixels", {}))

    # The proof that a mutant is equivalent is about every seed.
    mutants = whole.mutation.mutants if whole.mutation else []
    return count(whole) - count(at_hand) + sum(mutant.state == EQUIVALENT for mutant in mutants)


def _replay(
    suite: Suite, whole: Suite, model: LoadedModel, options: ReplayOptions, only: int | None
) -> ReplayResult:
    """Run the cases of `suite`, which is the `whole` one or a view of `only` one of its cases."""
    same_model = is_own(model, suite, options)
    if suite.claim and suite.claim["mode"] == SMOOTHING:
        return replay_smoothing(suite, model, same_model)
    if suite.claim:
        return replay_claim(suite, model, same_model)
    check_task(suite, model)
    answers: dict[int, Array] = {}
    for cases, batch in suite.batches(model.batch_size):
        answers |= zip((case.id for case in cases), model.original_answers(batch), strict=True)
    if options.model is not None and model.source.kind in ("callable", "served"):
        # A function's name says little, so it is the suite's own only if every answer is the same.
        same_model = same_model and (model.noise > 0 or _repeats_answers(suite, answers))
    if not same_model:
        model = with_gallery_of_seeds(whole, model)
    oracle = ConfiguredOracle.of_suite(suite, model, options.against, options.holds, options.trust)

    expected = {seed.id: np.array(seed.expected) for seed in suite.seeds}
    if not same_model and expected:
        own = _expected_of_another(suite, model, np.array([answers[seed] for seed in expected]))
        expected = {seed: np.asarray(answer) for seed, answer in zip(expected, own, strict=True)}
    wanted = {case.id: expected[case.seed] for case in suite.cases.values()}
    wanted |= moved_labels(suite, expected)
    if oracle is None:
        failing = _failing_by_labels(suite, model.task, answers, wanted)
    else:
        oracle.oracle.context.expected[:] = [*map(as_answer, expected.values())]
        same_model = same_model and oracle.matches(suite.oracle)
        failing = failing_now(suite, oracle.oracle, lenient=same_model)

    checks = ProofChecks()
    if same_model:
        renderers = stored_renderers(whole, options.relations, options.decoder, options.trust)
        problems = check_record(
            suite, model, None if oracle is None else failing, renderers, checks
        )
        wanted = {case.id: np.array(case.wanted) for case in suite.cases.values()}
    else:
        problems = uselessness(whole, model)
        failing |= _not_fixed(suite, failing, is_useless=bool(problems))
    result = outcome(suite, model, same_model, (wanted, answers), failing, problems, only)
    return replace(result, proofs_checked=checks.checked, proofs_proved_again=checks.proved_again)


def _expected_of_another(suite: Suite, model: LoadedModel, answers: Array) -> Array:
    """Return what is expected of another model's tests, from its `answers` for the seeds."""
    if not suite.expects_labels:
        # Without labels, it is measured from its own answer for the seed.
        return expected_for(model.task, answers, None)
    stored = np.array([seed.expected for seed in suite.seeds])
    return model.task.expected(answers, stored) if isinstance(model.task, GalleryTask) else stored


def _repeats_answers(suite: Suite, answers: dict[int, Array]) -> bool:
    """Return whether the answers, by case id, are the stored ones but for rounding."""
    cases = [case for case in suite.cases.values() if case.has_own_answer]
    now, stored = [answers[case.id] for case in cases], [case.observed for case in cases]
    if suite.has_partial_answers:
        return all(map(suite.task.repeats, map(np.asarray, now), map(np.asarray, stored)))
    return np.allclose(now, np.array(stored), rtol=MARGIN / 10, atol=1e-6, equal_nan=True)


def _failing_by_labels(
    suite: Suite, task: Task, answers: dict[int, Array], expected: dict[int, Array]
) -> set[int]:
    """Return the ids of the cases whose answer differs from the `expected` one, by their id."""
    return {
        case.id
        for case in suite.cases.values()
        if case.verdict in (Verdict.PASSED, Verdict.FAILED)
        and task.differs(np.array([answers[case.id]]), expected[case.id][None])[0]
    }


def is_own(model: LoadedModel, suite: Suite, options: ReplayOptions) -> bool:
    """Return whether this is the suite's own model. Refuse it if it has changed unnoticed."""
    same = model.matches(suite.model)
    if options.model is None and options.weights is None and not same:
        raise InputError(
            f"{model.source.name} has changed since the suite was made.\n"
            "Pass the original with --model to check the record, or this one to test it."
        )
    return same


def outcome(
    suite: Suite,
    model: LoadedModel,
    same: bool,
    answers: tuple[dict[int, Array], dict[int, Array]],
    fails_now: set[int],
    problems: list[str],
    only: int | None,
) -> ReplayResult:
    """Return the result of a replay. `answers` holds each case's expected and observed answer, by
    its id."""
    failed_before = {case.id for case in suite.failures}

    expected, observed = answers

    def replayed(case: Case) -> Replayed:
        wanted, now = as_answer(expected[case.id]), as_answer(observed[case.id])
        expected_text, observed_text = answer_texts(model.task, wanted, now, model.class_names)
        hides_failure = case.id in fails_now and expected_text == observed_text
        if hides_failure and isinstance(model.task, DescribedTask):  # As with a displaced box.
            observed_text = model.task.failure_text(now, wanted, model.class_names)
        return Replayed(
            case=case.id,
            row=source_row(suite.data, suite.row(case)),
            state=STATES[case.id in failed_before, case.id in fails_now],
            expected=expected_text,
            observed=observed_text,
        )

    shown = [only] if only else sorted(fails_now | failed_before)
    return ReplayResult(
        passed=not problems if same else not (fails_now or problems),
        same_model=same,
        tests=len(suite.cases),
        failures=len(fails_now),
        fixed=len(failed_before - fails_now),
        newly_failing=len(fails_now - failed_before),
        problems=problems,
        still_failing=len(fails_now & failed_before),
        cases=[replayed(suite.cases[case_id]) for case_id in shown],
    )


def uselessness(suite: Suite, model: LoadedModel) -> list[str]:
    """Return a problem if another model does no better on the seeds than a constant answer."""
    ids, size = [seed.id for seed in suite.seeds], model.batch_size
    if not ids:
        return []
    batches = (suite.batch(ids[start : start + size]) for start in range(0, len(ids), size))
    answers = np.concatenate([model.original_answers(batch) for batch in batches])
    original = np.array([seed.observed for seed in suite.seeds])
    expected = np.array([seed.expected for seed in suite.seeds])
    if isinstance(model.task, GalleryTask):
        expected = _expected_of_another(suite, model, answers)
    reason = model.task.why_useless(answers, original, expected, suite.data["correct"] is not None)
    return [] if reason is None else [reason]


def _not_fixed(suite: Suite, fails_now: set[int], is_useless: bool) -> set[int]:
    """Return the failures that may have vanished only because their seed is now answered badly."""
    failures = suite.failures
    newly_failing = fails_now - {case.id for case in failures}
    return {case.id for case in failures if is_useless or case.seed in newly_failing}


def check_task(suite: Suite, model: LoadedModel) -> None:
    """Refuse a model whose outputs do not fit the suite's labels."""
    for seed in suite.seeds:
        if isinstance(seed.expected, int):
            fits = seed.expected < model.classes or model.link == LABELS
        elif isinstance(seed.expected, tuple) and not isinstance(model.task, RelativeTask):
            fits = len(seed.expected) == model.outputs
        else:
            fits = True  # Such a task has checked the model when it was fitted to it.
        if not fits:
            raise InputError(
                f"{model.source.name} has {model.classes} classes or outputs, which do not fit the "
                "suite's labels.\nPass a model for the same task."
            )
