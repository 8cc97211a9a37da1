"""`stress` beside the corruption library and ONNX Runtime applied by hand."""

import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from imagecorruptions import corrupt, get_corruption_names
from PIL import Image
from transformers import AutoModelForImageClassification

import deepwitness
from benchmarks.measuring import DATA
from benchmarks.running import exit_if_wrong, paragraph, percent, row, sized
from deepwitness.conditions.choice import choose_conditions
from deepwitness.data.sources import load_data

NAMES = sized(get_corruption_names(), ["gaussian_noise", "contrast"])
TAKE_A_SEED = "impulse_noise", "glass_blur"
BATCH = 32


@dataclass(frozen=True)
class Subject:
    title: str
    model: Path
    pictures: np.ndarray
    labels: np.ndarray
    mean: tuple[float, ...]
    std: tuple[float, ...]


def cifar() -> Subject:
    data, count = np.load(DATA / "cifar10" / "test_first1000.npz"), sized(500, 8)
    model = DATA / "vnncomp2021" / "cifar10_resnet" / "resnet_2b.onnx"
    scale = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
    return Subject("CIFAR-10 ResNet, 32 px", model, data["x"][:count], data["y"][:count], *scale)


def imagenet(folder: Path) -> Subject:
    files = sorted((DATA / "imagenet").glob("*/*"))[:: sized(10, 100)]
    synsets = [line.split()[0] for line in (DATA / "imagenet_synsets.txt").read_text().splitlines()]
    pictures = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files])
    labels = np.array([synsets.index(file.parent.name) for file in files])
    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    model, axes = folder / "resnet.onnx", {"x": {0: "n"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(
            module, example, model, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    scale = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return Subject("ResNet-50, 224 px", model, pictures, labels, *scale)


def classifier(subject: Subject) -> Callable[[np.ndarray], np.ndarray]:
    """Return ONNX Runtime on 8-bit pictures, in batches if the model takes them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(subject.model, options)
    (entry,) = session.get_inputs()
    size = 1 if entry.shape[0] == 1 else BATCH

    def classify(pictures: np.ndarray) -> np.ndarray:
        x = (pictures / np.float32(255) - np.float32(subject.mean)) / np.float32(subject.std)
        batches = np.split(x.transpose(0, 3, 1, 2), range(size, len(x), size))
        return np.concatenate([session.run(None, {entry.name: b})[0].argmax(1) for b in batches])

    return classify


def by_hand(subject: Subject) -> tuple[np.ndarray, float]:
    """Return the accuracy by corruption and severity, and the seconds that the work itself took.

    Each picture gets the random numbers that `stress` gives it, so that the two must agree.
    """
    data = load_data(subject.pictures)
    conditions, classify = choose_conditions(NAMES, data)[0], classifier(subject)
    seeds = {name: [conditions.random_seed_of(name, x) for x in data.batch()] for name in NAMES}
    accuracies, started = [], time.perf_counter()
    classify(subject.pictures)
    for name in NAMES:
        for severity in range(1, 6):
            pairs = zip(subject.pictures, seeds[name], strict=True)
            changed = np.stack([corrupted(x, name, severity, seed) for x, seed in pairs])
            accuracies.append((classify(changed) == subject.labels).mean())
    return np.reshape(accuracies, (-1, 5)), time.perf_counter() - started


def corrupted(picture: np.ndarray, name: str, severity: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    more = {"seed": np.random.randint(2**31)} if name in TAKE_A_SEED else {}
    return corrupt(picture, severity, name, **more)


def compare(subject: Subject, out: Path) -> list[str]:
    """Print one row, and return any wrong result."""
    for name in NAMES:  # Neither side should pay for compiling the library's code.
        corrupted(subject.pictures[0], name, 1, 0)
    theirs, their_seconds = by_hand(subject)
    started = time.perf_counter()
    result = deepwitness.stress(
        subject.model,
        (subject.pictures, subject.labels),
        mean=subject.mean,
        std=subject.std,
        conditions=NAMES,
        out=out,
    )
    seconds = time.perf_counter() - started
    ours = np.array([[own["accuracy"] for own in result.conditions[name]] for name in NAMES])
    equal = int((ours == theirs).sum())
    row(
        subject.title,
        len(subject.pictures),
        percent(theirs.mean()),
        percent(ours.mean()),
        f"{equal} of {ours.size}",
        f"{their_seconds:.1f} s",
        f"{result.search_seconds / their_seconds:.2f} times",
        f"{seconds / their_seconds:.2f} times",
    )
    return [] if equal == ours.size else [f"`stress` gives other accuracies for {subject.title}."]


def main() -> None:
    paragraph(
        f"Each model runs under {len(NAMES)} of ImageNet-C's corruptions at five severities. By "
        "hand is `imagecorruptions.corrupt` and ONNX Runtime on a loaded model, with the same "
        "random numbers."
    )
    accuracies = "mean accuracy by hand", "by `stress`", "equal accuracies"
    times = "time by hand", "`stress`, measuring and storing", "with loading and the report"
    row("model", "pictures", *accuracies, *times)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        problems = compare(cifar(), folder / "small") + compare(imagenet(folder), folder / "large")
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
