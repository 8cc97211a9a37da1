"""A model that returns a label and the scores that it is made from."""

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.networks import Function

X = np.array([[0.1], [0.45], [0.6], [0.9]], dtype=np.float32)
Y = [0, 0, 1, 1]


def labelling(label):
    """The classes meet at 0.5. It returns `label` of its logits, and then their softmax."""
    body = networks.dense(([[1.0]], [0]), ([[-4.0], [4.0]], [2, -2]))
    return Function(lambda x, body: (label(z := body(x)), z.softmax(1)), body).eval()


@pytest.mark.parametrize("export", [False, True])
def test_the_scores_are_taken_and_give_proofs(export):
    model = labelling(lambda z: z.argmax(1))
    model = networks.to_onnx(model, "m.onnx", (1,)) if export else model
    assert "graph" in deepwitness.inspect(model, (X, Y)).offers
    assert deepwitness.verify(model, (X, Y), 0.15).proved == 2
    assert deepwitness.inspect(model, (X, Y), output=0).output == "labels"


def test_a_function_s_scores_are_taken():
    module = labelling(lambda z: z.argmax(1))
    assert deepwitness.inspect(lambda x: module(x), X).output == "softmax"


def test_a_label_with_a_threshold_of_its_own_is_not_replaced_by_the_scores():
    module = labelling(lambda z: (z[:, 1] > 1).long())
    exported = networks.to_onnx(module, "m.onnx", (1,))
    assert deepwitness.inspect(exported, (X, Y)).correct == 3
    with pytest.raises(InputError, match=r"(?s)not always that of its highest score.*--output 0"):
        deepwitness.inspect(module, (X, Y))
    assert deepwitness.inspect(module, (X, Y), output=0).correct == 3


@pytest.mark.parametrize("export", [False, True])
def test_a_suite_that_was_made_from_the_label_still_replays(export, monkeypatch):
    model = labelling(lambda z: z.argmax(1))
    model = networks.to_onnx(model, "m.onnx", (1,)) if export else model
    with monkeypatch.context() as earlier, torch.no_grad():
        earlier.setattr("deepwitness.models.outputs._is_argmax", lambda *_: False)
        earlier.setattr("deepwitness.models.onnx.outputs.scores_behind", lambda *_: None)
        suite = deepwitness.test(model, (X, Y), 0.15, max_steps=2).suite
    replayed = deepwitness.replay(suite, model=model)
    assert (replayed.same_model, replayed.passed) == (True, True)
