"""The oracles, which decide what counts as a failure. Each is registered under its name."""

from deepwitness.core.oracle import Oracle
from deepwitness.core.registry import Registry

ORACLES = Registry[Oracle]("oracle", __name__, Oracle)
