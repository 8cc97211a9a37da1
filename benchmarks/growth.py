"""Time and memory at ten times the data, and the memory of a long search."""

import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.measuring import IMAGES, MODEL, TRAIN, command
from benchmarks.running import row
from deepwitness.suite.reader import Suite

JOBS = {"cover": (6000, ()), "attack": (3000, ("--eps", 0.2, "--attack", "pgd:steps=5"))}
MINUTES = 10


def tenfold(name: str) -> None:
    count, options = JOBS[name]
    for first in (count, 10 * count):
        with tempfile.TemporaryDirectory() as out:
            peak = command(name, MODEL, TRAIN, "--first", first, *options, "--out", out)["peak"]
            with Suite(out) as suite:
                seconds = suite.runs[-1].search_seconds
        row(name, f"{first:,}", f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB")


def long_search() -> None:
    with tempfile.TemporaryDirectory() as out:
        job = ["test", MODEL, IMAGES, "--first", "100", "--eps", "0.1", "--out", out, "--json"]
        words = [sys.executable, "-m", "deepwitness", *job, "--budget", str(60 * MINUTES)]
        with psutil.Popen(words, stdout=subprocess.DEVNULL) as process:
            minutes = [[] for _ in range(MINUTES)]
            for second in range(60 * MINUTES):
                time.sleep(1)
                minutes[second // 60].append(process.memory_info().rss)
        with Suite(out) as suite:
            tests = len(suite.cases)
    print(f"\nThe largest memory in each minute of a search that stores {tests:,} tests, in MB")
    peaks = [max(own) for own in minutes]
    row("minute", *range(1, MINUTES + 1))
    row("memory", *(f"{peak / 1e6:.0f}" for peak in peaks))


def main() -> None:
    row("command", "inputs", "time", "peak memory")
    for name in JOBS:
        tenfold(name)
    long_search()


if __name__ == "__main__":
    main()
