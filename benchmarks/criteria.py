"""The criteria on the DeepConcolic paper's network and MNIST, and what ranking is worth."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import deepwitness
from benchmarks.measuring import DATA, IMAGES, MODEL, TRAIN, bare_network, command, timed
from benchmarks.running import row
from deepwitness.data.sources import load_data
from deepwitness.suite.reader import Suite

FIVE = "nc,kmnc:k=1000,nbc,snac,tknc"
USUAL = ("nc", FIVE)
OTHERS = ("nc:scaled", "tknp", "patterns", "lsc", "dsc", "ncc", "ssc", "svc", "vsc", "vvc")
RANKED = {
    "the paper's": MODEL,
    "LeNet-5": DATA / "keras/deephunter/lenet5.h5",
    "256x2 dense": DATA / "vnncomp2021/mnistfc/mnist-net_256x2.onnx",
}
REPEATS = 5
FEWER = 2000
"""The number of images for the other criteria."""


class Bare:
    """The bare forward pass over all test images, in its fastest batch size and memory format."""

    def __init__(self) -> None:
        self._images = load_data(IMAGES).batch()[:, None]
        formats = torch.contiguous_format, torch.channels_last
        ways = [
            (bare_network().to(memory_format=f), n) for f in formats for n in (32, 64, 128, 256)
        ]
        self._way = min(ways, key=lambda way: min(self._run(*way, 2048) for _ in range(3)))

    def seconds(self, count: int) -> float:
        return self._run(*self._way, count)

    @torch.inference_mode()
    def _run(self, network, size: int, count: int) -> float:
        return timed(lambda: [network(batch) for batch in self._images[:count].split(size)])[1]


def cover(
    criterion: str, learned: Path, first: int
) -> tuple[deepwitness.CoverResult, float, float]:
    """The result, the time of the whole call, and that of its pass over the data."""
    with tempfile.TemporaryDirectory() as out:
        options = {"criterion": criterion, "train": None if criterion == "nc" else learned}
        result, seconds = timed(
            lambda: deepwitness.cover(MODEL, IMAGES, first=first, out=out, **options)
        )
        with Suite(out) as suite:
            return result, seconds, suite.runs[-1].search_seconds


def speed(learned: Path) -> None:
    bare = Bare()
    print(f"\nAs multiples of the bare forward pass ({bare.seconds(10_000):.2f} s for all images)")
    row("criteria", "images", "the pass", "the whole call", "covered")
    for criterion in (*USUAL, *OTHERS):
        cover(criterion, learned, 1)  # Loads the compiled loops.
        count, ratios = 10_000 if criterion in USUAL else FEWER, []
        for _ in range(REPEATS if criterion in USUAL else 1):
            # The machine's speed drifts, so each run has its own bare passes around it.
            before = bare.seconds(count)
            result, *seconds = cover(criterion, learned, count)
            around = (before + bare.seconds(count)) / 2
            ratios.append([part / around for part in seconds])
        whole, one_pass = (statistics.median(column) for column in zip(*ratios, strict=True))
        shares = ", ".join(
            f"{c.covered:,}" if c.total is None else f"{100 * c.covered / c.total:.2f} %"
            for c in result.criteria.values()
        )
        name = criterion.replace(FIVE, "the five")
        row(name, f"{count:,}", f"{one_pass:.2f}", f"{whole:.2f}", f"  {shares}")


def growth(learned: Path, folder: Path) -> None:
    """Ten times the data is the test images, shifted in ten ways."""
    images = load_data(IMAGES).raw[:]
    shifts = [(down, right) for down in (0, 1) for right in (0, 1, -1, 2, -2)]
    np.save(folder / "more.npy", np.concatenate([np.roll(images, s, (1, 2)) for s in shifts]))
    model = command("inspect", MODEL, IMAGES, "--first", 1)["peak"]
    print(f"\nThe five, in a fresh process; the loaded model takes {model / 1e6:.0f} MB")
    row("inputs", "the pass", "beyond the model")
    for index, data in enumerate((IMAGES, folder / "more.npy")):
        out = folder / f"growth{index}"
        result = command(
            "cover", MODEL, data, "--criterion", FIVE, "--train", learned, "--out", out
        )
        with Suite(out) as suite:
            seconds = suite.runs[-1].search_seconds
        row(f"{result['inputs']:,}", f"{seconds:.1f} s", f"{(result['peak'] - model) / 1e6:.0f} MB")


def ranking(learned: Path) -> None:
    print("\nThe share of a model's errors on the test images that lies in the top 5 %")
    orders = "margin", "dsa", "lsa", "coverage"
    row("model", "errors", *orders, "random")
    for name, model in RANKED.items():
        train = learned if model == MODEL else TRAIN
        results = [
            deepwitness.select(model, IMAGES, top=500, by=by, train=train if "sa" in by else None)
            for by in orders
        ]
        errors, rng = results[0].errors, np.random.default_rng(0)
        drawn = np.mean([(rng.permutation(10_000)[:500] < errors).sum() for _ in range(1000)])
        found = [*(result.errors_selected for result in results), drawn]
        row(name, errors, *(f"{100 * count / errors:.1f} %" for count in found))


def main() -> None:
    parts = ["speed", "growth", "ranking"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder, learned = Path(name), Path(name, "learned")
        options = {"criterion": "kmnc,lsc,dsc", "train": TRAIN, "first": 1, "out": learned}
        _, seconds = timed(lambda: deepwitness.cover(MODEL, IMAGES, **options))
        print(f"Learning ranges, traces and lsc's bound from 60,000 images, once: {seconds:.1f} s")
        jobs = {
            "speed": lambda: speed(learned),
            "growth": lambda: growth(learned, folder),
            "ranking": lambda: ranking(learned),
        }
        for part in chosen:
            jobs[part]()


if __name__ == "__main__":
    main()
