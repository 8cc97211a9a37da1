"""Tiny random embedding models must give what Transformers gives, pooled by hand."""

import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import deepwitness
from deepwitness import InputError
from deepwitness.core.text import encode
from deepwitness.models.source_choice import open_source
from deepwitness.suite.reader import Suite
from tests.models import test_hugging_face as pictures
from tests.models import test_hugging_face_texts as texts
from tests.test_manual import ROOT, run_line
from tests.tiny_embedder import write_tiny_embedder

TEXTS = ["warm soup", "cold soup", "cold tea cold", "tea", "soup tea tea warm"]
VISION = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "image_size": 16,
    "patch_size": 8,
}


def save_encoder(pooling=None, later=(), **settings):
    """Write a text encoder to `model`, and with a `pooling` the files of Sentence Transformers."""
    classifier, tokenizer = texts.save("learned positions")
    classifier.bert.save_pretrained("model")
    if pooling is not None:
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in later}
        steps = [{"type": f"sentence_transformers.models.{k}", "path": paths[k]} for k in paths]
        write("model/modules.json", steps)
        write("model/1_Pooling/config.json", pooling)
        write("model/sentence_bert_config.json", settings)
    return classifier.bert.requires_grad_(False), tokenizer


def write(file, content):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(json.dumps(content))


def tokens_of(model, tokenizer, **options):
    encoded = (tokenizer(text, return_tensors="pt", **options) for text in TEXTS)
    return [model(**each).last_hidden_state[0].numpy() for each in encoded]


def embeddings(model, output=None, given=TEXTS):
    return open_source(model, output=output).run(encode(given, 20))


@pytest.mark.parametrize(
    ("pooling", "by_hand"),
    [
        (None, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda tokens: tokens[0]),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            lambda tokens: np.r_[tokens.max(0), tokens.sum(0) / len(tokens) ** 0.5],
        ),
        (
            {"pooling_mode": ["lasttoken", "weightedmean"]},
            lambda rows: np.r_[rows[-1], np.average(rows, 0, 1 + np.arange(len(rows)))],
        ),
    ],
)
def test_texts_are_pooled_as_configured(pooling, by_hand):
    expected = [by_hand(tokens) for tokens in tokens_of(*save_encoder(pooling))]
    np.testing.assert_allclose(embeddings("model"), expected, atol=1e-5)


def test_dense_layers_normalising_and_the_settings_for_texts():
    settings = {"max_seq_length": 4, "do_lower_case": True}
    model, tokenizer = save_encoder({"pooling_mode": "mean"}, ["Dense", "Normalize"], **settings)
    weight, bias = torch.randn(3, 8), torch.randn(3)
    write("model/2_Dense/config.json", {"in_features": 8, "out_features": 3})
    save_file({"linear.weight": weight, "linear.bias": bias}, "model/2_Dense/model.safetensors")
    means = [each.mean(0) for each in tokens_of(model, tokenizer, truncation=True, max_length=4)]
    dense = np.tanh(means @ weight.numpy().T + bias.numpy())
    found = embeddings("model", given=[text.upper() for text in TEXTS])
    np.testing.assert_allclose(found, dense / np.linalg.norm(dense, axis=1)[:, None], atol=1e-5)


def test_an_unknown_step_is_refused():
    save_encoder({"pooling_mode": "mean"}, ["LSTM"])
    with pytest.raises(InputError, match="has the steps Transformer, Pooling, LSTM"):
        deepwitness.inspect("model")


class Named(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(model, tensors, free_axes):
    file, outputs = Path("model/model.onnx"), ["last_hidden_state", "pooler_output"]
    names = {"input_names": list(tensors), "output_names": outputs}
    axes = dict.fromkeys(tensors, free_axes)
    with warnings.catch_warnings(action="ignore"):
        module, example = Named(model, list(tensors), outputs).eval(), tuple(tensors.values())
        torch.onnx.export(module, example, file, dynamic_axes=axes, dynamo=False, **names)
    return file


@pytest.mark.parametrize("free_axes", [{0: "batch", 1: "tokens"}, {}], ids=["free", "fixed"])
def test_a_text_encoder_and_its_export_agree(free_axes):
    model, tokenizer = save_encoder({"pooling_mode": "mean"}, ["Normalize"])
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained("model")
    example = tokenizer(TEXTS[:2], padding="max_length", max_length=9, return_tensors="pt")
    file = export(model, dict(example), free_axes)
    for output in (None, "cls"):
        np.testing.assert_allclose(embeddings(file, output), embeddings("model", output), atol=1e-5)
    result = deepwitness.attack(file, TEXTS, 1, queries=10)
    assert result.failures
    assert deepwitness.replay(result.suite).passed
    assert not deepwitness.replay(result.suite, model="model").fixed


def gallery_of(model):
    result = deepwitness.cover(model, "photos", labels=list(range(8)))
    with Suite(result.suite) as suite:
        return suite.task.gallery.embeddings


def processed(processor):
    files = sorted(Path("photos").rglob("*.png"))
    return processor([Image.open(file) for file in files], return_tensors="pt").pixel_values


def test_a_picture_encoder_and_its_export_give_the_pooled_output():
    _, processor = pictures.save("vit")
    model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION)).eval()
    model.save_pretrained("model")
    expected = model(processed(processor)).pooler_output.detach()
    file = export(model, {"pixel_values": processed(processor)}, {0: "batch"})
    for form in ("model", file):
        np.testing.assert_allclose(gallery_of(form), expected, atol=1e-4)


def test_the_first_token_stands_for_a_pooler_without_weights():
    model, processor = pictures.save("vit")
    model.vit.save_pretrained("model")
    expected = model.vit(processed(processor)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(gallery_of("model"), expected, atol=1e-4)


def test_a_model_of_pictures_and_texts_gives_its_projected_pictures():
    _, processor = pictures.save("vit")
    words = texts.ENCODER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=words, vision_config=VISION, projection_dim=5)
    (model := transformers.CLIPModel(config).eval()).save_pretrained("model")
    pooled = model.vision_model(processed(processor)).pooler_output
    expected = model.visual_projection(pooled).detach()
    np.testing.assert_allclose(gallery_of("model"), expected, atol=1e-4)


def test_a_speaker_model_gives_its_x_vector():
    sizes = {"conv_dim": [4], "conv_stride": [8], "conv_kernel": [8], "xvector_output_dim": 5}
    sizes |= {"tdnn_dim": [4], "tdnn_kernel": [1], "tdnn_dilation": [1]}
    sizes |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(**sizes, **dict(list(VISION.items())[:4]))
    (model := transformers.Wav2Vec2ForXVector(config).eval()).save_pretrained("model")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("model")
    source, sound = open_source("model"), torch.rand(1, 8000) - 0.5
    assert source.declared_task == "embedding"
    expected = model(sound).embeddings.detach()
    np.testing.assert_allclose(source.run(sound.numpy()), expected, rtol=1e-4, atol=1e-8)


def test_the_guide_runs(cli):
    _, processor = pictures.save("vit")
    for part in (processor, transformers.Dinov2Model(transformers.Dinov2Config(**VISION))):
        part.save_pretrained("facebook/dinov2-small")
    shutil.rmtree("model")
    save_encoder({"pooling_mode": "mean"})
    Path("sentence-transformers").mkdir()
    Path("model").rename("sentence-transformers/all-MiniLM-L6-v2")
    Path("questions.tsv").write_text("".join(f"{text}\t{'soup' in text}\n" for text in TEXTS))
    shutil.copy(write_tiny_embedder(Path(), each=2)[0], "embedder_int8.onnx")
    Path("pyproject.toml").write_text("[tool.deepwitness]\nmax-steps = 2\n")
    text = (ROOT / "docs/how-to/embeddings.md").read_text(encoding="utf-8")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in block.splitlines():
            run_line(line, cli)
    assert len(list(Path("runs").glob("*/report.html"))) == 5
    assert "nearest neighbour" in Path("runs/faces/report.html").read_text(encoding="utf-8")
