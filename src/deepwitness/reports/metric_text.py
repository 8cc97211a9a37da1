"""A task's metrics in words, such as "mAP50 31.20 %"."""

import math
from collections.abc import Mapping

TITLES = {
    "map50": "mAP50",
    "map": "mAP",
    "miou": "mIoU",
    "f1": "F1",
    "macro_f1": "macro F1",
}


def title(metric: str) -> str:
    return TITLES.get(metric, metric.replace("_", " "))


def share(fraction: float) -> str:
    """Return a fraction in percent. Only 1 shows as 100 %, and only 0 as 0 %."""
    if math.isnan(fraction):  # A metric is not defined where nothing is labelled.
        return "n/a"
    percent = 100 * fraction
    if 0 < fraction < 1:
        percent = min(max(percent, 0.01), 99.99)
    return f"{percent:.2f} %"


def figures(metrics: Mapping[str, float]) -> str:
    """Return a phrase such as "mAP50 31.20 %, mAP 17.03 %"."""
    return ", ".join(f"{title(name)} {share(value)}" for name, value in metrics.items())


def changes(before: Mapping[str, float], after: Mapping[str, float]) -> str:
    """Return a phrase such as "mAP50 goes from 31.20 % to 0.40 %, mAP from 17.03 % to 0.10 %"."""
    return ", ".join(
        f"{title(name)} {'' if position else 'goes '}from {share(before[name])} to {share(value)}"
        for position, (name, value) in enumerate(after.items())
    )


def says_more_than_accuracy(metrics: Mapping[str, float] | None) -> bool:
    """Return whether these are a task's own metrics, which a count of correct inputs is not."""
    return metrics is not None and list(metrics) != ["accuracy"]
