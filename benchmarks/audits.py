"""What `audit` gets done within a budget, and how closely it keeps to that budget."""

import tempfile

import numpy as np
import onnxruntime

import deepwitness
from benchmarks.measuring import DATA, IMAGES, MODEL, timed
from benchmarks.running import paragraph, row, sized
from deepwitness.commands.demo import DEMO_DATA, DEMO_MODEL

BUDGET = sized(20, 1)
CIFAR = {"mean": "0.4914,0.4822,0.4465", "std": "0.2471,0.2435,0.2616", "first": 100}


def main() -> None:
    session = onnxruntime.InferenceSession(DEMO_MODEL)
    resnet = DATA / "vnncomp2021" / "cifar10_resnet" / "resnet_2b.onnx"

    def black_box(images: np.ndarray) -> np.ndarray:
        return session.run(None, {"image": images})[0]

    jobs = {
        "the demo's network": (DEMO_MODEL, DEMO_DATA, "8/255", {}),
        "the same, as a black box": (black_box, DEMO_DATA, "8/255", {}),
        "the paper network": (MODEL, IMAGES, 0.1, {"first": 100}),
        "resnet_2b": (resnet, DATA / "cifar10" / "test_first1000.npz", "2/255", CIFAR),
    }
    paragraph(f"Each audit has `--budget {BUDGET}`.")
    counted = "inputs", "correct", "robust", "proved", "unattacked"
    row("model", "radius", *counted, "time of its stages", "time of the whole call")
    for name, (model, data, eps, options) in jobs.items():
        with tempfile.TemporaryDirectory() as out:
            result, seconds = timed(
                deepwitness.audit, model, data, eps, budget=BUDGET, out=out, **options
            )
        counts = (getattr(result, field) for field in counted)
        row(name, eps, *counts, f"{result.search_seconds:.1f} s", f"{seconds:.1f} s")


if __name__ == "__main__":
    main()
