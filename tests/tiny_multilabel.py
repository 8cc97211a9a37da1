"""A linear multi-label classifier of small pictures, whose robustness has a closed form."""

import numpy as np
import torch
from torch import nn

from tests.tiny_segmenter import to_onnx

NAMES = ["cloud", "forest", "road", "water"]
SHAPE, EPS = (3, 6, 6), 0.01


def network(sigmoid=False, hidden=False):
    """With `hidden`, the pixels pass unchanged through ReLUs, of which some switch near 0.5."""
    generator = torch.Generator().manual_seed(0)
    head = nn.Linear(int(np.prod(SHAPE)), len(NAMES)).requires_grad_(False)
    head.weight.copy_(torch.randn(head.weight.shape, generator=generator))
    head.bias.copy_(-head.weight.sum(1) / 2)
    layers = [nn.Flatten(), *([Unchanged()] * hidden), head, *([nn.Sigmoid()] * sigmoid)]
    return nn.Sequential(*layers).eval()


class Unchanged(nn.Module):
    def forward(self, values):
        return (values - 0.5).relu() - (0.5 - values).relu() + 0.5


def logits(pictures):
    """The network's function in NumPy."""
    head = network()[-1]
    flat = pictures.reshape(len(pictures), -1).astype(np.float64)
    return flat @ head.weight.double().numpy().T + head.bias.numpy()


def example(count=24, sigmoid=False, hidden=False, wrong=2):
    """Return the network, pictures in 0.1..0.9, and zeros and ones of shape (count, labels).

    The labels are the network's own at a threshold of 0.5, but for one each of the last `wrong`.
    """
    pictures = np.random.default_rng(0).uniform(0.1, 0.9, (count, *SHAPE)).astype(np.float32)
    labels = (logits(pictures) >= 0).astype(np.int64)
    labels[count - wrong :, 0] ^= 1
    return network(sigmoid, hidden), pictures, labels


def slack(pictures, labels, eps=EPS, thresholds=0.5):
    """How far each logit stays on its label's side in the L-infinity ball, shape (N, labels)."""
    thresholds = np.asarray(thresholds)
    lead = (logits(pictures) - np.log(thresholds / (1 - thresholds))) * (2 * labels - 1)
    return lead - eps * network()[-1].weight.double().abs().sum(1).numpy()


def write_files(folder, count=24, sigmoid=True):
    """Write `tagger.onnx`, `tiles.npz` with `x` and `y`, and `labels.txt` with the names."""
    model, pictures, labels = example(count, sigmoid)
    to_onnx(model, pictures, folder / "tagger.onnx")
    np.savez(folder / "tiles.npz", x=pictures, y=labels)
    (folder / "labels.txt").write_text("\n".join(NAMES) + "\n")
    return folder / "tagger.onnx", folder / "tiles.npz", folder / "labels.txt"
