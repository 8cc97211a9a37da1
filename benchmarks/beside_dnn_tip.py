"""Our criteria beside dnn-tip's, on the very same activations: do they agree, and how fast?"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.environments import peer_python, peer_version
from benchmarks.measuring import IMAGES, MODEL, TRAIN, timed
from benchmarks.running import paragraph, row, sized
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.models.loader import load_model
from deepwitness.preparation.training_statistics import learn

INPUTS = sized(1000, 10)
TRAINING_INPUTS = sized(60_000, 20_000)


def compare(folder: Path) -> None:
    model = load_model(MODEL, (28, 28))
    criteria = {
        name: CRITERIA.choose(name).build(model) for name in ("nc", "kmnc", "tknc", "dsc", "lsc")
    }
    train = load_data(TRAIN, Reading(first=TRAINING_INPUTS))
    learned = learn(model, train, {key for c in criteria.values() for key in c.needs})
    runs = map(model.run, load_data(IMAGES, Reading(first=INPUTS)).batch().split(model.batch_size))
    traces = [Trace([u.relu() for u in run.pre_activations], run.scores) for run in runs]
    layers = [
        torch.cat(parts).flatten(1).numpy()
        for parts in zip(*(t.pre_activations for t in traces), strict=True)
    ]
    classes = torch.cat([trace.scores for trace in traces]).argmax(1).numpy()
    low, high = np.hstack([learned[key] for key in criteria["kmnc"].needs])
    np.savez(
        folder / "activations.npz",
        **{f"layer{index}": layer for index, layer in enumerate(layers)},
        low=low,
        high=high,
        traces=layers[-1],
        classes=classes,
        train=learned[criteria["dsc"].needs[0]],
        train_classes=learned["classes"],
    )
    script, quiet = Path(__file__).with_name("dnn_tip_side.py"), os.environ | {"TQDM_DISABLE": "1"}
    subprocess.run([peer_python("dnn-tip"), script, folder], check=True, env=quiet)

    def ours(name: str) -> np.ndarray:
        criterion = CRITERIA.choose("lsc:bound=1" if name == "lsc" else name).build(model)
        criterion.fit(learned)
        if name in ("dsc", "lsc"):
            return criterion.of_traces(torch.from_numpy(layers[-1]), classes)
        coverage = criterion.new_coverage()
        for trace in traces:
            coverage.add_tests(Trace(trace.pre_activations), rows := np.arange(len(trace)), rows)
        return coverage.covered.mask()

    paragraph(
        f"Both tools get the same activations of {INPUTS:,} test and {TRAINING_INPUTS:,} training "
        f"images, and may use {torch.get_num_threads()} threads. The peer is dnn-tip "
        f"{peer_version('dnn-tip', 'dnn-tip')}, with its defaults except as shown."
    )
    row("criterion", "dnn-tip's settings", "our time", "its time", "where the results differ")
    with np.load(folder / "dnn_tip.npz") as theirs:
        for name in criteria:
            ours(name)  # Loads the compiled loops.
            (found, seconds), other = timed(ours, name), float(theirs[f"{name} seconds"])
            words = _difference(name, found, theirs[name], low == high)
            settings = str(theirs[f"{name} settings"])
            row(f"`{name}`", settings, f"{seconds:.3f} s", f"{other:.3f} s", words)


def _difference(name: str, ours: np.ndarray, theirs: np.ndarray, constant: np.ndarray) -> str:
    if ours.dtype != bool:
        finite = np.isfinite(theirs)
        error = np.abs(ours - theirs)[finite] / np.maximum(np.abs(theirs[finite]), 1)
        words = f"The relative difference is at most {error.max():.1g}."
        if not finite.all():
            words += f" dnn-tip's value is not finite for {(~finite).sum()} images."
        return words
    words = f"They differ on {(ours != theirs).sum():,} of {len(ours):,} requirements."
    if name == "kmnc":
        differs = (ours != theirs).reshape(len(constant), -1)
        words += f" Of those, {differs[constant].sum():,} belong to constant neurons, and"
        words += f" {differs[~constant, -1].sum():,} are a neuron's last section."
    return words


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary))
