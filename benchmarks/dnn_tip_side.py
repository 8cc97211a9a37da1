"""dnn-tip's side of the comparison. It runs in that tool's own environment.

python dnn_tip_side.py FOLDER
"""

import contextlib
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from dnn_tip.neuron_coverage import KMNC, NAC, TKNC
from dnn_tip.surprise import DSA, LSA

BATCH = 100
SETTINGS = {
    "nc": f"`NAC(0.0)`, {BATCH} images at a time",
    "kmnc": f"`KMNC(low, high, 100)`, {BATCH} images at a time",
    "tknc": f"`TKNC(1)`, {BATCH} images at a time",
    "dsc": "`DSA()`",
    "lsc": "`LSA(var_threshold=1e-5, max_features=None)` for each class",
}


def covered(method, layers: list) -> np.ndarray:
    """In batches, since it keeps a boolean for each input and requirement."""
    found = False
    for start in range(0, len(layers[0]), BATCH):
        found = found | method([layer[start : start + BATCH] for layer in layers])[1].any(0)
    return found.ravel()


def likelihood(train, train_classes, traces, classes) -> np.ndarray:
    surprise = np.zeros(len(traces))
    for label in np.unique(classes):
        own = train[train_classes == label].astype(np.float64)
        method = LSA(own, var_threshold=1e-5, max_features=None)
        surprise[classes == label] = method(traces[classes == label].astype(np.float64))
    return surprise


def main() -> None:
    folder = Path(sys.argv[1])
    given = dict(np.load(folder / "activations.npz"))
    layers = [given[key] for key in given if key.startswith("layer")]
    surprise = given["train"], given["train_classes"], given["traces"], given["classes"]
    jobs = {
        "nc": lambda: covered(NAC(0.0), layers),
        "kmnc": lambda: covered(KMNC([given["low"]], [given["high"]], 100), layers),
        "tknc": lambda: covered(TKNC(1), layers),
        "dsc": lambda: DSA(*surprise[:2])(*surprise[2:]),
        "lsc": lambda: likelihood(*surprise),
    }
    results = {}
    for name, job in jobs.items():
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            results[name] = job()
        results[f"{name} seconds"] = time.perf_counter() - started
        results[f"{name} settings"] = SETTINGS[name]
    np.savez(folder / "dnn_tip.npz", **results)


if __name__ == "__main__":
    main()
