"""Checking a suite's proofs by their certificates, or else by making them again.

A proof with a criterion says that requirements are unreachable, and one without says that seeds are
robust. Either needs the model as a *graph* of known operators. A *goal* states a requirement as a
range of one neuron's value.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from deepwitness.bounds import intervals
from deepwitness.core.answers import object_array
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.patches import PATCH, stored_frames
from deepwitness.core.region import Ball
from deepwitness.core.task import LinearTask
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.preparation.criteria import CriteriaSet
from deepwitness.replays.certificates import ProofChecks
from deepwitness.replays.pair_proofs import unproved_pairs
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import PAIR_BOUNDS, Proof
from deepwitness.verification.goals import ReachabilityProver
from deepwitness.verification.neuron_bounds import TIGHT_AGAIN
from deepwitness.verification.pixels.attempt import PixelAttempt
from deepwitness.verification.pixels.progress import (
    FINDING,
    GIVEN_UP,
    PROVED,
    PixelProgress,
    pixel_counts,
)
from deepwitness.verification.pixels.prover import MOST_TRIES, PixelProver
from deepwitness.verification.radius_brackets import ATTEMPTS, Surroundings
from deepwitness.verification.robustness import NORMS
from deepwitness.verification.seed_graphs import SeedGraphs
from deepwitness.verification.stepwise import METHOD as BRANCH_AND_BOUND


def check_proofs(suite: Suite, criteria_set: CriteriaSet, checks: ProofChecks) -> Iterator[str]:
    """Yield a problem for each stored proof that does not hold, and count the others."""
    model = criteria_set.model
    only_seeds = all(proof.criterion is None for proof in suite.proofs)
    if not isinstance(model, GraphModel) and not only_seeds:
        yield "the model does not fit the graph, so its proofs cannot be made again"
        return
    if isinstance(model, GraphModel) and model.low_precision and suite.proofs:
        yield f"the model computes in {model.low_precision}, for which no proof holds"
        return
    yield from _check_pixels(suite, model)
    # Proofs about the same criterion and seeds are made again together, on their joint budget.
    alike: dict[object, list[Proof]] = defaultdict(list)
    for proof in suite.proofs:
        alike[proof.criterion, proof.method, proof.region, proof.seeds.tobytes()].append(proof)
    for proofs in alike.values():
        first = proofs[0]
        seeds = suite.lazy_batch(first.seeds.tolist())
        frames = stored_frames([suite.cases[seed].details for seed in first.seeds.tolist()])
        region = Ball.from_description(suite.regions[first.region], seeds.inputs, frames)
        if first.method == PAIR_BOUNDS and first.criterion is not None:
            assert isinstance(model, GraphModel)
            criterion = criteria_set.criteria[first.criterion]
            if missed := unproved_pairs(model, region, criterion, proofs):
                yield _not_proved(first.method, missed)
            else:
                checks.proved_again += len(proofs)
        elif first.method not in (intervals.METHOD, *ATTEMPTS):
            yield f"a proof is by {first.method}, which is no known method"
        elif first.criterion is None:
            yield from _check_robustness(
                suite, SeedGraphs(model, seeds.context), region, proofs, checks
            )
        else:
            assert isinstance(model, GraphModel)
            ids = np.unique(np.concatenate([proof.requirements for proof in proofs]))
            goals = criteria_set.criteria[first.criterion].goals(ids)
            if missed := len(ids) - len(_unreachable(model, region, goals, proofs)):
                yield _not_proved(first.method, missed)
            else:
                checks.proved_again += len(proofs)


def _not_proved(method: str, count: int) -> str:
    return f"{method} do not prove {count} of the requirements said to be unreachable"


def _check_robustness(
    suite: Suite, graphs: SeedGraphs, region: Ball, proofs: list[Proof], checks: ProofChecks
) -> Iterator[str]:
    seeds = proofs[0].seeds.tolist()
    expected = np.array([suite.cases[seed].expected for seed in seeds])
    # Of the proofs that let the same features change, the widest implies the others.
    widest = {
        str(p.details.get("features")): p
        for p in sorted(proofs, key=lambda p: p.details.get("radius", np.inf))
    }
    for proof in proofs:
        if proof.certificate is None and proof is not widest[str(proof.details.get("features"))]:
            continue
        around = Surroundings(graphs, region, expected, proof.details.get("features"))
        radius, work = proof.details.get("radius", region.radius), proof.details.get("work", 0)
        for index, seed in enumerate(seeds):
            if proof.certificate is not None:
                if fault := _certificate_fault(around, index, radius, proof.certificate, checks):
                    yield f"the certificate that case {seed} is robust fails: {fault}"
                continue
            # Any sound method confirms a claim, and branch and bound is the tightest.
            methods = dict.fromkeys([proof.method, BRANCH_AND_BOUND])
            if any(around.proves(index, radius, m, Budget.to_repeat(work)) for m in methods):
                checks.proved_again += 1
            else:
                yield f"{proof.method} do not prove that case {seed} is robust"


def _certificate_fault(
    around: Surroundings, seed: int, radius: float, certificate: bytes, checks: ProofChecks
) -> str | None:
    model = around.graphs.get(seed)
    if model is None or model.low_precision:
        return "the model has no graph for which a proof holds"
    if around.region.norm == PATCH or not isinstance(model.task, LinearTask):
        return "the checker knows no such claim"
    return checks.fault(around.problem(seed, radius), certificate)


def _check_pixels(suite: Suite, model: LoadedModel) -> Iterator[str]:
    """Prove again the single pixels of a segmenter that the suite says keep their classes."""
    records = suite.findings.get(FINDING, {})
    seeds = {str(suite.row(seed)): seed for seed in suite.seeds}
    for row, record in records.items():
        seed = seeds.get(row)
        if seed is None or seed.region is None:
            yield f"pixels of row {row} are said to be proved, but it is no seed with a region"
            continue
        batch = suite.batch([seed.id])
        region = Ball.from_description(suite.regions[seed.region], batch.inputs)
        graphs = SeedGraphs(model, batch.context)
        around = Surroundings(graphs, region, object_array([seed.expected]))
        graph = graphs.get(0)
        prover = graph and not graph.low_precision and around.pixel_prover(0, region.radius)
        claimed = pixel_counts({row: record}, []).proved
        if missed := claimed - (_proved_again(prover, record) if prover else 0):
            yield f"{missed:,} of the pixels of case {seed.id} that are said to be proved are not"


def _proved_again(prover: PixelProver, record: dict[str, Any]) -> int:
    """Work on only the pixels that a record holds, and return how many of them are proved."""
    is_claimed = PixelProgress.of(prover.claims, record).states == PROVED
    prover.progress.states[~is_claimed] = GIVEN_UP
    for candidates in PixelAttempt(prover, MOST_TRIES).run(Budget.to_repeat(record["work"])):
        candidates.confirmed[:] = True
    return prover.progress.count(PROVED)


def _unreachable(model: GraphModel, region: Ball, goals: Goals, proofs: list[Proof]) -> Array:
    """Return the requirements that are proved again. Branch and bound tries those that intervals
    miss."""
    if proofs[0].method == intervals.METHOD or not len(goals):
        proved = intervals.IntervalProof(model, region, len(region.centres), goals).finish()
        missed = goals[~np.isin(goals.requirement, proved)]
        if not len(missed) or region.norm not in NORMS:
            return proved
        return np.union1d(proved, _by_branching(model, region, missed, proofs))
    return _by_branching(model, region, goals, proofs)


def _by_branching(model: GraphModel, region: Ball, goals: Goals, proofs: list[Proof]) -> Array:
    work = sum(proof.details.get("work", 0) for proof in proofs)
    is_missed = np.ones(len(goals), dtype=bool)
    # A proof does not say which prover made it. Bisections may use up the budget on what branch and
    # bound had proved with ease, so that gets a second try without them.
    for tight_effort in TIGHT_AGAIN, None:
        budget, missed = Budget.to_repeat(work), np.flatnonzero(is_missed)
        prover = ReachabilityProver(model, region, goals[missed], budget, Budget(), tight_effort)
        for candidates in prover.search():
            if candidates is None and budget.expired:
                break
        is_missed[missed[prover.proved]] = False
        if not prover.has_bisected:
            break
    return np.asarray(goals.requirement[~is_missed])
