"""The oracle for metamorphic relations (ETSI TR 104 066, 4.2.2 and 6.3.3)."""

from deepwitness.core.oracle import Oracle, OracleContext
from deepwitness.oracles import ORACLES
from deepwitness.oracles.robustness import Robustness
from deepwitness.oracles.user_property import Property


@ORACLES.register("metamorphic")
def metamorphic(context: OracleContext) -> Oracle:
    """A test fails if a transformation of `--relations` changes its seed's answer. With `--holds`,
    it fails if that function rejects the two answers."""
    return Robustness(context) if context.holds is None else Property(context, spares_seeds=True)
