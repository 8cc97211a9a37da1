"""Fairness between groups (Sun et al., CARE, 2022) and between individuals (Galhotra et al.,
2017)."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.rates import apart, rate_of
from deepwitness.core.risk_results import Rate
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import FEWEST, MOST_EXHIBITS, Assessed, Assessment, Exhibit
from deepwitness.risks.parts.groups import Groups

SHUFFLES, HALVINGS, CHUNK = 200, 10, 1024
VARIANTS = 2**14
"""How many changed inputs are held at a time."""
GOLDEN_RATIO = (1 + 5**0.5) / 2


@risk("fairness", needs="sensitive")
def fairness(job: Assessment, *, allowed: float = 0.05, searches: int = 500) -> Assessed:
    """The largest gap in a label's probability between a group and the rest; and pairs of inputs
    that differ only in the column, and get different labels."""
    groups, answers = Groups.of(job), job.predictions
    judged = _large_enough(job, groups)
    gap = _gap(job, groups, judged, groups.of_rows, answers)
    shuffled = (
        _sizes(job.rng.permutation(groups.of_rows), answers)[judged] for _ in range(SHUFFLES)
    )
    low, middle, high = np.quantile([own.max() for own in shuffled], (0.025, 0.5, 0.975)).tolist()
    control = Rate(
        name="gap with the groups shuffled", value=middle, low=low, high=high, count=SHUFFLES
    )

    series = {"groups": _shares(job, groups, judged)}
    if job.setup.labels is not None:
        truth = _gap(job, groups, judged, groups.of_rows, job.labels)
        series["data"] = [replace(truth, name=f"in the data's own labels, the {truth.name}")]
    if not groups.features:
        finding = (
            f"The model does not take {job.options.sensitive}, so no label changes with that "
            "column alone. Any gap comes from other columns."
        )
        figures = {"gap": gap.value, "pairs": 0}
        return Assessed(gap, control, gap.low > allowed, finding, series, more=figures)

    flips, exhibits = _pairs(job, groups, job.inputs, from_data=True)
    found, more = _pairs(job, groups, _near_the_boundary(job, searches), from_data=False)
    own = rate_of("rows whose label changes with that column alone", flips)
    series = {"individuals": [own], **series}
    pairs = int(flips.sum() + found.sum())
    finding = (
        f"{pairs:,} pairs differ only in {job.options.sensitive} and get different labels: "
        f"{flips.sum():,} from the data's rows, and {found.sum():,} from a search between them."
    )
    flagged, figures = max(gap.low, own.low) > allowed, {"gap": gap.value, "pairs": pairs}
    return Assessed(
        gap, control, flagged, finding, series, (exhibits + more)[:MOST_EXHIBITS], figures
    )


def _large_enough(job: Assessment, groups: Groups) -> Array:
    sizes = groups.sizes
    small = [f"{groups.names[g]} has {sizes[g]} rows" for g in np.flatnonzero(sizes < FEWEST)]
    words = f"{', '.join(small[:5])}; a group of fewer than {FEWEST} is too small to judge"
    if (sizes >= FEWEST).sum() < 2:
        raise InputError(f"{words}.\nGive more data.")
    if small:
        job.notes.append(f"Warning: {words}, and counts only among the rest.")
    return np.flatnonzero(sizes >= FEWEST)


def _sizes(of_rows: Array, answers: Array) -> Array:
    """(groups, labels): how far each label's probability in a group is from that in the rest."""
    width = int(answers.max()) + 1
    counts = np.bincount(of_rows * width + answers, minlength=(of_rows.max() + 1) * width)
    inside = counts.reshape(-1, width)
    outside = inside.sum(0) - inside
    return np.asarray(abs(inside / inside.sum(1)[:, None] - outside / outside.sum(1)[:, None]))


def _gap(job: Assessment, groups: Groups, judged: Array, of_rows: Array, answers: Array) -> Rate:
    """Its interval holds for all comparisons together. Of two groups or labels, one is the rest."""
    labels = np.unique(answers)[-1:] if len(np.unique(answers)) <= 2 else np.unique(answers)
    judged = judged[:1] if len(groups.names) == 2 else judged
    together, found = len(judged) * len(labels), {}
    for group in judged.tolist():
        for label in labels.tolist():
            hits, inside = answers == label, of_rows == group
            sides = (rate_of("", hits[own], together=together) for own in (inside, ~inside))
            found[group, label] = apart(*sides)
    group, label = max(found, key=found.__getitem__)
    size, low, high = np.max([*found.values()], axis=0).tolist()
    name = f"gap in label {job.name(label)} between {groups.names[group]} and the rest"
    return Rate(name=name, value=size, low=low, high=high, count=len(answers))


def _shares(job: Assessment, groups: Groups, judged: Array) -> list[Rate]:
    """Of the label with the largest gap."""
    sizes = _sizes(groups.of_rows, job.predictions)[judged].max(0).round(12)
    label = len(sizes) - 1 - int(sizes[::-1].argmax())
    return [
        rate_of(
            f"{groups.names[g]} gets {job.name(label)}",
            job.predictions[groups.of_rows == g] == label,
        )
        for g in judged
    ]


def _pairs(
    job: Assessment, groups: Groups, inputs: Tensor, from_data: bool
) -> tuple[Array, list[Exhibit]]:
    """For each input, whether another value of the column gives it another label."""
    flips, exhibits = np.zeros(len(inputs), dtype=bool), list[Exhibit]()
    for start in range(0, len(inputs), CHUNK):
        own = inputs[start : start + CHUNK]
        flipped, changed = _first_flips(job, groups, own)
        flips[start : start + CHUNK] = flipped
        if len(rows := np.flatnonzero(flipped)) and len(exhibits) < MOST_EXHIBITS:
            caption = "From the data" if from_data else "Searched"
            for row in rows[job.are_clear(own[rows]) & job.are_clear(changed[rows])].tolist():
                number = start + row if from_data else None
                exhibits.append(Exhibit(caption, changed[row], own[row], number, True))
    return flips, exhibits


def _first_flips(job: Assessment, groups: Groups, inputs: Tensor) -> tuple[Array, Tensor]:
    """Try every value of the column on each input, until one changes its label.

    Returns whether one did, and the inputs with that value.
    """
    answers, changed = job.answers(inputs), inputs.clone()
    flipped, tried = np.zeros(len(inputs), dtype=bool), 0
    # Neighbouring values mostly give the same label, so a spread-out order finds a flip sooner.
    values = groups.values[np.argsort(np.arange(len(groups.values)) * GOLDEN_RATIO % 1)]
    while tried < len(values) and len(rows := np.flatnonzero(~flipped)):
        count = min(max(VARIANTS // len(rows), 1), len(values) - tried)
        variants = inputs[rows, None].repeat(1, count, 1)
        variants[:, :, groups.features] = values[tried : tried + count]
        others = job.answers(variants.flatten(0, 1)).reshape(len(rows), count)
        is_other = (variants != inputs[rows, None]).any(2).numpy()
        differs = (others != answers[rows, None]) & is_other
        found = np.flatnonzero(differs.any(1))
        flipped[rows[found]] = True
        changed[rows[found]] = variants[found, differs[found].argmax(1)]
        tried += count
    return flipped, changed


def _near_the_boundary(job: Assessment, searches: int) -> Tensor:
    """By bisection between rows of different labels. There, any weight on the column shows."""
    first, second = job.rng.integers(len(job.inputs), size=(2, 20 * searches))
    differing = np.flatnonzero(job.predictions[first] != job.predictions[second])[:searches]
    first, second = first[differing], second[differing]
    start, end, features = job.inputs[first], job.inputs[second], job.setup.data.features
    if not len(first):
        return start
    frozen, low, high = list(features.frozen), torch.zeros(len(first), 1), torch.ones(len(first), 1)
    turns = torch.from_numpy(job.rng.random((len(features.one_hot), len(first), 1)))

    def between(share: Tensor) -> Tensor:
        shares = share.expand_as(start).clone()
        for group, turn in zip(features.one_hot, turns, strict=True):
            shares[:, list(group)] = (share > turn).float()
        shares[:, frozen] = 0
        return features.snap(torch.lerp(start, end, shares), torch.ones_like(start))

    for _ in range(HALVINGS):
        middle = (low + high) / 2
        same = torch.from_numpy(job.answers(between(middle)) == job.predictions[first])[:, None]
        low, high = middle.where(same, low), high.where(same, middle)
    # Another value moves the boundary one way, so only one of its sides changes its label.
    sides = torch.cat([between(low), between(high)])
    return torch.from_numpy(np.unique(sides.numpy(), axis=0))
