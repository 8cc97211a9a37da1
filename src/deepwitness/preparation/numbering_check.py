"""Letting a model's answers choose which of its outputs belongs to which category of the labels.

A *category* is a class under the number that boxes or masks give it, and a *numbering* maps
categories to outputs. Under a wrong numbering, a trained model gets almost nothing right.
"""

from collections.abc import Callable
from statistics import fmean

from deepwitness.data.annotations.numbering import Numbering, UnclearNumberingError

LEAST_METRIC, LEAD = 0.1, 5
"""A numbering is clearly better if its metric reaches the first, and so many times another's."""


def best_numbering(
    unclear: UnclearNumberingError, class_metrics: Callable[[Numbering], dict[int, float]]
) -> Numbering:
    """Return the numbering that is clearly better than all others, or else the default one.

    `class_metrics` gives the model's metric on some pictures for each output that they have a label
    of. Two numberings are compared on the categories about which they disagree.
    """
    numberings = unclear.numberings
    metrics = []
    for numbering in numberings:
        by_output = class_metrics(numbering)
        outputs = numbering.outputs.items()
        metrics.append({number: by_output[at] for number, at in outputs if at in by_output})

    def beats(one: int, other: int) -> bool:
        ours, theirs = numberings[one].outputs, numberings[other].outputs
        disputed = [number for number in metrics[one] if ours[number] != theirs.get(number)]
        if not disputed:
            return False
        score, rival = (fmean(metrics[at].get(n, 0) for n in disputed) for at in (one, other))
        return score >= LEAST_METRIC and score > LEAD * rival

    indices = range(len(numberings))
    for one in indices:
        if all(beats(one, other) for other in indices if other != one):
            return numberings[one]
    if unclear.has_default and not any(beats(other, 0) for other in indices[1:]):
        return numberings[0]
    raise unclear
