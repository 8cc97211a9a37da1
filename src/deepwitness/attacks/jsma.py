"""The Jacobian saliency map attack (Papernot et al., 2016) and variants (Loison et al., 2020).

For each feature, alpha is the derivative of the target's score, and beta is that of the sum of the
other scores. A feature is salient if alpha is positive and beta is negative. The `trial` runs the
model on a *change*, or perturbation, to each seed of a batch. Its `domain` holds the changes that
keep within the data's range.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import choose_targets

TRAITS = {"norms": ("l0",), "regression": False, "etsi": "4.4.2.1.5", "width": 16}


@attack("jsma", **TRAITS)
def jsma(trial: Trial, *, decrease: bool = False, logits: bool = False) -> None:
    """Raises, or with `decrease` lowers, the pair of features that most favours the target.

    The saliency is that of the probabilities, or else of the `logits`.
    """
    _run(trial, decrease, weighted=False, taylor=False, logits=logits)


@attack("wjsma", **TRAITS)
def wjsma(trial: Trial, *, decrease: bool = False) -> None:
    """Weighted JSMA: each other class counts by its probability."""
    _run(trial, decrease, weighted=True, taylor=False)


@attack("tjsma", **TRAITS)
def tjsma(trial: Trial, *, decrease: bool = False) -> None:
    """Taylor JSMA: as weighted, and each feature counts by how far it can still move."""
    _run(trial, decrease, weighted=True, taylor=True)


def _saliency_terms(outcomes: OutcomeScores, weighted: bool, logits: bool) -> Tensor:
    """Return the two losses whose gradients are alpha and -beta, or one that stands for both."""
    assert outcomes.target_labels is not None
    if not logits:  # What the target's probability gains, the others lose.
        return outcomes.log_odds()
    scores, targets = outcomes.scores, outcomes.target_labels[:, None]
    if scores.shape[1] < 3:  # A single logit's rival is a constant, which has no gradient.
        scores = scores - scores.mean(1, keepdim=True)
    if weighted:
        weights = scores.detach().scatter(1, targets, -math.inf).softmax(1)
    else:
        weights = torch.ones_like(scores).scatter(1, targets, 0)
    return torch.stack([scores.gather(1, targets)[:, 0], -(weights * scores).sum(1)], dim=1)


def _run(trial: Trial, decrease: bool, weighted: bool, taylor: bool, logits: bool = True) -> None:
    choose_targets(trial)
    state = trial.state(change=trial.zeros())
    loss = partial(_saliency_terms, weighted=weighted, logits=logits)
    for _ in trial.steps(state.change.shape[1] // 2 + 2):
        gradients = trial.evaluate(state.change, loss, gradient=True).gradient
        ends = trial.domain.lower if decrease else trial.domain.upper
        room = ends - state.change
        weights = room if taylor else room.sign()
        if logits:
            pairs = best_pairs(gradients[:, 0] * weights, gradients[:, 1] * weights, room != 0)
        else:  # Both terms are the same, so no pair is better than the best two features.
            pairs = _best_two(gradients.mul_(weights).masked_fill_(room == 0, -1e30))
        changed = state.change.scatter(1, pairs, ends.gather(1, pairs))
        if (is_outside := trial.space.size(changed) > trial.radius).any():
            # An odd radius leaves room for one of the last pair.
            single = state.change.scatter(1, pairs[:, :1], ends.gather(1, pairs[:, :1]))
            changed = torch.where(is_outside[:, None], single, changed)
            is_outside = trial.space.size(changed) > trial.radius
        state.done = is_outside | (changed == state.change).all(1)
        state.change = changed


def _best_two(values: Tensor) -> Tensor:
    return values.topk(min(2, values.shape[1])).indices.expand(-1, 2)


def best_pairs(target_gain: Tensor, others_loss: Tensor, free: Tensor) -> Tensor:
    """Return each row's most salient pair of `free` features, shape (N, 2), the stronger first.

    The arguments have shape (N, features). A pair's saliency is the product of its two sums, if
    both are positive. Where no pair has any, the two features with the largest total serve.
    """
    gain, loss = target_gain.masked_fill(~free, -1e30), others_loss.masked_fill(~free, -1e30)
    # A feature that two others outdo in both terms is in no best pair, which leaves few to compare.
    order = gain.argsort(dim=1, descending=True, stable=True)
    ranked = loss.gather(1, order)
    best_before = functional.pad(ranked.cummax(1).values[:, :-1], (1, 0), value=-math.inf)
    second_best = torch.minimum(ranked, best_before).cummax(1).values
    is_candidate = ranked > functional.pad(second_best[:, :-1], (1, 0), value=-math.inf)
    count = int(is_candidate.sum(1).max())
    candidates = order.gather(1, is_candidate.float().topk(count).indices)
    pair_gain, pair_loss = (
        (term[:, :, None] + term[:, None]).clamp(min=0)
        for term in (gain.gather(1, candidates), loss.gather(1, candidates))
    )
    saliency, index = (pair_gain * pair_loss).triu(1).flatten(1).max(1)
    pairs = candidates.gather(1, torch.stack([index // count, index % count], dim=1))
    totals = gain + loss
    pairs = torch.where(saliency[:, None] > 0, pairs, _best_two(totals))
    return pairs.gather(1, totals.gather(1, pairs).argsort(dim=1, descending=True, stable=True))
