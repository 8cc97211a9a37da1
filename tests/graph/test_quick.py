import pytest
import torch
from torch import nn

from deepwitness.graph.ops.linear import Scale
from deepwitness.graph.speedups import flattening_channels_last, with_scales_folded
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


def normalised_network():
    """Return a network with a scaling after a convolution, a sum, a reshape and a dense layer."""
    branch = nn.Sequential(nn.ReLU(), nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6))
    body = nn.Sequential(
        *(nn.Conv2d(networks.IMAGE[0], 6, 3), networks.Residual(branch), nn.BatchNorm2d(6)),
        *(nn.ReLU(), nn.Conv2d(6, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(8)),
        *(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)),
    )
    for _ in range(20):
        body(torch.rand(16, *networks.IMAGE))
    return body.requires_grad_(False).eval()


def test_a_scaling_is_folded_only_into_a_layer_that_nothing_else_reads():
    module, inputs = normalised_network(), torch.rand(5, *networks.IMAGE)
    graph = load_model(module, networks.IMAGE).graph
    folded = with_scales_folded(graph)
    scales = [
        sum(type(each.nodes[index].op) is Scale for index in each.ancestors([each.output]))
        for each in (graph, folded)
    ]
    assert scales[0] - scales[1] == 2
    torch.testing.assert_close(folded(inputs), module(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [*networks.ALL, "normalised"])
def test_rough_scores_and_their_gradient_are_about_pytorchs(name):
    module = normalised_network() if name == "normalised" else networks.build(name)
    inputs, weights = torch.rand(16, *networks.IMAGE, requires_grad=True), torch.randn(16, 4)
    model = load_model(module, networks.IMAGE)
    with torch.inference_mode():  # What this call caches must still serve a gradient.
        model.rough_scores(inputs.detach())
    rough, exact = model.rough_scores(inputs), module(inputs)
    assert rough.dtype == torch.float32
    assert (rough - exact).abs().max() < 0.1 * max(exact.abs().max(), 0.1)
    gradients = [torch.autograd.grad(each, inputs, weights)[0].flatten() for each in (rough, exact)]
    assert torch.cosine_similarity(*gradients, dim=0, eps=1e-20) > 0.9


def test_a_dense_layer_that_reads_its_maps_channels_last_computes_the_same():
    layers = nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(5 * 4 * 7, 4)
    module, inputs = nn.Sequential(*layers).eval(), torch.rand(2, 3, 6, 9)
    graph = flattening_channels_last(load_model(module, (3, 6, 9)).graph)
    assert not torch.equal(graph.nodes[graph.output].op.weight, layers[-1].weight)
    torch.testing.assert_close(graph(inputs), module(inputs))
