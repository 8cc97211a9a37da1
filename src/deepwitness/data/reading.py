"""The options that say how data is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from deepwitness.data.constraints import Constraints
from deepwitness.data.estimator_inputs import EstimatorInputs
from deepwitness.data.pixels import Target
from deepwitness.data.ranges import Bounds


@dataclass(frozen=True, kw_only=True)
class Reading:
    labels: Any = None
    label: Sequence[str] = ()
    first: int | None = None
    range: tuple[float, float] | None = None
    train: Any = None
    train_extremes: Bounds | None = None
    """Of each feature, where the training data itself is not at hand."""
    ignore: Sequence[str] = ()
    estimator: EstimatorInputs | None = None
    """What the model says about its columns, if it is a scikit-learn estimator."""
    constraints: Constraints = field(default_factory=Constraints)
    target: Target = field(default_factory=Target)
    text: bool | None = False
    """Whether the model takes text. None if it does not say."""
    rate: int | None = None
    length: int | None = None
    """Both are of the audio that the model takes, if it says."""
