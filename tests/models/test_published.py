"""Third-party models give the figures that come with them."""

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError

MNIST, CIFAR = "mnist/t10k-images-idx3-ubyte.gz", "cifar10/test_first1000.npz"
ROBUST = {"mean": ".4914,.4822,.4465", "std": (0.2471, 0.2435, 0.2616)}
RAW = {"range": (0, 255), "mean": (125.307, 122.95, 113.865), "std": (62.9932, 62.0887, 66.7048)}
ACCURACIES = {
    "deepconcolic/mnist_complicated.h5": (MNIST, {}, 9938),
    "deepconcolic/mnist_complicated.onnx": (MNIST, {}, 9938),
    "keras/deephunter/lenet1.h5": (MNIST, {}, 9755),
    "keras/deephunter/lenet5.h5": (MNIST, {}, 9897),
    "keras/deephunter/resnet.h5": (CIFAR, RAW, 915),
    "keras/testrnn/mnist_lstm.h5": (MNIST, {}, 9871),
    "onnx_zoo/mnist-8.onnx": (MNIST, {}, 9890),
    "vnncomp2020/mnist_0.1.onnx": (MNIST, {"mean": 0.1307, "std": 0.3081}, 9916),
    "vnncomp2021/cifar10_resnet/resnet_2b.onnx": (CIFAR, ROBUST, 703),
    "vnncomp2021/cifar10_resnet/resnet_4b.onnx": (CIFAR, ROBUST, 771),
    "vnncomp2021/eran/ffnnSIGMOID__Point_6x200.onnx": (MNIST, {}, 9766),
    "vnncomp2021/eran/mnist_relu_9_200.onnx": (MNIST, {}, 9495),
    "vnncomp2021/mnistfc/mnist-net_256x2.onnx": (MNIST, {}, 9808),
    "vnncomp2021/mnistfc/mnist-net_256x4.onnx": (MNIST, {}, 9764),
    "vnncomp2021/mnistfc/mnist-net_256x6.onnx": (MNIST, {}, 9689),
}


@pytest.mark.parametrize("model", ACCURACIES)
def test_accuracies(published, model):
    data, options, correct = ACCURACIES[model]
    assert deepwitness.cover(published / model, published / data, **options).correct == correct


def test_the_paper_network_has_the_same_neurons_in_both_files(published):
    masks = []
    for suffix in ("h5", "onnx"):
        model = published / f"deepconcolic/mnist_complicated.{suffix}"
        result = deepwitness.cover(model, published / MNIST, first=1)
        deepwitness.export(result.suite, "e.npz", criterion="nc")
        with np.load("e.npz") as arrays:
            masks.append((result.criteria["nc"], arrays["covered"]))
    (keras, channels_last), (onnx, channels_first) = masks
    assert keras == onnx
    assert round(100 * keras.covered / keras.total, 2) == 59.5
    first_layer = channels_first[:21632].reshape(32, 26, 26).transpose(1, 2, 0)
    assert np.array_equal(channels_last[:21632], first_layer.ravel())


def test_the_lstm_is_searched_by_its_gradients(published):
    files = published / "keras/testrnn/mnist_lstm.h5", published / MNIST
    result = deepwitness.test(*files, 0.2, first=1, max_steps=6)
    assert result.criteria["nc"].total == 2 * 28 * 5 * 128 + 32
    assert result.criteria["nc"].covered > deepwitness.cover(*files, first=1).criteria["nc"].covered
    assert result.failures
    assert deepwitness.replay(result.suite).passed


def test_a_file_of_weights_says_how_to_go_on(published):
    with pytest.raises(InputError, match=r"(?s)weights only.*load_weights.*--weights"):
        deepwitness.inspect(published / "keras/deepxplore/Model3.h5")


@pytest.mark.parametrize(
    ("folder", "suffix"), [("collision_detection", "rlv"), ("twinstream", "nnet")]
)
def test_the_verification_benchmarks_fit_the_graph(published, folder, suffix):
    files = sorted((published / folder).glob(f"*.{suffix}"))[::8]
    assert len(files) > 10
    assert all("graph" in deepwitness.inspect(file).offers for file in files)
