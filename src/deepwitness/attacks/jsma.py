"""The Jacobian saliency map attack (Papernot et al., 2016) and its two heirs (Loison et al.,
2020)."""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest
from deepwitness.attacks.parts.moves import choose_aims
from deepwitness.attacks.parts.trial import Trial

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


def _run(trial: Trial, decrease: bool, weighted: bool, taylor: bool, logits: bool = True) -> None:
    def sides(contest: Contest) -> Tensor:
        assert contest.aims is not None
        if not logits:  # What the target's probability gains, the others lose.
            return contest.odds()[:, None]
        # Only differences of scores have a meaning, and one logit's rival is a constant.
        scores = contest.scores - contest.scores.mean(1, keepdim=True) * (
            contest.scores.shape[1] < 3
        )
        aims = contest.aims[:, None]
        weights = scores.detach().scatter(1, aims, -math.inf).softmax(1)
        weights = weights if weighted else torch.ones_like(scores).scatter(1, aims, 0)
        return torch.stack([scores.gather(1, aims)[:, 0], -(weights * scores).sum(1)], dim=1)

    choose_aims(trial)
    own = trial.state(change=trial.zeros())
    for _ in trial.steps(own.change.shape[1] // 2 + 2):
        look = trial.evaluate(own.change, sides, gradient=True)
        ends = trial.domain.lower if decrease else trial.domain.upper
        room = ends - own.change
        gains = look.gradient * (room if taylor else room.sign())[:, None]
        pairs = best_pairs(gains[:, 0], gains[:, -1], room != 0)
        changed = own.change.scatter(1, pairs, ends.gather(1, pairs))
        # An odd radius leaves room for one of the last pair.
        single = own.change.scatter(1, pairs[:, :1], ends.gather(1, pairs[:, :1]))
        changed = torch.where(trial.space.size(changed)[:, None] > trial.radius, single, changed)
        own.done = (trial.space.size(changed) > trial.radius) | (changed == own.change).all(1)
        own.change = changed


def best_pairs(helps: Tensor, hinders: Tensor, free: Tensor) -> Tensor:
    """For each row, the two free features whose sums are positive and have the largest product.

    A feature that two others outdo in both is in no such pair, which leaves few to compare. Where
    there is no pair, the two with the largest total serve.
    """
    helps, hinders = (side.masked_fill(~free, -1e30) for side in (helps, hinders))
    totals, order = helps + hinders, helps.argsort(dim=1, descending=True, stable=True)
    ranked = hinders.gather(1, order)
    before = torch.nn.functional.pad(ranked.cummax(1).values[:, :-1], (1, 0), value=-math.inf)
    second = torch.minimum(ranked, before).cummax(1).values
    wanted = ranked > torch.nn.functional.pad(second[:, :-1], (1, 0), value=-math.inf)
    chosen = order.gather(1, wanted.float().topk(int(wanted.sum(1).max())).indices)
    first, other = (
        (side[:, :, None] + side[:, None]).clamp(min=0)
        for side in (helps.gather(1, chosen), hinders.gather(1, chosen))
    )
    saliency, place = (first * other).triu(1).flatten(1).max(1)
    count = chosen.shape[1]
    pairs = chosen.gather(1, torch.stack([place // count, place % count], dim=1))
    plain = totals.topk(min(2, totals.shape[1])).indices.expand(-1, 2)
    pairs = torch.where(saliency[:, None] > 0, pairs, plain)
    return pairs.gather(1, totals.gather(1, pairs).argsort(dim=1, descending=True, stable=True))
