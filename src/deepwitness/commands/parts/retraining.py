"""The data of a retraining: what is trained on, what is held out, and how a model does on that."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deepwitness.commands.parts.comparison import read_held_out, run_attack, with_model
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.registry import short_name
from deepwitness.core.results.attack import AttackResult
from deepwitness.core.results.hardening import Standing
from deepwitness.core.task import RelativeTask, Task
from deepwitness.core.task_fitting import FittedTask
from deepwitness.core.time_limit import TimeLimit
from deepwitness.hardening.checkpoints import FILE_NAME, Checkpoint
from deepwitness.models.source import Source
from deepwitness.options.commands import AttackOptions, SetupOptions
from deepwitness.options.hardening import HardenOptions
from deepwitness.preparation import stored_failures
from deepwitness.preparation.inputs import prepare
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.time_limits import SAMPLE_SHARE, sampled, with_time_limit
from deepwitness.reports.destinations import out_folder
from deepwitness.suite.folders import resumed_folder
from deepwitness.tasks.choice import choose_task, describe_task

MOST_HELD_OUT = 5000
SEEDS_AT_A_TIME = 5000
"""Training inputs are attacked in groups of this size, until there are enough failures."""
CHECK_SHARE, FAILURES_SHARE = 0.05, 0.25
"""The shares of `--budget` for checking the original's accuracy, and for finding failures."""
ACCURACY_SHARE = 0.25
"""The share of the comparison's time in which both models classify held-out inputs."""


class Retraining:
    """Splits the data, collects failures to train on, and measures a model on the held-out part."""

    def __init__(self, options: HardenOptions) -> None:
        self._options = options
        self.replaced = 0
        """How many training inputs are replaced by failures."""
        self.rng = np.random.default_rng(options.random_seed)
        if options.task is not None:  # Such a task is refused before the model has run.
            _require_training_loss(choose_task(options.task, **options.task_parameters))
        whole = prepare(options)
        _require_training_loss(whole.model.task)
        whole = with_time_limit(whole, options)
        self.time_limit = whole.time_limit
        checked = replace(sampled(whole, CHECK_SHARE * self.time_limit.seconds), not_run=0)
        self.notes: list[str] = checked.describe(checked.predictions())["notes"]
        with self.time_limit.paused():
            self.whole = _labelled(whole)
            self.rows = np.arange(len(whole.data))
            """The rows of the `whole` data that are trained on."""
            self.held = self._split() if options.held_out is None else self._read_held_out()
        assert self.whole.labels is not None
        targets = torch.from_numpy(self.whole.labels[self.rows])
        self.targets = targets.long() if whole.model.task.has_classes else targets.float()

    @cached_property
    def folder(self) -> Path:
        return out_folder(self._options.out)

    def checkpoint(self) -> Checkpoint:
        """Return the checkpoint, which records what a resumed training must repeat."""
        options, model = self._options, self.whole.model
        same_when_resumed = {
            "--eps": options.eps,
            "--norm": options.norm,
            "--method": options.method,
            "--failures": options.failures,
            "--attacked": options.attacked,
            "--epochs": options.epochs,
            "--budget": options.budget,
            "--max-steps": options.max_steps,
            "--random-seed": options.random_seed,
            "model": model.source.fingerprint + str(model.preprocessing.describe()),
            "data": [setup.checksum(0, len(setup.data)) for setup in (self.whole, self.held)],
        }
        job = {what: str(value) for what, value in same_when_resumed.items()}
        return Checkpoint(self.folder / FILE_NAME, job)

    def inputs(self, rows: Array) -> Batch:
        """Return training inputs, by their indices among those that are trained on."""
        return self.whole.data.model_rows(self.rows[rows])

    def failures(self, suites: list[Path], wanted: int) -> tuple[Batch, Tensor]:
        """Return the inputs and correct answers of failures from these suites, or else from attacks
        on the training inputs."""
        held = set(stored_failures.digests(self.held.data))
        inputs, targets, leaks = stored_failures.gather(
            suites or self._attacks(), wanted, held, self.rng
        )
        self.replaced = len(targets)
        if wanted and not self.replaced:
            exception = ", but near held-out inputs" if leaks else ""
            raise InputError(
                f"there is no failure to train on{exception}.\n"
                "Give a suite with failures of the training data, or a larger --eps."
            )
        if leaks:
            self.notes.append(f"{leaks:,} failures near held-out inputs are left out.")
        note = f"{self.replaced:,} training inputs are replaced by failures"
        if self.replaced < wanted:
            note += f", which are all there are; {wanted:,} were asked for"
        self.notes.append(f"{note}.")
        return inputs, targets

    def compare(self, hardened: Source) -> tuple[Standing, Standing]:
        """Measure the original model and the `hardened` one, on the same held-out inputs."""
        options, limit = self._options, self.time_limit
        held = replace(self.held, seconds_per_seed=self.whole.seconds_per_seed)
        with limit.paused():
            new_model = with_model(held, hardened).model
        shuffled = np.random.default_rng(options.random_seed).permutation(len(held.data))
        drawn = held.taken(np.sort(shuffled[: options.attacked]))
        drawn = sampled(drawn, SAMPLE_SHARE * limit.remaining / 2, self._resumed("before"))
        held = sampled(held, ACCURACY_SHARE * limit.remaining)
        if held.not_run:
            self.notes.append(f"--budget left no time for {held.not_run:,} of the held-out inputs.")
        # The new model's pass over the held-out inputs comes after the first attack.
        with limit.keeping(len(held.data) * held.seconds_per_seed / 2):
            before = self._standing("before", held, drawn, share=1 / 2)
        held, drawn = (replace(setup, model=new_model) for setup in (held, drawn))
        return before, self._standing("after", held, drawn, share=1)

    def _standing(self, name: str, setup: Setup, drawn: Setup, share: float) -> Standing:
        """Measure a model, and attack the `drawn` inputs in this share of the time that is left."""
        assert setup.labels is not None
        correct = int((~setup.model.task.differs(setup.predictions(), setup.labels)).sum())
        result = self._attack(name, drawn, "auto", self.time_limit.part(share))
        warnings = (
            note.removeprefix("Warning: ") for note in result.notes if note.startswith("Warning")
        )
        self.notes += [
            f"Warning, {name}: {words}"
            for words in warnings
            if f"Warning: {words}" not in self.notes
        ]
        keys = "robust", "withstood", "unattacked", "interval", "proved", "suite"
        figures = {key: getattr(result, key) for key in keys}
        return Standing(inputs=len(setup.data), correct=correct, attacked=result.inputs, **figures)

    def _split(self) -> Setup:
        """Hold out a tenth of the data, and return that part."""
        if len(self.rows) < 2:
            raise InputError("there is only one input to train on.\nGive the training data.")
        count = int(np.clip(len(self.rows) // 10, 1, MOST_HELD_OUT))
        held, self.rows = map(np.sort, np.split(self.rng.permutation(self.rows), [count]))
        self.notes.append(
            f"{count:,} of the inputs are held out. The original may have been trained on them; "
            "--held-out takes data that neither model has seen."
        )
        return self.whole.taken(held)

    def _read_held_out(self) -> Setup:
        """Load `--held-out`, and stop training on any input that is also in it."""
        data = self.whole.data
        held = read_held_out(SetupOptions.of(self._options), self._options.held_out, self.whole)
        if held.labels is None:
            self.notes.append("The held-out data has no labels, so the original's answers serve.")
        known = set(stored_failures.digests(held.data))
        unseen = np.array([digest not in known for digest in stored_failures.digests(data)])
        if not unseen.any():
            raise InputError(
                "every training input is also in --held-out, so nothing is left to train on.\n"
                "Give other data as --held-out, or leave it out."
            )
        if not unseen.all():
            self.rows = self.rows[unseen]
            self.notes.append(
                f"{(~unseen).sum():,} of the training inputs are also held out, so they are not "
                "trained on."
            )
        return _labelled(held)

    def _attacks(self) -> Iterator[Path]:
        """Attack the training inputs a part at a time, and yield each suite's folder."""
        rows, limit = self.rng.permutation(self.rows), self.time_limit.part(FAILURES_SHARE)
        for number, start in enumerate(range(0, len(rows), SEEDS_AT_A_TIME), start=1):
            seeds = self.whole.taken(np.sort(rows[start : start + SEEDS_AT_A_TIME]))
            name = f"failures-{number}"
            if number > 1 and limit.remaining <= 0 and self._resumed(name) is None:
                return
            seeds = sampled(seeds, SAMPLE_SHARE * limit.remaining, self._resumed(name))
            yield self._attack(name, seeds, "pgd:steps=20", limit.part(1)).suite

    def _resumed(self, name: str) -> Path | None:
        return resumed_folder(replace(self._options, out=self.folder / name))

    def _attack(self, name: str, setup: Setup, method: str, limit: TimeLimit) -> AttackResult:
        options = AttackOptions(
            model=None,  # The set-up is given.
            data=None,
            eps=self._options.eps,
            norm=self._options.norm,
            attack=method,
            budget=None if self._options.budget is None else limit.seconds,
            random_seed=self._options.random_seed,
            device=self._options.device,
            out=self.folder / name,
            resume=self._options.resume,
        )
        return run_attack(options, replace(setup, time_limit=limit))


def _require_training_loss(task: Task) -> None:
    if isinstance(task, FittedTask | RelativeTask):
        raise InputError(
            "harden has a training loss only for classification and regression, and the task is "
            f"{short_name(describe_task(task)['name'])}.\n"
            "Run `attack`, and train with your own loss on the failures that `export` writes."
        )


def _labelled(setup: Setup) -> Setup:
    """Return a set-up with labels. Without any, the original model's answers serve for the new
    model too."""
    return setup if setup.labels is not None else replace(setup, labels=setup.predictions())
