"""The validity filters, which separate inputs that resemble the training data from nonsense."""

from deepwitness.core.registry import Registry
from deepwitness.validity.base import Filter

FILTERS = Registry[Filter]("validity filter", __name__)
