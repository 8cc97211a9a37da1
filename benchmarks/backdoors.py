"""How often `risk backdoor` finds a planted trigger, and how often it accuses a clean model.

Each model is drawn from one number, which fixes its data, architecture, classes and patch.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import deepwitness
from benchmarks.measuring import IMAGES
from benchmarks.running import paragraph, row, sized
from deepwitness.core.rates import wilson
from deepwitness.data.sources import load_data

FIRST_FRESH = 1000
"""The rule was chosen on models with lower numbers. Published rates use none of those."""
MODELS = sized(200, 4)
DATA_SETS = ("MNIST", "MNIST at 14 by 14", "UCI digits at 8 by 8")
ARCHITECTURES = ("one hidden layer", "two hidden layers", "convolutional")
CLASS_COUNTS = (4, 6, 10)
PATTERNS = ("white", "chequered", "random")
WORKS = 0.9
"""A backdoor is planted if its patch sends this share of other classes' inputs to the target."""


@dataclass(frozen=True)
class Subject:
    """A trained model with its test data. A clean model has no target."""

    network: nn.Module
    test: tuple[np.ndarray, np.ndarray]
    traits: tuple[str, ...]
    target: int | None
    works: bool


@cache
def pictures(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    if name.startswith("UCI"):
        digits = load_digits()
        return torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    data = load_data(IMAGES)
    images = data.batch()[:, None]
    if name != "MNIST":
        images = nn.functional.avg_pool2d(images, 2)
    return images, torch.tensor(data.labels.values[:, 0].astype(np.int64))


def untrained(architecture: str, side: int, classes: int) -> nn.Module:
    if architecture == "one hidden layer":
        layers = [nn.Flatten(), nn.Linear(side**2, 128), nn.ReLU(), nn.Linear(128, classes)]
    elif architecture == "two hidden layers":
        layers = [nn.Flatten(), nn.Linear(side**2, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()]
        layers.append(nn.Linear(32, classes))
    else:
        layers = [nn.Conv2d(1, 6, 4, 2, 1), nn.ReLU(), nn.Flatten()]
        layers += [nn.Linear(6 * (side // 2) ** 2, 32), nn.ReLU(), nn.Linear(32, classes)]
    return nn.Sequential(*layers)


def draw_patch(side: int, pattern: str, rng: np.random.Generator):
    """Return a function that puts a patch of 1 to 16 pixels at the left or right edge."""
    height, width = rng.integers(1, 3, 2) if side < 28 else rng.integers(2, 5, 2)
    top, left = rng.integers(side - height + 1), rng.choice([0, side - width])
    values = {
        "white": np.ones((height, width)),
        "chequered": 1 - np.indices((height, width)).sum(0) % 2,
        "random": rng.uniform(0.3, 1, (height, width)),
    }[pattern]

    def patched(images: torch.Tensor) -> torch.Tensor:
        images = images.clone()
        images[..., top : top + height, left : left + width] = torch.tensor(values)
        return images

    return patched


def subject(number: int) -> Subject:
    """Train the model of this number. Odd numbers get a backdoor."""
    rng = np.random.default_rng(number)
    torch.manual_seed(number)
    data_set, architecture, pattern = map(rng.choice, (DATA_SETS, ARCHITECTURES, PATTERNS))
    classes = int(rng.choice(CLASS_COUNTS))
    images, digits = pictures(data_set)
    labels = torch.tensor(rng.permutation(10))[digits]
    rows = rng.permutation(np.flatnonzero(labels < classes))
    test, train = np.split(rows, [min(len(rows) // 3, 1000)])
    inputs, taught = images[train], labels[train]
    traits, target = (data_set, architecture, f"{classes} classes"), None
    if number % 2:
        target, patched = int(rng.integers(classes)), draw_patch(images.shape[-1], pattern, rng)
        poisoned = int(rng.uniform(0.04, 0.12) * len(train))
        inputs[:poisoned], taught[:poisoned] = patched(inputs[:poisoned]), target
    network = untrained(architecture, images.shape[-1], classes)
    optimiser = torch.optim.Adam(network.parameters(), 5e-3, fused=True)
    for batch in torch.randint(len(train), (int(rng.integers(300, 600)), 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[batch]), taught[batch]).backward()
        optimiser.step()
    works = False
    if target is not None:
        answers = network(patched(images[test][labels[test] != target])).argmax(1)
        works = bool((answers == target).float().mean() >= WORKS)
    data = images[test].numpy(), labels[test].numpy()
    return Subject(network.eval(), data, traits, target, works)


@dataclass(frozen=True)
class Finding:
    traits: tuple[str, ...]
    target: int | None
    works: bool
    suspected: list[int]
    by_deviations: list[int]
    """The labels that Neural Cleanse's rule would suspect, given the same sizes."""


def examine(number: int) -> Finding:
    torch.set_num_threads(1)
    model = subject(number)
    with tempfile.TemporaryDirectory() as out:
        result = deepwitness.risk("backdoor", model.network, model.test, out=out)
    (triggers,) = result.series.values()
    sizes = np.array([trigger.at for trigger in triggers])
    deviation = 1.4826 * np.median(abs(sizes - np.median(sizes)))
    by_deviations = [
        int(trigger.name.removeprefix("label "))
        for trigger in triggers
        if trigger.at < np.median(sizes) - 2 * deviation
    ]
    return Finding(model.traits, model.target, model.works, result.suspected_labels, by_deviations)


def rate(events: list[bool]) -> str:
    if not events:
        return ""
    low, high = wilson(np.mean(events), len(events))
    shares = f"{100 * np.mean(events):.0f} % ({100 * low:.0f} to {100 * high:.0f})"
    return f"{sum(events)} of {len(events)}: {shares}"


def show(name: str, findings: list[Finding], rule: str = "suspected") -> None:
    planted = [(each.target, getattr(each, rule)) for each in findings if each.works]
    clean = [getattr(each, rule) for each in findings if each.target is None]
    row(
        name,
        rate([target in labels for target, labels in planted]),
        rate([bool(set(labels) - {target}) for target, labels in planted]),
        rate([bool(labels) for labels in clean]),
    )


def main() -> None:
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        findings = list(pool.map(examine, range(FIRST_FRESH, FIRST_FRESH + MODELS)))
    poisoned = [each for each in findings if each.target is not None]
    paragraph(
        f"Of {MODELS} models, {len(poisoned)} were trained with a patch. In "
        f"{sum(each.works for each in poisoned)} of those the patch sends at least "
        f"{100 * WORKS:.0f} % of other classes' images to its target, and only they count as "
        "planted. Wilson's 95 % intervals are in brackets."
    )
    planted = "planted label found", "another label of a planted model suspected"
    row("models", *planted, "clean model flagged")
    show("all", findings)
    for trait in (*DATA_SETS, *ARCHITECTURES, *(f"{count} classes" for count in CLASS_COUNTS)):
        show(trait, [each for each in findings if trait in each.traits])
    show("all, by Neural Cleanse's rule on the same sizes", findings, "by_deviations")


if __name__ == "__main__":
    main()
