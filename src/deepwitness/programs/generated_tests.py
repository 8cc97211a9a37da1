"""`code test`: few tests that cover what can be covered, and one for each failure."""

import marshal
from collections.abc import Sequence
from dataclasses import replace

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.programs import evidence
from deepwitness.programs.generation import literals
from deepwitness.programs.generation.messages import Contract, Job
from deepwitness.programs.generation.pytest_file import Caller
from deepwitness.programs.generation.runner import Runner
from deepwitness.programs.generation.search import Search, Settings, Test, interruptible
from deepwitness.programs.minimal_tests import fewest
from deepwitness.programs.program import Program
from deepwitness.programs.suite import Record, StoredTest

Written = list[tuple[Caller, Test, str]]
"""Each test with how it is called, and what it is for."""
GAPS_SHOWN = 3


def job_for(program: Program, contract: Contract) -> Job:
    (file,), function = program.target.files, program.target.function
    assert function is not None
    code = marshal.dumps(program.code[file.path][0])
    return Job(file.path, file.text, function, contract, program.plan, code)


def generate(
    program: Program, contract: Contract, settings: Settings, budget: Budget
) -> tuple[Record, Written]:
    job = job_for(program, contract)
    with Runner() as runner:
        caller = Caller(job.file, job.function, runner.open(job), contract)
        budget.restart()
        search = Search(program, runner, caller.signature, settings, budget)
        stop_reason, seconds = interruptible(search), budget.elapsed
        if search.is_complete and not (search.tests or search.failures):
            raise InputError("no arguments meet the preconditions.\nCheck --pre.")
        tests = [search.shrunk(own) for own in _chosen(program, search)]
    again = run_again(job, tests, settings.timeout)
    repeats = all(a.outcome == b.outcome for a, b in zip(tests, again, strict=True))
    # What differs from one process to the next is not asserted.
    tests = [
        now
        if now.outcome.ending == before.outcome.ending or now.outcome.expects[0] == "raises"
        else replace(now, outcome=replace(now.outcome, expects=("", ""), changed=()))
        for before, now in zip(tests, again, strict=True)
    ]
    marks = [own.outcome.marks if own.outcome.ends else frozenset() for own in tests]
    found = evidence.accounts(
        program, marks, search.seen if search.is_complete and repeats else None
    )
    notes = evidence.notes(program, search.seen) + _notes(
        search, settings, repeats, bool(program.open_lines(search.seen))
    )
    record = Record(
        found, [stored(caller, own) for own in tests], notes, stop_reason, budget.steps, seconds
    )
    return record, [(caller, own, "") for own in tests]


def run_again(job: Job, tests: Sequence[Test], timeout: float, hangs: bool = False) -> list[Test]:
    """In a new process and in their order, as pytest will. Hangs and crashes only if asked for."""
    with Runner(hash_seed=1) as runner:
        runner.open(job)
        return [
            replace(own, outcome=runner.run([own.arguments], timeout)[0])
            if hangs or own.outcome.ends
            else own
            for own in tests
        ]


def stored(caller: Caller, test: Test) -> StoredTest:
    failure, (how, text) = test.outcome.failure, test.outcome.expects
    return StoredTest(
        caller.call(test),
        test.generator,
        literals.source(test.arguments),
        f"{how} {text}".strip(),
        *((failure.kind, failure.message, failure.line) if failure else ()),
    )


def _chosen(program: Program, search: Search) -> list[Test]:
    """The passing ones come first."""
    failing = list(search.failures.values())
    passing = [own for own in search.tests if own.outcome.failure is None]
    others = [
        own for own in search.tests if own.outcome.failure and not any(own is f for f in failing)
    ]
    tests = failing + passing + others
    marks = {place: own.outcome.marks for place, own in enumerate(tests) if own.outcome.ends}
    requirements = [own for part in program.requirements(search.seen).values() for own in part]
    kept = [tests[place] for place in fewest(dict(marks), requirements) if place >= len(failing)]
    return (kept or passing[:1]) + failing


def _notes(search: Search, settings: Settings, repeats: bool, has_open: bool) -> list[str]:
    notes = []
    if not repeats:
        notes.append(
            "Warning: some calls did not do the same twice. Their results are not asserted."
        )
    if not search.tests and not search.failures:
        notes.append("Warning: no arguments were found that meet the preconditions.")
    if has_open and search.is_complete:
        bound = f", with strings and lists up to a length of {settings.max_length}" * (
            settings.max_length is not None
        )
        notes.append(
            "Unreachable means: by arguments of exactly the annotated types that meet the "
            f"preconditions{bound}, while nothing else changes the module's constants."
        )
    elif has_open and search.gaps:
        reasons = "; ".join(list(search.gaps)[:GAPS_SHOWN])
        notes.append(f"What is open cannot be proved unreachable, because {reasons}.")
    return notes
