"""Running a suite's cases again, to check its record or to test another model."""

import numpy as np
import torch

from deepwitness.core.answers import answer_text, as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.results import Replayed, ReplayResult
from deepwitness.core.source_rows import source_row
from deepwitness.core.tolerances import MARGIN
from deepwitness.models.links import LABELS
from deepwitness.models.loaded import LoadedModel
from deepwitness.options.suites import ReplayOptions
from deepwitness.preparation.oracles import ConfiguredOracle
from deepwitness.preparation.rendered_regions import stored_renderers
from deepwitness.replays.claims import replay_claim
from deepwitness.replays.record_check import check_record, failing_now
from deepwitness.replays.stored_model import model_for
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
    suite = whole if only is None else whole.one_case(only)
    model = model_for(whole, options.model, options.weights, options.trust)
    same = is_own(model, suite, options)
    if suite.claim:
        return replay_claim(suite, model, same)
    _check_task(suite, model)
    configured = ConfiguredOracle.of_suite(
        suite, model, options.against, options.holds, options.trust
    )
    answers: dict[int, Array] = {}
    for cases, inputs in suite.batches(model.batch_size):
        answers |= zip((case.id for case in cases), model.original_answers(inputs), strict=True)
    if (
        options.model is not None
        and model.source.kind in ("callable", "served")
        and not model.noise
    ):
        # A function's name says little, so it is the suite's own only if every answer is the same.
        plain = [case for case in suite.cases.values() if case.has_own_answer]
        ours, stored = [answers[case.id] for case in plain], [case.observed for case in plain]
        same = same and np.allclose(ours, stored, rtol=MARGIN / 10, atol=1e-6, equal_nan=True)
    expected = {seed.id: np.array(seed.expected) for seed in suite.seeds}
    if not same and not suite.expects_labels:
        # Without labels, another regression model is measured from its own outputs for the seed.
        expected = {seed: answers[seed] for seed in expected}
    if configured is None:
        fails_now = {
            case.id
            for case in suite.cases.values()
            if case.verdict in (Verdict.PASSED, Verdict.FAILED)
            and suite.task.differs(np.array([answers[case.id]]), expected[case.seed][None])[0]
        }
    else:
        configured.oracle.context.expected[:] = list(expected.values())
        same = same and configured.matches(suite.oracle)
        fails_now = failing_now(suite, configured.oracle, lenient=same)
    problems = []
    if same:
        renderers = stored_renderers(whole, options.relations, options.decoder, options.trust)
        problems = check_record(suite, model, None if configured is None else fails_now, renderers)
    else:
        problems = _uselessness(whole, model)
        fails_now |= _not_fixed(suite, fails_now, bool(problems))
    wanted = {
        id_: np.array(c.wanted) if same else expected[c.seed] for id_, c in suite.cases.items()
    }
    return outcome(suite, model, same, (wanted, answers), fails_now, problems, only)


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

    def replayed(case: Case) -> Replayed:
        words = (answer_text(as_answer(by_case[case.id]), model.class_names) for by_case in answers)
        state = STATES[case.id in failed_before, case.id in fails_now]
        return Replayed(
            case=case.id,
            row=source_row(suite.data, suite.row(case)),
            state=state,
            expected=next(words),
            observed=next(words),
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
        cases=[replayed(suite.cases[id_]) for id_ in shown],
    )


def _uselessness(suite: Suite, model: LoadedModel) -> list[str]:
    """Return the problem with another model, if it is useless on the suite's seeds."""
    ids, size = [seed.id for seed in suite.seeds], model.batch_size
    if not ids:
        return []
    batches = (suite.inputs(ids[start : start + size]) for start in range(0, len(ids), size))
    answers = np.concatenate([model.original_answers(torch.from_numpy(batch)) for batch in batches])
    original = np.array([seed.observed for seed in suite.seeds])
    expected = np.array([seed.expected for seed in suite.seeds])
    reason = suite.task.why_useless(answers, original, expected, suite.data["correct"] is not None)
    return [] if reason is None else [reason]


def _not_fixed(suite: Suite, fails_now: set[int], is_useless: bool) -> set[int]:
    """Return the failures that may have vanished only because their seed is now answered badly."""
    failures = suite.failures
    newly_failing = fails_now - {case.id for case in failures}
    return {case.id for case in failures if is_useless or case.seed in newly_failing}


def _check_task(suite: Suite, model: LoadedModel) -> None:
    for seed in suite.seeds:
        if isinstance(seed.expected, tuple):
            fits = len(seed.expected) == model.outputs
        else:
            fits = seed.expected < model.classes or model.link == LABELS
        if not fits:
            raise InputError(
                f"{model.source.name} has {model.classes} classes or outputs, which do not fit the "
                "suite's labels.\nPass a model for the same task."
            )
