"""Coverage criteria. One file each; its factory takes the model. Internal."""

from deepwitness.core.criterion import Criterion
from deepwitness.core.registry import Registry

CRITERIA = Registry[Criterion]("criterion", __name__)
