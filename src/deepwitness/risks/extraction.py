"""Model extraction, which copies a model through its answers (Yu et al., CloudLeak, 2020).

A small *substitute* network is trained on the model's answers to more and more queries. The
strategy `random` asks about plain inputs of the data. `cloudleak` makes adversarial examples on
the substitute, and asks about those that it is least sure of. `job` holds the model and the data.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.lazy_inputs import in_pieces, rows_on_demand
from deepwitness.core.model import Access
from deepwitness.core.rates import rate_of
from deepwitness.core.results.risk import Rate
from deepwitness.risks import risk
from deepwitness.risks.parts.assessment import Assessment, RiskOutcome
from deepwitness.risks.parts.feature_fool import feature_fool
from deepwitness.risks.parts.training import SmallNetwork, train_small_network

HELD_OUT = 2000
"""Up to this many inputs are never queried, and measure how well the copy agrees."""
FIRST_QUERIES = 100
"""The first copy is trained after this many queries, and each later one after twice as many."""
CANDIDATES = 10_000
"""The number of unused inputs among which `cloudleak` looks for the least certain."""
EXAMPLES_PER_QUERY = 2
"""`cloudleak` makes this many adversarial examples for each one that it asks about."""
BATCH = 256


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
    substitute, unseen = None, rows_on_demand(job.inputs, held_out)
    for total in totals:
        count = total - len(inputs)
        if adversarial and substitute is not None:
            candidates = rows_on_demand(job.inputs, pool[: max(CANDIDATES, count)])
            chosen, queries = _uncertain_queries(job, substitute, candidates, count)
        else:
            chosen = np.arange(count)
            queries = job.inputs[pool[chosen]]
        pool = np.delete(pool, chosen)
        scores = job.scores(queries)[:, : job.classes]
        probabilities = scores.softmax(1) if Access.SCORES in job.model.access else scores
        inputs, replies = torch.cat([inputs, queries]), torch.cat([replies, probabilities])
        substitute = train_small_network(job, inputs, replies)
        agrees = substitute.answers(unseen) == job.predictions[held_out]
        rates.append(rate_of(f"{total:,} queries", agrees, total))
    return rates


def _uncertain_queries(
    job: Assessment, substitute: SmallNetwork, inputs: Tensor, count: int
) -> tuple[Array, Tensor]:
    """Return the `count` least certain of FeatureFool's examples, and their sources' indices.

    The sources are the least certain inputs. Each one's guide is a random input that the substitute
    gives the source's second-best class, if there is any.
    """
    scores = substitute.scores(inputs)
    sources = _least_certain(scores, EXAMPLES_PER_QUERY * count)
    answers, rivals = scores.argmax(1).numpy(), scores[sources].topk(2).indices[:, 1].numpy()
    guides = sources.copy()
    for rival in np.intersect1d(rivals, answers):
        needing = rivals == rival
        guides[needing] = job.rng.choice(np.flatnonzero(answers == rival), needing.sum())
    starts, ends = (in_pieces(rows_on_demand(inputs, rows), BATCH) for rows in (sources, guides))
    batches = zip(starts, ends, strict=True)
    examples = torch.cat(
        [feature_fool(substitute.features, start, end, job.valid) for start, end in batches]
    )
    examples = job.project(examples)
    chosen = _least_certain(substitute.scores(examples), count)
    return sources[chosen], examples[chosen]


def _least_certain(scores: Tensor, count: int) -> Array:
    """Return the rows whose best class has the least probability."""
    return scores.log_softmax(1).amax(1).argsort(stable=True)[:count].numpy()
