"""A linear classifier of an integer input and a float input, whose robustness has a closed form."""

import warnings

import numpy as np
import torch
from torch import nn

CLASSES, FEATURES, IDS, EPS = 3, 6, 5, 0.08


class Linear(nn.Module):
    """Each id adds its own biases. With `hidden`, the features pass through neurons unchanged."""

    def __init__(self, hidden=False):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(CLASSES, FEATURES, generator=generator)
        self.weight = nn.Parameter(weight - weight.mean(1, keepdim=True))
        self.biases = nn.Embedding.from_pretrained(torch.randn(IDS, CLASSES, generator=generator))
        self.hidden = hidden

    def forward(self, ids, features):
        if self.hidden:
            features = (features - 0.8).relu() - (0.8 - features).relu() + 0.8
        return features @ self.weight.T + self.biases(ids).sum(1)

    def scores(self, ids, features):
        """The same function in NumPy."""
        return features @ self.weight.numpy(force=True).T + self.biases.weight.numpy()[ids].sum(1)


def arrays(count=40, seed=0):
    """Inputs that keep `EPS` away from the ends of the range, and the model's labels for them."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(IDS, size=(count, 2))
    features = rng.uniform(0.1, 0.9, (count, FEATURES)).astype(np.float32)
    return {"ids": ids, "features": features, "y": Linear().scores(ids, features).argmax(1)}


def robust_rows(data):
    """A seed is robust if its lead over each class exceeds the radius times the weights' L1 gap."""
    model, labels = Linear(), data["y"]
    scores, weight = model.scores(data["ids"], data["features"]), model.weight.numpy(force=True)
    leads = np.take_along_axis(scores, labels[:, None], 1) - scores
    slack = leads - EPS * np.abs(weight[labels][:, None] - weight).sum(2)
    np.put_along_axis(slack, labels[:, None], np.inf, 1)
    assert np.abs(slack).min() > 1e-3
    return slack.min(1) > 0


def to_onnx(path, hidden=False):
    names, example = ["ids", "features"], (torch.zeros(1, 2).long(), torch.zeros(1, FEATURES))
    options = {"dynamic_axes": {name: {0: "n"} for name in names}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Linear(hidden), example, path, input_names=names, output_names=["logits"], **options
        )
    return path
