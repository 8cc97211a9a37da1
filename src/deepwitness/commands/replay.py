"""The command `replay`, which runs a suite's stored cases again. It never changes the suite."""

from dataclasses import replace

from deepwitness.core.precision import plain_torch
from deepwitness.core.results.suites import ReplayResult
from deepwitness.mutation.replay import check_mutants
from deepwitness.options.declaration import command
from deepwitness.options.suites import ReplayOptions
from deepwitness.preparation.regions import read_relations
from deepwitness.replays import cases
from deepwitness.replays.extensions import load_extensions
from deepwitness.replays.stored_model import own_model_for
from deepwitness.reports.stress import folder_beside, is_part_of
from deepwitness.reports.terminal import Terminal
from deepwitness.risks.parts import record
from deepwitness.suite.kind import is_program_suite
from deepwitness.suite.reader import Suite
from deepwitness.suite.stress_record import SUBFOLDER


@command(ReplayOptions)
@plain_torch()
def replay(options: ReplayOptions) -> ReplayResult:
    """Run every stored case again.

    On the suite's own model it passes if the record holds: every label, distance, covered
    requirement, kill and proof. On any other `model` it passes if no case fails, unless that model
    is useless on the seeds. `against`, `holds`, `relations`, `decoder` and `boxes` stand in for
    those of the run, if the suite cannot or may not load them. For a suite about Python code,
    `model` is where that code is now.
    """
    terminal = Terminal(options.verbose)
    if is_program_suite(options.suite):
        from deepwitness.programs.replay import replay as replay_program
        from deepwitness.programs.suite import ProgramSuite

        with ProgramSuite(options.suite) as program_suite:
            result = replay_program(program_suite, options.model, options.trust, options.case)
        terminal.replay(result, "code")
        return result
    if options.relations is not None:
        _, functions = read_relations(options.relations)
        options = replace(options, relations=functions)
    with Suite(options.suite, for_replay=True) as suite:
        load_extensions(suite, options.trust, boxes=options.boxes)
        result = _replay_suite(suite, options)
        if options.case is None and (stress := _replay_stress(suite, options)):
            result = _with_stress(result, stress)
    terminal.replay(result)
    return result


def _replay_suite(suite: Suite, options: ReplayOptions) -> ReplayResult:
    result = (record.replay if suite.risk else cases.replay)(suite, options, options.case)
    if suite.mutation and result.same_model and options.case is None:
        model = own_model_for(suite, options.model, options.weights, options.trust)
        if found := list(check_mutants(suite, model)):
            problems = [*result.problems, *found]
            result = replace(result, passed=False, needs_data=False, problems=problems)
    if not result.same_model:
        suite.integrity.require_whole()
    elif suite.integrity.problems:
        problems = list(dict.fromkeys([*result.problems, *suite.integrity.problems]))
        result = replace(result, passed=False, needs_data=False, problems=problems)
    return result


def _replay_stress(audit: Suite, options: ReplayOptions) -> ReplayResult | None:
    """Replay an audit's suite of natural conditions, if it has one."""
    if (folder := folder_beside(audit)) is None:
        return None
    with Suite(folder, for_replay=True) as suite:
        return _replay_suite(suite, options) if is_part_of(suite, audit) else None


def _with_stress(result: ReplayResult, stress: ReplayResult) -> ReplayResult:
    """Add that replay to the audit's. Whether another model passes depends on the radius alone."""
    if not result.same_model:
        return replace(result, stress=stress)
    problems = [*result.problems, *(f"in {SUBFOLDER}, {problem}" for problem in stress.problems)]
    if stress.problems:
        result = replace(result, passed=False, needs_data=False)
    return replace(result, problems=problems, stress=stress)
