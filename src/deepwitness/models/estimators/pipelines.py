"""Following a table's columns through a fitted scikit-learn pipeline to its encoders.

The result says which columns the pipeline treats as categories, which categories it knows, and
which columns it drops.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deepwitness.core import limits
from deepwitness.data.tables.columns import Value, as_value
from deepwitness.data.tables.estimator_inputs import Encoding, EstimatorInputs
from deepwitness.models.estimators.label_sets import has_several_targets


@dataclass(frozen=True)
class _ColumnOrigin:
    """The table's column from which an input of some step comes."""

    position: int
    direct: bool = True
    """Whether the earlier steps have at most filled in its missing values."""
    fill: Value = None
    """The constant with which an imputer fills in its missing values."""


_Origins = list[_ColumnOrigin | None]
"""One entry for each input of a step. None is an input that comes from no single column."""


def describe_inputs(estimator: Any) -> EstimatorInputs | None:
    """Return what an estimator says about its columns, or None if it lacks `n_features_in_`."""
    if not (width := getattr(estimator, "n_features_in_", None)):
        return None
    encodings: dict[int, Encoding] = {}
    _follow(estimator, [_ColumnOrigin(position) for position in range(width)], encodings, 0)
    classes = [] if has_several_targets(estimator) else getattr(estimator, "classes_", [])
    return EstimatorInputs(
        width=int(width),
        names=tuple(map(str, getattr(estimator, "feature_names_in_", ()))),
        encodings=encodings,
        unused=frozenset(_dropped(estimator)),
        classes=tuple(map(str, np.asarray(classes).tolist())),
    )


def _follow(step: Any, inputs: _Origins, encodings: dict[int, Encoding], depth: int) -> _Origins:
    """Add the encoders within `step` to `encodings`, and return the origins of its outputs."""
    if step is None or isinstance(step, str):
        return [] if step == "drop" else inputs
    if depth > limits.NESTING:
        return []
    if hasattr(step, "named_steps"):
        for _, child in step.steps:
            inputs = _follow(child, inputs, encodings, depth + 1)
        return inputs
    if getattr(step, "n_features_in_", len(inputs)) != len(inputs):
        return []
    if hasattr(step, "transformers_"):
        outputs: _Origins = []
        for name, child, positions in _branches(step):
            produced = _follow(child, [inputs[index] for index in positions], encodings, depth + 1)
            width = step.output_indices_[name].stop - step.output_indices_[name].start
            outputs += produced if len(produced) == width else [None] * width
        return outputs
    if hasattr(step, "categories_"):
        for origin, categories in zip(inputs, step.categories_, strict=True):
            if origin is not None and not _is_direct(encodings.get(origin.position)):
                encodings[origin.position] = _encoding(step, categories, origin)
        return []
    for _, child in getattr(step, "transformer_list", ()):
        _follow(child, inputs, encodings, depth + 1)
    for child in _wrapped(step):
        _follow(child, inputs, encodings, depth + 1)
    return _passed_on(step, inputs) if hasattr(step, "transform") else []


def _is_direct(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding.direct


def _encoding(encoder: Any, categories: Any, origin: _ColumnOrigin) -> Encoding:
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
    for name, child, selection in transformer.transformers_:
        if isinstance(selection, slice):
            # A slice of names includes its end, as in pandas.
            stop = (
                position(selection.stop) + 1 if isinstance(selection.stop, str) else selection.stop
            )
            positions = everything[position(selection.start) : stop : selection.step]
        else:
            positions = everything[[position(key) for key in np.ravel(selection).tolist()]]
        if len(positions):
            branches.append((name, child, positions.tolist()))
    return branches


def _wrapped(step: Any) -> list[Any]:
    """Return the fitted estimators to which a grid search or an ensemble hands its input."""
    if hasattr(step, "estimators_features_"):  # In bagging, each member gets other columns.
        return []
    candidates = []
    for name in ("best_estimator_", "estimator_", "regressor_", "_preprocessor", "estimator"):
        candidates.append(getattr(step, name, None))
    for name in ("estimators_", "calibrated_classifiers_"):
        if isinstance(members := getattr(step, name, None), list):
            candidates += [getattr(member, "estimator", member) for member in members] + members
    return [child for child in candidates if hasattr(child, "n_features_in_")]


def _passed_on(step: Any, inputs: _Origins) -> _Origins:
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
    names = list(getattr(step, "feature_names_in_", [f"x{index}" for index in range(len(inputs))]))
    try:
        with warnings.catch_warnings(action="ignore"):
            produced = step.get_feature_names_out(names)
    except Exception:  # The user's own transformers need not name their outputs.
        return inputs if is_function else []
    origins = dict(zip(names, inputs, strict=True))
    return [origins.get(name) for name in produced]


def _dropped(estimator: Any) -> set[int]:
    """Return the positions of the columns that a leading ColumnTransformer gives to no part."""
    first = getattr(estimator, "best_estimator_", estimator)
    while hasattr(first, "named_steps"):
        first = first.steps[0][1]
    if not hasattr(first, "transformers_"):
        return set()
    used = {
        index for _, child, positions in _branches(first) if child != "drop" for index in positions
    }
    return set(range(first.n_features_in_)) - used
