"""Train the demo's CNN on Fashion-MNIST, and write it with a few test images into the package.

    apt-get install dataset-fashion-mnist
    python scripts/train_demo.py

It takes about a minute on two cores.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from deepwitness.commands.demo import DEMO_DATA, DEMO_MODEL
from deepwitness.data.dataset import Dataset
from deepwitness.data.sources import load_data

EPOCHS = 6
BATCH = 128
IMAGES = 300


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip


def labels_of(data: Dataset) -> np.ndarray:
    assert data.labels is not None
    return data.labels.class_indices(10)[0]


def train(model: nn.Module, data: Dataset) -> None:
    images, labels = data.batch()[:, None], torch.tensor(labels_of(data))
    optimiser = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    folder = parser.parse_args().data
    torch.manual_seed(0)
    model = network()
    train(model, load_data(folder / "train-images-idx3-ubyte.gz"))

    held_out = load_data(folder / "t10k-images-idx3-ubyte.gz")
    predictions = model.eval()(held_out.batch()[:, None]).argmax(1).numpy()
    accuracy = (predictions == labels_of(held_out)).mean()
    print(f"accuracy on {len(held_out):,} test images: {accuracy:.2%}")
    np.savez_compressed(DEMO_DATA, x=held_out.raw[:IMAGES][:, None], y=labels_of(held_out)[:IMAGES])
    # The newer exporter needs another package, and writes source paths into the file.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model,
            (torch.zeros(1, 1, 28, 28),),
            DEMO_MODEL,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
