"""Running a suite about Python code again: to check its record, or on code that has changed."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, untrusted
from deepwitness.core.results import Replayed, ReplayResult
from deepwitness.programs import coverage, evidence, generated_tests, targets
from deepwitness.programs.generation import literals
from deepwitness.programs.generation.messages import Contract, Outcome
from deepwitness.programs.generation.pytest_file import Caller
from deepwitness.programs.generation.runner import Runner
from deepwitness.programs.generation.search import Search, Settings, Test, require_solver
from deepwitness.programs.mutation import Mutation, kills
from deepwitness.programs.program import Program
from deepwitness.programs.suite import Account, ProgramSuite, StoredTest
from deepwitness.suite.database import reading

_STATES = {(True, True): "still failing", (True, False): "fixed", (False, True): "newly failing"}
STANDARD_ERROR = 2


def replay(suite: ProgramSuite, location: Any, trust: bool, case: int | None) -> ReplayResult:
    """`location` stands in for the target, if that has moved."""
    if not (trust or suite.is_own):
        danger = "was not made by you on this machine, and names code to run"
        raise untrusted(suite.file, danger, "Read its report")
    record, target = suite.record, targets.find(location or suite.program["location"])
    target = replace(target, function=target.function or suite.settings["function"])
    if case is not None and case > len(record.tests):
        raise InputError(f"{suite.file} has no case {case}.\nIts last is {len(record.tests)}.")
    same = sorted(own.text for own in target.files) == sorted(suite.program["sources"].values())
    chosen = {id_: own for id_, own in enumerate(record.tests, 1) if case in (None, id_)}
    whole = same and case is None
    entries = (entry for account in record.accounts for entry in account.entries)
    if whole and any(entry.proof == evidence.EXPLORATION for entry in entries):
        require_solver("checking the proofs of this suite")
    if suite.command == "code mutate":
        if not whole:
            raise InputError(
                f"{suite.file} is about the mutants of the code as it was, all together.\n"
                "Run `code mutate` again."
            )
        now, found = list(chosen.values()), _mutants(suite, Program(target, ["node"]))
    else:
        now, found = _run(suite, target, list(chosen.values()), whole)
    pairs = [(id_, before, own) for (id_, before), own in zip(chosen.items(), now, strict=True)]
    states = {
        id_: _STATES.get((bool(a.failure), bool(b.failure)), "passing") for id_, a, b in pairs
    }
    problems = [
        f"case {id_}, {a.text}: the suite has {_words(a)}, but now {_words(b)}"
        for id_, a, b in pairs
        if same and (a.failure != b.failure or a.expects not in ("", b.expects))
    ]
    problems += _lost(record.accounts, found) if whole else ()
    counts = list(states.values()).count
    return ReplayResult(
        passed=not problems if same else not any(own.failure for own in now),
        same_model=same,
        tests=len(now),
        failures=sum(bool(own.failure) for own in now),
        fixed=counts("fixed"),
        newly_failing=counts("newly failing"),
        still_failing=counts("still failing"),
        problems=problems,
        cases=[
            Replayed(case=id_, row=None, state=states[id_], expected=_words(a), observed=_words(b))
            for id_, a, b in pairs
            if case or states[id_] != "passing"
        ],
    )


def _restored(suite: ProgramSuite, kind: Any) -> Any:
    values = {own.name: suite.settings[own.name] for own in fields(kind)}
    return kind(
        **{key: tuple(own) if isinstance(own, list) else own for key, own in values.items()}
    )


def _tests(suite: ProgramSuite, stored: list[StoredTest]) -> list[Test]:
    with reading(suite.file):
        return [Test(literals.read(own.arguments), own.generator, Outcome()) for own in stored]


def _allowance(suite: ProgramSuite) -> Budget:
    return Budget(max_steps=4 * suite.record.steps + 100)


def _run(
    suite: ProgramSuite, target: targets.Target, stored: list[StoredTest], whole: bool
) -> tuple[list[StoredTest], list[Account]]:
    settings, criteria = suite.settings, [own.text for own in suite.record.accounts]
    if suite.command == "code cover":
        program = Program(target, criteria if whole else ["node"], settings["features"] * whole)
        record = coverage.cover(
            program, settings["command"], settings["budget"], STANDARD_ERROR, settings["folder"]
        )
        return record.tests, record.accounts
    program = Program(
        target, criteria if whole else ["node"], settings["features"] * whole, for_search=True
    )
    job, own = (
        generated_tests.job_for(program, _restored(suite, Contract)),
        _restored(suite, Settings),
    )
    with Runner() as runner:
        caller, complete = Caller(job.file, job.function, runner.open(job), job.contract), None
        tests = _tests(suite, stored)
        if any(len(test.arguments) != len(caller.signature.kinds) for test in tests):
            raise InputError(
                f"{job.function} has other parameters than the suite's tests.\n"
                "Run `code test` again."
            )
        proofs = (entry.proof for account in suite.record.accounts for entry in account.entries)
        if whole and evidence.EXPLORATION in proofs:
            search = Search(
                program,
                runner,
                caller.signature,
                replace(own, generator="guided"),
                _allowance(suite),
            )
            complete = search.seen if search.run() == "complete" else None
    tests = generated_tests.run_again(job, tests, own.timeout, hangs=True)
    marks = [test.outcome.marks if test.outcome.ends else frozenset() for test in tests]
    return [generated_tests.stored(caller, test) for test in tests], evidence.accounts(
        program, marks, complete
    )


def _mutants(suite: ProgramSuite, program: Program) -> list[Account]:
    """A survivor's stored killer must kill it again, or it counts as lost."""
    mutation = Mutation(
        program, _restored(suite, Contract), replace(_restored(suite, Settings), generator="guided")
    )
    (before,) = suite.record.accounts
    proved = {(own.group, own.text) for own in before.entries if own.proof}
    record = mutation.run(
        suite.settings["command"], suite.settings["folder"], _allowance(suite), proved
    )
    killers = {(own.group, own.text): own.killer for own in before.entries}
    entries = record.accounts[0].entries
    with Runner() as runner:
        for place, (mutant, entry) in enumerate(zip(mutation.mutants, entries, strict=True)):
            if killer := killers.get((entry.group, entry.text)):
                runner.open(mutation.job(mutant)[1])
                (test,) = _tests(suite, [suite.record.tests[killer - 1]])
                (outcome,) = runner.run([test.arguments], mutation.settings.timeout)
                entries[place] = replace(entry, killer=killer if kills(outcome.failure) else None)
    return record.accounts


def _lost(before: list[Account], now: list[Account]) -> Iterator[str]:
    for old, new in zip(before, now, strict=True):
        states = {(own.function, own.text, own.state, bool(own.killer)) for own in new.entries}
        for own in old.entries:
            if (own.state != "open" or own.killer) and (
                own.function,
                own.text,
                own.state,
                bool(own.killer),
            ) not in states:
                claim = "killed by its test" if own.killer else own.state
                yield f"{old.key} in {own.group}, {own.text}: it is not {claim}"


def _words(test: StoredTest) -> str:
    return test.message or test.expects or "a pass"
