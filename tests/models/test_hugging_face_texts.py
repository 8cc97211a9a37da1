"""Each family of text models must answer as transformers does on one text at a time."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import deepwitness
from deepwitness.core.batch import Batch
from deepwitness.core.text import encode
from deepwitness.models.hugging_face.choice import open_hugging_face
from deepwitness.models.hugging_face.tokens import CUT_SHORT

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "warm", "cold", "soup", "tea"]
LONG = "warm soup cold tea tea " * 5
TEXTS = ["warm soup", "cold soup", "cold tea", "tea </s>", "<pad> tea", "tea", LONG]
ENCODER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 16,
    "initializer_range": 0.5,
    "pad_token_id": 1,
}
GPT2 = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16, "initializer_range": 0.5}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "pad_token_id": 1}
XLNET = {"d_model": 8, "n_layer": 1, "n_head": 1, "d_inner": 8, "initializer_range": 0.5}
LEFT = {"pad_token": "<pad>", "padding_side": "left"}
WITH_TYPES = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}

# The model's type and configuration, the tokenizer's options, and the most tokens that they take.
FAMILIES = {
    "learned positions": ("bert", ENCODER, {}, 16),
    "a shorter limit in the tokenizer": ("bert", ENCODER, {"model_max_length": 9}, 9),
    "a longer limit in the tokenizer": ("bert", ENCODER, {"model_max_length": 20}, 16),
    "offset positions": ("roberta", ENCODER, {"model_max_length": 16}, 14),
    "rotary positions": ("llama", ENCODER, LEFT, None),
    "no padding token": ("gpt2", GPT2, {}, 16),
    "the end token as padding": ("gpt2", GPT2 | {"pad_token_id": 2}, LEFT, 16),
    "a mask from the padding token": (
        "xlm",
        {"emb_dim": 8, "n_layers": 1, "n_heads": 1, "pad_index": 1},
        {},
        None,
    ),
    "end tokens": ("bart", BART | {"max_position_embeddings": 16}, {}, 16),
    "no stated positions": ("t5", T5 | {"eos_token_id": 2, "decoder_start_token_id": 1}, {}, None),
    "no limit, and token types": ("xlnet", XLNET, LEFT | WITH_TYPES, None),
}


def save(family):
    kind, configuration, options, _ = FAMILIES[family]
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", **options
    )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **configuration)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained("model")
    return model, tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_texts_get_the_logits_that_transformers_gives_each_alone(family):
    model, tokenizer = save(family)
    limit = FAMILIES[family][-1]
    options = {"truncation": limit is not None, "max_length": limit, "return_tensors": "pt"}
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(text, **options)).logits for text in TEXTS])
    source, inputs = open_hugging_face("model", trust=False), encode(TEXTS, len(LONG))
    np.testing.assert_allclose(source.run(inputs), expected, atol=1e-4)
    assert (CUT_SHORT in source.notes) == (limit is not None)
    watched = source.survey(Batch(torch.from_numpy(inputs[-1:]))).outputs
    np.testing.assert_allclose(watched, expected[-1:], atol=1e-4)


@pytest.mark.parametrize("family", ["no padding token", "no limit, and token types"])
def test_a_search_on_such_a_model_replays(family):
    save(family)
    result = deepwitness.attack(Path("model"), TEXTS[:3], 1, queries=20)
    assert result.inputs == 3
    assert deepwitness.replay(result.suite).passed


def test_embeddings_can_be_varied_with_the_mask_as_their_context():
    model, _ = save("learned positions")
    mask = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]])
    tensors = {"inputs_embeds": torch.rand(3, 4, 8), "attention_mask": mask}
    arrays = {name: values.numpy() for name, values in tensors.items()}
    result = deepwitness.cover("model", arrays, input="inputs_embeds", tolerance=1)
    with np.load(deepwitness.export(result.suite, "cases.npz").file) as cases:
        np.testing.assert_allclose(cases["y"][0], model(**tensors).logits[0].detach(), atol=1e-4)
    assert deepwitness.replay(result.suite).passed
