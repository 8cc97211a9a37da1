"""One worker against two, each with one thread, and what their coordinator has to carry.

python -m benchmarks.workers [--only cover attack test]
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import deepwitness
from benchmarks.measuring import IMAGES, MODEL, TRAIN, timed
from benchmarks.running import row
from deepwitness.cluster.pool import LOG
from deepwitness.data.sources import load_data

LINK = 125e6
"""Bytes per second, at 1 Gbit/s."""


class Traffic(logging.Handler):
    """From the moment at which the model is on its way to the workers."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes, self.times = Counter(), []

    def emit(self, record: logging.LogRecord) -> None:
        self.sizes[record.msg.split()[0]] += record.args[0]
        self.times.append((time.perf_counter(), time.process_time()))


def run(command: str, workers: int, data: Path, options: dict) -> tuple[float, Traffic]:
    LOG.handlers = [traffic := Traffic()]
    with tempfile.TemporaryDirectory() as out:
        job = getattr(deepwitness, command)
        return timed(job, MODEL, data, workers=workers, out=out, **options)[1], traffic


def load(command: str, traffic: Traffic) -> tuple:
    """For each second of one worker's time."""
    wall, busy = np.subtract(traffic.times[-1], traffic.times[0])
    sent, received = (traffic.sizes[key] / wall / 2 for key in ("sent", "received"))
    sizes = (
        f"{traffic.sizes['shared'] / 1e6:.1f} MB",
        *(f"{n / 1e3:,.0f} kB" for n in (sent, received)),
    )
    limits = f"{2 * wall / busy:,.0f}", f"{LINK / max(sent, received):,.0f}"
    return command, *sizes, f"{1000 * busy / wall / 2:.0f} ms", *limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["cover", "attack", "test"])
    chosen, loads = parser.parse_args().only, []
    torch.set_num_threads(1)
    LOG.setLevel(logging.DEBUG)
    with tempfile.TemporaryDirectory() as folder:
        images = load_data(TRAIN).raw[:]
        shifted = [np.roll(images, shift, 1) for shift in (0, 1, -1, 2, -2)]
        np.save(more := Path(folder, "more.npy"), np.concatenate(shifted))
        jobs = {
            "cover": (more, {}),
            "attack": (IMAGES, {"eps": 0.1, "attack": "pgd", "first": 4000}),
            "test": (IMAGES, {"eps": 0.1, "first": 100, "budget": 30}),
        }
        row("the whole call", "one worker", "two", "times faster")
        for command in chosen:
            two, traffic = run(command, 2, *jobs[command])
            loads.append(load(command, traffic))
            if command != "test":  # It takes its budget.
                one = run(command, 1, *jobs[command])[0]
                row(command, f"{one:.0f} s", f"{two:.0f} s", f"{one / two:.2f}")
    print("\nFor each second of a worker's time; and the workers that fill a core, or 1 Gbit/s")
    row("command", "sent once", "sent", "received", "coordinator", "a core", "the link")
    for own in loads:
        row(*own)


if __name__ == "__main__":
    main()
