"""`verify` and `radius`: proofs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.api import folders, jobs, options, preparing, questions
from deepwitness.api.generating import DEFAULT_SECONDS
from deepwitness.api.machines import machines
from deepwitness.api.options import Columns, Limits, Number, Numbers, PathLike
from deepwitness.api.running import Job
from deepwitness.campaign.asking import ask, is_same_question
from deepwitness.campaign.base import Watcher
from deepwitness.campaign.criteria_setup import Measures
from deepwitness.campaign.kit import setting_for
from deepwitness.campaign.oracle_setup import DEFAULT, Judging
from deepwitness.campaign.regions import ball_around
from deepwitness.campaign.resuming import check_same_job
from deepwitness.campaign.setup import Setup
from deepwitness.campaign.verifying import RADIUS_METHODS, VerifyCampaign
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.norms import NORMS
from deepwitness.core.precision import plain_torch
from deepwitness.core.region import Ball
from deepwitness.core.results import RadiusResult, VerifyResult
from deepwitness.data.columns import feature_names
from deepwitness.oracles import ORACLES
from deepwitness.reports import proofs
from deepwitness.reports.files import RESULT, check_destination
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, writing
from deepwitness.verification.global_search import MOST_FEATURES
from deepwitness.verification.robustness import provable

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew


@plain_torch()
def verify(
    model: Any,
    data: Any = None,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    property: PathLike | None = None,
    mode: str | None = None,
    target: str | int | None = None,
    result: PathLike | None = None,
    weights: PathLike | None = None,
    output: str | int | None = None,
    trust: bool = False,
    task: str | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    label: Columns | None = None,
    classes: Columns | None = None,
    train: Any = None,
    size: Sequence[int] | None = None,
    resize: str | None = None,
    ignore: Columns | None = None,
    one_hot: Columns | None = None,
    frozen: Columns | None = None,
    integer: Columns | None = None,
    limits: Limits | None = None,
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    device: str = "cpu",
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    verbose: bool = False,
) -> VerifyResult:
    """Prove or falsify that each input is robust within `eps`, or that a `property` file holds.

    `mode` asks another question: `lipschitz`, `global`, `safe-regions` or `probability`. `model`
    and `data` are as for `test`, and the other arguments are the options of `deepwitness verify`.
    Without `budget` or `max_steps`, it takes up to a minute.
    """
    given = dict(locals())
    mode = questions.choose_mode(given)
    settings: dict[str, Any] = _settings(given) | {"mode": mode}
    if result is not None:
        check_destination(Path(result), RESULT)
    if mode != questions.LOCAL:
        return _answer(given, settings)
    with machines(given) as crew:
        setup = preparing.prepare(given)
        provable(setup.model, "verify", norm)
        ball, notes = ball_around(setup.data, *options.radius(given["eps"]), norm)
        job = _around_seeds(given, setup, ball, notes, "verify", settings, crew)
        return job.run(VerifyCampaign, VerifyCampaign.verify, proofs.summarise_verify)


def _answer(given: preparing.Arguments, settings: dict[str, Any]) -> VerifyResult:
    """One question. If it is resumed it is asked anew, unless it has its answer."""
    question, model, description = questions.pose(settings["mode"], given)
    if given["workers"] is not None or given["scheduler"] is not None:
        description["notes"].append("One question is not split, so no workers were used.")
    terminal, folder = Terminal(given["verbose"]), folders.out_folder(given["out"])
    with exclusive(folder):
        terminal.line("Model", description["model"]["name"])
        earlier, answered = jobs.resumes(given), False
        if earlier:
            with Suite(folder) as suite:
                same = {"question": is_same_question(suite, question)}
                check_same_job(suite, "verify", settings, model, same)
                answered = suite.runs[-1].stop_reason == "complete"
        if not answered:
            with writing(folder, "verify", settings | jobs.versions(), earlier) as writer:
                writer.describe(**description)
                ask(
                    question,
                    model,
                    Budget(settings["budget"], settings["max_steps"]),
                    writer,
                    earlier,
                )
        if given["result"] is not None:
            with Suite(folder) as suite:
                proofs.write_result(proofs.summarise_verify(suite), Path(given["result"]))
        return jobs.conclude(folder, proofs.summarise_verify, terminal)


@plain_torch()
def radius(
    model: Any,
    data: Any,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    method: str = "auto",
    features: Columns | None = None,
    weights: PathLike | None = None,
    output: str | int | None = None,
    trust: bool = False,
    task: str | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    label: Columns | None = None,
    classes: Columns | None = None,
    train: Any = None,
    size: Sequence[int] | None = None,
    resize: str | None = None,
    ignore: Columns | None = None,
    one_hot: Columns | None = None,
    frozen: Columns | None = None,
    integer: Columns | None = None,
    limits: Limits | None = None,
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    device: str = "cpu",
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    verbose: bool = False,
) -> RadiusResult:
    """Bracket each input's distance to the nearest failure, between a proof and a stored input.

    `eps` is the largest radius of interest. `model` and `data` are as for `test`, and the other
    arguments are the options of `deepwitness radius`. Without `budget` or `max_steps`, it takes up
    to a minute.
    """
    given = dict(locals())
    options.one_of(method, "method", RADIUS_METHODS)
    settings, setup = _settings(given) | {"method": method}, preparing.prepare(given)
    provable(setup.model, "radius", norm)
    low, high = setup.data.required_range()
    spans = np.broadcast_to(high - low, setup.data.shape).ravel()
    whole = float(np.linalg.norm(spans, 2 if norm == "l2" else math.inf)), False
    ball, notes = ball_around(setup.data, *(whole if eps is None else options.radius(eps)), norm)
    notes, chosen = [] if eps is None else notes, _features(features, setup)
    if chosen is not None:
        notes.append(f"Only these features change: {', '.join(options.columns(features) or ())}.")
    free = len(chosen) if chosen else int((ball.box(np.array([0])).width > 0).sum())
    if method == "lipschitz" and free > MOST_FEATURES:
        raise InputError(
            f"--method lipschitz works with up to {MOST_FEATURES} features, and here {free:,} can "
            "change.\nChoose some with --features."
        )

    def work(campaign: VerifyCampaign, watch: Watcher) -> None:
        campaign.bracket(method, chosen, watch)

    with machines(given) as crew:
        job = _around_seeds(
            given, setup, ball, notes, "radius", settings | {"features": chosen}, crew
        )
        return job.run(VerifyCampaign, work, proofs.summarise_radius)


def _settings(given: preparing.Arguments) -> dict[str, Any]:
    options.one_of(given["norm"], "supported norm", NORMS)
    jobs.check_out(given)
    return jobs.limits_and_gates(given, DEFAULT_SECONDS)


def _features(chosen: Columns | None, setup: Setup) -> list[int] | None:
    """By name, or by flat index into an input."""
    if not (words := options.columns(chosen)):
        return None
    names, count = feature_names(setup.data.columns), math.prod(setup.data.shape)
    found = set()
    for word in words:
        if word not in names and not (word.isdecimal() and int(word) < count):
            raise InputError(
                f"--features names {word!r}, which {setup.data.name} lacks.\n"
                f"Give names as `inspect` shows them, or indices from 0 to {count - 1}."
            )
        found.add(names.index(word) if word in names else int(word))
    for group in setup.data.features.one_hot:
        found |= set(group) if found & set(group) else set()
    return sorted(found)


def _around_seeds(
    given: preparing.Arguments,
    setup: Setup,
    ball: Ball,
    notes: list[str],
    command: str,
    settings: dict[str, Any],
    crew: "Crew | None",
) -> Job:
    model, predictions = setup.model, setup.predictions()
    seeds = ball.centres, setup.expected(predictions), (ball.low, ball.high), ball.features
    judging = Judging.of(ORACLES.choose(DEFAULT), model, seeds, (None, None), given["trust"])
    description = setup.describe(predictions)
    description["oracle"] = judging.describe()
    description["notes"] += notes
    parts = Measures(model, [], [], {}), setting_for(model, ball, judging.oracle, []), predictions
    return Job(command, given, settings, description, *parts, crew)
