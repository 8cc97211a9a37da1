import pytest
import torch

from deepwitness.models.loader import load_model
from tests import networks


@pytest.mark.parametrize("name", networks.ALL)
def test_scores_and_their_gradient_are_pytorchs(name):
    module, inputs = networks.build(name), torch.rand(5, *networks.IMAGE, requires_grad=True)
    before, weights = inputs.detach().clone(), torch.randn(5, 4)
    found = [run(inputs) for run in (load_model(module, networks.IMAGE).scores, module)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs, weights)[0] for own in found))
    assert torch.equal(inputs, before)
