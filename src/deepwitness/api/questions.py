"""From the arguments of `verify` to the question that they ask."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.api import options, preparing
from deepwitness.api.preparing import Arguments
from deepwitness.campaign.aiming import LEAST_LIKELY, RANDOM, aims_for
from deepwitness.campaign.asking import QUESTIONS
from deepwitness.campaign.regions import ball_around
from deepwitness.campaign.setup import Setup
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.input_limits import require_box_within_limits
from deepwitness.models.loaded import LoadedModel
from deepwitness.verification.formulas import unsafe_boxes
from deepwitness.verification.questions import Question
from deepwitness.verification.questions.global_robustness import GlobalRobustness
from deepwitness.verification.questions.lipschitz import Lipschitz
from deepwitness.verification.questions.probability import Probabilities
from deepwitness.verification.questions.safe_regions import SafeRegions
from deepwitness.verification.questions.stated import Property
from deepwitness.verification.rlv_property import read_rlv_property
from deepwitness.verification.robustness import provable
from deepwitness.verification.unsafe import Unsafe
from deepwitness.verification.vnnlib import Stated, read_vnnlib

LOCAL = "robustness"
DOMAIN = "data", "property", "range", "limits"
NEEDS = {LOCAL: ("data", "eps"), "global": ("eps", "tolerance"), "safe-regions": ("data",)}
TAKES = {
    LOCAL: ("range", "limits", "tolerance"),
    "property": ("property", "result"),
    "lipschitz": (*DOMAIN, "tolerance"),
    "global": (*DOMAIN, "result"),
    "safe-regions": ("range", "limits", "target"),
    "probability": DOMAIN,
}


def choose_mode(given: Arguments) -> str:
    """An option that a mode would not heed is refused."""
    mode = options.one_of(given["mode"], "mode", [LOCAL, *QUESTIONS])
    if mode is None:
        mode = "property" if given["property"] is not None or given["data"] is None else LOCAL
    if mode == "property" and given["property"] is None and not _is_rlv(given["model"]):
        raise InputError("there is nothing to verify.\nPass DATA and --eps, or --property FILE.")
    for name in "eps", "tolerance", "target", "result", *DOMAIN:
        flag, needed = "DATA" if name == "data" else f"--{name}", name in NEEDS.get(mode, ())
        if given[name] is None and needed:
            raise InputError(f"--mode {mode} needs {flag}.")
        if given[name] is not None and not needed and name not in TAKES[mode]:
            raise InputError(
                f"--mode {mode} has no use for {flag}.\nLeave it out, or choose a --mode."
            )
    if given["norm"] != "linf" and mode in ("property", "global", "probability"):
        raise InputError(f"--mode {mode} works on boxes.\nLeave --norm out.")
    if given["property"] is not None and any(
        given[n] is not None for n in DOMAIN if n != "property"
    ):
        raise InputError("--property has its own inputs.\nLeave DATA, --range and --limits out.")
    return mode


def pose(mode: str, given: Arguments) -> tuple[Question, GraphModel, dict[str, Any]]:
    """The question, the model, and the suite's record of the set-up."""
    setup, boxes = None, list[Unsafe]()
    if given["data"] is not None:
        setup = preparing.prepare(given)
        loaded, ends = setup.model, setup.data.required_range()
        sides = [np.broadcast_to(end, setup.data.shape).ravel().astype(float) for end in ends]
    elif mode == "property" or given["property"] is not None:
        loaded, boxes = with_property(given)
        sides = [np.min([b.lower for b in boxes], 0), np.max([b.upper for b in boxes], 0)]
    else:
        loaded = preparing.prepare_in_box(given, partial(_domain, given))
        sides = [*_domain(given, int(np.prod(loaded.preprocessing.data_shape)))]
    model, (lower, upper) = provable(loaded, "verify", given["norm"]), sides
    if setup is None:
        name = str(given["property"] or "the domain")
        require_box_within_limits(model, torch.from_numpy(lower), torch.from_numpy(upper), name)
    question: Question
    if mode == "property":
        name = str(given["property"] or given["model"])
        question = Property(name, [box.describe() for box in boxes])
    elif mode == "lipschitz":
        question = Lipschitz(lower.tolist(), upper.tolist(), given["norm"])
    elif mode == "global":
        radius, relative = options.radius(given["eps"])
        radii = radius * (upper - lower if relative else np.ones(len(lower)))
        tolerance = float(model.task.tolerance or 0)
        question = GlobalRobustness(lower.tolist(), upper.tolist(), radii.tolist(), tolerance)
    elif mode == "probability":
        inputs = setup.data.batch().flatten(1).numpy() if setup else None
        question = Probabilities.of(lower, upper, inputs)
    else:
        assert setup is not None
        question = _safe_regions(setup, given)
    question.check(model)
    data = {"name": "none", "inputs": 0, "shape": list(model.preprocessing.data_shape)}
    data |= {"range": [lower.min(), upper.max()], "correct": None}
    notes = [*model.source.notes, *model.notes]
    if len(boxes) > 1 and mode != "property":
        notes.append("The domain is the smallest box around the property's.")
    if mode == "lipschitz" and model.graph_to_outputs is None:
        notes.append(f"The bounds are on the scores that enter the model's last {model.link}.")
    description: dict[str, Any] = {"model": model.describe(), "data": data, "notes": notes}
    if setup:
        description = setup.describe(setup.predictions())
        description["notes"] = list(dict.fromkeys(description["notes"] + notes))
    description["data"]["outputs"] = model.outputs
    return question, model, description


def _is_rlv(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".rlv"


def with_property(given: Arguments) -> tuple[LoadedModel, list[Unsafe]]:
    file = given["model"] if given["property"] is None else given["property"]
    stated = (read_rlv_property if _is_rlv(file) else read_vnnlib)(Path(file))
    boxes: list[Unsafe] = []

    def sides(count: int | None) -> tuple[Array, Array]:
        _check_variables(stated, "X", count or stated.inputs)
        boxes.extend(unsafe_boxes(stated.file, stated.asserted, count or stated.inputs))
        return boxes[0].lower, boxes[0].upper

    model = preparing.prepare_in_box(given, sides)
    _check_variables(stated, "Y", model.outputs)
    return model, boxes


def _check_variables(stated: Stated, letter: str, count: int) -> None:
    for name, line in stated.variables.items():
        if name[0] == letter and int(name[2:]) >= count:
            kind = "input" if letter == "X" else "output"
            raise line.error(
                f"the model has no {name}: its last {kind} is {letter}_{count - 1}",
                "Check that the property is for this model.",
            )


def _domain(given: Arguments, count: int | None) -> tuple[Array, Array]:
    """From `--range`, and `--limits` by index."""
    limits, ends = options.limits(given["limits"]), options.valid_range(given["range"])
    if not (count := count or len(limits) * (ends is None)):
        raise InputError(
            "the model does not declare its input.\nGive DATA, or --limits for each input."
        )
    sides = np.tile(ends or (np.nan, np.nan), (count, 1))
    for name, own in limits.items():
        if not name.isdecimal() or int(name) >= count:
            raise InputError(
                f"without DATA, --limits takes indices up to {count - 1}, not {name!r}."
            )
        sides[int(name)] = own
    if np.isnan(sides).any():
        raise InputError(
            f"input {np.isnan(sides).any(1).argmax()} has no bounds.\n"
            "Give DATA, --range LO HI, --limits or a --property."
        )
    return sides[:, 0], sides[:, 1]


def _safe_regions(setup: Setup, given: Arguments) -> SafeRegions:
    low, high = setup.data.required_range()
    ball, target = ball_around(setup.data, float(np.max(high - low)), False, given["norm"])[0], None
    labels = setup.expected(setup.predictions())
    if given["target"] in (RANDOM, LEAST_LIKELY):
        raise InputError("--mode safe-regions takes one class as --target.")
    if given["target"] is not None:
        rng = np.random.default_rng(0)
        target = int(aims_for(str(given["target"]), setup.model, ball.centres, labels, rng)[0])
    question = SafeRegions.of(ball, labels, target)
    if not question.clusters:
        raise InputError(
            f"{setup.data.name} has no two inputs that form a cluster.\nGive more data."
        )
    return question
