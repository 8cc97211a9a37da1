"""Attacks on a published speech recogniser, with Transformers itself as the judge.

It needs espeak-ng on the path.
"""

import statistics
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import deepwitness
from benchmarks.measuring import timed
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from benchmarks.text import failures
from deepwitness.core.audio import END_MARK, recording

MODEL = "facebook/wav2vec2-base-960h"
PHRASES = "open the door", "turn the light on", "what time is it", "call my mother", "stop the car"
SPOKEN = PHRASES[: sized(None, 1)]
STEPS = 60


def speak(folder: Path) -> Path:
    folder.mkdir()
    for words in SPOKEN:
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "140", "-w", file := folder / f"{words}.wav", words],
            check=True,
        )
        rate, samples = wavfile.read(file)
        wavfile.write(
            file, 16000, (0.8 * resample_poly(samples.astype(float), 16000, rate)).astype(np.int16)
        )
    return folder


@torch.no_grad()
def transcripts(recordings) -> list[str]:
    model = transformers.AutoModelForCTC.from_pretrained(MODEL)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    inputs = (
        processor(recording(samples), sampling_rate=16000, return_tensors="pt")
        for samples in recordings
    )
    return [processor.decode(model(**features).logits[0].argmax(1)) for features in inputs]


def show(recordings: Path, decibels: int) -> list[str]:
    """Print one row, and return a sentence if Transformers does not confirm every failure."""
    result, seconds = timed(deepwitness.attack, MODEL, recordings, f"{decibels}dB", max_steps=STEPS)
    name, broken = f"{decibels} dB", f"{len(result.breaks)} of {result.inputs}"
    if not result.breaks:
        row(name, broken, "", "", "", f"{seconds:.0f} s", "")
        return []
    seeds, tests = failures(result)
    loudness = np.linalg.norm(seeds, axis=1)
    noise = np.random.default_rng(0).normal(size=seeds.shape) * (seeds != 0) * (seeds != END_MARK)
    noise *= (loudness * 10 ** (-decibels / 20) / np.linalg.norm(noise, axis=1))[:, None]
    before, after, noisy = (np.array(transcripts(x)) for x in (seeds, tests, seeds + noise))
    ratios = 20 * np.log10(loudness / np.linalg.norm(tests - seeds, axis=1))
    confirmed = int(((before != after) & (ratios >= decibels - 1e-3)).sum())
    queries = f"{statistics.median(each.queries for each in result.breaks):g}"
    example = f"{before[0]} becomes {after[0]}"
    row(name, broken, confirmed, (before != noisy).sum(), queries, f"{seconds:.0f} s", example)
    if confirmed == len(seeds) and deepwitness.replay(result.suite).passed:
        return []
    return [f"A failure at {name} was not confirmed, or did not replay."]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    paragraph(
        f"The model is {MODEL}, and the seeds are {len(SPOKEN)} phrases spoken by espeak-ng, with "
        f"`--max-steps {STEPS}`. The judge is Transformers {transformers.__version__}."
    )
    found = "broken", "confirmed", "changed by random noise as loud"
    row("signal-to-noise ratio", *found, "median queries", "time", "example")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        recordings = speak(Path("speech"))
        problems = [
            problem for ratio in sized((30, 50), (30,)) for problem in show(recordings, ratio)
        ]
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
