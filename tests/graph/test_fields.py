import numpy as np
import pytest
import torch

from deepwitness.graph.fields import receptive_field
from deepwitness.models.loader import load_model
from tests import networks


@pytest.mark.parametrize("name", [name for name in networks.ALL if name != "dense"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_window_gives_the_value_of_the_whole_network_at_every_position(name, channels_last):
    shape = (10, 9, 2) if channels_last else networks.IMAGE
    model = load_model(networks.build(name), shape, mean=[0.4, 0.6], std=[0.3, 0.2])
    image = torch.rand(shape)
    for site, whole in zip(model.sites, model.run(image[None]).pre_activations, strict=True):
        field = receptive_field(model.graph, site.node)
        channels, positions = field.locate(np.arange(site.layer.size))
        features, inside = field.features(positions)
        windows = torch.where(inside, image.take(features), 99.0)
        values = field.run(windows, positions)[np.arange(len(channels)), channels]
        torch.testing.assert_close(values, whole.reshape(-1), atol=1e-5, rtol=1e-5)


def test_window_sizes():
    model = load_model(networks.build("pooled"), networks.IMAGE)
    sizes = [receptive_field(model.graph, site.node).window.size.tolist() for site in model.sites]
    assert sizes == [[3, 3], [6, 6]]


def test_a_dense_layer_has_no_field():
    model = load_model(networks.build("dense"), networks.IMAGE)
    assert receptive_field(model.graph, model.sites[0].node) is None
