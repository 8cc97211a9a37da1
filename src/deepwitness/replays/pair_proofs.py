"""Making proofs about the pairs of the MC/DC criteria again, to check them or to merge them.

A pair may have a test around each of two seeds. So such a proof is about all its seeds at once, and
the proofs for two sets of seeds do not add up to one for both. A proof goes in *rounds* of tighter
bounds. A *scope* holds the seeds that were tested in a region.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepwitness.core.budget import Budget
from deepwitness.core.criterion import Criterion
from deepwitness.core.lazy_inputs import joined_on_demand
from deepwitness.core.patches import stored_frames
from deepwitness.core.region import Ball, encloses
from deepwitness.criteria.mcdc import PairCriterion
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.preparation.criteria import CriteriaSet
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import PAIR_BOUNDS, Proof
from deepwitness.suite.writer import Writer
from deepwitness.verification.neuron_bounds import THOROUGH, USUAL
from deepwitness.verification.pairs.proof import PairProof


def unproved_pairs(
    model: GraphModel, region: Ball, criterion: Criterion, proofs: list[Proof]
) -> int:
    """Make these proofs about the same seeds again, and return how many of their claims fail."""
    missed = np.concatenate([proof.requirements for proof in proofs])
    if isinstance(criterion, PairCriterion) and (missed < (criterion.total or 0)).all():
        # Rounding may lead another machine to other slopes, for which more effort makes up.
        for effort in USUAL, THOROUGH:
            if len(missed):
                proof = PairProof(model, region, criterion, Budget(), effort)
                missed = missed[~proof.run(_rounds(proofs))[missed]]
    return len(np.unique(missed))


def prove_pairs_together(
    sources: Sequence[Suite],
    scopes: dict[int, set[int]],
    criteria_set: CriteriaSet,
    writer: Writer,
) -> None:
    """Store new proofs around the seeds of all suites, whose proofs name the same criteria.

    `scopes` are those of the merged suite. A proof gets as many rounds as each of the suites had.
    """
    model, searched = criteria_set.model, [source for source in sources if source.scopes]
    regions = [region for source in searched for region in source.regions.values()]
    seeds = np.array(sorted(set[int]().union(*scopes.values())))
    for index, criterion in enumerate(criteria_set.criteria):
        stored = [[p for p in source.proofs if p.criterion == index] for source in searched]
        is_proved = isinstance(criterion, PairCriterion) and stored and all(stored)
        widest = is_proved and next((r for r in regions if _encloses_all(r, regions)), None)
        if any(source.absent for source in searched):
            return  # Such a proof needs every seed, so the pairs stay open.
        if not widest or any(
            len(proof.seeds) == len(seeds) and _encloses_all(source.regions[proof.region], regions)
            for source, proofs in zip(searched, stored, strict=True)
            for proof in proofs
        ):
            continue
        assert isinstance(model, GraphModel)
        assert isinstance(criterion, PairCriterion)
        proof = PairProof(model, _around_all(searched, widest), criterion, Budget())
        if len(ids := np.flatnonzero(proof.run(min(map(_rounds, stored))))):
            region, details = writer.add_region(widest), {"rounds": proof.rounds}
            writer.add_proof(Proof(index, PAIR_BOUNDS, region, seeds, ids, details))


def _rounds(proofs: list[Proof]) -> int:
    return max(int(proof.details.get("rounds", 1)) for proof in proofs)


def _encloses_all(outer: dict[str, Any], regions: list[dict[str, Any]]) -> bool:
    return outer.get("kind") == "ball" and all(encloses(outer, inner) for inner in regions)


def _around_all(sources: Sequence[Suite], region: dict[str, Any]) -> Ball:
    """Return the region around each distinct seed of the suites."""
    known, centres, details = set[tuple[bytes, str]](), [], []
    for source in sources:
        new = []
        for seed in sorted(set[int]().union(*source.scopes.values())):
            key = source.digest(seed), str(stored_frames([source.cases[seed].details]))
            if key not in known:
                known.add(key)
                new.append(seed)
        centres.append(source.lazy_batch(new).inputs)
        details += [source.cases[seed].details for seed in new]
    return Ball.from_description(region, joined_on_demand(centres), stored_frames(details))
