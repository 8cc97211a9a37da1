"""Concolic execution and fuzzing, in turns. They propose, and a plain run judges."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from random import Random

from deepwitness.core.budget import Budget
from deepwitness.core.errors import extra
from deepwitness.programs.generation import literals
from deepwitness.programs.generation.fuzzer import Fuzzer, simpler
from deepwitness.programs.generation.kinds import Kind, Source, Variables
from deepwitness.programs.generation.messages import Arguments, Failure, Outcome, Signature
from deepwitness.programs.generation.runner import Runner
from deepwitness.programs.generation.tree import ORDERS, Tree, Turn, Verdict
from deepwitness.programs.program import Program
from deepwitness.programs.runtime.recorder import Mark

GENERATORS = "auto", *ORDERS, "fuzz"
LONGEST = 64
BATCH = 32
LAST_BATCHES = 100
"""Of fuzzing for failures, when nothing else is left to do."""
QUICK = 0.05
"""A call that takes longer is put aside, unless it may be a new hang."""
SHRINKS = 200


@dataclass(frozen=True)
class Settings:
    generator: str = "auto"
    max_length: int | None = None
    """If it is given, proofs hold only up to it."""
    timeout: float = 2.0
    random_seed: int = 0


@dataclass(frozen=True)
class Test:
    arguments: Arguments
    generator: str
    outcome: Outcome


class Search:
    def __init__(
        self,
        program: Program,
        runner: Runner,
        signature: Signature,
        settings: Settings,
        budget: Budget,
    ) -> None:
        from deepwitness.programs.generation.solver import Solver  # Z3 is optional.

        self._program, self._runner, self._settings, self._budget = (
            program,
            runner,
            settings,
            budget,
        )
        self._kinds, self._whole = signature.kinds, Kind("record", tuple(signature.kinds.values()))
        self.tests: list[Test] = []
        self.failures: dict[Failure, Test] = {}
        self.seen: set[Mark] = set()
        self.gaps = dict.fromkeys(f"{own} is not generated" for own in signature.left_out)
        """Why running out of paths would prove nothing."""
        self.explored = False
        longest = LONGEST if settings.max_length is None else settings.max_length
        self._rng = Random(settings.random_seed)
        self._fuzzer = Fuzzer(program.constants, self._rng, longest)
        self._solver = Solver(longest)
        self._tree = Tree(settings.generator if settings.generator in ORDERS else "guided")
        self._doubtful: deque[Turn] = deque()
        self._times: deque[float] = deque(maxlen=9)
        self._open_lines: set[int] = set()
        self._rejected: deque[Arguments] = deque(maxlen=8)
        self._slow_calls = 0

    @property
    def is_complete(self) -> bool:
        """Every path that any arguments can take has been run."""
        return self.explored and not self.gaps

    def run(self, until: Callable[[], bool] = bool) -> str:
        """Returns why it has stopped."""
        generator, budget, idle = self._settings.generator, self._budget, 0
        self._follow(self._build({}), "start")
        while not (budget.stop_reason or until()):
            if generator != "fuzz" and not self.explored:
                self._turn()
                budget.steps += 1
            if self.is_complete:
                return "complete"
            idle += (self.explored or generator == "fuzz") and not self._open_lines
            if idle > LAST_BATCHES or (self.explored and (generator in ORDERS or not self._kinds)):
                return "exhausted"
            if generator not in ORDERS and not budget.stop_reason:
                self._fuzz()
                budget.steps += 1
        return budget.stop_reason or "until"

    def shrunk(self, test: Test) -> Test:
        """With shorter arguments that do the same."""
        tries, best, wanted = 0, test, (True, test.outcome.marks, test.outcome.failure)
        improved = test.outcome.ends and test.outcome.seconds < QUICK / 10
        while improved:
            improved, size = False, len(literals.source(best.arguments))
            for arguments in simpler(self._whole, best.arguments):
                if tries < SHRINKS and len(literals.source(arguments)) < size:
                    (outcome,) = self._runner.run([arguments], QUICK)
                    tries += 1 if outcome.ends else SHRINKS // 2
                    if improved := (outcome.valid, outcome.marks, outcome.failure) == wanted:
                        best = Test(arguments, test.generator, outcome)
                        break
        return best

    def _build(self, variables: Variables) -> Arguments:
        return tuple(kind.build(name, Source(variables)) for name, kind in self._kinds.items())

    def _turn(self) -> None:
        """Turns that real numbers did not settle are tried with exact floats, mostly at the end."""
        exactly = bool(self._doubtful) and self._budget.steps % 64 >= 62
        turn = None if exactly else self._tree.next(self._open_lines)
        if turn is None and not self._doubtful:
            self.explored = True
            self.gaps |= dict.fromkeys(["the function does not repeat itself"] * self._tree.forks)
            return
        exactly, turn = turn is None, turn or self._doubtful.popleft()
        if turn.is_taken:
            return
        answer = self._solver.solve(turn.literals, exactly, self._budget.remaining)
        if not isinstance(answer, Verdict):
            self._follow(self._build(turn.variables | answer), "concolic")
        bounded = answer is Verdict.TOO_LONG and self._settings.max_length is not None
        if turn.is_taken or answer is Verdict.NEVER or bounded:
            return
        if not exactly and self._solver.has_floats(turn.literals):
            self._doubtful.append(turn)
        elif answer is Verdict.TOO_LONG:
            self.gaps[f"a path needs a string or list longer than {LONGEST}"] = None
        else:
            missed = "the solver gave up" if isinstance(answer, Verdict) else "a solution missed"
            self.gaps[f"{missed} on a path"] = None

    def _follow(self, arguments: Arguments, generator: str) -> None:
        (outcome,) = self._runner.run([arguments], self._patience)
        is_new, outcome = self._judge(arguments, outcome, generator)
        self._trace(arguments, outcome, is_new)

    def _trace(self, arguments: Arguments, outcome: Outcome, is_new: bool) -> None:
        if self._settings.generator == "fuzz":
            return
        variables: Variables = {}
        for (name, kind), value in zip(self._kinds.items(), arguments, strict=True):
            variables |= kind.variables(name, value)
        trace = self._runner.trace(variables, 4 * self._patience if self._times else self._patience)
        self.gaps |= dict.fromkeys(trace.gaps)
        if not outcome.ends:
            self.gaps["a call crashes, or takes too long"] = None
        elif trace.ending != outcome.ending and not trace.gaps:
            self.gaps["a symbolic run ends otherwise than the plain one"] = None
        self._tree.add(trace, self._solver.learn(trace), variables, is_new)
        self.explored &= not is_new

    def _fuzz(self) -> None:
        parents = [test.arguments for test in self.tests if test.outcome.ends] or list(
            self._rejected
        )
        batch = [self._offspring(parents) for _ in range(BATCH)]
        for arguments, outcome in zip(batch, self._runner.run(batch, self._patience), strict=False):
            is_new, outcome = self._judge(arguments, outcome, "fuzz")
            if is_new:
                self._trace(arguments, outcome, is_new)

    def _offspring(self, parents: Sequence[Arguments]) -> Arguments:
        rng = self._rng
        if not parents or rng.random() < 0.15:
            return tuple(self._fuzzer.draw(self._whole))
        # Later finds lie deeper.
        arguments = parents[max(rng.randrange(len(parents)) for _ in range(2))]
        for _ in range(rng.choice((1, 1, 2, 4))):
            arguments = self._fuzzer.change(self._whole, arguments)
        return arguments

    @property
    def _patience(self) -> float:
        usual = 20 * statistics.median(self._times) if self._times else self._settings.timeout
        return min(max(usual, QUICK), self._settings.timeout)

    def _judge(
        self, arguments: Arguments, outcome: Outcome, generator: str
    ) -> tuple[bool, Outcome]:
        """Keep it if it is new."""
        if (
            outcome.failure
            and outcome.failure.kind == "hang"
            and self._patience < self._settings.timeout
        ):
            fresh = self._slow_calls < 3 or not outcome.marks <= self.seen
            if outcome.failure in self.failures or not fresh:
                return False, outcome
            self._slow_calls += 1
            (outcome,) = self._runner.run([arguments], self._settings.timeout)
        if not outcome.valid:
            self._rejected.append(arguments)
            return False, outcome
        test = Test(arguments, generator, outcome)
        fails_anew = (
            outcome.failure is not None and self.failures.setdefault(outcome.failure, test) is test
        )
        if not outcome.ends:
            return fails_anew, outcome
        self._times.append(outcome.seconds)
        if is_new := not (outcome.marks <= self.seen and self.tests):
            self.tests.append(test)
            self.seen |= outcome.marks
            self._open_lines = self._program.open_lines(self.seen)
        return is_new or fails_anew, outcome


def interruptible(search: Search, until: Callable[[], bool] = bool) -> str:
    with suppress(KeyboardInterrupt):
        return search.run(until)
    return "interrupted"


def require_solver(purpose: str) -> None:
    """Raise an error that gives the install command, unless Z3 is installed."""
    with extra("code", purpose):
        import_module("z3")
