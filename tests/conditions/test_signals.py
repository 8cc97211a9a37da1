"""Conditions on tables, series, audio and texts, and what every condition must keep to."""

import json
import pickle
import re
import wave
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.choice import GROUPS, choose_conditions
from deepwitness.conditions.chosen import Conditions
from deepwitness.core.audio import recording
from deepwitness.core.errors import InputError
from deepwitness.core.radius import UNLIMITED
from deepwitness.core.text import decode
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.data.tables.constraints import Constraints
from deepwitness.data.tables.estimator_inputs import EstimatorInputs
from deepwitness.preparation.balls import ball_around

RATE = 8000


def frame(rows=400):
    rng = np.random.default_rng(0)
    return pandas.DataFrame(
        {
            "income": rng.normal(5e4, 1e4, rows),
            "ratio": rng.normal(0, 0.01, rows),
            "age": rng.integers(18, 80, rows),
            "weight": rng.normal(70, 9, rows),
            "job": rng.choice(["clerk", "cook", "nurse"], rows, p=[0.2, 0.6, 0.2]),
        }
    )


def table():
    return load_data(frame(), Reading(constraints=Constraints(frozen=["weight"])))


def series(channels_first=False):
    values = np.random.default_rng(0).normal(size=(20, 100, 3)) * [1, 10, 100]
    values = values.transpose(0, 2, 1) if channels_first else values
    return load_data(values, Reading(constraints=Constraints(frozen=["1"])))


def sounds(rate=RATE):
    """Two tones of 440 and 3,000 Hz, in recordings of three lengths."""
    Path("sounds").mkdir(exist_ok=True)
    for index, length in enumerate((4000, 3001, 500)):
        angles = 2 * np.pi * np.arange(1, length + 1) / RATE
        with wave.open(f"sounds/{index}.wav", "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            samples = 3000 * (np.sin(440 * angles) + np.sin(3000 * angles))
            file.writeframes(samples.astype("<i2").tobytes())
    return load_data(Path("sounds"), Reading(rate=rate))


def texts():
    return load_data(["this wonderful picture is not about anything serious " * 20, "it is"])


def pictures():
    return load_data(np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8))


def changed(data, name, severity):
    conditions, _ = choose_conditions([name], data)
    batch = data.batch()
    result = conditions.apply(batch, conditions.severities(name, severity, batch))
    return batch.numpy().astype(float), result.numpy().astype(float)


@pytest.mark.parametrize("make", [table, series, sounds, texts, pictures])
def test_every_condition_is_valid_repeatable_and_documented(make):
    data = make()
    conditions, _ = choose_conditions(["camera", "geometry"] if make is pictures else ["all"], data)
    seeds, rows = data.batch(0, 20), np.arange(min(len(data), 20))
    ball = None if data.is_text else ball_around(data, UNLIMITED)[0]
    stored = {"low": 0, "high": 0x10FFFF, "levels": None} if ball is None else ball.describe()
    restored = Conditions.from_description(json.loads(json.dumps(stored | conditions.describe())))
    page = (Path(__file__).parents[2] / "docs/reference/conditions.md").read_text()
    for name in conditions.names:
        assert torch.equal(conditions.apply(seeds, conditions.severities(name, 0, seeds)), seeds)
        for severity in (0.01, 2.5, 5):
            severities = conditions.severities(name, severity, seeds)
            result = conditions.apply(seeds, severities)
            assert ball is None or ball.contains(result, rows).all(), name
        assert not torch.equal(result, seeds), name
        for other in (restored, pickle.loads(pickle.dumps(conditions))):
            assert torch.equal(other.apply(seeds[[1, 0]], severities[[1, 0]]), result[[1, 0]])
        strengths = " | ".join(conditions.strength(name, severity) for severity in range(1, 6))
        assert re.search(rf"`{name}` \|.* {re.escape(strengths)} \|", page), name


def test_the_reference_has_every_condition_and_imagenet_cs_strengths():
    pytest.importorskip("imagecorruptions")
    page = (Path(__file__).parents[2] / "docs/reference/conditions.md").read_text()
    assert all(f"| `{name}` |" in page for name in CONDITIONS.names())
    conditions, _ = choose_conditions(["all"], pictures())
    for name in GROUPS["imagenet-c"] + GROUPS["imagenet-c-extra"]:
        strengths = " | ".join(conditions.strength(name, severity) for severity in range(1, 6))
        assert f"`{name}` | {strengths} |" in page


def test_faults_of_a_table_scale_with_each_columns_spread():
    before, after = changed(table(), "noise", 3)
    assert ((after - before).std(0) / before.std(0))[:3] == pytest.approx(0.2, rel=0.12)
    assert np.array_equal(after[:, 3:], before[:, 3:])
    before, after = changed(table(), "drift", 3)
    assert np.median(np.abs(after - before), 0)[:2] == pytest.approx(0.4 * before.std(0)[:2], 1e-3)
    before, after = changed(table(), "clipping", 4)
    assert after.max(0)[:2] == pytest.approx((np.median(before, 0) + before.std(0))[:2], 1e-3)
    before, after = changed(table(), "wrong_categories", 5)
    assert (after != before).any(1).mean() == pytest.approx(0.3, abs=0.06)


def test_a_missing_value_is_imputed_for_a_model_that_takes_only_numbers():
    before, after = changed(table(), "missing_values", 5)
    lost = after[:, 0] != before[:, 0]
    assert lost.mean() == pytest.approx(0.5, abs=0.07)
    assert after[lost, 0] == pytest.approx(np.median(before[:, 0]))
    assert (after[(after[:, 4:] != before[:, 4:]).any(1), 4:] == [0, 1, 0]).all()


def test_a_missing_value_stays_missing_for_an_estimator_whose_data_has_some():
    cells = frame()[["income", "age"]]
    cells.loc[:9, "income"] = np.nan
    data = load_data(cells, Reading(estimator=EstimatorInputs(names=("income", "age"), width=2)))
    income = data.columns[0]
    _, after = changed(data, "missing_values", 5)
    assert np.mean([income.cell(row[:2]) == "" for row in after]) == pytest.approx(0.5, abs=0.07)
    before, after = changed(data, "noise", 5)
    assert np.array_equal(after[:10, :2], before[:10, :2])


def test_a_table_with_nothing_to_change_is_refused():
    data = load_data(frame(), Reading(constraints=Constraints(frozen=["*"])))
    with pytest.raises(InputError, match="no condition suits"):
        choose_conditions([], data)


@pytest.mark.parametrize("channels_first", [False, True])
def test_faults_of_a_series_follow_its_steps_and_channels(channels_first):
    def of(name, severity):
        pair = changed(series(channels_first), name, severity)
        return [values.transpose(0, 2, 1) if channels_first else values for values in pair]

    before, after = of("drift", 3)
    shifts = np.median(np.abs(after - before), 0) / before.std((0, 1))
    assert shifts[[49, 99]] == pytest.approx(np.array([[0.2, 0, 0.2], [0.4, 0, 0.4]]), abs=1e-3)
    before, after = of("missing_values", 4)
    lost = (after != before)[:, 1:]
    assert lost[..., 0].mean() == pytest.approx(0.3, abs=0.04)
    assert np.array_equal(after[:, 1:][lost], after[:, :-1][lost])
    before, after = of("delay", 3)
    assert np.array_equal(after[:, 10:, 2], before[:, :-10, 2])
    before, after = of("stuck_sensor", 3)
    assert ((after != before).sum((1, 2)) == 20).all()


@pytest.mark.parametrize("rate", [RATE, None])
def test_audio_keeps_its_length(rate):
    data = sounds(rate)
    for name in choose_conditions([], data)[0].names:
        for before, after in zip(*changed(data, name, 5), strict=True):
            assert len(recording(after)) == len(recording(before)), name


def test_faults_of_audio_have_the_strengths_that_they_state():
    def first(name, severity):
        return [values[0, :4000] for values in changed(sounds(), name, severity)]

    def decibels(louder, softer):
        return 20 * np.log10(np.linalg.norm(louder) / np.linalg.norm(softer))

    for name in ("noise", "hum"):
        before, after = first(name, 3)
        assert decibels(before, after - before) == pytest.approx(10, abs=0.01)
    assert decibels(*first("low_volume", 3)) == pytest.approx(20, abs=0.01)
    before, after = first("clipping", 2)
    assert np.abs(after).max() == pytest.approx(np.abs(before).max() / 2, rel=1e-3)
    before, after = (np.abs(np.fft.rfft(values)) for values in first("muffling", 2))
    assert (after / (before + 1e-9))[[220, 1500]] == pytest.approx([1, 0.5**0.5], abs=0.01)


def test_typos_strike_the_stated_share_of_words_and_spare_function_words():
    before, after = (decode(values) for values in changed(texts(), "typos", 5))
    pairs = list(zip(before[0].split(), after[0].split(), strict=True))
    mistyped = [word for word, typed in pairs if word != typed]
    assert set(mistyped) == {"wonderful", "picture", "anything", "serious"}
    assert len(mistyped) == pytest.approx(40, abs=12)
    assert after[1] == "it is"
