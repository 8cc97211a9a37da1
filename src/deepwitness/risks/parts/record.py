"""An assessment as a suite, and running its stored inputs again."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.results import ReplayResult
from deepwitness.models.loading import PROBES
from deepwitness.options.suites import ReplayOptions
from deepwitness.preparation.oracles import ConfiguredOracle
from deepwitness.replays.cases import is_own, outcome
from deepwitness.replays.record_check import failing_now
from deepwitness.replays.stored_model import model_for
from deepwitness.risks.parts.assessment import Assessed, Assessment, Exhibit
from deepwitness.risks.safety import stated_function
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict
from deepwitness.suite.writer import exclusive, writing


def store(
    folder: Path, job: Assessment, found: Assessed, settings: dict[str, Any], seconds: float
) -> None:
    cases, inputs = list[Case](), list[torch.Tensor]()
    # A black box is known again by its answers for the first seeds.
    first = (Exhibit("", own, row=row) for row, own in enumerate(job.setup.data.batch(0, PROBES)))
    for exhibit in (*first, *found.exhibits):
        both = torch.stack([own for own in (exhibit.original, exhibit.input) if own is not None])
        seed, answers = len(cases) + 1, [*map(as_answer, job.answers(both))]
        for place, answer in enumerate(answers):
            is_last = place == len(both) - 1
            cases.append(
                Case(
                    id=seed + place,
                    seed=seed,
                    parent=seed if place else None,
                    region=None,
                    data_row=None if place else exhibit.row,
                    generator=settings["kind"],
                    expected=answers[0],
                    observed=answer,
                    verdict=Verdict.FAILED if exhibit.fails and is_last else Verdict.PASSED,
                    oracle=settings["kind"],
                    distance=float((both[place] - both[0]).abs().max()),
                    details={"caption": exhibit.caption} if is_last and exhibit.caption else {},
                )
            )
        inputs += both.unbind()
    description = job.setup.describe(job.predictions)
    description["notes"] += job.notes
    description |= {"oracle": found.oracle} if found.oracle else {}
    series = {name: [*map(asdict, own)] for name, own in found.series.items()}
    figures = {"rate": asdict(found.rate), "control": asdict(found.control), "series": series}
    figures |= {"flagged": bool(found.flagged), "finding": found.finding, **found.more}  # type: ignore[dict-item]
    with exclusive(folder), writing(folder, "risk", settings, False) as writer, writer.batch():
        writer.describe(**description, risk=figures)
        writer.add_cases(cases, torch.stack(inputs).numpy())
        writer.update_run(0, seconds, "complete")


def _ignores_its_input(suite: Suite, answers: dict[int, Array]) -> bool:
    """Return whether the answers are all equal, where those of the suite's own model were not."""
    original = {case.observed for case in suite.cases.values()}
    return len({as_answer(answer) for answer in answers.values()}) == 1 < len(original)


def replay(whole: Suite, options: ReplayOptions, only: int | None) -> ReplayResult:
    """A stored pair fails while its two inputs get different labels, whichever those are."""
    suite = whole if only is None else whole.one_case(only)
    model = model_for(whole, options.model, options.weights, options.trust)
    same, answers = is_own(model, suite, options), {}
    for cases, inputs in suite.batches(1):
        (answers[cases[0].id],) = model.original_answers(inputs)
    holds, before = options.holds, {case.id for case in suite.failures}
    if stated := suite.oracle.get("unsafe"):
        holds = stated_function(suite.oracle["holds"]["name"], stated)
    if configured := ConfiguredOracle.of_suite(suite, model, None, holds, options.trust):
        failing = failing_now(suite, configured.oracle, lenient=False) & before
    else:
        failing = {id_ for id_ in before if answers[id_] != answers[suite.cases[id_].seed]}
    problems = [
        f"case {id_} {'does not fail' if id_ in before - failing else 'gets another answer'}"
        for id_, case in suite.cases.items()
        if same
        and (id_ in before - failing or not np.allclose(answers[id_], case.observed, 1e-4, 1e-6))
    ]
    if not same and only is None and _ignores_its_input(suite, answers):
        problems.append("the model gives every stored input the same answer")
        failing = before
    expected = {id_: answers[case.seed] for id_, case in suite.cases.items()}
    return outcome(suite, model, same, (expected, answers), failing, problems, only)
