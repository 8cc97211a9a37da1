"""Metamorphic relations as the oracle (ETSI TR 104 066, 4.2.2 and 6.3.3)."""

from deepwitness.core.oracle import Oracle, OracleContext
from deepwitness.oracles import ORACLES
from deepwitness.oracles.robustness import Robustness
from deepwitness.oracles.user_property import Property


@ORACLES.register("metamorphic")
def metamorphic(context: OracleContext) -> Oracle:
    """A seed keeps its answer under the transformations of `--relations`; or with `--holds`, the
    two answers are related as that function says."""
    return Robustness(context) if context.holds is None else Property(context, spares_seeds=True)
