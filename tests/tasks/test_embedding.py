"""The embedding task, against plain loops over a tiny model's embeddings."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.suite.reader import Suite
from deepwitness.tasks.embeddings import gallery as galleries
from tests.tiny_embedder import embed, embedder, nearest, tiny_embedder, write_tiny_embedder

MODEL, PICTURES, LABELS = tiny_embedder()
GALLERY, ROWS = embed(MODEL, PICTURES), np.arange(len(PICTURES))
NEIGHBOURS = np.array([nearest(GALLERY[row], GALLERY, row) for row in ROWS])
TASK = {"task": "embedding"}
BRIEFLY = {"attack": "pgd:steps=5"}
AS_THEY_ARE = nn.Flatten()
"""A model whose embeddings are its inputs."""


def attack(eps=4 / 255, labels=LABELS, **options):
    return deepwitness.attack(MODEL, PICTURES, eps, labels=labels, **TASK | BRIEFLY | options)


def stored(folder):
    """Return each case's input, the row of its seed, and whether it failed."""
    with Suite(folder) as suite:
        cases = list(suite.cases.values())
        rows = np.array([suite.row(case) for case in cases])
        return suite.inputs(suite.cases), rows, np.array([c.verdict == "failed" for c in cases])


def neighbours(model, inputs, rows):
    gallery, queries = embed(model, PICTURES), embed(model, inputs)
    return np.array(
        [nearest(query, gallery, row) for query, row in zip(queries, rows, strict=True)]
    )


def at_angles(*degrees):
    angles = np.radians(degrees)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def inspect(vectors, labels=None, **options):
    return deepwitness.inspect(AS_THEY_ARE, vectors, labels=labels, **TASK | options)


def test_the_accuracy_is_the_recall_at_one(monkeypatch):
    monkeypatch.setattr(galleries, "MOST_SIMILARITIES", 50)  # Three rows at a time.
    labels = np.roll(LABELS, 1)
    right = labels[NEIGHBOURS] == labels
    result = deepwitness.inspect(MODEL, PICTURES, labels=labels, **TASK)
    assert 0 < right.mean() < 1
    assert (result.task, result.correct) == ("embedding", right.sum())
    assert result.metrics["accuracy"] == right.mean()


def test_the_metrics_of_pairs():
    pairs = list(itertools.combinations(ROWS, 2))
    genuine = np.array([LABELS[a] == LABELS[b] for a, b in pairs])
    accepted = np.array([GALLERY[a] @ GALLERY[b] >= 0.6 for a, b in pairs])
    result = deepwitness.inspect(MODEL, PICTURES, labels=LABELS, threshold=0.6, **TASK)
    assert result.metrics == pytest.approx(
        {
            "accuracy": (genuine == accepted).mean(),
            "true_accept_rate": accepted[genuine].mean(),
            "false_accept_rate": accepted[~genuine].mean(),
        }
    )
    assert 0 < result.metrics["false_accept_rate"] < result.metrics["true_accept_rate"] < 1


@pytest.mark.parametrize("labels", [LABELS, None], ids=["labelled", "unlabelled"])
def test_a_test_fails_exactly_if_its_neighbour_changes(labels):
    result = deepwitness.test(MODEL, PICTURES, 4 / 255, labels=labels, max_steps=1, **TASK)
    inputs, rows, failed = stored(result.suite)
    found = neighbours(MODEL, inputs, rows)
    if labels is None:
        changed = found != NEIGHBOURS[rows]
    else:
        changed = (labels[found] != labels[rows]) & (labels[NEIGHBOURS] == labels)[rows]
    assert failed.any()
    assert np.array_equal(failed, changed)
    assert deepwitness.replay(result.suite, model=MODEL).passed


@pytest.mark.parametrize("labels", [LABELS, None], ids=["labelled", "unlabelled"])
def test_a_test_fails_exactly_if_a_right_pair_crosses_the_threshold(labels):
    result = attack(1 / 255, labels, threshold=0.6)
    inputs, rows, failed = stored(result.suite)
    on_seed, on_test = GALLERY[rows] @ GALLERY.T >= 0.6, embed(MODEL, inputs) @ GALLERY.T >= 0.6
    genuine = on_seed if labels is None else labels[rows, None] == labels
    assert failed.any()
    assert np.array_equal(failed, ((on_seed == genuine) & (on_test != genuine)).any(1))
    assert result.attacked_metrics["accuracy"] < result.metrics["accuracy"]
    assert deepwitness.replay(result.suite, model=MODEL).passed


def test_the_default_attack_breaks_whatever_plain_pgd_does():
    seeds, gallery = torch.from_numpy(PICTURES / 255).float(), torch.from_numpy(GALLERY).float()
    same = torch.from_numpy(LABELS[:, None] == LABELS)
    genuine = same & ~torch.eye(len(same), dtype=torch.bool)
    change, broken = torch.zeros_like(seeds), np.zeros(len(seeds), dtype=bool)
    for _ in range(40):
        change.requires_grad_()
        cosines = nn.functional.normalize(MODEL((seeds + change / 255).clamp(0, 1))) @ gallery.T
        loss = cosines.where(~same, -2).amax(1) - cosines.where(genuine, -2).amax(1)
        broken |= (loss > 0).numpy()
        change = (change + torch.autograd.grad(loss.sum(), change)[0].sign()).clamp(-2, 2).detach()
    result = attack(2 / 255, attack="auto")
    _, rows, failed = stored(result.suite)
    assert 0 < broken.sum() < len(broken)
    assert set(np.flatnonzero(broken & (LABELS[NEIGHBOURS] == LABELS))) <= set(rows[failed])
    assert result.attacked_metrics["accuracy"] == result.robust / len(seeds) <= 1 - broken.mean()


def test_a_label_with_one_input_is_left_out_of_the_accuracy():
    result = inspect(at_angles(0, 5, 10, 80, 170, 45), ["a", "a", "a", "b", "b", "c"])
    # The nearest to 80 degrees is the lone c.
    assert result.metrics == {"accuracy": 4 / 5, "macro_accuracy": (1 + 1 / 2) / 2}
    assert any("whose label no other input has (1)" in note for note in result.notes)


@pytest.mark.parametrize("labels", [[0, 1, 2], [5, 5, 5]])
def test_labels_that_could_not_judge_are_not_used(labels):
    result = inspect(at_angles(0, 10, 80), labels)
    assert result.correct is None
    assert any("The labels are not used" in note for note in result.notes)


def test_a_label_loses_a_tie():
    assert inspect(at_angles(*[30] * 4), [0, 0, 1, 1]).metrics["accuracy"] == 0


def test_an_embedding_of_zeros_is_wrong():
    vectors = np.concatenate([at_angles(0, 10, 80, 90), np.zeros((1, 2), np.float32)])
    assert inspect(vectors, [0, 0, 1, 1, 1]).metrics["accuracy"] == 4 / 5


def test_duplicates_and_ties_do_not_fail_by_themselves():
    vectors = np.concatenate([at_angles(0, 20, 20, 120, 170), 2 * at_angles(20)])
    result = deepwitness.attack(AS_THEY_ARE, vectors, 0.01, range=(-2, 2), attack="pgd", **TASK)
    assert result.robust == len(vectors)


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        (at_angles(0), {}, "among 3 or more different inputs, and the data has 1"),
        (at_angles(0, 0, 9, 9), {}, "point in only 2 ways"),
        (at_angles(0, 9, 30), {"threshold": 1.5}, "one cosine similarity"),
        (at_angles(0, 9, 30), {"threshold": [0.1, 0.2]}, "one cosine similarity"),
        (at_angles(0, 9, 30)[:, :1], {}, "one number for each input"),
        (at_angles(0, 9, 30), {"task": "embedding:gallery=x"}, "cannot be read"),
    ],
)
def test_refusals(vectors, options, message):
    with pytest.raises(InputError, match=message):
        inspect(vectors, **options)


def test_a_vector_for_each_token_is_refused():
    with pytest.raises(InputError, match="2x3 values for each input"):
        deepwitness.inspect(nn.Identity(), torch.rand(4, 2, 3), **TASK)


@pytest.mark.parametrize(("eps", "robust"), [(0.49, 1), (0.51, 0)])
def test_one_input_must_keep_matching_itself(eps, robust):
    # The point (1 - eps, eps) is the farthest by angle, and reaches 45 degrees at 0.5.
    options = {"threshold": 0.5**0.5, "range": (-2, 2)}
    result = deepwitness.attack(AS_THEY_ARE, at_angles(0), eps, attack="pgd", **options, **TASK)
    assert result.robust == robust


@pytest.mark.parametrize("labels", [LABELS, None], ids=["labelled", "unlabelled"])
def test_another_model_embeds_the_gallery_itself(labels):
    result, other = attack(labels=labels), embedder(width=20, seed=1)
    inputs, rows, _ = stored(result.suite)
    found = neighbours(other, inputs, rows)
    if labels is None:
        fails = found != found[rows]
    else:
        fails = (labels[found] != labels[rows]) & (labels[NEIGHBOURS] == labels)[rows]
    replayed = deepwitness.replay(result.suite, model=other)
    failing = {case.case - 1 for case in replayed.cases if case.state.endswith("failing")}
    # A failure is not fixed by a model that gets its seed wrong.
    assert failing == set(np.flatnonzero(fails | (fails[rows] & stored(result.suite)[2])))
    assert replayed.fixed


def test_another_model_must_keep_the_pairs_that_were_right():
    result, other = attack(1 / 255, threshold=0.6), embedder(width=20, seed=1)
    genuine = LABELS[:, None] == LABELS
    before, now = ((each @ each.T >= 0.6) == genuine for each in (GALLERY, embed(other, PICTURES)))
    cases = deepwitness.replay(result.suite, model=other).cases
    failing_seeds = {case.row for case in cases if case.case <= len(PICTURES)}
    assert failing_seeds == set(np.flatnonzero((before & ~now).any(1))) != set()


def test_a_model_with_one_embedding_fixes_nothing():
    constant = nn.Sequential(nn.Flatten(), nn.Linear(192, 5))
    constant[1].weight.data.zero_()
    replayed = deepwitness.replay(attack(labels=None).suite, model=constant)
    assert replayed.problems == ["the model gives every seed the same embedding"]


class Rounded(nn.Module):
    """Its outputs are off by a few steps of float32, as those of another machine are."""

    factor = 1 + 3e-7

    def __init__(self):
        super().__init__()
        self.model = MODEL

    def forward(self, pictures):
        return self.model(pictures) * self.factor


def test_a_job_resumes_and_combines_with_the_same_inputs_only(monkeypatch):
    def run(out, count=16, **options):
        options |= {"labels": LABELS[:count], "max_steps": 1, "out": out}
        return deepwitness.test(Rounded().eval(), PICTURES[:count], 4 / 255, **TASK | options)

    first, fewer = run("first"), run("fewer", 12)
    monkeypatch.setattr(Rounded, "factor", 1.0)
    assert run("first", resume=True).tests >= first.tests
    with pytest.raises(InputError, match="another set of inputs or labels"):
        run("fewer", resume=True)
    model = Rounded().eval()
    combined = deepwitness.combine(["first", run("second", random_seed=1).suite], model=model)
    assert deepwitness.replay(combined.suite, model=model).passed
    with pytest.raises(InputError, match="another set of inputs or labels"):
        deepwitness.combine(["first", fewer.suite], model=model)


def test_a_suite_of_cover_replays_on_its_own_model_only():
    result = deepwitness.cover(MODEL, PICTURES, labels=LABELS, **TASK)
    assert deepwitness.replay(result.suite, model=MODEL).passed
    with pytest.raises(InputError, match="has to embed all 16 inputs"):
        deepwitness.replay(result.suite, model=embedder(seed=1))


def test_from_files_to_exported_labels():
    result = deepwitness.attack(*write_tiny_embedder(Path()), "4/255", **TASK | BRIEFLY)
    assert result.metrics["accuracy"] == (LABELS[NEIGHBOURS] == LABELS).mean()
    assert re.search(r"Nearest to \S+\.png \(\w+\), not to ", result.report.read_text("utf-8"))
    assert deepwitness.replay(result.suite).passed
    with np.load(deepwitness.export(result.suite, "tests.npz").file) as exported:
        assert np.array_equal(exported["y"], LABELS[stored(result.suite)[1]])


def test_a_selection_counts_errors_and_writes_labels():
    labels = np.where(ROWS == 0, 1, LABELS)
    wrong = labels[NEIGHBOURS] != labels
    result = deepwitness.select(MODEL, PICTURES, labels=labels, top=5, out="top.npz", **TASK)
    assert (result.errors, result.errors_selected) == (wrong.sum(), wrong[result.rows].sum())
    with np.load("top.npz") as written:
        assert np.array_equal(written["y"], labels[result.rows])
