"""Following a table's columns through a fitted scikit-learn pipeline, to the encoders."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deepwitness.core import limits
from deepwitness.data.columns import Value, as_value
from deepwitness.data.estimator_inputs import Encoding, EstimatorInputs


@dataclass(frozen=True)
class _Origin:
    """The table's column from which an input of some step comes."""

    position: int
    direct: bool = True
    """Whether the earlier steps have at most filled in its gaps."""
    fill: Value = None


_Inputs = list[_Origin | None]
"""One entry for each input of a step. None is an input that comes from no single column."""


def describe_inputs(estimator: Any) -> EstimatorInputs | None:
    """Return what an estimator says about its columns, or None if it does not count them."""
    if not (width := getattr(estimator, "n_features_in_", None)):
        return None
    encodings: dict[int, Encoding] = {}
    _follow(estimator, [_Origin(position) for position in range(width)], encodings, 0)
    return EstimatorInputs(
        width=int(width),
        names=tuple(map(str, getattr(estimator, "feature_names_in_", ()))),
        encodings=encodings,
        unused=frozenset(_dropped(estimator)),
        classes=tuple(map(str, np.asarray(getattr(estimator, "classes_", [])).tolist())),
    )


def _follow(step: Any, inputs: _Inputs, encodings: dict[int, Encoding], depth: int) -> _Inputs:
    """Add the encoders within `step` to `encodings`, and return the origins of its outputs."""
    if step is None or isinstance(step, str):
        return [] if step == "drop" else inputs
    if depth > limits.NESTING:
        return []
    if hasattr(step, "named_steps"):
        for _, part in step.steps:
            inputs = _follow(part, inputs, encodings, depth + 1)
        return inputs
    if getattr(step, "n_features_in_", len(inputs)) != len(inputs):
        return []
    if hasattr(step, "transformers_"):
        outputs: _Inputs = []
        for name, part, positions in _branches(step):
            made = _follow(part, [inputs[at] for at in positions], encodings, depth + 1)
            width = step.output_indices_[name].stop - step.output_indices_[name].start
            outputs += made if len(made) == width else [None] * width
        return outputs
    if hasattr(step, "categories_"):
        for origin, categories in zip(inputs, step.categories_, strict=True):
            if origin is not None and not _is_direct(encodings.get(origin.position)):
                encodings[origin.position] = _encoding(step, categories, origin)
        return []
    for _, part in getattr(step, "transformer_list", ()):
        _follow(part, inputs, encodings, depth + 1)
    for part in _wrapped(step):
        _follow(part, inputs, encodings, depth + 1)
    return _passed_on(step, inputs) if hasattr(step, "transform") else []


def _is_direct(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding.direct


def _encoding(encoder: Any, categories: Any, origin: _Origin) -> Encoding:
    known = categories.tolist()
    return Encoding(
        known=tuple(map(as_value, known)),
        direct=origin.direct,
        strict=getattr(encoder, "handle_unknown", None) == "error",
        fill=origin.fill,
        knows_none=any(category is None for category in known),
    )


def _branches(transformer: Any) -> list[tuple[str, Any, list[int]]]:
    """Return a ColumnTransformer's parts, each with its name and the positions of its inputs."""
    names = list(getattr(transformer, "feature_names_in_", ()))
    everything = np.arange(transformer.n_features_in_)

    def position(key: Any) -> Any:
        return names.index(key) if isinstance(key, str) else key

    branches = []
    for name, part, chosen in transformer.transformers_:
        if isinstance(chosen, slice):
            # A slice of names includes its end, as in pandas.
            stop = position(chosen.stop) + 1 if isinstance(chosen.stop, str) else chosen.stop
            positions = everything[position(chosen.start) : stop : chosen.step]
        else:
            positions = everything[[position(key) for key in np.ravel(chosen).tolist()]]
        if len(positions):
            branches.append((name, part, positions.tolist()))
    return branches


def _wrapped(step: Any) -> list[Any]:
    """Return the fitted estimators to which a search, an ensemble or the like hands its input."""
    if hasattr(step, "estimators_features_"):  # Each member of a bag gets other columns.
        return []
    found = []
    for name in ("best_estimator_", "estimator_", "regressor_", "_preprocessor", "estimator"):
        found.append(getattr(step, name, None))
    for name in ("estimators_", "calibrated_classifiers_"):
        if isinstance(members := getattr(step, name, None), list):
            found += [getattr(member, "estimator", member) for member in members] + members
    return [part for part in found if hasattr(part, "n_features_in_")]


def _passed_on(step: Any, inputs: _Inputs) -> _Inputs:
    """Return the origins of a transformer's outputs, as far as they keep their inputs' names."""
    if hasattr(step, "bin_edges_"):  # The bins of a number are not its categories.
        return []
    is_function = hasattr(step, "func") and hasattr(step, "inverse_func")
    keeps_values = type(step).__name__.endswith("Imputer") or hasattr(step, "get_support")
    if not keeps_values and not (is_function and step.func is None):
        inputs = [origin and replace(origin, direct=False) for origin in inputs]
    if getattr(step, "strategy", None) == "constant":
        pairs = zip(inputs, step.statistics_, strict=True)
        inputs = [origin and replace(origin, fill=as_value(fill)) for origin, fill in pairs]
    names = list(getattr(step, "feature_names_in_", [f"x{at}" for at in range(len(inputs))]))
    try:
        with warnings.catch_warnings(action="ignore"):
            made = step.get_feature_names_out(names)
    except Exception:  # The user's own transformers need not name their outputs.
        return inputs if is_function else []
    origins = dict(zip(names, inputs, strict=True))
    return [origins.get(name) for name in made]


def _dropped(estimator: Any) -> set[int]:
    """Return the positions of the columns that a leading ColumnTransformer gives to no part."""
    first = getattr(estimator, "best_estimator_", estimator)
    while hasattr(first, "named_steps"):
        first = first.steps[0][1]
    if not hasattr(first, "transformers_"):
        return set()
    read = {at for _, part, positions in _branches(first) if part != "drop" for at in positions}
    return set(range(first.n_features_in_)) - read
