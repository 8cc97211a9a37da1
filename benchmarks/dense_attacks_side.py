"""ART's side of the detector benchmark, which runs in the peers' environment without our code.

Its argument is a folder with `job.json` and `job.npz`. It writes the pictures that each run made
into `peers.npz` there, and prints a line with ART's version and the runs' times.
"""

import json
import sys
import time
import warnings
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

sys.modules["torchvision"] = MagicMock(__version__="0.28.0")  # ART only reads its version.
warnings.simplefilter("ignore")

from art.attacks.evasion import ProjectedGradientDescent  # noqa: E402
from art.estimators.object_detection import PyTorchObjectDetector  # noqa: E402

OPERATORS = {
    "Add": lambda given, first, second: first + second,
    "AveragePool": lambda given, x: functional.avg_pool2d(
        x, given["kernel_shape"], given["strides"]
    ),
    "Concat": lambda given, *parts: torch.cat(parts, given["axis"]),
    "Conv": lambda given, x, *weights: functional.conv2d(
        x, *weights, stride=given["strides"], padding=given["pads"][:2], groups=given["group"]
    ),
    "Gather": lambda given, x, index: x.select(given["axis"], int(index)),
    "MaxPool": lambda given, x: functional.max_pool2d(
        x, given["kernel_shape"], given["strides"], given["pads"][:2]
    ),
    "Pad": lambda given, x, sides: functional.pad(x, sides[[3, 7, 2, 6]].tolist()),
    "Relu": lambda given, x: x.relu(),
    "Reshape": lambda given, x, shape: x.reshape(shape.tolist()),
    "Resize": lambda given, x, _, scales: functional.interpolate(
        x, scale_factor=scales[2:].tolist()
    ),
    "Sigmoid": lambda given, x: x.sigmoid(),
    "Softmax": lambda given, x: x.softmax(given["axis"]),
    "Transpose": lambda given, x: x.permute(given["perm"]),
}
"""What FastestDet's ONNX file needs, as plain PyTorch."""


class FastestDet(nn.Module):
    """Returns the training loss for a batch and its labels, which is how ART calls a detector."""

    def __init__(self, path):
        super().__init__()
        graph = onnx.load(path).graph
        self.constants = {
            w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in graph.initializer
        }
        self.entry = graph.input[0].name
        self.nodes = [
            (n.op_type, [*n.input], n.output[0], {a.name: list(a.ints) or a.i for a in n.attribute})
            for n in graph.node
        ]

    def output_map(self, picture):
        """The file takes one picture at a time."""
        values = self.constants | {self.entry: picture[None]}
        for op, inputs, output, given in self.nodes:
            values[output] = OPERATORS[op](given, *(values[name] for name in inputs))
        return values[output][0]

    def forward(self, pictures, labels):
        side = pictures.shape[-1]
        losses = [
            training_loss(self.output_map(picture), label["boxes"] / side, label["labels"])
            for picture, label in zip(pictures, labels, strict=True)
        ]
        return {"loss_total": sum(losses)}


def training_loss(output, boxes, classes):
    """Return FastestDet's own loss for one picture, but with the plain IoU in place of the SIoU.

    Each object is offered to the four cells around its centre, and the better matches are kept.
    """
    cells, objectness = output.shape[-1], output[0]
    goal, weights = torch.zeros_like(objectness), torch.full_like(objectness, 0.75)

    def object_loss():
        return (weights * functional.smooth_l1_loss(objectness, goal, reduction="none")).mean()

    if not len(boxes):
        return 16 * object_loss()
    around = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    places = ((boxes[:, :2] + boxes[:, 2:]) / 2 * cells).long()[:, None] + around
    objects, corner = (places < cells).all(2).nonzero().T
    column, row = places[objects, corner].T
    predicted = output[:, row, column].T
    centres = (torch.stack([column, row], 1) + predicted[:, 1:3].tanh()) / cells
    sizes, wanted = predicted[:, 3:5].sigmoid(), boxes[objects]
    low = torch.maximum(centres - sizes / 2, wanted[:, :2])
    high = torch.minimum(centres + sizes / 2, wanted[:, 2:])
    shared = (high - low).clamp(min=0).prod(1)
    overlap = shared / (sizes.prod(1) + (wanted[:, 2:] - wanted[:, :2]).prod(1) - shared)
    kept = overlap >= overlap.mean().minimum(overlap.max())

    class_scores = predicted[:, 5:].gather(1, classes[objects, None])[kept]
    goal[row[kept], column[kept]] = overlap[kept].detach()
    weights[row[kept], column[kept]] = 0.25 * cells**2 / int(kept.sum())
    class_loss = -(class_scores + 1e-30).log().mean()
    return 8 * (1 - overlap[kept]).mean() + 16 * object_loss() + class_loss


def run_job(folder):
    job = json.loads((folder / "job.json").read_text("utf-8"))
    torch.set_num_threads(job["threads"])
    with np.load(folder / "job.npz") as arrays:
        pictures, first_output = arrays["pictures"], arrays["first_output"]
    network = FastestDet(job["model"])
    ours = network.output_map(torch.tensor(pictures[0], requires_grad=True))
    np.testing.assert_allclose(ours.detach(), first_output, atol=1e-3)
    ours.sum().backward()  # The first pass compiles the convolutions, and is not timed.
    detector = PyTorchObjectDetector(
        network,
        input_shape=pictures.shape[1:],
        clip_values=(0, 1),
        attack_losses=("loss_total",),
        device_type="cpu",
    )
    labels = [
        {"boxes": np.float32(label["boxes"]), "labels": np.int64(label["labels"])}
        for label in job["labels"]
    ]
    made, seconds = [], []
    for settings in job["runs"]:
        started = time.perf_counter()
        attack = ProjectedGradientDescent(detector, batch_size=1, verbose=False, **settings)
        made.append(attack.generate(pictures, labels))
        seconds.append(time.perf_counter() - started)
    np.savez(folder / "peers.npz", made=made)
    return {"version": version("adversarial-robustness-toolbox"), "seconds": seconds}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = run_job(Path(sys.argv[1]))
    print(json.dumps(answer))
