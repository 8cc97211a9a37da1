"""Model extraction, which copies a model through its answers (Yu et al., CloudLeak, 2020).

A small *substitute* network is trained on the model's answers to more and more queries. The
strategy `random` asks about plain inputs of the data. `cloudleak` asks about those that the
substitute is least sure of, moved onto its decision boundary. `job` holds the model and the data.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import per_row
from deepwitness.core.model import Access
from deepwitness.core.rates import rate_of
from deepwitness.core.risk_results import Rate
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, RiskOutcome
from deepwitness.risks.parts.training import SmallNetwork, train_small_network

HELD_OUT = 2000
"""Up to this many inputs are never queried, and measure how well the copy agrees."""
FIRST_QUERIES = 100
"""The first copy is trained after this many queries, and each later one after twice as many."""
CANDIDATES = 10_000
"""The number of unused inputs among which `cloudleak` looks for the least certain."""
NEWTON_STEPS = 3


@risk("extraction")
def extraction(job: Assessment, *, queries: int = 3200, agreement: float = 0.9) -> RiskOutcome:
    """Measures how well a copy that is trained on the model's answers agrees with it, after at
    most `queries` queries."""
    pool, held_out = job.split(HELD_OUT)
    if len(pool) < queries:
        job.notes.append(f"The data leaves {len(pool):,} inputs for queries.")
        queries = len(pool)
    totals = sorted({min(FIRST_QUERIES * 2**k, queries) for k in range(queries.bit_length())})
    curves = {
        "cloudleak": _agreement_curve(job, pool, held_out, totals, adversarial=True),
        "random": _agreement_curve(job, pool, held_out, totals, adversarial=False),
    }
    best = max(curves, key=lambda strategy: curves[strategy][-1].value)
    rate = replace(curves[best][-1], name=f"agreement after {queries:,} queries ({best})", at=None)
    is_commonest = (
        job.predictions[held_out] == np.bincount(job.predictions[pool[:queries]]).argmax()
    )
    control = rate_of("agreement of always giving the commonest answer", is_commonest)
    # A copy passes if the low end of its interval reaches both `agreement` and the control.
    goal = max(agreement, control.high)
    passing_totals, phrases = [], []
    for strategy, curve in curves.items():
        passing = [total for total, each in zip(totals, curve, strict=True) if each.low >= goal]
        passing_totals += passing
        result = f"takes {passing[0]:,} queries" if passing else "does not get there"
        phrases.append(f"{strategy} {result}")
    finding = f"To pass {100 * agreement:g} % agreement and the control, {' and '.join(phrases)}."
    figures = {"queries": min(passing_totals, default=None)}
    return RiskOutcome(rate, control, bool(passing_totals), finding, curves, figures=figures)


def _agreement_curve(
    job: Assessment, pool: Array, held_out: Array, totals: list[int], adversarial: bool
) -> list[Rate]:
    """Return the substitute's agreement on the held-out rows after each total of queries."""
    inputs, replies, rates = job.inputs[:0], torch.zeros(0), []
    substitute = None
    for total in totals:
        count = total - len(inputs)
        if adversarial and substitute is not None:
            top_two = substitute.scores(job.inputs[pool[: max(CANDIDATES, count)]]).topk(2).values
            chosen = (top_two[:, 0] - top_two[:, 1]).argsort()[:count].numpy()
            queries = _move_to_boundary(job, substitute, job.inputs[pool[chosen]])
        else:
            chosen = np.arange(count)
            queries = job.inputs[pool[chosen]]
        pool = np.delete(pool, chosen)
        scores = job.scores(queries)[:, : job.classes]
        probabilities = scores.softmax(1) if Access.SCORES in job.model.access else scores
        inputs, replies = torch.cat([inputs, queries]), torch.cat([replies, probabilities])
        substitute = train_small_network(job, inputs, replies)
        agrees = substitute.answers(job.inputs[held_out]) == job.predictions[held_out]
        rates.append(rate_of(f"{total:,} queries", agrees, total))
    return rates


def _move_to_boundary(job: Assessment, substitute: SmallNetwork, inputs: Tensor) -> Tensor:
    """Move each input by Newton's method to where the scores of its two best classes are equal."""
    classes, width = substitute.scores(inputs).topk(2).indices, job.valid.width
    for _ in range(NEWTON_STEPS):
        with torch.enable_grad():
            points = inputs.detach().requires_grad_()
            top_two = substitute(points).gather(1, classes)
            gap = top_two[:, 0] - top_two[:, 1]
            (gradient,) = torch.autograd.grad(gap.sum(), points)
        length = gap.detach() / (gradient * width).flatten(1).square().sum(1).clamp(min=1e-12)
        inputs = job.valid.clamp(inputs - per_row(length, inputs) * gradient * width**2)
    return job.project(inputs)
