"""The default attack, `auto`, beside standard AutoAttack."""

import torch

from benchmarks.attack_comparison import PAPER, Job, Network, compare, warm_up
from benchmarks.measuring import DATA
from benchmarks.running import paragraph, row

INPUTS = 30
RESNETS = DATA / "vnncomp2021" / "cifar10_resnet"
CIFAR = {
    "images": DATA / "cifar10" / "test_first1000.npz",
    "mean": (0.4914, 0.4822, 0.4465),
    "std": (0.2471, 0.2435, 0.2616),
}
CERTIFIED = Network("mnist_0.1", DATA / "vnncomp2020/mnist_0.1.onnx", mean=(0.1307,), std=(0.3081,))
JOBS = [
    (
        "2/255",
        Job("auto", Network("resnet_2b", RESNETS / "resnet_2b.onnx", **CIFAR), 2 / 255, INPUTS),
    ),
    (
        "2/255",
        Job("auto", Network("resnet_4b", RESNETS / "resnet_4b.onnx", **CIFAR), 2 / 255, INPUTS),
    ),
    ("0.2", Job("auto", CERTIFIED, 0.2, INPUTS)),
    ("0.1", Job("auto", PAPER, 0.1, INPUTS)),
]


def main() -> None:
    paragraph(
        f"Both tools run on {torch.get_num_threads()} threads of PyTorch {torch.__version__}."
    )
    warm_up()
    row("network", "tool", "settings", "inputs left unbroken", "time")
    for radius, job in JOBS:
        for place, outcome in enumerate(compare(job)):
            inputs = len(outcome.distances)
            row(
                "" if place else f"{job.network.name}, at radius {radius}",
                outcome.tool,
                outcome.settings,
                f"{inputs - outcome.broken} of {inputs}",
                f"{outcome.seconds:.1f} s",
            )


if __name__ == "__main__":
    main()
