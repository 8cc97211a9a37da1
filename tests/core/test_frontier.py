import numpy as np
import torch

from deepwitness.core.batch import Batch
from deepwitness.core.criterion import CoverageState
from deepwitness.core.frontier import CLOSEST, Frontier
from deepwitness.criteria import CRITERIA
from deepwitness.models.loader import load_model
from tests import networks


def test_the_closest_tests_are_those_of_a_full_sort():
    model = load_model(networks.build("pooled"), networks.IMAGE)
    frontier = Frontier(
        [CoverageState(CRITERIA.choose("nc").build(model))], len(model.layers), torch.device("cpu")
    )
    values = []
    for start in range(0, 15, 3):
        trace, rows = model.run(Batch(torch.rand(5, *networks.IMAGE))), np.array([4, 0, 2])
        frontier.rank(trace, rows, np.arange(start, start + 3))
        values.append(torch.cat([u.flatten(1) for u in trace.pre_activations], dim=1)[rows])
    expected = torch.cat(values).T.sort(descending=True)
    assert np.array_equal(frontier.closest, expected.indices[:, :CLOSEST])
    assert np.array_equal(frontier.slack, expected.values[:, :CLOSEST])
