"""The DeepConcolic paper's other coverage figures, measured on its own network."""

import tempfile

import numpy as np

import deepwitness
from benchmarks.measuring import IMAGES, MODEL, TRAIN, time_of_a_pass
from benchmarks.running import paragraph, percent, row, sized
from deepwitness.suite.reader import Suite

PASSES = sized(200_000, 1000)
SEEDS = sized(1000, 2)
DECISIONS = 3
PUBLISHED = {"nc": "97.24 %", "ssc": "94.10 %", "nbc": "60.74 %"}
"""From Sun et al., Concolic testing for deep neural networks (arXiv 1805.00089)."""


def search(seconds: float, **options) -> tuple[np.ndarray, str]:
    """Return which requirements are covered, and the time of the search."""
    with tempfile.TemporaryDirectory() as out:
        result = deepwitness.test(MODEL, IMAGES, budget=seconds, out=out, **options)
        with Suite(result.suite) as suite:
            return suite.covered(suite.criteria[0]).mask(), f"{result.search_seconds:.1f} s"


def main() -> None:
    seconds = PASSES * time_of_a_pass()
    paragraph(f"Each search may take the time of {PASSES:,} passes, which is {seconds:.0f} s.")
    row("criterion", "seeds", "region", "published", "covered", "time")
    covered, time = search(seconds, eps=100, norm="l0", first=1)
    row("`nc`", 1, "100 pixels", PUBLISHED["nc"], percent(covered.mean()), time)
    for eps in (1, 0.3):
        criterion = f"ssc:decisions={DECISIONS}"
        covered, time = search(seconds, eps=eps, first=SEEDS, criterion=criterion, layers="relu2")
        shares = ", ".join(map(percent, covered.reshape(DECISIONS, -1).mean(1)))
        published = PUBLISHED["ssc"] if eps == 1 else ""
        row("`ssc`", f"{SEEDS:,}", f"`--eps {eps}`", published, shares, time)
    for eps in (1, 0.3):
        covered, time = search(seconds, eps=eps, first=SEEDS, criterion="nbc:on=u", train=TRAIN)
        published = PUBLISHED["nbc"] if eps == 1 else ""
        row("`nbc:on=u`", f"{SEEDS:,}", f"`--eps {eps}`", published, percent(covered.mean()), time)


if __name__ == "__main__":
    main()
