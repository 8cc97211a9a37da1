"""`attack`: robust accuracy."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.api import jobs, options, preparing
from deepwitness.api.generating import DEFAULT_SECONDS
from deepwitness.api.machines import machines
from deepwitness.api.options import Columns, Limits, Names, Number, Numbers, PathLike
from deepwitness.api.preparing import Arguments
from deepwitness.api.running import Job
from deepwitness.api.searching import edits_around
from deepwitness.attacks import ATTACKS, TRAITS
from deepwitness.attacks.parts.choosing import Situation, check_parameters
from deepwitness.campaign.aiming import aims_for
from deepwitness.campaign.attacking import AttackCampaign, Plan
from deepwitness.campaign.criteria_setup import MOST_MEASURED, MOST_SEARCHED, prepare_criteria
from deepwitness.campaign.kit import setting_for
from deepwitness.campaign.oracle_setup import DEFAULT, Judging
from deepwitness.campaign.regions import ball_around
from deepwitness.campaign.setup import Setup
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.norms import NORMS
from deepwitness.core.precision import plain_torch
from deepwitness.core.region import Region
from deepwitness.core.results import AttackResult
from deepwitness.data.dataset import Dataset
from deepwitness.oracles import ORACLES
from deepwitness.regions.rendered import Rendered
from deepwitness.reports.attacks import summarise_attack

if TYPE_CHECKING:
    from deepwitness.cluster.crew import Crew


@plain_torch()
def attack(
    model: Any,
    data: Any,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    attack: Names = "auto",
    target: str | int | None = None,
    queries: int | None = None,
    edits: Names | None = None,
    embeddings: PathLike | None = None,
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
    criterion: Names = "nc",
    layers: Names | None = None,
    neurons: str | None = None,
    budget: float | None = None,
    max_steps: int | None = None,
    random_seed: int = 0,
    device: str = "cpu",
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    fail_under: float | None = None,
    max_failures: int | None = None,
    min_robust: float | None = None,
    min_accuracy: float | None = None,
    verbose: bool = False,
) -> AttackResult:
    """Try to break each input within `eps`, and count those that stand.

    `model` and `data` are as for `test`, and the other arguments are the options of `deepwitness
    attack`. Several attacks run in turn, each on the inputs that are left. Without `budget`,
    `max_steps` or `queries` they run to their own ends.
    """
    given = dict(locals())
    with machines(given) as crew:
        return run_attack(given, preparing.prepare, crew)


def run_attack(
    given: Arguments, prepare: Callable[[Arguments], Setup], crew: "Crew | None" = None
) -> AttackResult:
    job, plan, aims = attack_job("attack", given, prepare, crew)
    return job.run(
        AttackCampaign, lambda own, watch: own.attack(plan, aims, watch), summarise_attack
    )


def attack_job(
    command: str, given: Arguments, prepare: Callable[[Arguments], Setup], crew: "Crew | None"
) -> tuple[Job, Plan, Array | None]:
    """With the label that each seed is to be driven to, if there is a target."""
    eps, target, searches = given["eps"], given.get("target"), command != "attack"
    choices = ATTACKS.choose_all(options.names(given["attack"]) or [""])
    for choice in choices:
        check_parameters(choice)
    renderer = TRAITS[choices[0].name].renderer if len(choices) == 1 else None
    if eps is None and renderer is None:
        raise InputError(
            "--eps is missing: the radius around each seed.\n"
            "Only rotate-translate or spatial-flow, on its own, can do without."
        )
    options.one_of(given["norm"], "supported norm", NORMS)
    radius, norm = (
        ((math.inf, False), "linf") if eps is None else (options.radius(eps), given["norm"])
    )
    texts = [choice.text for choice in choices]
    settings = {
        "attack": ",".join(texts),
        "target": None if target is None else str(target),
        "queries": options.whole(given.get("queries"), "--queries"),
        **jobs.limits_and_gates(given, DEFAULT_SECONDS if searches else None),
    }
    jobs.check_out(given)

    criteria, setup = (
        jobs.choose_criteria(given["criterion"]),
        prepare(jobs.with_earlier_training(given)),
    )
    joint = [choice.name for choice in choices if TRAITS[choice.name].joint]
    region: Region
    if edited := edits_around(given, setup):
        if texts != ["auto"]:
            raise InputError("texts have one attack, the default.\nLeave --attack out.")
        (region, notes), ball = edited, edited[0].valid
    else:
        ball, notes = ball_around(setup.data, *radius, norm, not (searches or joint or eps is None))
        region = ball
    for choice in choices:
        Situation(setup.model, ball.norm, bool(ball.pictures), target is not None).check(choice)
    if ball.of_signal and joint:
        raise InputError(f"{joint[0]} needs one radius for all inputs.\nPass --eps as a number.")
    if eps is None and renderer is not None:
        own = renderer(ball.pictures, (ball.low, ball.high), choices[0].parameters)
        region, notes = Rendered(ball, own, torch.zeros(len(setup.data), 0)), []
    if crew is not None and joint:
        notes.append(f"{joint[0]} needs all inputs at once, so the attacks do not use the workers.")
    # Coverage is measured on the way, where the model has neurons or the user has asked for it.
    blind = not setup.model.layers and (given["criterion"], given["fail_under"]) == ("nc", None)
    most = MOST_SEARCHED if searches else MOST_MEASURED
    measures = prepare_criteria([] if blind else criteria, setup, lambda: region, most)
    jobs.check_gate(given["fail_under"], measures.stored)
    jobs.check_accuracy_gate(given, setup)
    predictions, rng = setup.predictions(), np.random.default_rng(settings["random_seed"])
    expected, aims = setup.expected(predictions), None
    if target is not None:
        aims = aims_for(str(target), setup.model, ball.centres, expected, rng)
    seeds = ball.centres, expected, (ball.low, ball.high), ball.features
    judging = Judging.of(ORACLES.choose(DEFAULT), measures.model, seeds, (None, None), False)
    setting = setting_for(measures.model, region, judging.oracle, measures.criteria)
    description = setup.describe(predictions)
    description["oracle"] = judging.describe()
    description["notes"] += notes
    job = Job(command, given, settings, description, measures, setting, predictions, crew)
    return job, Plan(texts, ball.pictures, settings["queries"], _examples(setup.data)), aims


def _examples(data: Dataset) -> Callable[[int], Tensor] | None:
    if (load := data.train) is None:
        return None

    def some(most: int) -> Tensor:
        train = load()
        return train.rows(np.sort(np.random.default_rng(0).permutation(len(train))[:most]))

    return some
