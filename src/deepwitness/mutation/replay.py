"""Checking a suite's mutants: every kill is run again, and every proof is made again."""

from collections.abc import Iterator

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.results.mutation import EQUIVALENT, KILLED, NetworkMutant
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.mutation.equivalence import EquivalenceProver, obstacle_to_equivalence
from deepwitness.mutation.kills import Referee
from deepwitness.mutation.network import mutable_network
from deepwitness.mutation.operators import fits
from deepwitness.mutation.regions import SeedRegion, is_ball
from deepwitness.mutation.scoring import is_classified_correctly
from deepwitness.suite.mutation_record import MutationRecord
from deepwitness.suite.reader import Suite

STRICTNESS = 0.5
"""A kill needs only this share of its tie margin here, since another machine rounds differently."""
MORE_WORK = 4
"""A proof gets this many times its work, since rounding may lead it along another path."""


def check_mutants(suite: Suite, model: LoadedModel) -> Iterator[str]:
    """Yield a problem for each claim about a mutant that does not hold on the suite's own model.

    The proofs are about every seed, so they are not checked while any is absent.
    """
    record, has_all_seeds, suite = suite.mutation, not suite.absent, suite.at_hand()
    assert record is not None
    try:
        network = mutable_network(model)
    except InputError as error:
        yield f"the mutants cannot be made again: {first_line(error)}"
        return
    referee, equivalent = Referee.of_suite(network, suite), []
    for mutant in record.mutants:
        if not fits(mutant, network.layers.get(mutant.layer)):
            yield f"mutant {mutant.id} does not fit the model's layer {mutant.layer}"
            continue
        yield from _check_kills(referee, suite, record, mutant)
        if mutant.state == EQUIVALENT:
            equivalent.append(mutant)
    if equivalent and has_all_seeds:
        yield from _check_proofs(referee, suite, record, equivalent)


def _check_kills(
    referee: Referee, suite: Suite, record: MutationRecord, mutant: NetworkMutant
) -> Iterator[str]:
    ids = list(dict.fromkeys(filter(None, [mutant.test, *mutant.class_tests])))
    are_given = [id_ <= record.given_tests for id_ in ids]
    if mutant.state == KILLED and not (ids and all(are_given)):
        yield f"mutant {mutant.id} is recorded as killed, but names no given test that kills it"
    if not all(id_ in suite.cases for id_ in ids):
        yield f"mutant {mutant.id} names a case that the suite lacks"
        return
    of_classes = [suite.cases[id_] for id_ in mutant.class_tests]
    classes = {case.observed for case in of_classes if is_classified_correctly(case)}
    if len(classes) < len(of_classes):
        yield f"the tests of the classes that mutant {mutant.id} loses are not one of each"
    size = referee.model.batch_size
    for start in range(0, len(ids), size):
        some = ids[start : start + size]
        kills = referee.kills(mutant, suite.batch(some), STRICTNESS)
        for id_, does_kill in zip(some, kills, strict=True):
            if not does_kill:
                yield f"case {id_} does not kill mutant {mutant.id}"


def _check_proofs(
    referee: Referee, suite: Suite, record: MutationRecord, mutants: list[NetworkMutant]
) -> Iterator[str]:
    prover = None
    region = record.region
    if region is not None and region in suite.regions and is_ball(suite.regions[region]):
        around = SeedRegion.of(suite, region, trust=False)
        if around.seeds and obstacle_to_equivalence(referee.network, around) is None:
            prover = EquivalenceProver(referee.network, around)
    for mutant in mutants:
        if prover is None or not prover.prove(mutant, MORE_WORK * mutant.proof_work, Budget()):
            yield f"mutant {mutant.id} is said to be equivalent, but that is not proved"
