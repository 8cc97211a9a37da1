"""Membership inference, judged at low false-positive rates (Carlini et al., 2022).

An input's confidence is compared with that of a reference model, which has not seen it (Watson et
al., 2022). The attack is chosen on one half of both sets, and measured on the other.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.rates import rate_of
from deepwitness.core.risk_results import Rate
from deepwitness.oracles.robustness import lead
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessed, Assessment, exceeds, require_rows
from deepwitness.risks.parts.training import learn, train

FALSE_POSITIVES = (0.001, 0.01, 0.1)
MOST, FEWEST, FOLDS = 10_000, 100, 2
OVERLAP = 0.01
"""Up to this share of equal rows is chance, as in a table of few features."""


@risk("membership", needs="train", takes="trainer")
def membership(job: Assessment, *, allowed: float = 0.01, references: int = 2) -> Assessed:
    """How many of `--train` an attack tells from the data, which the model has not seen, while it
    accuses few of the data."""
    (members, member_labels), (strangers, labels) = _apart(job)
    inputs, truth = torch.cat([members, strangers]), torch.from_numpy(np.r_[member_labels, labels])
    is_member = np.arange(len(inputs)) < len(members)
    own = lead(job.scores(inputs), truth).double().nan_to_num().numpy()
    usual, folds = np.zeros(len(inputs)), np.arange(len(inputs)) // 2 % FOLDS
    for fold in np.arange(FOLDS).repeat(references):
        rows = job.rng.permutation(np.flatnonzero(~is_member & (folds != fold)))[: len(members)]
        scores = _reference(job, inputs[rows], truth[rows], inputs[folds == fold])
        usual[folds == fold] += lead(scores, truth[folds == fold]).numpy() / references

    choosing = np.arange(len(inputs)) % 2 == 0
    known = choosing & ~is_member
    slope = np.linalg.lstsq(np.c_[usual, np.ones(len(own))][known], own[known])[0][0]
    # The last finds labels that the model knows, and the reference doubts.
    attacks = [own, own - slope * usual, np.minimum(own, 0) * 1e6 - usual]
    found, accused = list[Rate](), list[Rate]()
    for share in (own for own in FALSE_POSITIVES if own * known.sum() >= 1):
        said = [score > np.quantile(score[known], 1 - share, method="higher") for score in attacks]
        best = max(said, key=lambda own: own[choosing & is_member].sum())
        name = f"at {100 * share:g} % false positives"
        for rates, side in ((found, is_member), (accused, ~is_member)):
            rates.append(rate_of(name, best[~choosing & side], share))
    place = max(len(found) - 2, 0)
    rate = replace(found[place], name=f"members that are found {found[place].name}", at=None)
    control = replace(accused[place], name="non-members that are accused", at=None)
    flagged = exceeds(rate, control, allowed)
    finding = (
        "The model gives members away." if flagged else "This attack is not clearly above chance."
    )
    right = [f"{100 * (own > 0)[side].mean():.1f} %" for side in (is_member, ~is_member)]
    finding += f" The model is right on {right[0]} of the members, and on {right[1]} of the others."
    return Assessed(
        rate, control, flagged, finding, {"members found": found, "non-members accused": accused}
    )


def _reference(job: Assessment, inputs: Tensor, labels: Tensor, asked: Tensor) -> Tensor:
    if job.options.trainer is None:
        return learn(job, inputs, labels).scores(asked)
    return job.scores(asked, train(job, inputs, labels.numpy(), int(job.rng.integers(2**31))))


def _apart(job: Assessment) -> list[tuple[Tensor, Array]]:
    """The members and the others, shuffled, and without any input that both have."""
    sets = job.training, (job.inputs, job.labels)
    keys = [np.array([hash((own + 0.0).tobytes()) for own in inputs.numpy()]) for inputs, _ in sets]
    shared = np.isin(keys[0], keys[1]), np.isin(keys[1], keys[0])
    words = f"{shared[1].sum():,} of the {len(keys[1]):,} inputs of the data are also in --train"
    if max(own.mean() for own in shared) > OVERLAP:
        raise InputError(
            f"members and non-members overlap: {words}.\nGive data that the model has not seen."
        )
    job.notes.extend([f"Warning: {words}. They are left out of both."] * bool(shared[1].any()))
    found = []
    for (inputs, labels), both, name in zip(
        sets, shared, ("--train", job.setup.data.name), strict=True
    ):
        rows = job.rng.permutation(np.flatnonzero(~both))[:MOST]
        require_rows(len(rows), FEWEST, name)
        found.append((inputs[rows], labels[rows]))
    return found
