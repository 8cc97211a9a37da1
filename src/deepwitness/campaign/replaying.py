"""Running a suite's cases again: to check its record, or to test another model."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.intervals import IntervalProof
from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Criterion
from deepwitness.core.errors import InputError
from deepwitness.core.model import Trace
from deepwitness.core.region import Ball
from deepwitness.core.results import ReplayResult
from deepwitness.core.tolerances import MARGIN, score_scale
from deepwitness.criteria import CRITERIA
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.loading import load_model, open_source
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case, Verdict, Witness


def replay(suite: Suite, given: Any = None) -> ReplayResult:
    """`given` is a model; without one, the suite's own is loaded from where it was."""
    steps = suite.model["preprocessing"]
    source = _find_model(suite) if given is None else given
    model = load_model(source, tuple(suite.data["shape"]), steps["mean"], steps["std"])
    same = model.matches(suite.model)
    if given is None and not same:
        raise InputError(
            f"{source} has changed since the suite was made.\n"
            "Pass the original with --model to check the record, or this one to test it."
        )
    if any(case.expected >= model.classes for case in suite.cases.values()):
        raise InputError(
            f"{model.source.name} has {model.classes} classes, fewer than the suite's labels need."
            "\nPass a model for the same task."
        )

    failed_before, fails_now = set(), set()
    for cases, inputs in suite.batches(model.batch_size):
        for case, label in zip(cases, model.original_labels(inputs), strict=True):
            if case.verdict is Verdict.FAILED:
                failed_before.add(case.id)
            if case.verdict in (Verdict.PASSED, Verdict.FAILED) and label != case.expected:
                fails_now.add(case.id)
    problems = check_record(suite, model) if same else []
    return ReplayResult(
        passed=not problems if same else not fails_now,
        same_model=same,
        tests=len(suite.cases),
        failures=len(fails_now),
        fixed=len(failed_before - fails_now),
        newly_failing=len(fails_now - failed_before),
        problems=problems,
    )


def check_record(suite: Suite, model: GraphModel) -> list[str]:
    """Every stored claim that does not hold: labels, verdicts, regions, witnesses and proofs."""
    model = model.counting(suite.model["layers"], suite.model["neurons"])
    criteria = {}
    for stored in suite.criteria:
        criteria[stored.id] = CRITERIA.choose(stored.name).factory(model, **stored.parameters)
        if criteria[stored.id].groups != stored.groups:
            return [f"the model's layers are not those that {stored.text} was measured on"]
    witnesses = defaultdict(list)
    for witness in suite.witnesses:
        witnesses[witness.case].append(witness)

    problems: list[str] = []
    for cases, inputs in suite.batches(model.batch_size):
        trace = model.run(inputs)
        problems += _check_labels(suite, cases, model.original_labels(inputs), trace)
        problems += _check_regions(suite, cases, inputs)
        for row, case in enumerate(cases):
            for witness in witnesses[case.id]:
                traces = _within_rounding(model, inputs, trace, row)
                problems += _check_witness(witness, criteria[witness.criterion], traces)
    return [*problems, *_check_proofs(suite, model, criteria)]


def _find_model(suite: Suite) -> str:
    """A copy of the model beside the suite, or else the place where it was."""
    location = suite.model["location"]
    if location is None:
        raise InputError(
            f"the suite was made from a PyTorch module, {suite.model['name']}, which it cannot "
            "load.\nPass the module: deepwitness.replay(suite, model=module)."
        )
    # A Windows path accepts either separator, so the suite may come from any system.
    beside = suite.file.with_name(PureWindowsPath(location).name)
    if beside.is_file() and open_source(beside).fingerprint == suite.model["fingerprint"]:
        return str(beside)
    if not Path(location).is_file():
        raise InputError(f"the suite's model is no longer at {location}.\nPass it with --model.")
    return str(location)


def _check_labels(suite: Suite, cases: list[Case], labels: Array, trace: Trace) -> Iterator[str]:
    assert trace.scores is not None
    for case, label, scores in zip(cases, labels.tolist(), trace.scores.numpy(), strict=True):
        seed = suite.cases[case.seed]
        if seed.observed != seed.expected:
            verdict = Verdict.MISCLASSIFIED if case is seed else Verdict.UNJUDGED
        else:
            verdict = Verdict.PASSED if case.observed == seed.expected else Verdict.FAILED
        if verdict is not case.verdict or case.expected != seed.expected:
            yield f"case {case.id} is recorded as {case.verdict}, which its labels contradict"
        elif label != case.observed:
            # Failures are stored with a margin, but any other input may lie on a boundary.
            tied = np.flatnonzero(scores >= scores.max() - MARGIN / 10 * score_scale(scores[None]))
            if verdict is Verdict.FAILED or not {label, case.observed} <= set(tied.tolist()):
                yield f"case {case.id} gets label {label}, not the recorded {case.observed}"


def _check_regions(suite: Suite, cases: list[Case], inputs: Tensor) -> Iterator[str]:
    centres = torch.from_numpy(suite.inputs(case.seed for case in cases))
    for region_id, description in suite.regions.items():
        rows = np.flatnonzero([case.region == region_id and case.seed != case.id for case in cases])
        region = Ball.from_description(description, centres)
        inside, distances = region.contains(inputs[rows], rows), region.distance(inputs[rows], rows)
        for row, allowed, distance in zip(rows, inside, distances, strict=True):
            if not allowed:
                yield f"case {cases[row].id} lies outside its region"
            elif distance != cases[row].distance:
                yield f"case {cases[row].id} is not at its recorded distance from its seed"


def _check_witness(
    witness: Witness, criterion: Criterion, traces: Iterator[Trace]
) -> Iterator[str]:
    wanted = np.zeros(sum(criterion.groups.values()), dtype=bool)
    wanted[witness.requirements] = True
    for trace in traces:
        wanted[criterion.hits(trace, wanted).requirements] = False
        if not wanted.any():
            return
    yield f"case {witness.case} misses {wanted.sum()} of the requirements that it is said to cover"


def _within_rounding(model: GraphModel, inputs: Tensor, trace: Trace, row: int) -> Iterator[Trace]:
    """One input's trace, and then what another runtime might have made of it."""
    yield Trace([values[row : row + 1] for values in trace.pre_activations])
    for sign in (1, -1):
        yield model.nudged(inputs[row : row + 1], sign)


def _check_proofs(suite: Suite, model: GraphModel, criteria: dict[int, Criterion]) -> Iterator[str]:
    for proof in suite.proofs:
        centres = torch.from_numpy(suite.inputs(proof.seeds.tolist()))
        region = Ball.from_description(suite.regions[proof.region], centres)
        goals = criteria[proof.criterion].goals()
        goals = goals[np.isin(goals.requirement, proof.requirements)]
        proved = IntervalProof(model, region, len(centres), goals).finish()
        if missed := len(proof.requirements) - len(proved):
            yield f"{proof.method} do not prove {missed} of the requirements said to be unreachable"
