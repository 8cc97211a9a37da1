"""The data of a repair: what it is fitted to, and what is held out from it."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deepwitness.commands.parts.comparison import read_held_out
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.data.dataset import Dataset
from deepwitness.models.probing import PROBES
from deepwitness.options.commands import SetupOptions
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.stored_failures import BATCH, batch_digests, digests
from deepwitness.repairing.anchors import draw_anchors
from deepwitness.repairing.network import EditableNetwork
from deepwitness.repairing.problem import Inputs, Problem
from deepwitness.replays.verdicts import Judgement
from deepwitness.suite.codec import digest_of
from deepwitness.suite.reader import Suite
from deepwitness.tasks.regression import Regression

MOST_HELD_OUT = 5000
FEWEST_ANCHORS, MOST_ANCHORS = 128, 8192
MOST_CHECKS = 2048
ANCHOR_VALUES, ANCHOR_WORK = 2**26, 2e11
"""A large model gets fewer anchors: they are limited to so many values and multiply-adds."""
ANCHOR_SHARE = 1 / 25
"""One run of all anchors may take this share of the time limit, since a repair makes several."""


@dataclass(frozen=True)
class Split:
    rows: Array
    """The rows of the training data that the repair may see."""
    held: Setup
    """The data on which the models are compared."""
    is_unseen: bool
    notes: list[str]


def split(
    suite: Suite, whole: Setup, options: SetupOptions, held_out: Any, rng: np.random.Generator
) -> Split:
    """Hold out `--held-out` or a fifth of the training data, without any input of the suite."""
    batches = suite.at_hand().batches(BATCH)
    in_suite = {digest for _, batch in batches for digest in batch_digests(batch)}
    training = list(digests(whole.data))
    source = whole if held_out is None else read_held_out(options, held_out, whole)
    others = training if held_out is None else list(digests(source.data))
    is_new = np.array([digest not in in_suite for digest in others])
    unseen = np.flatnonzero(is_new & ~_are_absent_seeds(suite, source.data))
    notes = []
    if held_out is None:
        unseen = np.sort(rng.permutation(unseen)[: min(len(training) // 5, MOST_HELD_OUT)])
        notes.append(
            f"{len(unseen):,} of the training inputs are held out. The original may have been "
            "trained on them; --held-out takes data that neither model has seen."
        )
    elif len(unseen) < len(others):
        seen = len(others) - len(unseen)
        notes.append(f"{seen:,} inputs of --held-out are left out, since the suite holds them.")
    held = {others[row] for row in unseen}
    rows = np.flatnonzero([digest not in held for digest in training])
    if len(unseen) and len(rows):
        return Split(rows, source.taken(unseen), True, notes)
    if len(unseen) and held_out is not None:
        raise InputError(
            "every input of --train is also in --held-out, so nothing is left to repair with.\n"
            "Give other data as --held-out, or leave it out."
        )
    warning = (
        "Warning: no input is left that the repair does not see, so the accuracies do not show how "
        "it does on new ones. Pass other data as --held-out."
    )
    return Split(np.arange(len(training)), source, False, [warning])


def _are_absent_seeds(suite: Suite, data: Dataset) -> Array:
    """Return which inputs are seeds that the suite only refers to.

    No failure was found near those, so they are no fair sample of new inputs.
    """
    if not (absent := {suite.digest(seed) for seed in suite.absent}):
        return np.zeros(len(data), dtype=bool)
    batches = (data.model_batch(start, start + BATCH) for start in range(0, len(data), BATCH))
    return np.array([digest_of(row) in absent for batch in batches for row in batch.inputs.numpy()])


def build_problem(
    suite: Suite,
    judgement: Judgement,
    setup: Setup,
    rows: Array,
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[Problem, list[str]]:
    """Return the problem for the ONNX model of a set-up and these rows of its data, and notes."""
    network = EditableNetwork(setup.model, setup.data.model_rows(rows[:PROBES]))
    ids, notes = _without_contradictions(suite, judgement, setup.model.task)
    batch = suite.lazy_batch(ids)
    cases = Inputs(batch, np.array([judgement.wanted[id_] for id_ in ids]), network.scores(batch))

    count, rows = _anchor_count(network, setup, rows, budget), rng.permutation(rows)
    checked, fitted = np.split(rows, [len(rows) // 5]) if len(rows) >= 5 else (rows, rows)
    anchors = Inputs.as_answered(network, draw_anchors(setup.data, fitted, count, 1, rng))
    # The checks stand for new inputs, so they stay closer to the data than the anchors do.
    drawn = draw_anchors(setup.data, checked, min(count, MOST_CHECKS), 0.4, rng)
    checks = Inputs.as_answered(network, drawn)
    problem = Problem(network, cases, np.isin(ids, [*judgement.failing]), anchors, checks)
    is_relative = not suite.expects_labels and not suite.oracle.get("against")
    if is_relative and isinstance(problem.task, Regression):
        problem.seed_rows = torch.from_numpy(
            np.searchsorted(ids, [suite.cases[id_].seed for id_ in ids])
        )
    return problem, notes


def _anchor_count(network: EditableNetwork, setup: Setup, rows: Array, budget: Budget) -> int:
    by_size = ANCHOR_VALUES / math.prod(setup.data.shape)
    count = min(MOST_ANCHORS, by_size, ANCHOR_WORK / setup.model.cost().per_input)
    if math.isfinite(budget.seconds):
        batch, started = setup.data.model_rows(rows[: setup.model.batch_size]), time.perf_counter()
        network.scores(batch)
        speed = len(batch) / max(time.perf_counter() - started, 1e-6)
        count = min(count, ANCHOR_SHARE * budget.remaining * speed)
    return max(int(count), FEWEST_ANCHORS)


def _without_contradictions(
    suite: Suite, judgement: Judgement, task: Task
) -> tuple[list[int], list[str]]:
    """Return the cases to repair with, and a note on those that no model could pass as well.

    Of cases with one input, one that passes decides the answer, or else the most that agree do.
    """
    groups = defaultdict[bytes, list[int]](list)
    for cases, batch in suite.batches(BATCH):
        for case, digest in zip(cases, batch_digests(batch), strict=True):
            if case.id in judgement.wanted:
                groups[digest].append(case.id)
    kept = []
    for ids in groups.values():
        answers = np.array([judgement.wanted[id_] for id_ in ids])
        passes = np.array([id_ not in judgement.failing for id_ in ids])
        options = np.unique(answers[passes] if passes.any() else answers, axis=0)
        agreeing = (~task.differs(answers, np.stack([each] * len(ids))) for each in options)
        kept += np.array(ids)[passes | max(agreeing, key=np.count_nonzero)].tolist()
    if not (dropped := len(judgement.failing.difference(kept))):
        return sorted(kept), []
    return sorted(kept), [
        f"Warning: {dropped:,} of the failures cannot be fixed, since another test has the same "
        "input and expects another answer. Check their labels, and whether the radius is too large."
    ]
