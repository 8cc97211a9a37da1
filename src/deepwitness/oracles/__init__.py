"""Oracles: what counts as a failure. One file each. Internal."""

from deepwitness.core.oracle import Oracle
from deepwitness.core.registry import Registry

ORACLES = Registry[Oracle]("oracle", __name__, Oracle)
