"""What `harden` makes of a small convolutional network for MNIST."""

import tempfile

import numpy as np
import torch
from torch import nn

import deepwitness
from benchmarks.measuring import DATA
from benchmarks.running import paragraph, percent, row, sized
from examples.retraining import read

RADIUS = 0.1
TRAINING_INPUTS = sized(20_000, 128)
TEST_INPUTS = sized(10_000, 64)
ATTACKED = sized(300, 2)


def original(data: tuple[np.ndarray, np.ndarray]) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),
        nn.Flatten(), nn.Linear(800, 100), nn.ReLU(), nn.Linear(100, 10),
    )  # fmt: skip
    images, labels = torch.tensor(data[0]) / 255, torch.tensor(data[1])
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for rows in torch.randperm(len(images)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
    return model.eval()


def show(name: str, training: str, standing: deepwitness.Standing) -> None:
    row(
        name,
        training,
        percent(standing.correct / standing.inputs),
        percent(standing.robust / standing.attacked, 1),
        percent(standing.proved / standing.attacked, 1),
    )


def main() -> None:
    train = read(DATA / "mnist", "train", TRAINING_INPUTS)
    test = read(DATA / "mnist", "t10k", TEST_INPUTS)
    model = original(train)
    paragraph(
        f"The network is trained, and then hardened at radius {RADIUS}, on the first "
        f"{TRAINING_INPUTS:,} training images. Accuracy is measured on {TEST_INPUTS:,} test "
        f"images, and {ATTACKED:,} of them are attacked afresh."
    )
    row("model", "time of hardening", "correct", "correct and unbroken", "proved robust")
    for place, method in enumerate(("fresh", "intervals")):
        with tempfile.TemporaryDirectory() as out:
            result = deepwitness.harden(
                model, train, RADIUS, method=method, held_out=test, attacked=ATTACKED, out=out
            )
        if place == 0:
            show("the original", "", result.before)
        show(f"after `--method {method}`", f"{result.training_seconds:.0f} s", result.after)


if __name__ == "__main__":
    main()
