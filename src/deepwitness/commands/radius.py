"""The command `radius`, which brackets each input's distance to its nearest failure."""

import math
from functools import partial

import numpy as np

from deepwitness.commands.parts.conclusion import conclude
from deepwitness.commands.parts.proof_jobs import proof_job
from deepwitness.core.errors import InputError
from deepwitness.core.pixel_task import PixelTask
from deepwitness.core.precision import plain_torch
from deepwitness.core.radius import Radius
from deepwitness.core.region import Ball
from deepwitness.core.results.proofs import RadiusResult
from deepwitness.data.dataset import Dataset
from deepwitness.data.tables.columns import feature_names
from deepwitness.engine.executor import open_pool
from deepwitness.engine.lifecycle import open_session
from deepwitness.engine.stages.safe_radius import bracket_seeds
from deepwitness.options.declaration import command
from deepwitness.options.proofs import RadiusOptions
from deepwitness.options.values import parse_columns
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.time_limits import within_budget
from deepwitness.reports.destinations import check_out
from deepwitness.reports.proofs import summarise_radius
from deepwitness.suite.folders import resumed_folder
from deepwitness.verification.global_search import MOST_FEATURES
from deepwitness.verification.robustness import require_seed_proofs


@command(RadiusOptions)
@plain_torch()
def radius(options: RadiusOptions) -> RadiusResult:
    """Bracket each input's distance to the nearest failure, between a proof and a stored input.

    `model` and `data` are as for `test`. Without `budget` or `max_steps`, it takes up to a minute.
    """
    check_out(options)
    setup = prepare(options)
    require_seed_proofs(setup.model, "radius", options.norm)
    ball, notes = _largest_ball(options, setup.data)
    names = parse_columns(options.features)
    features = _feature_indices(names, setup.data) if names else None
    if names:
        notes.append(f"Only these features change: {', '.join(names)}.")
    free = len(features) if features else int((ball.box(np.array([0])).width > 0).sum())
    method, optimises = f"--method {options.method}", options.method in ("lipschitz", "deepgo")
    if optimises and isinstance(setup.model.task, PixelTask):
        raise InputError(f"{method} does not support segmentation.\nLeave --method out.")
    if optimises and free > MOST_FEATURES:
        raise InputError(
            f"{method} works with up to {MOST_FEATURES} features, and here {free:,} can "
            "change.\nChoose some with --features."
        )
    with open_pool(options) as pool:
        all_data = setup.data
        setup = within_budget(setup, options, resumed_folder(options), pool, workers_run="a part")
        if setup.data is not all_data:
            ball = _largest_ball(options, setup.data)[0]
        settings = {"method": options.method, "features": features}
        job = proof_job("radius", options, setup, ball, notes, settings, pool)
        with open_session(job, pool) as session:
            session.run(partial(bracket_seeds, method=options.method, features=features))
    return conclude(job.folder, summarise_radius, job.terminal)


def _largest_ball(options: RadiusOptions, data: Dataset) -> tuple[Ball, list[str]]:
    """Return the ball of `--eps`, or else one that holds every valid input, and notes on it."""
    if options.radius is not None:
        return ball_around(data, options.radius, options.norm)
    low, high = data.required_range()
    spans = np.broadcast_to(high - low, data.shape).ravel()
    diameter = float(np.linalg.norm(spans, 2 if options.norm == "l2" else math.inf))
    return ball_around(data, Radius(diameter), options.norm)[0], []


def _feature_indices(names: list[str], data: Dataset) -> list[int]:
    """Return the flat indices of features. One feature of a one-hot group stands for all of it."""
    known, count, indices = feature_names(data.columns), math.prod(data.shape), set()
    for name in names:
        if name not in known and not (name.isdecimal() and int(name) < count):
            raise InputError(
                f"--features names {name!r}, which {data.name} lacks.\n"
                f"Give names as `inspect` shows them, or indices from 0 to {count - 1}."
            )
        indices.add(known.index(name) if name in known else int(name))
    for group in data.features.one_hot:
        if indices.intersection(group):
            indices.update(group)
    return sorted(indices)
