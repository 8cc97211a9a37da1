"""The command `select`, which ranks inputs, or minimises a test set or a suite."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, require
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import SelectResult
from deepwitness.criteria.parts.surprise import Surprise
from deepwitness.engine.recorder import record_missing
from deepwitness.engine.selection import Pool, by_added_coverage, margins, minimal
from deepwitness.options.commands import SelectOptions
from deepwitness.options.declaration import command
from deepwitness.options.values import Names, parse_names
from deepwitness.preparation.criteria import CriteriaSet, criteria_without_search
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.setup import Setup
from deepwitness.replays.copies import NO_VALIDITY, Copier
from deepwitness.replays.extensions import load_extensions
from deepwitness.replays.stored_model import own_model_for
from deepwitness.reports.destinations import out_folder, refuse_overwriting
from deepwitness.reports.files import check_destination, replacing
from deepwitness.reports.formats import write_report
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.database import is_suite
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict
from deepwitness.suite.writer import exclusive, package_versions, writing

_SURPRISES = {"lsa": "lsc", "dsa": "dsc"}


@command(SelectOptions)
@plain_torch()
def select(options: SelectOptions) -> SelectResult:
    """Rank inputs by how likely they are to fail, and take the `top` ones, or all.

    `by` is `margin` (smallest first), `lsa` or `dsa` (most surprising first; they need `train`), or
    `coverage` (most added to `criterion` first). Labels play no part in the order.

    With `minimise`, choose few inputs that keep all coverage and all failures instead. `data` may
    then be a suite, and `out` is the folder of the smaller one. Otherwise `out` is an `.npz` file
    for the chosen inputs.
    """
    if options.minimise and (options.top is not None or options.by in _SURPRISES):
        raise InputError(
            "--minimise takes as many inputs as coverage needs.\nLeave out --top and --by."
        )
    if not is_suite(options.data):
        result = _select_inputs(options)
    elif options.minimise:
        result = _minimise_suite(options)
    else:
        raise InputError(
            f"{options.data} is a suite.\nPass --minimise, or export it to rank its tests."
        )
    Terminal(options.verbose).selection(result)
    return result


def _select_inputs(options: SelectOptions) -> SelectResult:
    file = None if options.out is None else Path(options.out)
    if file is not None:
        if file.suffix != ".npz" or file.exists():
            raise InputError(f"--out is {options.out}.\nName an .npz file that does not exist yet.")
        check_destination(file)
    setup = prepare(options)
    by = "coverage" if options.minimise else options.by
    names = _criteria_for(by, options.criterion)
    criteria_set = criteria_without_search(names, setup, None) if names else None
    pool = Pool(
        criteria_set.model if criteria_set else setup.model, len(setup.data), setup.data.rows
    )
    predictions = setup.predictions() if setup.labels is not None else None
    wrong = np.zeros(pool.count, dtype=bool)
    if predictions is not None and setup.labels is not None:
        wrong = setup.model.task.differs(predictions, setup.labels)
    if criteria_set and options.minimise:
        rows, scores = minimal(pool, criteria_set.criteria, np.flatnonzero(wrong)), np.zeros(0)
    else:
        rows, scores = _ranked(pool, setup, by, criteria_set, options.top or pool.count)
    if file is not None:
        _write(file, setup, rows)
    notes = [note for note in setup.describe(predictions)["notes"] if "no labels" not in note]
    return SelectResult(
        by=by,
        inputs=pool.count,
        rows=_in_users_data(setup, rows).tolist(),
        scores=scores.tolist(),
        errors=None if predictions is None else int(wrong.sum()),
        errors_selected=None if predictions is None else int(wrong[rows].sum()),
        notes=notes
        + [note for c in (criteria_set.criteria if criteria_set else ()) for note in c.notes],
        out=file,
    )


def _criteria_for(by: str, criterion: Names) -> list[str]:
    """Return the criteria that a ranking needs. A surprise takes its parameters from the criterion
    of its kind, if that is given."""
    names = parse_names(criterion)
    if by in _SURPRISES:
        return [next((n for n in names if n.split(":")[0] == _SURPRISES[by]), _SURPRISES[by])]
    return (names or [""]) if by == "coverage" else []


def _ranked(
    pool: Pool, setup: Setup, by: str, criteria_set: CriteriaSet | None, count: int
) -> tuple[Array, Array]:
    """Return the first `count` rows of the ranking, and their scores."""
    if criteria_set and by == "coverage":
        if paired := [
            c.name
            for c, k in zip(criteria_set.choices, criteria_set.criteria, strict=True)
            if k.takes_pairs
        ]:
            raise InputError(
                f"{paired[0]} takes pairs of tests, so one input has no coverage of its own to be "
                "ranked by.\nChoose another criterion, or pass --minimise."
            )
        gains = dict(islice(by_added_coverage(pool, criteria_set.new_coverages()), count))
        rest = (row for row in np.arange(pool.count).tolist() if row not in gains)
        rows = np.array([*gains, *islice(rest, count - len(gains))])
        return rows, np.array([gains.get(row, 0.0) for row in rows.tolist()], dtype=np.float64)
    surprise = criteria_set.criteria[0] if criteria_set else None
    if surprise is None:
        require(pool.model, Access.SCORES, "ranking by margin")
        if not pool.model.task.has_classes:
            raise InputError("a regression has no margin.\nRank it --by lsa or --by coverage.")
    parts = []
    for part, trace in pool.traces():
        assert trace.scores is not None
        setup.require_finite(trace.scores.isfinite().all(1).numpy(), int(part[0]))
        parts.append(surprise.surprise(trace) if isinstance(surprise, Surprise) else margins(trace))
    scores = np.concatenate(parts)
    if isinstance(surprise, Surprise) and (skipping := int(np.isnan(scores).sum())):
        raise InputError(
            f"{skipping:,} of the inputs do not reach {surprise.layer}, so they have no surprise.\n"
            f"Choose a layer that all reach: --criterion {surprise.name}:layer=NAME."
        )
    rows = np.argsort(-scores if surprise else scores, kind="stable")[:count]
    return rows, scores[rows]


def _in_users_data(setup: Setup, rows: Array) -> Array:
    """Return the rows that are reported, which differ where --first did not take the first ones."""
    return rows if setup.data.source_rows is None else setup.data.source_rows[rows]


def _write(file: Path, setup: Setup, rows: Array) -> None:
    arrays: dict[str, Any] = {"rows": _in_users_data(setup, rows)}
    arrays["x"] = np.concatenate([setup.data.raw[row : row + 1] for row in rows.tolist() or [0]])[
        : len(rows)
    ]
    if setup.labels is not None:
        arrays["y"] = setup.labels[rows]
    with replacing(file) as stream:
        np.savez_compressed(stream, **arrays)


def _minimise_suite(options: SelectOptions) -> SelectResult:
    """Write a smaller suite that has the same seeds, failures, coverage and proofs."""
    refuse_overwriting(options.out)
    with Suite(options.data) as suite:
        suite.require_tests()
        load_extensions(suite, options.trust)
        criteria_set = CriteriaSet.of_suite(
            suite, own_model_for(suite, options.model, options.weights, options.trust)
        )
        cases = list(suite.cases.values())
        ids = np.array([case.id for case in cases])
        pool = Pool(
            criteria_set.model,
            len(cases),
            lambda rows: torch.from_numpy(suite.inputs(ids[rows].tolist())),
        )
        wrong = np.array(
            [case.verdict in (Verdict.FAILED, Verdict.MISCLASSIFIED) for case in cases], dtype=bool
        )
        # Regions and proofs refer to the seeds of a search, so those stay.
        anchors = np.array(
            [case.region is not None and case.seed == case.id for case in cases], bool
        )
        rows = minimal(pool, criteria_set.criteria, np.flatnonzero(wrong | anchors))
        pool.enter(rows, coverages := criteria_set.new_coverages())
        notes = [NO_VALIDITY] if suite.validity else []
        for stored, coverage in zip(suite.criteria, coverages, strict=True):
            coverage.unreachable = suite.unreachable(stored)
            if change := coverage.covered.count() - suite.covered(stored).count():
                notes.append(f"Rounding in other batches has changed {stored.text} by {change:+,}.")
        folder, settings = (
            out_folder(options.out),
            {"suite": str(options.data)} | package_versions(),
        )
        with (
            exclusive(folder),
            writing(folder, "select", settings, resume=False) as writer,
            writer.batch(),
        ):
            writer.describe(model=suite.model, data=suite.data, notes=suite.notes + notes)
            writer.add_criteria(suite.criteria)
            writer.add_learned(suite.learned())
            Copier(writer).copy(suite, set(ids[rows].tolist()))
            writer.set_coverage([coverage.covered for coverage in coverages])
            record_missing(coverages, writer)
            writer.update_run(
                suite.data["inputs"] if suite.regions else suite.runs[-1].steps, 0.0, "complete"
            )
    with Suite(folder) as smaller:
        write_report(smaller)
    errors = int(wrong.sum())
    return SelectResult(
        by="coverage",
        inputs=len(cases),
        rows=rows.tolist(),
        scores=[],
        errors=errors,
        errors_selected=int(wrong[rows].sum()),
        notes=notes,
        out=folder,
    )
