"""The main job on the DeepConcolic paper's MNIST network, from MNIST test image 0 alone.

    python -m benchmarks.main_job

Times are given in passes: the time per image of a bare, batched PyTorch forward pass, measured in
the same run. It takes about four minutes.
"""

import argparse
import math
import statistics
import sys
import tempfile

import numpy as np
import torch

from benchmarks.measuring import IMAGES, MODEL, command, time_of_a_pass, timed
from benchmarks.running import exit_if_wrong, row
from benchmarks.textbook import Textbook, concolic_loop, solve
from deepwitness.core.budget import Budget
from deepwitness.core.region import Ball
from deepwitness.core.tolerances import MARGIN
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.generators.parts.lazy_lp import nearest
from deepwitness.graph.path import follow
from deepwitness.models.loader import load_model
from deepwitness.suite.reader import Suite

JOBS = {"1": (10_000, 100.0), "0.3": (40_000, 93.5)}
"""For each radius: the budget in passes, and the coverage in percent whose time is shown."""
LP_NEURONS = 30
LP_SECONDS = 10
LOOP_SECONDS = 30


def run_command(eps: str, seconds: float, *options: str) -> dict:
    """The real command in a fresh process. Adds its peak memory and its coverage curve."""
    with tempfile.TemporaryDirectory() as out:
        limits = "--first", 1, "--eps", eps, "--budget", seconds
        result = command("test", MODEL, IMAGES, *limits, "--out", out, *options)
        with Suite(out) as suite:
            curve = [point for _, point in suite.progress if point.series == "search"]
    return result | result["criteria"]["nc"] | {"curve": curve}


def compare_generators(eps: str, one_pass: float, repeats: int, model, seed) -> None:
    passes, target = JOBS[eps]
    seconds = passes * one_pass
    print(f"\nRadius {eps}, within {passes:,} passes ({seconds:.2f} s)")
    row("method", "covered", "unreachable", "tests", "failures", f"to {target:g} %", "peak memory")
    runs = {f"auto, random seed {n}": ("--random-seed", str(n)) for n in range(repeats)}
    runs["random sampling"] = ("--generator", "random")
    for name, options in runs.items():
        run = run_command(eps, seconds, *options)
        covered, unreachable = (100 * run[key] / run["total"] for key in ("covered", "unreachable"))
        times = (p.seconds for p in run["curve"] if 100 * p.covered >= target * run["total"])
        needed = next(times, math.inf) / one_pass
        reached = f"{needed:,.0f} passes" if needed < math.inf else "-"
        counts = run["tests"], run["failures"], reached, f"{run['peak'] / 1e6:,.0f} MB"
        row(name, f"{covered:.2f} %", f"{unreachable:.2f} %", *counts)
    share, tests, _ = concolic_loop(model, seed, box_around(seed, eps), seconds)
    row("textbook LP", f"{100 * share:.2f} %", "-", tests, "-", "-", "-")


def box_around(seed, eps: str):
    return Ball(seed[None], float(eps), np.array(0.0), np.array(1.0)).box(np.array([0]))


def compare_loops(model, seed) -> None:
    print(f"\nOne LP per test, at --eps 1, for {LOOP_SECONDS} s")
    row("method", "covered", "tests", "LPs begun")
    run = run_command("1", LOOP_SECONDS, "--generator", "concolic-lp")
    row("concolic-lp", f"{100 * run['covered'] / run['total']:.2f} %", run["tests"], run["steps"])
    share, *counts = concolic_loop(model, seed, box_around(seed, "1"), LOOP_SECONDS)
    row("textbook LP", f"{100 * share:.2f} %", *counts)


def compare_lps(model, seed) -> list[str]:
    """The textbook's time is HiGHS's alone; ours includes freezing the path and its rows."""
    print(f"\nThe LP for {LP_NEURONS} random inactive neurons of the second layer, at --eps 1")
    target = model.sites[1].node
    textbook, sides = Textbook(model.graph, target), (torch.zeros_like(seed), torch.ones_like(seed))
    inactive = np.flatnonzero(model.run(seed[None]).pre_activations[1].reshape(-1) <= 0)

    def lazy(neuron):
        path = follow(model.graph, seed, target)
        return nearest(path, neuron, (MARGIN, math.inf), sides, Budget(LP_SECONDS))

    times, gaps, infeasible, undecided, contradictions = [], [], 0, 0, 0
    for neuron in np.random.default_rng(0).choice(inactive, LP_NEURONS, replace=False).tolist():
        ours, our_time = timed(lazy, neuron)
        theirs, their_time = timed(solve, textbook.encode(seed, target, neuron, *sides), LP_SECONDS)
        times.append((our_time, their_time))
        if max(times[-1]) >= LP_SECONDS:
            undecided += 1
        elif ours is not None and theirs is not None:
            gaps.append(abs(ours.distance - theirs[0]))
        elif ours is None and theirs is None:
            infeasible += 1
        else:
            contradictions += 1
    ours, theirs = np.median(times, axis=0)
    ratio = statistics.median(theirs / ours for ours, theirs in times)
    row("median, lazy", "median, textbook", "median ratio")
    row(f"{1000 * ours:.1f} ms", f"{1000 * theirs:.0f} ms", f"{ratio:.0f}")
    print(f"{len(gaps)} optima agree within {max(gaps):.0e}, {infeasible} are infeasible in both,")
    print(f"{undecided} hit the limit of {LP_SECONDS} s, and {contradictions} contradict.")
    agree = max(gaps) < 1e-5 and not contradictions
    return [] if agree else ["The two methods disagree about an LP."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--repeats", type=int, default=5, help="random seeds for the default generator"
    )
    repeats = parser.parse_args().repeats
    if not MODEL.is_file() or not IMAGES.is_file():
        sys.exit(f"Set DEEPWITNESS_DATA: {MODEL} and {IMAGES} are needed. See CONTRIBUTING.md.")
    seed = load_data(IMAGES, Reading(first=1)).batch()[0]
    model = load_model(MODEL, tuple(seed.shape))
    one_pass = time_of_a_pass()
    for eps in JOBS:
        compare_generators(eps, one_pass, repeats, model, seed)
    problems = compare_lps(model, seed)
    compare_loops(model, seed)
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
