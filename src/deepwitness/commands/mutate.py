"""The command `mutate`, which plants faults in a network and counts those that tests detect."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import to_numpy
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.precision import plain_torch
from deepwitness.core.results.base import Interrupted
from deepwitness.core.results.mutation import OPERATORS, MutationResult, NetworkMutant
from deepwitness.criteria import CRITERIA
from deepwitness.mutation.given_tests import GivenTests, from_data, from_suite
from deepwitness.mutation.kills import USUAL_SEEDS
from deepwitness.mutation.network import MutableNetwork
from deepwitness.mutation.operators import draw_mutants
from deepwitness.mutation.run import Outcome, run_mutants
from deepwitness.options.declaration import command
from deepwitness.options.mutation import MutateOptions
from deepwitness.options.values import parse_names
from deepwitness.reports import mutation as reports
from deepwitness.reports.destinations import out_folder, refuse_overwriting
from deepwitness.reports.duration import ReportDuration
from deepwitness.reports.terminal import Terminal
from deepwitness.suite.codec import encode_inputs
from deepwitness.suite.database import is_suite
from deepwitness.suite.mutation_record import MutationRecord
from deepwitness.suite.reader import Suite
from deepwitness.suite.writer import exclusive, package_versions, writing


@command(MutateOptions)
@plain_torch()
def mutate(options: MutateOptions) -> MutationResult:
    """Make mutants of the model with DeepMutation's operators, and count those that tests kill.

    `data` is as for `test`, or a suite of this model. Within `eps` of the seeds, or in the suite's
    own region, a survivor is then proved equivalent or killed by a generated test. Without `budget`
    or `max_steps`, every mutant is evaluated, and the survivors get a minute.
    """
    operators = _operators(options)
    CRITERIA.choose_all(options.criterion_names)  # A mistyped name should not wait for the model.
    refuse_overwriting(options.out)
    terminal = Terminal(options.verbose)
    with _given_tests(options) as given:
        mutants = _mutants(given.network, operators, options)
        folder = out_folder(options.out)
        with exclusive(folder):
            _run(given, mutants, folder, options, terminal)
    with Suite(folder, is_fresh=True) as suite:
        result = reports.summarise(suite)
        reports.write_report(suite)
        reports.show(suite, result, terminal)
    if result.stop_reason == "interrupted":
        raise Interrupted(result)
    return result


def _operators(options: MutateOptions) -> list[str]:
    if options.operators is None:
        return list(OPERATORS)
    names = [name.lower() for name in parse_names(options.operators)]
    for name in names or [""]:
        if name not in OPERATORS:
            raise unknown_name("mutation operator", name, OPERATORS)
    return names


@contextmanager
def _given_tests(options: MutateOptions) -> Iterator[GivenTests]:
    if is_suite(options.data):
        with Suite(options.data) as suite:
            yield from_suite(options, suite)
    else:
        yield from_data(options)


def _mutants(
    network: MutableNetwork, operators: list[str], options: MutateOptions
) -> list[NetworkMutant]:
    layers, share = list(network.layers.values()), options.mutation_rate / 100
    if mutants := draw_mutants(layers, operators, options.mutants, share, options.random_seed):
        return mutants
    fitting = [name for name in OPERATORS if any(layer.takes(name) for layer in layers)]
    raise InputError(
        f"{network.model.source.name} has no layer to which {' or '.join(operators)} applies.\n"
        f"Choose --operators among {','.join(fitting)}."
    )


def _run(
    given: GivenTests,
    mutants: list[NetworkMutant],
    folder: Path,
    options: MutateOptions,
    terminal: Terminal,
) -> None:
    """Store the given tests with unevaluated mutants, and then what becomes of those."""
    model, radius, notes = given.network.model, options.radius, list(given.notes)
    if len(mutants) < options.mutants:
        notes.append(
            f"The model has no more than {len(mutants):,} distinct mutants of these kinds."
        )
    settings = options.recorded() | package_versions()
    settings |= {"operators": ",".join(_operators(options)), "radius_text": radius and radius.text}
    with writing(folder, "mutate", settings, resume=False) as writer, writer.batch():
        region = given.store(writer)
        classes = model.classes if model.task.has_classes else None
        record = MutationRecord(
            mutants=mutants, given_tests=writer.next_case - 1, classes=classes, notes=notes
        )
        writer.describe(mutation=record.describe())

    with Suite(folder, is_fresh=True) as suite:
        if suite.absent:
            given.supply(suite)
        reports.show_setup(suite, region, terminal)
        # A mutant that survives a sample of the tests says nothing about all of them.
        seconds = 0 if given.is_sample else options.budget
        budget = Budget(seconds, options.max_steps, limit=given.time_limit)
        budget.limit.reserve = partial(ReportDuration(values=0).seconds, len(suite.cases), 0, 0)
        with reports.progress() as show:
            outcome = run_mutants(given.network, suite, region, options, budget, show)

    with writing(folder, "mutate", settings, resume=True) as writer, writer.batch():
        # These seeds are read from their data, so the closed suite still has them.
        for seed in sorted(suite.referred if options.store_seeds else _evidence(suite, outcome)):
            writer.set_input(seed, encode_inputs(suite.inputs([seed]))[0])
        if outcome.tests:
            inputs = np.concatenate([to_numpy(test.batch.inputs) for test in outcome.tests])
            writer.add_cases(outcome.cases, inputs)
        writer.describe(mutation=outcome.record.describe())
        writer.update_run(budget.steps, budget.elapsed, outcome.stop_reason)


def _evidence(suite: Suite, outcome: Outcome) -> frozenset[int]:
    """Return the referred seeds that a replay needs in order to check the kills."""
    ids = {seed.id for seed in suite.seeds[:USUAL_SEEDS]} | {case.seed for case in outcome.cases}
    for mutant in outcome.record.mutants:
        ids.update(filter(None, [mutant.test, *mutant.class_tests]))
    return suite.referred & ids
