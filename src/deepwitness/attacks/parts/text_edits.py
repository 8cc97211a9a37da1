"""Greedy edits to a text, at its most important positions first (Jin et al., TextFooler, 2020).

A point holds the number of the option chosen at each position, where 0 leaves it unchanged. Its
*margin* is the lead of the best wrong class, which the search raises. A search for damage raises
the task's damage loss in its place.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.core import effort
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.regions.edits.region import PROBE, EditRegion

NAME = "edits"
OPTIONS_PER_PASS = 12, 1000, 1000
"""Each pass over a text tries this many options at each position."""
RANDOM_BATCHES, RANDOM_BATCH_SIZE = 8, 16
"""These limit the random edits that are tried where the margin gives no guidance."""
Query = Callable[[Tensor, bool], tuple[Array, Array]]
"""It takes points and whether they lie in the region, and returns their margins and which fail.
Once the budget is spent, it returns fewer rows than it was given."""


def failing_edit(
    region: EditRegion,
    seed: int,
    query: Query,
    rng: np.random.Generator,
    passes: int,
    after_pass: Callable[[], None],
) -> Tensor | None:
    """Return an edited text that fails, if the greedy `passes` over its positions find one.

    When the allowed number of edits is used up, the least useful edit makes room for the next.
    """
    # The option numbers are few, and texts are made from them on the host, so they are kept there.
    box, device = region.box(np.array([seed])).taken(Tensor.cpu), region.centres.device
    point, option_counts, most_edits = box.lower[0], box.width[0].long(), int(box.most[0])
    positions = option_counts.nonzero()[:, 0]
    if not len(positions) or not most_edits:
        after_pass()  # The text has nothing to edit.
        return None
    # Row 0 is the seed, and each other row shows how important one position is.
    probes = point.repeat(1 + len(positions), 1)
    probes[1 + torch.arange(len(positions)), positions] = PROBE
    margins, _ = query(probes.to(device), False)
    if len(margins) < len(probes):
        return None
    best_margin, positions = margins[0], positions[np.argsort(-margins[1:], kind="stable")]
    gains: dict[int, float] = {}  # What each edited position has added to the margin.
    seen: set[bytes] = set()
    for options in OPTIONS_PER_PASS[:passes]:
        for position in positions.tolist():
            candidates = point.repeat(min(int(option_counts[position]), options), 1)
            candidates[:, position] = torch.arange(1, len(candidates) + 1)
            dropped = None
            if len(gains) >= most_edits and position not in gains:
                dropped = min(gains, key=gains.__getitem__)
                candidates[:, dropped] = 0
            keys = [row.tobytes() for row in candidates.numpy()]
            candidates = candidates[torch.tensor([key not in seen for key in keys])]
            if not len(candidates):
                continue
            seen.update(keys)
            margins, fails = query(candidates.to(device), True)
            if fails.any():
                return candidates[int(fails.argmax())].to(device)
            if len(margins) < len(candidates):
                return None
            if margins.max() > best_margin:
                lost = 0 if dropped is None else gains.pop(dropped)
                gains[position] = gains.get(position, 0) + lost + margins.max() - best_margin
                point, best_margin = candidates[int(margins.argmax())], margins.max()
        after_pass()
    if not gains:  # With labels alone nothing guides the search.
        for _ in range(RANDOM_BATCHES):
            candidates = box[np.zeros(RANDOM_BATCH_SIZE, dtype=np.int64)].uniform(rng).to(device)
            _, fails = query(candidates, True)
            if fails.any():
                return candidates[int(fails.argmax())]
    return None


def edit_all(
    job: AttackJob, region: EditRegion, seeds: Array, passes: int = len(OPTIONS_PER_PASS)
) -> Iterator[Counterexamples]:
    """Attack these seeds in turn. A text needs one whole pass before it counts as unbroken."""
    target = job.target
    most_damaging = target.most_damaging if target.seeks_damage else None
    failures: list[Tensor] = []

    def query(points: Tensor, in_region: bool) -> tuple[Array, Array]:
        rows = np.full(len(points), seed)
        if not target.has_queries(rows, 1).all():
            rows = rows[: int(target.most_queries - target.queries[seed])]
        if not target.has_steps(np.array([seed])).all() or not len(rows) or target.out_of_time():
            return np.zeros(0), np.zeros(0, dtype=bool)
        target.steps[seed] += 1
        labels = None
        if target.target_labels is not None:
            labels = torch.as_tensor(target.target_labels[rows], device=points.device)
        outcomes, failed = target.query(points[: len(rows)], rows, labels, in_region)
        if in_region and failed.any():
            failures.append(points[int(failed.argmax())])
        if most_damaging is None:
            return to_numpy(outcomes.margin().double()), failed
        has_lost_all = not most_damaging.can_rise[seed]
        return to_numpy(outcomes.damage_loss().double()), np.full(len(rows), has_lost_all)

    def after_pass() -> None:
        if not target.cut_short[seed] and not target.out_of_time():
            target.effort[seed] += effort.MINIMUM

    waiting = seeds.tolist()[::-1]
    while waiting:
        seed = waiting.pop()
        failures.clear()
        if most_damaging is not None:
            most_damaging.sought[seed] = True
        failing_edit(region, seed, query, target.rng, passes, after_pass)
        if not failures:
            yield Counterexamples(NAME, seeds[:0], torch.zeros(0))
        else:
            yield Counterexamples(NAME, np.array([seed]), failures[0][None])
            waiting += job.to_repeat(np.array([seed])).tolist()
