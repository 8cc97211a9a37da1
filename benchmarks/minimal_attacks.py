"""Attacks that look for the nearest failure, each beside the peers that have it."""

import numpy as np
import torch

from benchmarks.attack_comparison import DENSE, PAPER, Job, compare, warm_up
from benchmarks.running import paragraph, row

NORM_NAMES = {"linf": "L-infinity", "l2": "L2", "l1": "L1", "l0": "L0"}
# Each radius holds every picture of 784 pixels, so that it limits nothing.
JOBS = [
    Job("deepfool", PAPER, 28, 20, "l2"),
    Job("newtonfool", DENSE, 28, 30, "l2"),
    Job("ddn", PAPER, 28, 30, "l2"),
    Job("fab", DENSE, 1, 30, "linf"),
    Job("sigma-zero", DENSE, 784, 30, "l0"),
    Job("pdpgd", DENSE, 784, 30, "l1"),
    Job("carlini-wagner l2", DENSE, 28, 10, "l2"),
    Job("carlini-wagner linf", DENSE, 1, 10, "linf"),
    Job("carlini-wagner l0", DENSE, 784, 3, "l0"),
    Job("jsma", DENSE, 784, 10, "l0", target=8),
    Job("zoo", DENSE, 28, 5, "l2"),
    Job("boundary", DENSE, 28, 10, "l2"),
]


def main() -> None:
    paragraph(f"All tools run on {torch.get_num_threads()} threads of PyTorch {torch.__version__}.")
    warm_up()
    row("attack", "tool", "settings", "inputs broken", "median distance", "time")
    for job in JOBS:
        target = "" if job.target is None else f", towards class {job.target}"
        name = f"`{job.attack}` on {job.network.name}, in {NORM_NAMES[job.norm]}{target}"
        for place, outcome in enumerate(compare(job)):
            median = np.median(outcome.distances)
            row(
                "" if place else name,
                outcome.tool,
                outcome.settings,
                f"{outcome.broken} of {len(outcome.distances)}",
                f"{median:.4g}" if np.isfinite(median) else "none",
                f"{outcome.seconds:.2f} s",
            )


if __name__ == "__main__":
    main()
