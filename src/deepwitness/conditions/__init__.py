"""Natural conditions, such as fog or a drifting sensor, with one file per family. Internal.

A condition changes an input at a *severity* from 0, which leaves it as it is, to 5. Its *strength*
says the same in its own unit, such as a JPEG quality. A registered function takes the `InputForm`
of the data, and returns the condition for such inputs or raises `UnsuitedError`.
"""

from deepwitness.conditions.condition import Condition
from deepwitness.core.registry import Registry

CONDITIONS = Registry[Condition]("condition", __name__)
