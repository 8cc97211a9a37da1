"""Tiny random models. benchmarks/audio.py runs a published one on synthesised speech."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.batch import Batch
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.models.source_choice import open_source


def record(rate=16000):
    Path("sounds").mkdir(exist_ok=True)
    for name, length, loudness in (("a", 2400, 9000), ("b", 1800, 900)):
        noise = np.random.default_rng(length).normal(0, loudness / 4, length)
        tone = loudness * np.sin(np.arange(length) / 9) + noise
        wavfile.write(f"sounds/{name}.wav", rate, tone.astype(np.int16))
    return "sounds"


def exported(result):
    deepwitness.export(result.suite, "found")
    names = [str(own) for own in Path("found").glob("*-seed.wav")]
    assert names
    return [
        [wavfile.read(n.replace("seed", k))[1] / 2**15 for k in ("seed", "test")] for n in names
    ]


def decibels(seed, test):
    seed, test = (np.pad(own, (0, 2400 - len(own))) for own in (seed, test))
    return 10 * np.log10((seed**2).sum() / ((test - seed) ** 2).sum())


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    folder, letters = (
        tmp_path_factory.mktemp("listener"),
        ["<pad>", "<s>", "</s>", "<unk>", *"|ABC"],
    )
    (folder / "vocab.json").write_text(json.dumps({own: i for i, own in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(), tokenizer
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
    front = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (30, 16)}
    transformers.set_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=8, num_hidden_layers=1, **sizes, **front)
    model = transformers.Wav2Vec2ForCTC(config)
    del model.wav2vec2.masked_spec_embed  # Published models lack it too.
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("command", ["attack", "test"])
def test_a_saved_failure_has_another_transcript_and_keeps_the_ratio(listener, command):
    result = getattr(deepwitness, command)(listener, record(), "20dB", max_steps=12)
    model = transformers.AutoModelForCTC.from_pretrained(listener)
    processor = transformers.AutoProcessor.from_pretrained(listener)

    def heard(samples):
        logits = model(**processor(samples, sampling_rate=16000, return_tensors="pt")).logits
        return processor.decode(logits[0].argmax(1))

    for seed, test in exported(result):
        assert heard(seed) != heard(test)
        assert decibels(seed, test) >= 20
    assert deepwitness.replay(result.suite).passed
    assert "<audio" in result.report.read_text("utf-8")


@pytest.mark.parametrize(("margin", "robust"), [(0.5, 1), (-0.5, 0)])
def test_a_linear_model_breaks_where_the_closed_form_says(margin, robust):
    samples = wavfile.read(f"{record()}/a.wav")[1] / 2**15
    layer = nn.Linear(len(samples), 2)
    weights = (layer.weight[0] - layer.weight[1]).detach().numpy()
    gap = float(torch.diff(layer(torch.tensor(samples).float()).detach()))
    limit = 20 * np.log10(np.linalg.norm(samples) * np.linalg.norm(weights) / abs(gap))
    assert deepwitness.attack(layer, "sounds/a.wav", f"{limit + margin}dB").robust == robust


def test_bad_audio_is_named(listener):
    with pytest.raises(InputError, match="8,000 Hz, but the model takes 16,000"):
        deepwitness.attack(listener, record(8000), "30dB")
    whole = Path(record(), "a.wav").read_bytes()
    for content, message in ((whole[:999], "cannot be read"), (whole[:44] + bytes(4800), "silent")):
        Path("sounds/a.wav").write_bytes(content)
        with pytest.raises(InputError, match=message):
            deepwitness.attack(listener, "sounds", "30dB")
    with pytest.raises(InputError, match="dB is for audio"):
        deepwitness.attack(nn.Linear(2, 2), np.zeros((1, 2)), "30dB")


@pytest.mark.parametrize("sizes", [(0xFFFFFFFF,) * 2, (0x7FFFF000,) * 2, (0, 0), (36, 0)])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_file_that_was_written_to_a_pipe_is_read_to_its_end(sizes, channels):
    samples = np.arange(1, 301, dtype=np.int16)
    wavfile.write("piped.wav", 8000, np.stack([samples] * channels, axis=1))
    content = bytearray(Path("piped.wav").read_bytes())
    content[4:8], content[40:44] = (size.to_bytes(4, "little") for size in sizes)
    Path("piped.wav").write_bytes(content)
    np.testing.assert_array_equal(load_data(Path("piped.wav")).batch()[0], samples / 2**15)


def record_with_silence():
    """Return recordings that end in silence, or do not, of which one is shorter than 0.1 s."""
    Path("sounds").mkdir()
    recordings = []
    for name, sound, silence in (("a", 1700, 900), ("b", 1500, 500), ("c", 1000, 0)):
        noise = np.random.default_rng(sound).integers(1, 4000, sound) * (-1) ** np.arange(sound)
        recordings.append(np.pad(noise, (0, silence)).astype(np.int16))
        wavfile.write(f"sounds/{name}.wav", 16000, recordings[-1])
    return [own / 2**15 for own in recordings]


def test_a_model_of_any_length_hears_final_silence_and_no_padding(listener):
    model = transformers.AutoModelForCTC.from_pretrained(listener)
    processor = transformers.AutoProcessor.from_pretrained(listener)
    recordings, source = record_with_silence(), open_source(listener)
    rows = load_data(Path("sounds"), Reading(rate=source.rate)).batch()
    for samples, row in zip(recordings, rows, strict=True):
        with torch.no_grad():
            expected = model(**processor(samples, sampling_rate=16000, return_tensors="pt")).logits
        heard = source.survey(Batch(row[None])).outputs
        np.testing.assert_allclose(heard[0], expected.ravel(), atol=1e-4)


@pytest.mark.parametrize(("command", "eps"), [("attack", "15dB"), ("attack", 0.02), ("test", 0.02)])
def test_a_search_keeps_the_length_of_each_recording(listener, command, eps):
    lengths = {len(own) for own in record_with_silence()}
    result = getattr(deepwitness, command)(listener, "sounds", eps, max_steps=12)
    assert {(len(seed), len(test)) for seed, test in exported(result)} == {(n, n) for n in lengths}
    assert deepwitness.replay(result.suite).passed
