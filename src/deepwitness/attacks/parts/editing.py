"""Greedy edits to a text, at its most important places first (Jin et al., TextFooler, 2020)."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.job import AttackJob, Counterexamples
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.regions.edits.region import PROBE, Edited

NAME = "edits"
WIDTHS = 12, 1000, 1000
"""The options of each place that are tried in each pass."""
DRAWS = 8
Ask = Callable[[Tensor, bool], tuple[Array, Array]]
"""From points, and whether they are allowed edits: their margins, and which fail. Once the budget
is spent, only of the first few."""


def failing_edit(
    region: Edited,
    seed: int,
    ask: Ask,
    rng: np.random.Generator,
    passes: int,
    after_pass: Callable[[], None],
) -> Tensor | None:
    """Return an edited text that fails, if so many greedy `passes` over its places find one.

    When all edits are used up, the least useful one makes room for the next place's.
    """
    box = region.box(np.array([seed]))
    point, counts, most = box.lower[0], box.width[0].long(), int(box.most[0])
    if not len(places := counts.nonzero()[:, 0]) or not most:
        after_pass()  # The text has nothing to edit.
        return None
    probes = point.repeat(1 + len(places), 1)
    probes[1 + torch.arange(len(places)), places] = PROBE
    if len(margins := ask(probes, False)[0]) < len(probes):
        return None
    margin, gains, seen = margins[0], dict[int, float](), set[bytes]()
    for width in WIDTHS[:passes]:
        for place in places[np.argsort(-margins[1:], kind="stable")].tolist():
            tried = point.repeat(min(int(counts[place]), width), 1)
            tried[:, place] = torch.arange(1, len(tried) + 1)
            full = len(gains) >= most and place not in gains
            if (dropped := min(gains, key=gains.__getitem__) if full else None) is not None:
                tried[:, dropped] = 0
            keys = [own.tobytes() for own in tried.numpy()]
            if not len(tried := tried[torch.tensor([own not in seen for own in keys])]):
                continue
            seen.update(keys)
            found, fails = ask(tried, True)
            if fails.any():
                return tried[int(fails.argmax())]
            if len(found) < len(tried):
                return None
            if found.max() > margin:
                lost = 0 if dropped is None else gains.pop(dropped)
                gains[place] = gains.get(place, 0) + lost + found.max() - margin
                point, margin = tried[int(found.argmax())], found.max()
        after_pass()
    # With labels alone nothing guides the search.
    for _ in range(DRAWS * (not gains)):
        fails = ask(tried := box[np.zeros(16, dtype=np.int64)].uniform(rng), True)[1]
        if fails.any():
            return tried[int(fails.argmax())]
    return None


def edit_all(
    job: AttackJob, region: Edited, seeds: Array, passes: int = len(WIDTHS)
) -> Iterator[Counterexamples]:
    """Attack these seeds in turn. One whole pass over a text is the minimum of attack."""
    target = job.target

    def ask(points: Tensor, allowed: bool) -> tuple[Array, Array]:
        room = min(len(points), target.most_queries - target.queries[seed])
        limits = {
            "queries": room < len(points),
            "max-steps": target.steps[seed] >= target.most_steps,
        }
        target.limits_met.update(name for name, met in limits.items() if met)
        target.cut_short[seed] |= any(limits.values())
        if not room or limits["max-steps"] or target.out_of_time():
            return np.zeros(0), np.zeros(0, dtype=bool)
        rows, target.steps[seed] = np.full(int(room), seed), target.steps[seed] + 1
        aims = None if target.aims is None else torch.from_numpy(target.aims[rows])
        contest = target.contest(points[: len(rows)], rows, aims, allowed)
        return contest.margin().double().numpy(), target.fails(contest, rows).numpy()

    def after_pass() -> None:
        if not target.cut_short[seed] and not target.out_of_time():
            target.effort[seed] += effort.MINIMUM

    for seed in seeds.tolist():
        point = failing_edit(region, seed, ask, target.rng, passes, after_pass)
        if point is None:
            yield Counterexamples(NAME, seeds[:0], torch.zeros(0))
        else:
            yield Counterexamples(NAME, np.array([seed]), point[None])
