"""A fixture for tests that would otherwise spend most of their time on filling large batches."""

import pytest

from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.tapped_model import TappedModel


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for view in (LoadedModel, GraphModel, TappedModel):
        monkeypatch.setattr(view, "batch_size", 16)
