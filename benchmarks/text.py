"""Attacks on a published text classifier, with Transformers itself as the judge."""

import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import transformers

import deepwitness
from benchmarks.measuring import DATA, timed
from benchmarks.running import exit_if_wrong, paragraph, percent, row, sized
from deepwitness.core.text import decode

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = sized(30, 2)


def failures(result: deepwitness.AttackResult) -> tuple[np.ndarray, np.ndarray]:
    """Return the seeds of the stored failures, and the failures."""
    with tempfile.TemporaryDirectory() as folder:
        deepwitness.export(result.suite, file := Path(folder, "tests.npz"))
        with np.load(file) as arrays:
            return arrays["seed_x"][arrays["failed"]], arrays["x"][arrays["failed"]]


def show(edits: str | None, judge: transformers.Pipeline) -> list[str]:
    """Print one row, and return a sentence if Transformers does not confirm every failure."""
    result, seconds = timed(
        deepwitness.attack, MODEL, DATA / "sst2/dev.tsv", "20%", first=SENTENCES, edits=edits
    )
    confirmed, shares = set(), []
    for seed, test in zip(*map(decode, failures(result)), strict=True):
        changed = sum(a != b for a, b in zip(seed.split(), test.split(), strict=True))
        shares.append(changed / len(seed.split()))
        within = changed <= max(len(seed.split()) // 5, 1)
        if within and judge(seed)[0]["label"] != judge(test)[0]["label"]:
            confirmed.add(seed)
    queries = [each.queries for each in result.breaks]
    row(
        f"`--edits {edits}`" if edits else "the default",
        result.correct,
        len(result.breaks),
        len(confirmed),
        f"{statistics.median(queries):g}" if queries else "",
        percent(np.mean(shares), 1) if shares else "",
        f"{seconds:.0f} s",
    )
    return [] if len(confirmed) == len(result.breaks) else ["A failure was not confirmed."]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    judge = transformers.pipeline("text-classification", MODEL, device="cpu")
    paragraph(
        f"The model is {MODEL}, and the seeds are the first {SENTENCES} sentences of SST-2, with "
        f"`--eps 20%`. The judge is Transformers {transformers.__version__}."
    )
    row("edits", "correct", "broken", "confirmed", "median queries", "mean words changed", "time")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        problems = show(None, judge) + show("synonyms", judge)
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
