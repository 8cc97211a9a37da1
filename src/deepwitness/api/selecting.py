"""`select`: ranking inputs, and minimising a test set or a suite."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.api import folders, jobs, options, preparing
from deepwitness.api.options import Columns, Names, Number, Numbers, PathLike
from deepwitness.campaign.copying import NO_VALIDITY, Copier
from deepwitness.campaign.criteria_setup import Measures
from deepwitness.campaign.finding import own_model_for
from deepwitness.campaign.recorder import record_missing
from deepwitness.campaign.selecting import Pool, by_added_coverage, margins, minimal
from deepwitness.campaign.setup import Setup
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, require
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import SelectResult
from deepwitness.core.task import Regression
from deepwitness.criteria.parts.surprise import Surprise
from deepwitness.reports.files import check_destination, replacing
from deepwitness.reports.formats import write_report
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.database import is_suite
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Verdict
from deepwitness.suite.writer import exclusive, writing

_SURPRISES = {"lsa": "lsc", "dsa": "dsc"}


@plain_torch()
def select(
    model: Any,
    data: Any,
    *,
    top: int | None = None,
    by: str = "margin",
    minimise: bool = False,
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
    first: int | None = None,
    range: Sequence[Number] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    criterion: Names = "nc",
    layers: Names | None = None,
    neurons: str | None = None,
    out: PathLike | None = None,
    verbose: bool = False,
) -> SelectResult:
    """Rank inputs by how likely they are to fail, and take the `top` ones, or all.

    `by` is `margin` (smallest first), `lsa` or `dsa` (most surprising first; they need `train`), or
    `coverage` (most added to `criterion` first). Labels play no part in the order.

    With `minimise`, choose few inputs that keep all coverage and all failures instead. `data` may
    then be a suite, and `out` is the folder of the smaller one. Otherwise `out` is an `.npz` file
    for the chosen inputs.
    """
    given = dict(locals())
    count = options.whole(top, "--top", least=1)
    options.one_of(by, "ranking", ("margin", *_SURPRISES, "coverage"))
    if minimise and (count is not None or by not in ("margin", "coverage")):
        raise InputError(
            "--minimise takes as many inputs as coverage needs.\nLeave out --top and --by."
        )
    if is_suite(data):
        if not minimise:
            raise InputError(
                f"{data} is a suite.\nPass --minimise, or export it to rank its tests."
            )
        result = _minimise_suite(data, model, weights, trust, out)
    else:
        if out is not None and (Path(out).suffix != ".npz" or Path(out).exists()):
            raise InputError(f"--out is {out}.\nName an .npz file that does not exist yet.")
        if out is not None:
            check_destination(Path(out))
        result = _select_inputs(given, preparing.prepare(given), count)
    Terminal(verbose).selection(result)
    return result


def _select_inputs(given: dict[str, Any], setup: Setup, count: int | None) -> SelectResult:
    by = "coverage" if given["minimise"] else given["by"]
    names = _criteria_for(by, given["criterion"])
    measures = jobs.measures_for(names, setup, None) if names else None
    pool = Pool(measures.model if measures else setup.model, len(setup.data), setup.data.rows)
    predictions = setup.predictions() if setup.labels is not None else None
    wrong = np.zeros(pool.count, dtype=bool)
    if predictions is not None and setup.labels is not None:
        wrong = setup.model.task.differs(predictions, setup.labels)
    if measures and given["minimise"]:
        rows, scores = minimal(pool, measures.criteria, np.flatnonzero(wrong)), np.zeros(0)
    else:
        rows, scores = _ranked(pool, setup, by, measures, count or pool.count)
    if given["out"] is not None:
        _write(Path(given["out"]), setup, rows)
    notes = [note for note in setup.describe(predictions)["notes"] if "no labels" not in note]
    return SelectResult(
        by=by,
        inputs=pool.count,
        rows=_in_users_data(setup, rows).tolist(),
        scores=scores.tolist(),
        errors=None if predictions is None else int(wrong.sum()),
        errors_selected=None if predictions is None else int(wrong[rows].sum()),
        notes=notes + [note for c in (measures.criteria if measures else ()) for note in c.notes],
        out=given["out"] and Path(given["out"]),
    )


def _criteria_for(by: str, criterion: Names) -> list[str]:
    """A surprise takes its parameters from the criterion of its kind, if that is given."""
    names = options.names(criterion)
    if by in _SURPRISES:
        return [next((n for n in names if n.split(":")[0] == _SURPRISES[by]), _SURPRISES[by])]
    return (names or [""]) if by == "coverage" else []


def _ranked(
    pool: Pool, setup: Setup, by: str, measures: Measures | None, count: int
) -> tuple[Array, Array]:
    if measures and by == "coverage":
        if paired := [
            c.name
            for c, k in zip(measures.choices, measures.criteria, strict=True)
            if k.takes_pairs
        ]:
            raise InputError(
                f"{paired[0]} takes pairs of tests, so one input has no coverage of its own to be "
                "ranked by.\nChoose another criterion, or pass --minimise."
            )
        gains = dict(islice(by_added_coverage(pool, measures.ledgers()), count))
        rest = (row for row in np.arange(pool.count).tolist() if row not in gains)
        rows = np.array([*gains, *islice(rest, count - len(gains))])
        return rows, np.array([gains.get(row, 0.0) for row in rows.tolist()], dtype=np.float64)
    surprise = measures.criteria[0] if measures else None
    if surprise is None:
        require(pool.model, Access.SCORES, "ranking by margin")
        if isinstance(pool.model.task, Regression):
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


def _minimise_suite(
    location: PathLike, model: Any, weights: PathLike | None, trust: bool, out: PathLike | None
) -> SelectResult:
    folders.refuse_overwriting(out)
    with Suite(location) as suite:
        suite.require_tests()
        measures = Measures.of_suite(suite, own_model_for(suite, model, weights, trust))
        cases = list(suite.cases.values())
        ids = np.array([case.id for case in cases])
        pool = Pool(
            measures.model,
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
        rows = minimal(pool, measures.criteria, np.flatnonzero(wrong | anchors))
        pool.enter(rows, ledgers := measures.ledgers())
        notes = [NO_VALIDITY] * bool(suite.validity)
        for stored, ledger in zip(suite.criteria, ledgers, strict=True):
            ledger.unreachable = suite.unreachable(stored)
            if change := ledger.covered.count() - suite.covered(stored).count():
                notes.append(f"Rounding in other batches has changed {stored.text} by {change:+,}.")
        folder, settings = folders.out_folder(out), {"suite": str(location)} | jobs.versions()
        with (
            exclusive(folder),
            writing(folder, "select", settings, resume=False) as writer,
            writer.batch(),
        ):
            writer.describe(model=suite.model, data=suite.data, notes=suite.notes + notes)
            writer.add_criteria(suite.criteria)
            writer.add_learned(suite.learned())
            Copier(writer).copy(suite, set(ids[rows].tolist()))
            writer.set_coverage([ledger.covered for ledger in ledgers])
            record_missing(ledgers, writer)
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
