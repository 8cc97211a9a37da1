"""Preparing the tests that are scored, from data or from a suite, and storing them in a new suite.

Once they are stored, the rest of `mutate` does not depend on where they came from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.core.region import Ball
from deepwitness.core.time_limit import TimeLimit
from deepwitness.engine.recorder import record_missing
from deepwitness.models.devices import Device
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.mutation.network import MutableNetwork, mutable_network
from deepwitness.mutation.regions import is_ball
from deepwitness.options.declaration import declarations
from deepwitness.options.inputs import ConstraintOptions, InputOptions, TrainingDataOptions
from deepwitness.options.mutation import MutateOptions
from deepwitness.options.search import DEFAULT_CRITERION, CoverageOptions, TextOptions
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.criteria import CriteriaSet, criteria_without_search
from deepwitness.preparation.data_origin import add_origin, link_to_data, supply_seeds
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.regions import edits_around
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.time_limits import within_budget
from deepwitness.replays.copies import Copier
from deepwitness.replays.extensions import load_extensions
from deepwitness.replays.stored_model import own_model_for
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case
from deepwitness.suite.writer import Writer

_SET_UP = InputOptions, TrainingDataOptions, ConstraintOptions, CoverageOptions, TextOptions
"""The options that a suite has settled already."""
_FOR_LOADING = "model", "data", "weights", "trust"


@dataclass(frozen=True)
class GivenTests:
    network: MutableNetwork
    notes: list[str]
    store: Callable[[Writer], int | None]
    """Writes the set-up, the tests and their coverage. It returns the id of the region in which new
    tests may lie, if there is one."""
    supply: Callable[[Suite], object]
    """Gives the new suite the seeds that it only refers to."""
    time_limit: TimeLimit
    is_sample: bool = False
    """Whether the time limit is too short to run every test even on the model itself."""


def from_data(options: MutateOptions) -> GivenTests:
    setup = prepare(options)
    network = mutable_network(setup.model)
    setup = within_budget(setup, options)
    region, notes = None, list[str]()
    if edited := edits_around(options, setup):
        region, notes = edited[0].describe(), edited[1]
    elif options.radius is not None:
        ball, notes = ball_around(setup.data, options.radius, options.norm)
        region = ball.describe()
    criteria_set = CriteriaSet(setup.model, choices=[], criteria=[], learned={})
    if setup.model.layers or options.criterion != DEFAULT_CRITERION:
        with setup.time_limit.paused():
            criteria_set = criteria_without_search(options.criterion_names, setup, options.radius)
    store = partial(_store_data, options, setup, setup.predictions(), criteria_set, region)

    def supply(suite: Suite) -> None:
        suite.supply(setup.data.inputs(), is_checked=True)

    return GivenTests(network, notes, store, supply, setup.time_limit, is_sample=setup.not_run > 0)


def _store_data(
    options: MutateOptions,
    setup: Setup,
    answers: Array,
    criteria_set: CriteriaSet,
    description: dict[str, Any] | None,
    writer: Writer,
) -> int | None:
    region = None if description is None else writer.add_region(description)
    model, coverages = criteria_set.model, criteria_set.new_coverages()
    expected = setup.expected(answers)
    is_wrong = model.task.differs(answers, expected)
    described = setup.describe(answers)
    add_origin(described, options, setup.data)
    link_to_data(writer, described, setup.data)
    writer.describe(**described)
    writer.add_criteria(criteria_set.stored)
    writer.add_learned(criteria_set.learned)
    for start in range(0, len(setup.data), model.batch_size):
        batch = setup.data.model_batch(start, start + model.batch_size)
        rows = np.arange(len(batch))
        seeds = [
            Case.of_seed(row + 1, row, expected[row], answers[row], is_wrong[row], region)
            for row in (start + rows).tolist()
        ]
        context = {name: to_numpy(values) for name, values in batch.context.items()}
        writer.add_cases(seeds, to_numpy(batch.inputs), context)
        if coverages:
            trace, ids = model.run(batch.to(model.device.home)), start + rows + 1
            for coverage in coverages:
                # A replay must be able to check the coverage without the data.
                hits = coverage.add_tests(trace, rows, ids).hits
                writer.keep_inputs(np.unique(ids[hits.rows]))
                writer.keep_inputs(() if hits.partners is None else np.unique(hits.partners))
    writer.set_coverage([coverage.covered for coverage in coverages])
    record_missing(coverages, writer)
    return region


def from_suite(options: MutateOptions, suite: Suite) -> GivenTests:
    """Load the suite's own model. The suite must stay open until its tests have been stored."""
    suite.require_tests()
    if not suite.cases:
        raise InputError(f"{suite.file} holds no tests.\nGive a suite whose run has stored some.")
    load_extensions(suite, options.trust, boxes=options.boxes)
    model = own_model_for(suite, options.model, options.weights, options.trust)
    if reason := supply_seeds(suite, model.source):
        raise InputError(
            f"{suite.file} only refers to {len(suite.absent):,} of its seeds, and {reason}.\n"
            "Repeat the run with --store-seeds, or give an export of the suite as the data."
        )
    network = mutable_network(replace(model, device=Device(options.device)))
    notes = []
    if unused := _set_up_options(options):
        notes.append(f"The suite's own set-up holds, so these are not used: {', '.join(unused)}.")
    if suite.runs[-1].command == "cover":
        notes.append("A suite of `cover` holds only the inputs that added coverage.")
    region = _suite_region(suite, options)
    store = partial(_store_suite, suite, model, region)
    supply = partial(supply_seeds, source=model.source)
    return GivenTests(network, notes, store, supply, TimeLimit(options.budget))


def _set_up_options(options: MutateOptions) -> list[str]:
    return [
        entry.flag
        for group in _SET_UP
        for entry in declarations(group)
        if entry.name not in (*_FOR_LOADING, "boxes")
        and not _is_default(getattr(options, entry.name), entry.default)
    ]


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _suite_region(suite: Suite, options: MutateOptions) -> dict[str, Any] | None:
    """Return the suite's widest region, with the radius of `--eps` if that is given."""
    regions = list(suite.regions.values())
    widest = max(regions, key=lambda r: (is_ball(r), r["effective_radius"]), default=None)
    if (radius := options.radius) is None:
        return widest
    remedy = "Leave --eps out, or export the suite and give the export as the data."
    if widest is None or not is_ball(widest) or "proportions" in widest:
        raise InputError(f"{suite.file} has no norm ball whose radius --eps could set.\n{remedy}")
    if options.norm not in ("linf", widest["norm"]):
        raise InputError(f"{suite.file} was made with the norm {widest['norm']}.\n{remedy}")
    ball, amount = Ball.from_description(widest, torch.zeros(0)), radius.amount
    is_share = ball.relative or ball.of_signal
    if radius.relative and not (is_share or ball.low.ndim or ball.counts_pixels):
        amount *= float(ball.high - ball.low)
    elif radius.relative != is_share:
        kind = "a share" if is_share else "a plain number"
        raise InputError(f"the radius of {suite.file} is {kind}.\nGive --eps in the same way.")
    resized = replace(ball, radius=amount)
    if amount > 0 and resized.effective_radius == 0:
        raise InputError(
            f"--eps {amount:g} is less than one step of the data's grid, so no input could "
            "change.\nPass a larger radius."
        )
    return resized.describe()


def _store_suite(
    suite: Suite, model: LoadedModel, description: dict[str, Any] | None, writer: Writer
) -> int | None:
    described = suite.model | vars(model.source.origin)  # The model may have moved.
    writer.describe(model=described, data=suite.data, notes=suite.notes, checks=suite.checks)
    writer.add_criteria(suite.criteria)
    writer.add_learned(suite.learned())
    copier = Copier(writer)
    copier.copy(suite)
    writer.set_coverage([suite.covered(criterion) for criterion in suite.criteria])
    if description is None:
        return None
    region = writer.add_region(description)
    scopes = {id_: sorted(seeds) for id_, seeds in copier.scopes.items()}
    writer.describe(scopes=scopes | {region: sorted(copier.seeds)})
    if any(own != description for own in suite.regions.values()):
        writer.describe(findings={})  # The suite's attacks say nothing about another region.
    return region
