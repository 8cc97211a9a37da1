"""`code mutate`: which mutants a command's tests kill, and tests for those that survive."""

import ast
import shlex
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, first_line
from deepwitness.programs.coverage import command_test
from deepwitness.programs.evidence import EXPLORATION
from deepwitness.programs.generated_tests import Written, job_for, stored
from deepwitness.programs.generation.messages import Contract, Job, NotCallableError
from deepwitness.programs.generation.pytest_file import Caller
from deepwitness.programs.generation.runner import Runner
from deepwitness.programs.generation.search import Search, Settings, Test
from deepwitness.programs.measurement import Stage, require_python
from deepwitness.programs.mutants import Mutant, mutants_of
from deepwitness.programs.program import Program, compile_levels
from deepwitness.programs.runtime import hook
from deepwitness.programs.suite import Account, Entry, Record, StoredTest
from deepwitness.programs.targets import compiling

COMMAND_SECONDS = 3600


@dataclass
class Mutation:
    program: Program
    """With the criterion `node`."""
    contract: Contract
    settings: Settings
    written: Written = field(default_factory=list)
    _notes: dict[str, None] = field(default_factory=dict)
    _programs: dict[tuple[str, str], Program] = field(default_factory=dict)

    def run(
        self,
        command: Sequence[str],
        folder: str,
        budget: Budget,
        only: Collection[tuple[str, str]] | None = None,
    ) -> Record:
        """The `budget`'s seconds are shared among the survivors, or `only` those of these
        functions and texts. Its steps are for each."""
        with compiling():
            self.mutants = list(mutants_of(self.program))
        if not self.mutants:
            raise InputError(
                f"{self.program.target.text} has nothing to mutate.\n"
                "Mutants are made in the bodies of functions."
            )
        entries = [
            Entry(own.file.name, own.function, own.line, f"line {own.line}: {own.change}")
            for own in self.mutants
        ]
        tests, stop_reason = list[StoredTest](), "interrupted"
        with suppress(KeyboardInterrupt):
            if command:
                self._run_tests(command, folder, entries, tests)
            budget.restart()
            wanted = (only is None or (own.group, own.text) in only for own in entries)
            survivors = [
                place for place, own in enumerate(wanted) if own and not entries[place].cases
            ]
            self._aim(entries, survivors, len(tests), budget)
            stop_reason = "budget" if budget.expired else "complete"
        tests += [stored(caller, test) for caller, test, _ in self.written]
        account = Account("mutants", "mutants", {}, entries)
        return Record(
            [account],
            tests,
            [*self.program.notes, *self._notes],
            stop_reason,
            budget.steps,
            budget.elapsed,
        )

    def job(self, mutant: Mutant) -> tuple[Program, Job]:
        """From the target's function, or else from the mutant's own."""
        key = mutant.file.path, self.program.target.function or mutant.function
        if key not in self._programs:
            target = replace(self.program.target, files=[mutant.file], function=key[1])
            self._programs[key] = Program(target, ["node"], for_search=True)
        with compiling(), mutant.applied() as tree:
            return self._programs[key], replace(
                job_for(self._programs[key], self.contract), mutant=ast.unparse(tree)
            )

    def _run_tests(
        self, command: Sequence[str], folder: str, entries: list[Entry], tests: list[StoredTest]
    ) -> None:
        program = self.program
        with Stage(program.plan, program.code) as stage:
            ending, log = (
                stage.run(command, COMMAND_SECONDS, subprocess.DEVNULL, folder),
                stage.log(),
            )
        if ending.kind == "interrupted":
            raise KeyboardInterrupt
        if ending.kind is not None:
            raise InputError(
                f"{shlex.join(command)} fails with no mutant: {ending.message}.\n"
                "Make the tests pass first."
            )
        require_python(log, command)
        if log.events.get(hook.UNMEASURED):
            raise InputError(
                f"{log.notes()[0].removeprefix('Warning: ')}\nSo it cannot be mutated."
            )
        tests.append(command_test(command, ending))
        ran = {(u.file.path, u.name) for node, u in program.unit_of.items() if node in log.marks}
        for place, mutant in enumerate(self.mutants):
            if (mutant.file.path, mutant.function) not in ran:
                continue
            with compiling(), mutant.applied() as tree:
                code = {mutant.file.path: compile_levels(tree, mutant.file)}
            with Stage(program.plan | {"files": {mutant.file.path: 0}}, code) as stage:
                kind = stage.run(command, 3 * ending.seconds + 3, subprocess.DEVNULL, folder).kind
            if kind == "interrupted":
                raise KeyboardInterrupt
            entries[place] = replace(entries[place], cases=(1,) if kind else ())

    def _aim(
        self, entries: list[Entry], survivors: list[int], earlier: int, budget: Budget
    ) -> None:
        with Runner() as runner:
            for done, place in enumerate(survivors):
                share = Budget(budget.remaining / (len(survivors) - done), budget.max_steps)
                try:
                    found = self._kill(self.mutants[place], runner, share)
                except NotCallableError as error:
                    self._notes[f"No tests were generated: {first_line(error)}."] = None
                    continue
                budget.steps += share.steps
                if isinstance(found, bool):
                    entries[place] = replace(entries[place], proof=EXPLORATION if found else None)
                else:
                    entries[place] = replace(entries[place], killer=earlier + found + 1)

    def _kill(self, mutant: Mutant, runner: Runner, budget: Budget) -> int | bool:
        """The index of a written test that does; or whether it is proved that none can."""
        program, job = self.job(mutant)
        caller = Caller(job.file, job.function, runner.open(job), self.contract)
        for place, (other, test, _) in enumerate(self.written):
            if other == caller and kills(
                runner.run([test.arguments], self.settings.timeout)[0].failure
            ):
                return place
        budget.restart()
        search = Search(program, runner, caller.signature, self.settings, budget)
        search.run(lambda: any(map(kills, search.failures)))
        for failure in filter(kills, search.failures):
            test = search.shrunk(search.failures[failure])
            passing = Test(test.arguments, test.generator, replace(test.outcome, failure=None))
            self.written.append(
                (caller, passing, f"It fails if, in line {mutant.line}, {mutant.change}.")
            )
            return len(self.written) - 1
        # A helper may have other callers, with other arguments.
        is_own = job.function == mutant.function or self.program.target.function is not None
        return search.is_complete and not search.failures and is_own and "print(" not in job.text


def kills(failure: object) -> bool:
    return (
        getattr(failure, "kind", None) == "reference"
        or getattr(failure, "subject", None) == "mutant"
    )
