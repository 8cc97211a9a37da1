"""What the user's options and the model say about how data is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from deepwitness.data.named_inputs import NameInputs, single_input
from deepwitness.data.pictures.pixels import Target
from deepwitness.data.ranges import Bounds
from deepwitness.data.tables.constraints import Constraints
from deepwitness.data.tables.estimator_inputs import EstimatorInputs


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read data. A field without a description holds the option of the same name."""

    labels: Any = None
    """These are labels that are given separately, as an array or the path of a file."""
    label: Sequence[str] = ()
    """These name the columns of a table that hold the labels."""
    label_sets: bool = False
    """This is set if each input may have several labels, or none."""
    first: int | None = None
    range: tuple[float, float] | None = None
    train: Any = None
    train_extremes: Bounds | None = None
    """These are each feature's extremes in training data that is no longer at hand."""
    ignore: Sequence[str] = ()
    estimator: EstimatorInputs | None = None
    """This describes the model's columns, if it is a scikit-learn estimator."""
    name_inputs: NameInputs = single_input
    """This says which of the data's named arrays the model takes."""
    constraints: Constraints = field(default_factory=Constraints)
    """These hold `--frozen`, `--integer`, `--one-hot` and `--limits`."""
    target: Target = field(default_factory=Target)
    """Pictures are converted to this size and these channels."""
    text: bool | None = False
    """This says whether the model takes text. It is None if the model does not say."""
    rate: int | None = None
    length: int | None = None
    """These are the sample rate and the number of samples of the audio that the model takes."""

    @property
    def label_column(self) -> str | None:
        return self.label[0] if self.label else None
