"""Turning the options of `verify` into the question that they ask.

Each `--mode` is one kind of question. Its *domain* is the box of inputs that it is about. A
property file lists *unsafe sets*: boxes of inputs, each with outputs that must not occur there.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.radius import Radius
from deepwitness.models.input_limits import require_box_within_limits
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.links import LABELS
from deepwitness.options.proofs import LOCAL_ROBUSTNESS as LOCAL
from deepwitness.options.proofs import SMOOTHING, VerifyOptions
from deepwitness.options.values import parse_limits, require_one_of
from deepwitness.preparation.balls import ball_around
from deepwitness.preparation.inputs import prepare, prepare_in_box
from deepwitness.preparation.model_inputs import require_one_input
from deepwitness.preparation.properties import is_rlv, with_property
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.targets import LEAST_LIKELY, RANDOM, aims_for
from deepwitness.verification.questions import Question
from deepwitness.verification.questions.global_robustness import GlobalRobustness
from deepwitness.verification.questions.lipschitz import Lipschitz
from deepwitness.verification.questions.modes import QUESTIONS
from deepwitness.verification.questions.path_probability import PathProbabilities
from deepwitness.verification.questions.probability import Probabilities
from deepwitness.verification.questions.safe_regions import SafeRegions
from deepwitness.verification.questions.stated import Property
from deepwitness.verification.robustness import provable
from deepwitness.verification.unsafe import Unsafe

DOMAIN = "DATA", "--property", "--range", "--limits"
"""The options that can each say which inputs a question is about."""
PROBABILITIES = {kind.mode: kind for kind in (Probabilities, PathProbabilities)}
"""The modes that ask how likely each class is."""
NEEDS = {
    LOCAL: ("DATA", "--eps"),
    SMOOTHING: ("DATA", "--eps", "--sigma"),
    "global": ("--eps", "--tolerance"),
    "safe-regions": ("DATA",),
}
"""The options that a mode requires."""
TAKES = {
    LOCAL: ("--patch", "--range", "--limits", "--tolerance"),
    SMOOTHING: ("--draws", "--alpha", "--range", "--limits", "--tolerance"),
    "property": ("--property", "--result"),
    "lipschitz": (*DOMAIN, "--tolerance"),
    "global": (*DOMAIN, "--result"),
    "safe-regions": ("--range", "--limits", "--target"),
    **dict.fromkeys(PROBABILITIES, DOMAIN),
}
"""The further options that a mode accepts."""


def choose_mode(options: VerifyOptions) -> str:
    """Return the mode of `verify`, and refuse the options that it would ignore."""
    mode = options.mode
    if mode is None:
        is_about_data = options.property is None and options.data is not None
        mode = LOCAL if is_about_data else "property"
    require_one_of(mode, "mode", [LOCAL, SMOOTHING, *QUESTIONS])
    if mode == "property" and options.property is None and not is_rlv(options.model):
        raise InputError("there is nothing to verify.\nPass DATA and --eps, or --property FILE.")
    values = {
        "--eps": options.eps,
        "--patch": options.patch,
        "--tolerance": options.tolerance,
        "--target": options.target,
        "--result": options.result,
        "DATA": options.data,
        "--property": options.property,
        "--range": options.range,
        "--limits": options.limits,
        "--sigma": options.sigma,
        "--draws": options.draws,
        "--alpha": options.alpha,
    }
    if mode == LOCAL and options.patch is not None:
        del values["--eps"]
    for flag, value in values.items():
        is_needed = flag in NEEDS.get(mode, ())
        if value is None and is_needed:
            raise InputError(f"--mode {mode} needs {flag}.")
        if value is not None and not is_needed and flag not in TAKES[mode]:
            raise InputError(
                f"--mode {mode} has no use for {flag}.\nLeave it out, or choose a --mode."
            )
    if options.norm != "linf" and mode in ("property", "global", *PROBABILITIES):
        raise InputError(f"--mode {mode} works on boxes.\nLeave --norm out.")
    names_inputs = any(value is not None for value in (options.data, options.range, options.limits))
    if options.property is not None and names_inputs:
        raise InputError("--property has its own inputs.\nLeave DATA, --range and --limits out.")
    return mode


def pose(mode: str, options: VerifyOptions) -> tuple[Question, LoadedModel, dict[str, Any]]:
    """Return the question, the model, and the suite's record of the set-up."""
    setup = None
    unsafe_sets: list[Unsafe] = []
    if options.data is not None:
        setup = prepare(options)
        require_one_input(setup.model.source, f"--mode {mode}")
        loaded, ends = setup.model, setup.data.required_range()
        lower, upper = (np.broadcast_to(e, setup.data.shape).ravel().astype(float) for e in ends)
    elif mode == "property" or options.property is not None:
        loaded, unsafe_sets = with_property(options)
        if not isinstance(loaded, GraphModel) and (loaded.link == LABELS or loaded.outputs == 1):
            # A lone output looks like a label or a probability, and a property takes it as it is.
            as_numbers = replace(
                options, model=loaded.source, weights=None, output=None, tolerance=1.0
            )
            loaded = prepare_in_box(
                as_numbers, lambda _: (unsafe_sets[0].lower, unsafe_sets[0].upper)
            )
        lower = np.min([unsafe.lower for unsafe in unsafe_sets], axis=0)
        upper = np.max([unsafe.upper for unsafe in unsafe_sets], axis=0)
    else:
        loaded = prepare_in_box(options, partial(_domain, options))
        lower, upper = _domain(options, int(np.prod(loaded.preprocessing.data_shape)))
    if mode in ("safe-regions", *PROBABILITIES) and not loaded.task.has_classes:
        raise InputError(
            f"--mode {mode} is for models that give one class for each input.\n"
            "Leave --mode out, and pass --eps."
        )
    is_coarse = isinstance(loaded, GraphModel) and loaded.low_precision
    needs_graph = QUESTIONS[mode].needs_graph or is_coarse
    model = provable(loaded, "verify", options.norm) if needs_graph else loaded
    if setup is None:
        name = str(options.property or "the domain")
        require_box_within_limits(model, torch.from_numpy(lower), torch.from_numpy(upper), name)
    question = _question(mode, options, lower, upper, setup, unsafe_sets)
    question.check(model)

    # What a view rules out is about `test`: a property may still be proved on a graph of its own.
    notes = [*model.source.notes, *(model.notes if isinstance(model, GraphModel) else ())]
    if len(unsafe_sets) > 1 and mode != "property":
        notes.append("The domain is the smallest box around the property's.")
    if mode == "lipschitz" and isinstance(model, GraphModel) and model.graph_to_outputs is None:
        notes.append(f"The bounds are on the scores that enter the model's last {model.link}.")
    if setup is None:
        shape, domain = list(model.preprocessing.data_shape), [lower.min(), upper.max()]
        data = {"name": "none", "inputs": 0, "shape": shape, "range": domain, "correct": None}
        description: dict[str, Any] = {"model": model.describe(), "data": data, "notes": notes}
        if model.view == LoadedModel.view:
            # A black box is recognised by its outputs for the data, and `replay` will have none.
            del description["model"]["probe"]
    else:
        description = setup.describe(setup.predictions())
        description["notes"] = list(dict.fromkeys(description["notes"] + notes))
    description["data"]["outputs"] = model.outputs
    return question, model, description


def _question(
    mode: str,
    options: VerifyOptions,
    lower: Array,
    upper: Array,
    setup: Setup | None,
    unsafe_sets: list[Unsafe],
) -> Question:
    """Return the mode's question about the inputs between the flat corners `lower` and `upper`."""
    if mode == "property":
        name = str(options.property or options.model)
        return Property(name, [unsafe.describe() for unsafe in unsafe_sets])
    if mode == "lipschitz":
        return Lipschitz(lower.tolist(), upper.tolist(), options.norm)
    if mode == "global":
        radius, tolerance = options.required_radius(), float(options.tolerance or 0)
        radii = radius.amount * (upper - lower if radius.relative else np.ones(len(lower)))
        return GlobalRobustness(lower.tolist(), upper.tolist(), radii.tolist(), tolerance)
    if mode in PROBABILITIES:
        return PROBABILITIES[mode].of(lower, upper, setup.data.inputs() if setup else None)
    assert setup is not None
    return _safe_regions(setup, options)


def _domain(options: VerifyOptions, count: int | None) -> tuple[Array, Array]:
    """Return the lower and upper corners of the box that `--range` and `--limits` describe."""
    limits, ends = parse_limits(options.limits), options.valid_range
    if not count and ends is None:
        count = len(limits)
    if not count:
        raise InputError(
            "the model does not declare its input.\nGive DATA, or --limits for each input."
        )
    sides = np.tile(ends or (np.nan, np.nan), (count, 1))
    for name, column_limits in limits.items():
        if not name.isdecimal() or int(name) >= count:
            raise InputError(
                f"without DATA, --limits takes indices up to {count - 1}, not {name!r}."
            )
        sides[int(name)] = column_limits
    if np.isnan(sides).any():
        raise InputError(
            f"input {np.isnan(sides).any(1).argmax()} has no bounds.\n"
            "Give DATA, --range LO HI, --limits or a --property."
        )
    return sides[:, 0], sides[:, 1]


def _safe_regions(setup: Setup, options: VerifyOptions) -> SafeRegions:
    low, high = setup.data.required_range()
    ball, _ = ball_around(setup.data, Radius(float(np.max(high - low))), options.norm)
    target = None
    labels = setup.expected(setup.predictions())
    if options.target in (RANDOM, LEAST_LIKELY):
        raise InputError("--mode safe-regions takes one class as --target.")
    if options.target is not None:
        rng = np.random.default_rng(0)
        target = int(aims_for(str(options.target), setup, labels, rng)[0])
    question = SafeRegions.of(ball, labels, target)
    if not question.clusters:
        raise InputError(
            f"{setup.data.name} has no two inputs that form a cluster.\nGive more data."
        )
    return question
