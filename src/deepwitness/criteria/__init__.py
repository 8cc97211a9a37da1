"""Coverage criteria. One file each; its factory takes the model. Internal.

`parts` holds what several of them share, and `compiled` their inner loops.
"""

from deepwitness.core.criterion import Criterion
from deepwitness.core.registry import Registry

CRITERIA = Registry[Criterion]("criterion", __name__, Criterion)
