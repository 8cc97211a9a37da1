"""Membership inference, judged at low false-positive rates (Carlini et al., 2022).

A *member* is an input that the model was trained on. The attack compares the model's confidence in
an input with that of reference models, which have not seen it (Watson et al., 2022). It is chosen
on one half of the members and non-members, and measured on the other.

Confidence is the *lead*: by how much the true label's score exceeds the best other one. `job` holds
the model and the data.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import joined_on_demand, rows_on_demand
from deepwitness.core.rates import rate_of
from deepwitness.core.results.risk import Rate
from deepwitness.oracles.robustness import lead
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, RiskOutcome, exceeds, require_rows
from deepwitness.risks.parts.training import most_training_rows, run_trainer, train_small_network

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
FEWEST_ROWS, MOST_ROWS = 100, 10_000
"""The limits on the members, and on the non-members."""
FOLDS = 2
"""The inputs are split into this many parts, and each is scored by models trained on the rest."""
MOST_OVERLAP = 0.01
"""Up to this share of the rows may be in both sets by chance, as in a table of few features."""


@risk("membership", needs="train", takes="trainer")
def membership(job: Assessment, *, allowed: float = 0.01, references: int = 2) -> RiskOutcome:
    """Measures how many inputs of `--train` an attacker can recognise as training inputs, while
    rarely accusing one of the unseen data."""
    (members, member_labels), (others, other_labels) = _disjoint_sets(job)
    inputs = joined_on_demand([members, others])
    labels = torch.from_numpy(np.concatenate([member_labels, other_labels]))
    is_member = np.arange(len(inputs)) < len(members)
    confidence = lead(job.scores(inputs), labels).double().nan_to_num().numpy()
    reference = _reference_confidence(job, inputs, labels, is_member, references)
    recognised, accused = _attack(confidence, reference, is_member)
    headline = max(len(recognised) - 2, 0)  # This is 1 % false positives, if the data allows.
    rate = recognised[headline]
    rate = replace(rate, name=f"members that are found {rate.name}", at=None)
    control = replace(accused[headline], name="non-members that are accused", at=None)
    flagged, correct = exceeds(rate, control, allowed), confidence > 0
    finding = "This attack is not clearly above chance."
    if flagged:
        finding = "The model gives members away."
    finding += (
        f" The model is right on {100 * correct[is_member].mean():.1f} % of the members, and on "
        f"{100 * correct[~is_member].mean():.1f} % of the others."
    )
    series = {"members found": recognised, "non-members accused": accused}
    return RiskOutcome(rate, control, flagged, finding, series)


def _reference_confidence(
    job: Assessment, inputs: Tensor, labels: Tensor, is_member: Array, references: int
) -> Array:
    """Return each label's mean lead in models that are trained on non-members of another fold."""
    confidence = np.zeros(len(inputs))
    # Rows go to the folds in twos, so that each fold has rows of both halves of `_attack`.
    folds = np.arange(len(inputs)) // 2 % FOLDS
    for fold in np.arange(FOLDS).repeat(references):
        in_fold = folds == fold
        rows = job.rng.permutation(np.flatnonzero(~is_member & ~in_fold))[: is_member.sum()]
        scored = rows_on_demand(inputs, np.flatnonzero(in_fold))
        if job.options.trainer is None:
            network = train_small_network(job, rows_on_demand(inputs, rows), labels[rows])
            scores = network.scores(scored)
        else:
            if len(rows) > (most := most_training_rows(job)):
                rows, note = rows[:most], f"Each reference model is trained on {most:,} inputs."
                job.notes.extend({note}.difference(job.notes))
            model = run_trainer(job, inputs[rows], labels[rows].numpy(), job.draw_seed())
            scores = job.scores(scored, model)
        confidence[in_fold] += lead(scores, labels[in_fold]).numpy() / references
    return confidence


def _attack(confidence: Array, reference: Array, is_member: Array) -> tuple[list[Rate], list[Rate]]:
    """Return the best attack's true-positive and false-positive rates, at each threshold."""
    for_tuning = np.arange(len(confidence)) % 2 == 0
    negatives = for_tuning & ~is_member
    design = np.column_stack([reference, np.ones(len(reference))])
    slope = np.linalg.lstsq(design[negatives], confidence[negatives])[0][0]
    # An attack is a score that is high for members. The first is the plain confidence, and the
    # second corrects it for how easy the input is. The last finds labels that the model gets right,
    # and that the references doubt.
    wrong_penalty = np.minimum(confidence, 0) * 1e6
    attacks = [confidence, confidence - slope * reference, wrong_penalty - reference]
    recognised, accused = [], []
    for share in FALSE_POSITIVE_RATES:
        if share * negatives.sum() < 1:
            continue
        guesses = [s > np.quantile(s[negatives], 1 - share, method="higher") for s in attacks]
        best = max(guesses, key=lambda guess: guess[for_tuning & is_member].sum())
        name = f"at {100 * share:g} % false positives"
        recognised.append(rate_of(name, best[~for_tuning & is_member], share))
        accused.append(rate_of(name, best[~for_tuning & ~is_member], share))
    return recognised, accused


def _disjoint_sets(job: Assessment) -> tuple[tuple[Tensor, Array], tuple[Tensor, Array]]:
    """Return the members and the non-members with their labels, without any input that is both."""
    members, member_labels = job.training
    # Adding 0.0 turns -0.0 into 0.0, so that equal inputs have equal bytes.
    member_keys, other_keys = (
        np.array([hash((row.numpy() + 0.0).tobytes()) for row in inputs])
        for inputs in (members, job.inputs)
    )
    in_data, in_train = np.isin(member_keys, other_keys), np.isin(other_keys, member_keys)
    overlap = f"{in_train.sum():,} of the {len(in_train):,} inputs of the data are also in --train"
    if max(in_data.mean(), in_train.mean()) > MOST_OVERLAP:
        raise InputError(
            f"members and non-members overlap: {overlap}.\nGive data that the model has not seen."
        )
    if in_train.any():
        job.notes.append(f"Warning: {overlap}. They are left out of both.")

    def sample(inputs: Tensor, labels: Array, shared: Array, name: str) -> tuple[Tensor, Array]:
        rows = job.rng.permutation(np.flatnonzero(~shared))[:MOST_ROWS]
        require_rows(len(rows), name, FEWEST_ROWS)
        return rows_on_demand(inputs, rows), labels[rows]

    return (
        sample(members, member_labels, in_data, "--train"),
        sample(job.inputs, job.labels, in_train, job.setup.data.name),
    )
