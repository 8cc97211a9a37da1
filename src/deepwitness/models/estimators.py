"""scikit-learn's estimators and pipelines, as black boxes."""

import hashlib
import math
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from deepwitness.core import limits
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.callables import Function
from deepwitness.models.estimator_tables import Handover
from deepwitness.models.pipelines import describe_inputs
from deepwitness.tasks.choice import unsupported_task


class Estimator(Function):
    """Anything with a `predict` method, which decides the label."""

    kind = "scikit-learn"
    runtime = "scikit-learn"

    def __init__(self, estimator: Any) -> None:
        super().__init__(self._predict)
        self._estimator, self._forms = estimator, [_widened, np.array]
        self.name = type(estimator).__name__
        self._width = getattr(estimator, "n_features_in_", None)
        self._classes = getattr(estimator, "classes_", None)
        self.takes_text = False if self._width else None
        if self._classes is not None:
            if np.ndim(self._classes[0]):
                raise unsupported_task("multilabel", f"{self.name} predicts several targets")
            self.declared_task = "classification"
            self._classes = np.asarray(self._classes)
            self.class_names = tuple(map(str, self._classes.tolist()))
            if hasattr(estimator, "predict_proba"):
                self.link = "softmax"
            elif hasattr(estimator, "decision_function"):
                self.link = "logits"
        self.estimator_inputs = describe_inputs(estimator)
        tags = getattr(estimator, "__sklearn_tags__", None)
        kind = tags().estimator_type if tags else getattr(estimator, "_estimator_type", None)
        self.only_regresses = kind == "regressor"

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the arrays that it has learned."""
        digest = hashlib.sha256(self.name.encode())
        for array in _learned(self._estimator):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def fit(self, data_shape: Shape | None, example: Array | None = None) -> Preprocessing:
        data_shape = data_shape or (self._width and (self._width,))
        if data_shape and len(data_shape) > 1 and math.prod(data_shape) == self._width:
            # As `x.reshape(len(x), -1)`, which is how images reach an estimator.
            return Preprocessing(data_shape, tuple(range(len(data_shape))), (self._width,))
        return super().fit(data_shape, example)

    def as_taken(self, inputs: Array) -> Any:
        return self._table(_widened(inputs))

    def _predict(self, inputs: Array) -> Any:
        estimator, table = self._estimator, inputs if self.takes_text else self._table(inputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            labels = self._labels(table)
            if self._classes is not None and labels.size > len(labels):
                raise unsupported_task("multilabel", f"{self.name} predicts several labels")
            if self.link is None or self._classes is None:
                return labels
            method = "predict_proba" if self.link == "softmax" else "decision_function"
            scores = np.array(getattr(estimator, method)(table), dtype=np.float64)
        if scores.ndim == 1:
            scores = np.column_stack([-scores / 2, scores / 2])
        if scores.shape[1] != len(self._classes):  # They are those of pairs of classes.
            scores = np.zeros((len(labels), len(self._classes)))
        # `predict` need not take the highest score, as with a tuned threshold.
        indices = (labels.reshape(-1, 1) == self._classes).argmax(1)
        rows = np.flatnonzero(scores.argmax(1) != indices)
        scores[rows, indices[rows]] = scores[rows].max(1) + 0.01
        return scores

    def _labels(self, table: Any) -> Array:
        try:
            return np.asarray(self._estimator.predict(table))
        except ValueError as error:
            if "NaN" in str(error) and self._handover and self._handover.incomplete:
                raise InputError(
                    f"{self.name} does not take missing values, and the table has some in "
                    f"{', '.join(self._handover.incomplete)}.\n"
                    "Fill them in, delete those rows, or add an imputer to the pipeline."
                ) from None
            raise

    def _table(self, inputs: Array) -> Any:
        """Return the inputs as the estimator was fitted on them: as cells, or still encoded."""
        return self._handover.table(inputs) if self._handover else inputs

    @cached_property
    def _handover(self) -> Handover | None:
        if self.estimator_inputs is None:
            return None
        handover = Handover.of(self.name, self.estimator_inputs, self.columns)
        self.notes += handover.notes if handover else []
        return handover


def _widened(values: Array) -> Array:
    """Float32 as the float64 of the decimal that it was read from: 0.1, and not 0.10000000149."""
    wide = values.astype(np.float64)
    scale = 10.0 ** (6 - np.floor(np.log10(np.abs(wide) + (wide == 0)))).clip(0, 22)
    short = (wide * scale).round() / scale
    return np.where(short.astype(np.float32) == values, short, wide)


def _learned(item: Any, depth: int = 0) -> Iterator[Array]:
    if isinstance(item, np.ndarray) and item.dtype.kind in "fiub":
        yield item
    elif isinstance(item, np.ndarray) and item.dtype.names:
        yield from (item[name] for name in item.dtype.names)
    elif depth < limits.NESTING:
        if type(item).__module__.startswith("sklearn") or hasattr(item, "get_params"):
            item = None if isinstance(item, type) else item.__getstate__()
        if isinstance(item, dict):
            item = [item[key] for key in sorted(item, key=str)]
        if isinstance(item, np.ndarray) and item.dtype == object:
            item = item.ravel().tolist()
        for part in item if isinstance(item, list | tuple) else ():
            yield from _learned(part, depth + 1)
