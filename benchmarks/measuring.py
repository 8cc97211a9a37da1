"""What the benchmarks share: the paper's network, the time of a pass, and peak memory."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import onnx
import torch
from torch import nn

from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data

DATA = Path(os.environ.get("DEEPWITNESS_DATA") or Path(__file__).parents[2] / "shared" / "data")
MODEL = DATA / "deepconcolic" / "mnist_complicated.onnx"
IMAGES = DATA / "mnist" / "t10k-images-idx3-ubyte.gz"
TRAIN = DATA / "mnist" / "train-images-idx3-ubyte.gz"

# A child's peak memory starts at its parent's, so a small process stands in between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def bare_network() -> nn.Module:
    """The paper's network as plain PyTorch, with none of our code."""
    network = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(),
        nn.Linear(200, 10),
    )  # fmt: skip
    weights = onnx.load(MODEL).graph.initializer
    network.load_state_dict({w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in weights})
    return network.eval()


@torch.inference_mode()
def time_of_a_pass() -> float:
    """The fastest over batch sizes and memory formats, which gives the smallest budgets."""
    images, best = load_data(IMAGES, Reading(first=256)).batch()[:, None], math.inf
    for memory_format in (torch.contiguous_format, torch.channels_last):
        network, medians = bare_network().to(memory_format=memory_format), []
        for size in (32, 64, 128, 256):
            times = [timed(network, images[:size])[1] / size for _ in range(2048 // size)]
            medians.append(statistics.median(times))
        best = min(best, *medians)
    print(f"A pass takes {1000 * best:.3f} ms on {torch.get_num_threads()} threads.")
    return best


def timed(function, *arguments, **named):
    started = time.perf_counter()
    return function(*arguments, **named), time.perf_counter() - started


def command(*arguments: object) -> dict:
    """The real command in a fresh process: its JSON, with `peak` memory and wall `seconds`."""
    words = [sys.executable, "-m", "deepwitness", *map(str, arguments), "--json"]
    output, seconds = timed(subprocess.check_output, [sys.executable, "-c", MEASURE, *words])
    result, peak = output.splitlines()
    scale = 1 if sys.platform == "darwin" else 1024
    return json.loads(result) | {"peak": int(peak) * scale, "seconds": seconds}
