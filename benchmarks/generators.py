"""All test generators on the DeepConcolic paper's network, with one budget."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import deepwitness
from benchmarks.measuring import IMAGES, MODEL, TRAIN, bare_network, time_of_a_pass
from benchmarks.running import paragraph, percent, row, sized
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.generators import GENERATORS
from deepwitness.suite.reader import Suite
from deepwitness.validity import FILTERS

PASSES = sized(30_000, 500)
SEEDS = sized(200, 2)
RADIUS = 0.15


def eight_bit_copy() -> torch.nn.Module:
    network = bare_network().requires_grad_(False)
    for weight in network.parameters():
        step = weight.abs().max() / 127
        weight.copy_((weight / step).round() * step)
    return network


def fitted_filters() -> dict:
    """Fit each validity filter, and print how well it tells real images from noise."""
    train = load_data(TRAIN, Reading(first=sized(None, 300)))
    images = load_data(IMAGES, Reading(first=sized(None, 100))).batch()
    random = torch.Generator().manual_seed(0)
    shuffled = images[:1000].flatten(1)[:, torch.randperm(784, generator=random)].view(-1, 28, 28)
    noise = torch.rand(shuffled.shape, generator=random)
    paragraph("Each validity filter keeps these shares of real and of meaningless images.")
    row("filter", "test images", "uniform noise", "test images with shuffled pixels")
    filters = {name: FILTERS.choose(name).build() for name in FILTERS.names()}
    for name, validity_filter in filters.items():
        validity_filter.fit(validity_filter.learn(len(train), train.rows, train.range))
        row(f"`{name}`", *(percent(kept(validity_filter, x), 1) for x in (images, noise, shuffled)))
    return filters


def kept(validity_filter, inputs: torch.Tensor) -> float:
    return (validity_filter.outlier_scores(inputs) <= validity_filter.threshold).mean()


def measure(generator: str, filters: dict, options: dict) -> tuple:
    """Run one generator, and return the cells of its row."""
    with tempfile.TemporaryDirectory() as out:
        result = deepwitness.test(MODEL, IMAGES, generator=generator, out=Path(out), **options)
        with Suite(result.suite) as suite:
            made = [case for case in suite.cases.values() if case.seed != case.id]
            tests = suite.inputs(case.id for case in made)
            seeds = suite.inputs(case.seed for case in made)
            nearest = {}
            for case, change in zip(made, tests - seeds, strict=True):
                if case.verdict == "failed":
                    kind = suite.kind(case)
                    nearest[kind] = min(nearest.get(kind, np.inf), np.linalg.norm(change))
    neurons = result.criteria["nc"]
    valid = [
        percent(kept(validity_filter, torch.from_numpy(tests)), 0) if made else ""
        for validity_filter in filters.values()
    ]
    return (
        percent(neurons.covered / neurons.total),
        f"{result.distinct_failures:,}",
        f"{np.median([*nearest.values()]):.2f}" if nearest else "",
        f"{len(made):,}",
        *valid,
    )


def main() -> None:
    seconds = PASSES * time_of_a_pass()
    with tempfile.TemporaryDirectory() as out:
        neurons = deepwitness.cover(MODEL, IMAGES, first=SEEDS, out=out).criteria["nc"]
    paragraph(
        f"Each generator starts from the first {SEEDS} test images, which alone cover "
        f"{percent(neurons.covered / neurons.total)} of the neurons. It has the time of {PASSES:,} "
        f"passes, which is {seconds:.1f} s."
    )
    filters = fitted_filters()
    others = [name for name in GENERATORS.names() if name not in ("auto", "deepxplore")]
    settings = [
        (f"These search within `--eps {RADIUS}`.", ["auto", *others], {"eps": RADIUS}),
        (
            "These look for disagreements, in the same radius, with a copy that has 8-bit weights.",
            ["auto", "deepxplore", "fuzz", "random"],
            {"eps": RADIUS, "against": eight_bit_copy()},
        ),
        (
            "These transform the images with `--relations all`.",
            ["auto", "deeptest", "homrs", "fuzz", "random"],
            {"relations": "all"},
        ),
        (
            "These search a latent space with `--latent 1`.",
            ["auto", "fuzz", "random"],
            {"latent": 1, "train": TRAIN},
        ),
    ]
    for sentence, generators, options in settings:
        paragraph(sentence)
        found = "neurons covered", "distinct failures", "median L2 distance", "tests made"
        row("generator", *found, *(f"kept by `{name}`" for name in filters))
        for name in sized(generators, generators[:1]):
            row(f"`{name}`", *measure(name, filters, options | {"first": SEEDS, "budget": seconds}))


if __name__ == "__main__":
    main()
