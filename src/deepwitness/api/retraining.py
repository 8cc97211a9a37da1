"""The data of a retraining: what is trained on, what is held out, and how a model does on that."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deepwitness.api import folders, options, preparing
from deepwitness.api.attacking import attack, run_attack
from deepwitness.campaign import stored_failures
from deepwitness.campaign.measuring import checksum
from deepwitness.campaign.setup import Setup
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.results import AttackResult, Standing
from deepwitness.hardening.checkpoints import FILE_NAME, Checkpoint
from deepwitness.models.loading import load_model, sample_count
from deepwitness.models.source import Source

MOST_HELD_OUT = 5000
SEEDS_AT_A_TIME = 5000
SAME_WHEN_RESUMED = "eps norm method failures attacked epochs budget max_steps random_seed".split()  # noqa: SIM905


class Retraining:
    def __init__(self, given: preparing.Arguments) -> None:
        self._given, self.replaced = given, 0
        self.rng = np.random.default_rng(options.whole(given["random_seed"], "--random-seed"))
        whole = preparing.prepare({**given, "train": None})
        self.notes: list[str] = whole.describe(whole.predictions())["notes"]
        self.whole, self.rows = _labelled(whole), np.arange(len(whole.data))
        """`rows` are those of the `whole` that are trained on."""
        self.held = self._split() if given["held_out"] is None else self._read_held_out()
        assert self.whole.labels is not None
        targets = torch.from_numpy(self.whole.labels[self.rows])
        self.targets = targets.long() if whole.model.task.tolerance is None else targets.float()

    @cached_property
    def folder(self) -> Path:
        return folders.out_folder(self._given["out"])

    def checkpoint(self) -> Checkpoint:
        job = {f"--{key}".replace("_", "-"): str(self._given[key]) for key in SAME_WHEN_RESUMED}
        job["model"] = self.whole.model.source.fingerprint + str(
            self.whole.model.preprocessing.describe()
        )
        job["data"] = str([checksum(own, 0, len(own.data)) for own in (self.whole, self.held)])
        return Checkpoint(self.folder / FILE_NAME, job)

    def inputs(self, rows: Array) -> Tensor:
        return self.whole.data.rows(self.rows[rows])

    def failures(self, suites: list[Path], wanted: int) -> tuple[Tensor, Tensor]:
        """From these suites, or else from attacks on the training inputs."""
        held = set(stored_failures.digests(self.held.data))
        inputs, targets, leaks = stored_failures.gather(
            suites or self._attacks(), wanted, held, self.rng
        )
        self.replaced = len(targets)
        if wanted and not self.replaced:
            raise InputError(
                f"there is no failure to train on{', but near held-out inputs' * bool(leaks)}.\n"
                "Give a suite with failures of the training data, or a larger --eps."
            )
        self.notes += [f"{leaks:,} failures near held-out inputs are left out."] * bool(leaks)
        short = f", which are all there are; {wanted:,} were asked for" * (self.replaced < wanted)
        self.notes.append(f"{self.replaced:,} training inputs are replaced by failures{short}.")
        return inputs, targets

    def standing(self, name: str, source: Source | None, drawn: Array) -> Standing:
        """Of the original, or of another model. The `drawn` held-out rows are attacked."""
        setup = self.held if source is None else self._with(source)
        assert setup.labels is not None
        correct = int((~setup.model.task.differs(setup.predictions(), setup.labels)).sum())
        result = self._attack(name, setup.taken(drawn), "auto")
        warnings = (
            note.removeprefix("Warning: ") for note in result.notes if note.startswith("Warning")
        )
        self.notes += [
            f"Warning, {name}: {words}"
            for words in warnings
            if f"Warning: {words}" not in self.notes
        ]
        own = {key: getattr(result, key) for key in ("robust", "interval", "proved", "suite")}
        return Standing(inputs=len(setup.data), correct=correct, attacked=len(drawn), **own)

    def _split(self) -> Setup:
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
        given, data = self._given, self.whole.data
        own = {"data": given["held_out"], "model": self.whole.model.source, "weights": None}
        # A table takes its categories and ranges from the training data.
        own |= {
            "labels": None,
            "first": None,
            "train": given["data"] if len(data.shape) == 1 else None,
        }
        own["classes"] = given["classes"] or self.whole.model.class_names or None
        held = preparing.prepare({**given, **own})
        if held.data.shape != data.shape:
            raise InputError(
                "--held-out has other inputs than the training data.\nGive data of the same shape."
            )
        if held.labels is None:
            self.notes.append("The held-out data has no labels, so the original's answers serve.")
        known = set(stored_failures.digests(held.data))
        unseen = np.array([own not in known for own in stored_failures.digests(data)])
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

    def _with(self, source: Source) -> Setup:
        old, data = self.held.model, self.held.data
        steps, samples = old.preprocessing, data.batch(0, sample_count(data.shape))
        new = load_model(
            source,
            data.shape,
            steps.mean,
            steps.std,
            samples=samples,
            task=old.task,
            classes=old.class_names,
        )
        return replace(self.held, model=replace(new, device=old.device))

    def _attacks(self) -> Iterator[Path]:
        rows = self.rng.permutation(self.rows)
        for number, start in enumerate(range(0, len(rows), SEEDS_AT_A_TIME), start=1):
            seeds = self.whole.taken(np.sort(rows[start : start + SEEDS_AT_A_TIME]))
            yield self._attack(f"failures-{number}", seeds, "pgd:steps=20").suite

    def _attack(self, name: str, setup: Setup, method: str) -> AttackResult:
        shared = {
            key: self._given[key] for key in ("eps", "norm", "random_seed", "device", "resume")
        }
        given = preparing.arguments(
            attack, None, None, attack=method, out=self.folder / name, **shared
        )
        return run_attack(given, lambda _: setup)


def _labelled(setup: Setup) -> Setup:
    """Without labels, the original's answers serve for the new model too."""
    return setup if setup.labels is not None else replace(setup, labels=setup.predictions())
