"""The command `harden`, which retrains a copy of a model and compares it with the original."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from deepwitness.commands.parts.retraining import Retraining
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.precision import plain_torch
from deepwitness.core.results import HardenResult, Standing
from deepwitness.hardening import METHODS, Course, intervals
from deepwitness.hardening.checkpoints import FILE_NAME
from deepwitness.hardening.trainees import trainee_for
from deepwitness.hardening.training import train
from deepwitness.options.commands import HardenOptions
from deepwitness.options.declaration import command
from deepwitness.preparation import stored_failures
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.user_objects import several
from deepwitness.reports import wording
from deepwitness.reports.destinations import check_out, check_reports
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive

EARLY = "failures-", "suite.db.lock", "checkpoint.new"
"""The names of what a training writes before its first checkpoint start with these."""
NOTABLE_LOSS = 0.05
"""A larger loss of clean accuracy gets a warning."""


@command(HardenOptions)
@plain_torch()
def harden(options: HardenOptions) -> HardenResult:
    """Train a copy of the model on `data` to be robust within `eps`, and write it to `out`.

    Both models are then attacked afresh, on data that the training has not seen. `budget` and
    `max_steps` shorten the training alone. The original is never changed.
    """
    choice, radius = METHODS.choose(options.method), options.required_radius()
    suites = [Path(suite) for suite in several(options.failures)]
    if suites and choice.name != "fixed":
        raise InputError("--failures is a fixed set to train on.\nPass --method fixed with it.")
    _check_out(options)
    limit = Budget(options.budget, options.max_steps)
    job = Retraining(options)
    ball, notes = ball_around(job.held.data.taken(np.arange(1)), radius, options.norm)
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
    loss, terminal = choice.build(course), Terminal(options.verbose)
    with exclusive(job.folder):
        terminal.line("Data", f"{job.whole.data.name}: {len(job.rows):,} inputs to train on")
        terminal.line("Region", wording.region(ball.describe()))
        try:
            with terminal.progress() as watch:
                reason = train(
                    course,
                    loss,
                    options.epochs,
                    options.learning_rate,
                    limit,
                    checkpoint,
                    lambda budget: watch(budget, [], None),
                )
        except KeyboardInterrupt:
            terminal.line("Model", f"{trainee.write(job.folder)[0]}, as far as it has come")
            checkpoint.record_model()
            raise
        seconds, (file, source) = limit.elapsed, trainee.write(job.folder)
        checkpoint.record_model()
        drawn = np.sort(
            np.random.default_rng(options.random_seed).permutation(len(job.held.data))[
                : options.attacked
            ]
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


def _check_out(options: HardenOptions) -> None:
    """Refuse an `--out` that holds anything but this command's own unfinished training."""
    check_out(options)
    out = options.out
    if out is None:
        return
    found = [] if not Path(out).is_dir() else [entry.name for entry in Path(out).iterdir()]
    if options.resume:  # A model may be replaced only where this command has written it.
        found = (
            [] if FILE_NAME in found else [entry for entry in found if not entry.startswith(EARLY)]
        )
    if found or Path(out).is_file():
        raise InputError(
            f"{out} is not an empty folder, and no model is overwritten.\n"
            "Choose another --out, or pass --resume if it holds an unfinished training."
        )
    for pattern in ("before", "after", "failures-*"):
        for folder in Path(out).glob(pattern):
            check_reports(folder)


def _doubts(before: Standing, after: Standing) -> Iterator[str]:
    """Yield a warning for each way in which the new model disappoints."""
    if before.correct - after.correct > NOTABLE_LOSS * after.inputs:
        yield "Warning: the new model is much less accurate. Try more --epochs, or a smaller --eps."
    if after.robust <= before.robust < before.attacked:
        yield "Warning: under a fresh attack, the new model is no more robust than the old."
