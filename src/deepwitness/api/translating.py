"""`deepconcolic`: that tool's command line, run by `test`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deepwitness.api import folders, options
from deepwitness.api.generating import test
from deepwitness.api.measuring import inspect
from deepwitness.api.options import Columns, PathLike
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.images import pixel_ids
from deepwitness.core.results import TestResult
from deepwitness.data.loading import Reading, load_data
from deepwitness.data.named import find_data_set
from deepwitness.models.keras.formats import read_saved
from deepwitness.reports.export import export_pictures
from deepwitness.reports.files import EXPORT, check_replaceable
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.reader import Suite

CRITERIA = {"nc": ("nc", "auto"), "ssc": ("ssc", "auto"), "ssclp": ("ssc", "concolic-lp")}
"""Each of that tool's, as our criterion and generator."""
PICTURE_NAME = re.compile(r"\d+-(ok|adv|original)-.*\.png", re.IGNORECASE)


def deepconcolic(
    *,
    model: PathLike,
    dataset: PathLike,
    outputs: PathLike,
    criterion: str = "nc",
    norm: str = "linf",
    init: int = 1,
    max_iterations: int = -1,
    rng_seed: int = 0,
    layers: Columns | None = None,
    norm_factor: float = 0.25,
    save_all_tests: bool = False,
    filters: str | None = None,
    verbose: bool = False,
) -> TestResult:
    """Run `test` with DeepConcolic's options, and save the failures as pictures in `outputs`.

    The seeds are the first `init` test inputs. `norm_factor` is the radius, as a share of the range
    or of the pixels. An iteration is a step; without a limit on those, the search takes a minute.
    """
    options.one_of(criterion, "criterion of deepconcolic's that deepwitness has", [*CRITERIA])
    options.one_of(norm, "norm of deepconcolic's", ("linf", "l0"))
    options.one_of(filters, "filter", ["LOF"])
    if (criterion, norm) == ("ssclp", "l0"):
        raise InputError("ssclp solves LPs in L-infinity.\nPass --norm linf, or --criterion ssc.")
    share = options.number(norm_factor, "--norm-factor", 0, 1)
    data, train = find_data_set(str(dataset))
    if filters and train is None:
        raise InputError(f"--filters LOF needs training data, and this copy of {dataset} has none.")
    eps: float | str = f"{100 * share:.12g}%"
    if norm == "l0":
        eps = math.floor(share * (pixel_ids(load_data(data, Reading(first=1)).shape).max() + 1))
    if not share or not eps:
        raise InputError(f"--norm-factor {share:g} lets nothing change.\nPass a larger one.")
    _check_outputs(Path(outputs))
    settings: dict[str, Any] = {
        "eps": eps,
        "norm": norm,
        **dict(zip(("criterion", "generator"), CRITERIA[criterion], strict=True)),
        "first": options.whole(init, "--init", least=1),
        "max_steps": None if max_iterations < 0 else max_iterations,
        "random_seed": options.whole(rng_seed, "--rng-seed"),
        "layers": layers and _layers(Path(model), data, options.columns(layers) or []),
        "validity": filters and "lof:only",
    }
    flags = (f"--{key.replace('_', '-')} {v}" for key, v in settings.items() if v is not None)
    words = " ".join(flags) + " --train TRAIN" * bool(filters)
    (terminal := Terminal(verbose)).line("As", f"deepwitness test MODEL DATA {words}")
    result = test(model, data, **settings, train=filters and train, out=outputs, verbose=verbose)
    with Suite(result.suite) as suite:
        terminal.line("Saved", export_pictures(suite, result.suite, everything=save_all_tests))
    return result


def _check_outputs(folder: Path) -> None:
    """Refuse a folder with a file that the run could replace, such as DeepConcolic's own."""
    remedy = "Choose another --outputs."
    folders.refuse_overwriting(folder, remedy)
    check_replaceable(folder / "tests.npz", EXPORT, remedy)
    for file in folder.glob("*"):
        if PICTURE_NAME.fullmatch(file.name):
            check_replaceable(file, remedy=remedy)


def _layers(model: Path, data: Any, wanted: Sequence[str]) -> str:
    """Ours, for Keras layers by name or index. One without an activation stands for the next."""
    found = inspect(model, data, first=1)
    own = {key: layer.name for layer in found.layers for key in (layer.source, layer.name)}
    order = _keras_layers(model) if found.kind == "keras" else []
    chosen = []
    for entry in wanted:
        name = order[int(entry)] if entry.isdecimal() and int(entry) < len(order) else entry
        later = order[order.index(name) :] if name in order else [name]
        if (layer := next((own[key] for key in later if key in own), None)) is None:
            raise unknown_name("layer with neurons", entry, own)
        chosen.append(layer)
    return ",".join(dict.fromkeys(chosen))


def _keras_layers(model: Path) -> list[str]:
    """As Keras numbers them: a Sequential model's input is no layer."""
    whole = read_saved(model).config
    entries = whole["config"] if isinstance(whole["config"], list) else whole["config"]["layers"]
    hidden = "InputLayer" if whole["class_name"] == "Sequential" else None
    return [entry["config"]["name"] for entry in entries if entry["class_name"] != hidden]
