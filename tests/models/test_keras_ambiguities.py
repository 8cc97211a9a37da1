"""What a Keras file does not record: the image data format, and in .h5 a class's module."""

import h5py
import keras
import numpy as np
import pytest
import torch
from keras import layers

from deepwitness.core.errors import InputError
from deepwitness.models.keras.loaded_model import keras_file_source
from deepwitness.models.keras.reader import NeedsKerasError, read_keras
from deepwitness.models.loader import load_model
from deepwitness.models.views.graph_model import GraphModel


def chain(shape, *steps):
    return keras.Sequential([keras.Input(shape), *steps])


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 5), (3, 4, 1)])
@pytest.mark.usefixtures("channels_first")
def test_a_channels_first_rescaling_equals_keras(shape, name, tmp_path):
    model = chain(shape, layers.Rescaling([1.0, 2.0, 3.0], offset=0.5))
    model.save(name)
    inputs = torch.rand(2, *shape)
    torch.testing.assert_close(read_keras(tmp_path / name).module(inputs), model(inputs))


def test_a_scale_that_fits_both_formats_is_refused(tmp_path):
    chain((3, 4, 3), layers.Rescaling([1.0, 2.0, 3.0])).save(path := tmp_path / "model.keras")
    with pytest.raises(NeedsKerasError, match="both channels first and channels last"):
        read_keras(path)


def namesake(name, base=layers.Layer):
    """Return a custom class that doubles its input, under the name of a built-in layer."""
    return type(name, (base,), {"call": lambda self, inputs: 2 * inputs, "__module__": "mine"})


@pytest.mark.parametrize("suffix", ["h5", "keras"])
@pytest.mark.parametrize(
    "name",
    [
        "ReLU",
        "Dropout",
        "Activation",
        "Rescaling",
        "Normalization",
        "LeakyReLU",
        "PReLU",
        "Flatten",
        "GlobalMaxPooling1D",
        "SpatialDropout1D",
        "UpSampling1D",
    ],
)
def test_a_custom_class_with_a_built_in_name_is_refused(name, suffix, tmp_path):
    chain((2,), namesake(name)()).save(path := tmp_path / f"model.{suffix}")
    with pytest.raises(NeedsKerasError, match=f"custom class {name}"):
        read_keras(path)


def test_a_subclass_that_an_h5_file_cannot_show_is_read_as_keras_reads_it(tmp_path):
    model, inputs = chain((2,), namesake("ReLU", layers.ReLU)()), torch.tensor([[-1.0, 1.0]])
    model.save(path := tmp_path / "model.h5")
    network = read_keras(path)
    torch.testing.assert_close(network.module(inputs), keras.saving.load_model(path)(inputs))
    assert "custom class" in network.notes[-1]
    assert load_model(model, (2,)).original_outputs(inputs).tolist() == [[-2, 2]]


@pytest.mark.parametrize("noise", [layers.GaussianNoise(1.0), layers.Dropout(0.01)])
def test_noise_that_stays_on_at_inference_is_not_folded(noise):
    start = keras.Input((2,))
    logits = layers.Rescaling(1.0, offset=[1e5, -1e5])(noise(start, training=True))
    model = load_model(keras.Model(start, layers.Softmax()(logits)), (2,))
    assert not isinstance(model, GraphModel)


def test_a_file_in_mixed_precision_is_marked_so_that_nothing_is_proved(tmp_path):
    chain((2,), layers.ReLU(dtype="mixed_float16")).save(path := tmp_path / "model.keras")
    assert load_model(path, (2,)).low_precision == "float16"


def test_keras_3_is_not_given_a_keras_2_file_with_hard_sigmoid(tmp_path):
    chain((2,), layers.Activation("hard_sigmoid")).save(path := tmp_path / "model.h5")
    assert keras_file_source(path, None).run(np.float32([[0, 1.5]])).tolist() == [[0.5, 0.75]]
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "2.15.0"
    with pytest.raises(InputError, match="whose slope Keras 3 has changed"):
        keras_file_source(path, None)
