"""The share of a segmenter's pixels that are proved to keep their classes.

A pixel is *right* if the model gives it its label on the unchanged picture.
"""

from deepwitness.core.answers import Reference
from deepwitness.reports import wording
from deepwitness.suite.reader import Suite
from deepwitness.verification.pixels.progress import FINDING, PixelCounts, pixel_counts


def certified_pixel_accuracy(suite: Suite) -> float | None:
    """Return the share of the labelled pixels that are right and proved, if any proof was tried."""
    counts = _counts(suite)
    return None if counts is None else counts.proved / counts.labelled


def pixel_lines(suite: Suite) -> list[tuple[str, str]]:
    """Return a labelled line on the proved pixels, if any proof was tried."""
    if (counts := _counts(suite)) is None:
        return []
    of_right, of_all = (wording.percent(counts.proved, n) for n in (counts.right, counts.labelled))
    text = (
        f"{of_right} of the {counts.right:,} right pixels are proved to keep their class. "
        f"The certified pixel accuracy is {of_all}."
    )
    return [("Pixels", text)]


def _counts(suite: Suite) -> PixelCounts | None:
    if FINDING not in suite.findings:
        return None
    expected = [seed.expected for seed in suite.seeds if isinstance(seed.expected, Reference)]
    counts = pixel_counts(suite.findings[FINDING], expected)
    return counts if counts.right else None
