"""One run of `mutate` on a suite that holds the given tests: scoring, and then the survivors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.oracle import Oracle
from deepwitness.core.results.mutation import SURVIVED, UNEVALUATED
from deepwitness.engine.job import DEFAULT_SECONDS
from deepwitness.mutation.equivalence import obstacle_to_equivalence
from deepwitness.mutation.generated_tests import as_cases
from deepwitness.mutation.kills import Referee
from deepwitness.mutation.network import MutableNetwork, with_halving
from deepwitness.mutation.regions import SeedRegion, is_ball
from deepwitness.mutation.scoring import is_correct_seed, score_mutants
from deepwitness.mutation.survivors import GeneratedTest, Pursuit
from deepwitness.options.mutation import MutateOptions
from deepwitness.preparation.oracles import ConfiguredOracle
from deepwitness.regions.rendered import RenderedRegion
from deepwitness.reports import wording
from deepwitness.suite.mutation_record import MutationRecord
from deepwitness.suite.reader import Suite
from deepwitness.suite.records import Case

FEWEST_SEEDS = 20
"""With fewer correct seeds than this, an error rate says little."""
ShowProgress = Callable[[str, float], None]
"""Shows what is being done, and the share of it that is finished."""


@dataclass(frozen=True)
class Outcome:
    record: MutationRecord
    stop_reason: str
    tests: list[GeneratedTest] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    """The generated tests as they are to be stored."""


def run_mutants(
    network: MutableNetwork,
    suite: Suite,
    region: int | None,
    options: MutateOptions,
    budget: Budget,
    show: ShowProgress,
) -> Outcome:
    """Decide as many of the suite's mutants as the budget allows. Ctrl-C only ends that early."""
    assert suite.mutation is not None
    mutants = {mutant.id: mutant for mutant in suite.mutation.mutants}
    notes, pursuit, oracle = [*suite.mutation.notes, *_seed_notes(suite)], None, None
    unusable: set[int] = set()
    try:
        referee = with_halving(partial(Referee.of_suite, network, suite), network, budget)

        def score_the_rest() -> None:
            scored = score_mutants(
                referee,
                suite,
                [mutant for mutant in mutants.values() if mutant.state == UNEVALUATED],
                options.max_error_rate,
                budget,
                lambda share: show("running the tests on the mutants", share),
                unusable,
            )
            for mutant in scored:
                mutants[mutant.id] = mutant

        with_halving(score_the_rest, network, budget)
        states, stop_reason = {mutant.state for mutant in mutants.values()}, "complete"
        if UNEVALUATED in states:
            stop_reason = budget.stop_reason or "budget"
        elif SURVIVED in states and region is not None and not options.score_only:
            if found := _region_and_oracle(network, suite, region, options.trust, notes):
                around, oracle = found
                first_id = len(suite.cases) + 1
                start = partial(Pursuit, referee, around, mutants, first_id, options.random_seed)
                pursuit = with_halving(start, network, budget)
                if options.budget is None and options.max_steps is None:
                    budget.seconds = budget.elapsed + DEFAULT_SECONDS
                stop_reason = pursuit.run(budget, lambda share: show("pursuing survivors", share))
        elif SURVIVED in states and not options.score_only:
            notes.append("Pass --eps to generate tests for the survivors, and to try proofs.")
    except KeyboardInterrupt:
        stop_reason = "interrupted"
    if unusable:
        notes.append(
            f"Warning: {len(unusable):,} of the {len(suite.cases):,} tests can kill no mutant. "
            f"{network.model.source.runtime} gives them no answer, or another one than "
            "deepwitness's copy of the model does."
        )
    record = replace(suite.mutation, mutants=list(mutants.values()), notes=notes)
    if pursuit is None:
        return Outcome(record, stop_reason)
    cases = as_cases(pursuit.tests, suite, network.model, pursuit.around, oracle)
    return Outcome(replace(record, region=region), stop_reason, pursuit.tests, cases)


def _region_and_oracle(
    network: MutableNetwork, suite: Suite, region: int, trust: bool, notes: list[str]
) -> tuple[SeedRegion, Oracle | None] | None:
    """Return where new tests may lie and what judges them, or else add a note on why none can."""
    no_search = "Warning: no tests were generated, and no proofs were tried, because"
    try:
        around = SeedRegion.of(suite, region, trust)
        configured = ConfiguredOracle.of_suite(suite, network.model, None, None, trust)
    except InputError as error:
        needs_trust = " Pass --trust if you trust it." if "--trust" in str(error) else ""
        notes.append(f"{no_search} {first_line(error)}{needs_trust}")
        return None
    if is_ball(suite.regions[region]) and not suite.regions[region]["effective_radius"]:
        # Every survivor would be equivalent there, and any test set would score 100 %.
        notes.append(f"{no_search} a radius of 0 leaves only the seeds.")
        return None
    if suite.regions[region].get("random"):
        notes.append(f"{no_search} a relation of the suite is random.")
        return None
    if isinstance(around.region, RenderedRegion) and around.region.moves_labels(suite.task):
        notes.append(f"{no_search} the suite's region moves the labels.")
        return None
    if obstacle := obstacle_to_equivalence(network, around):
        notes.append(f"No mutant can be proved equivalent, because {obstacle}.")
    return around, None if configured is None else configured.oracle


def _seed_notes(suite: Suite) -> list[str]:
    if (correct := sum(map(is_correct_seed, suite.cases.values()))) >= FEWEST_SEEDS:
        return []
    return [
        f"With {wording.count(correct, 'correct seed')}, the error rates say little about which "
        "mutants are trivial."
    ]
