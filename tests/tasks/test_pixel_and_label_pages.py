"""The commands of the how-to pages on segmenters and multi-label models run."""

import re
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

import deepwitness
from tests import tiny_multilabel, tiny_segmenter
from tests.tasks.test_segmentation import save_segformer
from tests.test_manual import ROOT, run_line

transformers = pytest.importorskip("transformers")


def run_page(name, cli):
    Path("pyproject.toml").write_text("[tool.deepwitness]\nmax-steps = 2\n")
    text = (ROOT / f"docs/how-to/{name}.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    assert len(lines) > 4
    for line in lines:
        # All conditions together would take most of the test's time.
        run_line(f"{line} --conditions contrast" if " audit " in line else line, cli)


def test_the_segmentation_page(cli, tmp_path):
    tiny_segmenter.write_files(tmp_path, 1)
    _, pictures, masks = tiny_segmenter.example(1)
    np.savez("fields.npz", x=pictures, y=masks)
    save_segformer("nvidia/segformer-b0-finetuned-ade-512-512")
    run_page("segmentation", cli)
    assert "certified pixel accuracy" in Path("runs/fields/report.html").read_text("utf-8")


def test_the_multi_label_page(cli, tmp_path):
    tiny_multilabel.write_files(tmp_path, 4)
    table = pd.DataFrame({"age": range(20, 32), "weight": np.arange(12) * 7 % 12 + 60})
    labels = pd.DataFrame({"diabetes": table.weight > 65, "asthma": table.age < 25}).astype(int)
    joblib.dump(RandomForestClassifier(2).fit(table, labels), "forest.joblib")
    table.join(labels).to_csv("patients.csv", index=False)
    save_topic_model("topics")
    Path("articles.csv").write_text("text,topics\na b,sport;politics\nb,sport\na a,politics\n")
    run_page("multi-label", cli)
    # Its logits lie in 0..1, on both sides of 0.5, and so it gives both labels to every text.
    result = deepwitness.inspect("topics", "articles.csv", label="topics")
    assert result.metrics["f1"] == pytest.approx(2 * 4 / (2 * 4 + 2))


def save_topic_model(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=len(words),
        intermediate_size=4,
        id2label={0: "politics", 1: "sport"},
        problem_type="multi_label_classification",
        **sizes,
    )
    model = transformers.BertForSequenceClassification(config)
    model.classifier.bias.data = torch.tensor([0.2, 0.8])
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
