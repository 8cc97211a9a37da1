"""Test generators, and the steps that they are made of. A factory takes the model. Internal."""

from deepwitness.core.generator import Generator
from deepwitness.core.registry import Registry

GENERATORS = Registry[Generator]("generator", __name__)
