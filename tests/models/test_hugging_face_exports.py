"""A Hugging Face model and its ONNX export give the same results."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import deepwitness
from deepwitness.core.text import encode
from deepwitness.models.source_choice import open_source
from tests.models import test_hugging_face as pictures
from tests.models import test_hugging_face_texts as texts

TEXTS = ["warm soup", "cold soup", "cold tea cold", "tea"]


class Logits(torch.nn.Module):
    def __init__(self, model, fields):
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, *tensors):
        return self.model(**dict(zip(self.fields, tensors, strict=True))).logits


def export(model, tensors, free_axes, names=None, dynamo=False):
    """Write model/onnx/model.onnx, and return its path."""
    file, names = Path("model/onnx/model.onnx"), names or list(tensors)
    file.parent.mkdir()
    options = {"dynamic_axes": dict.fromkeys(names, free_axes), "dynamo": False}
    if dynamo:
        options = {"dynamic_shapes": (tuple(free_axes for _ in names),), "verbose": False}
    module = Logits(model, list(tensors)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(tensors.values()), file, input_names=names, **options)
    return file


def summary(model, data, eps, out, **options):
    """What must be the same for both forms."""
    layers = [layer.shape for layer in deepwitness.inspect(model).layers]
    covered = deepwitness.cover(model, data, out=f"{out}-cover")
    attacked = deepwitness.attack(model, data, eps, out=f"{out}-attack", **options)
    assert deepwitness.replay(attacked.suite).passed
    assert layers
    return layers, covered.criteria["nc"].covered, attacked.correct, attacked.robust


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_an_image_classifier_and_its_export_agree(kind):
    model, _ = pictures.save(kind)
    file = export(model, {"pixel_values": torch.rand(2, 3, 16, 16)}, {0: "batch"})
    original, exported = (
        summary(form, "photos", "20/255", out, attack="pgd:steps=3")
        for form, out in (("model", "original"), (file, "export"))
    )
    assert exported == original
    assert original[2] == 8
    result = deepwitness.test(file, "photos", "2/255", against="model", max_steps=1)
    assert result.failures == 0


def text_export(family, length=None, names=None):
    model, tokenizer = texts.save(family)
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained("model")
    options = {"padding": "max_length", "max_length": length or 6, "return_token_type_ids": True}
    tokens = dict(tokenizer(TEXTS[:2], return_tensors="pt", **options))
    return export(model, tokens, {} if length else {0: "batch", 1: "tokens"}, names)


@pytest.mark.parametrize("length", [None, 9], ids=["free", "fixed"])
def test_a_text_classifier_and_its_export_agree(length):
    file = text_export("learned positions", length, ["ids", "segments", "input_mask"])
    original, exported = (
        summary(form, TEXTS, 1, out, queries=20)
        for form, out in (("model", "original"), (file, "export"))
    )
    assert exported == original


def test_small_positive_logits_are_not_taken_for_sigmoids():
    model, tokenizer = texts.save("learned positions")
    model.classifier.weight.data *= 1e-3
    model.classifier.bias.data.fill_(0.1)
    model.save_pretrained("model")
    tokens = dict(tokenizer(TEXTS[:2], return_tensors="pt"))
    for form in ("model", export(model, tokens, {0: "batch", 1: "tokens"})):
        assert deepwitness.inspect(form, TEXTS).task == "multi-class"


def test_a_long_text_is_cut_to_what_the_export_takes():
    file = text_export("offset positions")
    inputs = encode(texts.TEXTS, len(texts.LONG))
    model = transformers.AutoModelForSequenceClassification.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    options = {"truncation": True, "max_length": 14, "return_tensors": "pt"}
    expected = torch.cat([model(**tokenizer(text, **options)).logits for text in texts.TEXTS])
    np.testing.assert_allclose(open_source(file).run(inputs), expected.detach(), atol=1e-4)
