"""The coverage criteria. Each is registered under its name, and is built from the model.

`parts` holds what several criteria share, and `compiled` holds their inner loops.
"""

from deepwitness.core.criterion import Criterion
from deepwitness.core.registry import Registry

CRITERIA = Registry[Criterion]("criterion", __name__, Criterion)
