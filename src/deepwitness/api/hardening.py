"""`harden`: retraining, and the comparison of before and after."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.api import folders, jobs, options, preparing
from deepwitness.api.options import Columns, Limits, Number, Numbers, PathLike
from deepwitness.api.retraining import Retraining
from deepwitness.campaign import stored_failures
from deepwitness.campaign.aids import several
from deepwitness.campaign.regions import ball_around
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.norms import NORMS
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import HardenResult, Standing
from deepwitness.hardening import METHODS, Course, intervals
from deepwitness.hardening.checkpoints import FILE_NAME
from deepwitness.hardening.trainees import trainee_for
from deepwitness.hardening.training import train
from deepwitness.reports import wording
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive

EARLY = "failures-", "suite.db.lock", "checkpoint.new"
"""What a training writes before its first checkpoint."""
NOTABLE_LOSS = 0.05
"""Of clean accuracy."""


@plain_torch()
def harden(
    model: Any,
    data: Any,
    eps: Number | None = None,
    *,
    norm: str = "linf",
    method: str = "fresh",
    failures: PathLike | Sequence[PathLike] | None = None,
    held_out: Any = None,
    attacked: int = 1000,
    epochs: int = 5,
    learning_rate: float = 0.002,
    weights: PathLike | None = None,
    output: str | int | None = None,
    trust: bool = False,
    task: str | None = None,
    tolerance: float | None = None,
    labels: Any = None,
    label: Columns | None = None,
    classes: Columns | None = None,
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
    out: PathLike | None = None,
    resume: bool = False,
    verbose: bool = False,
) -> HardenResult:
    """Train a copy of the model on `data` to be robust within `eps`, and write it to `out`.

    Both models are then attacked afresh, on data that the training has not seen. `budget` and
    `max_steps` shorten the training alone. The original is never changed.
    """
    given = dict(locals())
    choice, suites = METHODS.choose(method), [Path(own) for own in several(failures)]
    _check_options(given, bool(suites) and choice.name != "fixed")
    limit = Budget(
        options.optional_number(budget, "--budget"), options.whole(max_steps, "--max-steps")
    )
    job = Retraining(given)
    ball, notes = ball_around(
        job.held.data.taken(np.arange(1)), *options.radius(given["eps"]), norm
    )
    trainee = trainee_for(job.whole.model, needs_graph=choice.name == intervals.NAME)
    for place in suites:
        with Suite(place) as suite:
            stored_failures.check_alike(suite, job.whole)

    checkpoint = job.checkpoint()
    checkpoint.check()
    if foreign := checkpoint.foreign_files():
        raise InputError(
            f"{foreign[0]} is not the model that this training wrote, and deepwitness will not "
            "replace it.\nMove it, or choose another --out."
        )
    course = Course(trainee, job.inputs, job.targets, ball, job.rng, partial(job.failures, suites))
    loss, terminal = choice.build(course), Terminal(verbose)
    with exclusive(job.folder):
        terminal.line("Data", f"{job.whole.data.name}: {len(job.rows):,} inputs to train on")
        terminal.line("Region", wording.region(ball.describe()))
        try:
            with terminal.progress() as watch:
                reason = train(
                    course,
                    loss,
                    epochs,
                    learning_rate,
                    limit,
                    checkpoint,
                    lambda own: watch(own, [], None),
                )
        except KeyboardInterrupt:
            terminal.line("Model", f"{trainee.write(job.folder)[0]}, as far as it has come")
            checkpoint.record_model()
            raise
        seconds, (file, source) = limit.elapsed, trainee.write(job.folder)
        checkpoint.record_model()
        drawn = np.sort(
            np.random.default_rng(random_seed).permutation(len(job.held.data))[:attacked]
        )
        before, after = job.standing("before", None, drawn), job.standing("after", source, drawn)
    result = HardenResult(
        model=file,
        method=choice.name,
        radius=ball.effective_radius,
        before=before,
        after=after,
        replaced=job.replaced,
        steps=limit.steps,
        training_seconds=seconds,
        stop_reason=reason,
        notes=[*dict.fromkeys([*notes, *job.notes, *_doubts(before, after)])],
    )
    terminal.hardening(result)
    return result


def _check_options(given: preparing.Arguments, idle_failures: bool) -> None:
    if given["eps"] is None:
        raise InputError("--eps is missing: the radius to be robust within.\nPass it.")
    if idle_failures:
        raise InputError("--failures is a fixed set to train on.\nPass --method fixed with it.")
    options.one_of(given["norm"], "supported norm", NORMS)
    options.whole(given["epochs"], "--epochs", least=1)
    options.whole(given["attacked"], "--attacked", least=1)
    options.number(given["learning_rate"], "--learning-rate", 1e-12, 1)
    out = given["out"]
    jobs.check_out(given)
    found = (
        [] if out is None or not Path(out).is_dir() else [own.name for own in Path(out).iterdir()]
    )
    if given["resume"]:  # A model may be replaced only where this command has written it.
        found = [] if FILE_NAME in found else [own for own in found if not own.startswith(EARLY)]
    if found or (out is not None and Path(out).is_file()):
        raise InputError(
            f"{out} is not an empty folder, and no model is overwritten.\n"
            "Choose another --out, or pass --resume if it holds an unfinished training."
        )
    for pattern in ("before", "after", "failures-*") if out is not None else ():
        for folder in Path(out).glob(pattern):
            folders.check_reports(folder)


def _doubts(before: Standing, after: Standing) -> Iterator[str]:
    if before.correct - after.correct > NOTABLE_LOSS * after.inputs:
        yield "Warning: the new model is much less accurate. Try more --epochs, or a smaller --eps."
    if after.robust <= before.robust < before.attacked:
        yield "Warning: under a fresh attack, the new model is no more robust than the old."
