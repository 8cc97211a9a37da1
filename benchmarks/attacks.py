"""Attacks within a fixed radius, each beside the peers that have it."""

import torch

from benchmarks.attack_comparison import DENSE, PAPER, Job, compare, warm_up
from benchmarks.running import paragraph, row

WITH_LOG_ODDS = ("fgsm", "bim", "pgd", "momentum", "diverse-inputs", "apgd")
JOBS = [
    Job("fgsm", PAPER, 0.2, 500),
    Job("bim", PAPER, 0.12, 100),
    Job("pgd", PAPER, 0.12, 100),
    Job("momentum", PAPER, 0.12, 100),
    Job("diverse-inputs", PAPER, 0.12, 100),
    Job("apgd", PAPER, 0.12, 100),
    Job("rotate-translate", PAPER, 1, 50),
    Job("shadow", DENSE, 1, 8),
    Job("universal", DENSE, 0.15, 100),
    Job("square", DENSE, 0.05, 30),
    Job("spsa", DENSE, 0.05, 20),
    Job("genattack", DENSE, 0.1, 20, target=8),
]


def description(job: Job) -> str:
    radius = "with no limit on the radius" if job.eps >= 1 else f"at radius {job.eps:g}"
    target = "" if job.target is None else f", towards class {job.target}"
    return f"`{job.name}` on {job.network.name}, {radius}{target}"


def main() -> None:
    paragraph(f"All tools run on {torch.get_num_threads()} threads of PyTorch {torch.__version__}.")
    warm_up()
    row("attack", "tool", "settings", "inputs broken", "time")
    for job in JOBS:
        ours, *peers = compare(job)
        for outcome in (ours, *peers):
            name, settings = "", outcome.settings
            if outcome is ours:
                name = description(job)
                settings += ", log-odds loss" if job.name in WITH_LOG_ODDS else ""
            broken = f"{outcome.broken} of {len(outcome.distances)}"
            row(name, outcome.tool, settings, broken, f"{outcome.seconds:.2f} s")


if __name__ == "__main__":
    main()
