"""Calling the function under test once, and deciding whether the call fails.

This runs in the child process. A call fails by an exception, by a false postcondition or relation,
or by differing from a reference function or a mutant.

A run is plain or symbolic. A plain one records *marks*, which stand for the statements and branches
that it reaches. In a symbolic one, `peek` gives a value's concrete form, and `gap` notes a reason
why the run can support no proof.
"""

import ast
import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction, isgeneratorfunction, unwrap
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from deepwitness.core.errors import InputError, first_line
from deepwitness.programs.generation import literals
from deepwitness.programs.generation.loader import function_in, load, signature_of
from deepwitness.programs.generation.messages import Arguments, Failure, Job, Outcome, Signature
from deepwitness.programs.symbolic import rewriter
from deepwitness.programs.symbolic.path import PathTooLong, gap
from deepwitness.programs.symbolic.values import peek

LONGEST_LITERAL = 400
"""A test asserts only the type of a result whose source is longer than this."""


class CallTimeout(BaseException):
    """The call has run out of time."""


@dataclass(frozen=True)
class _Call:
    arguments: Arguments
    """The arguments as the call has left them."""
    result: Any = None
    error: BaseException | None = None


class FunctionUnderTest:
    def __init__(self, job: Job, module: ModuleType, signature: Signature | None = None) -> None:
        """Pass `signature`, taken from the plain module, only if `module` runs symbolically."""
        self._job, self._module, self._symbolic = job, module, signature is not None
        self.signature = signature or signature_of(module, job.function, job.contract)
        self._function = function_in(module, job.function)
        self._counterpart = self._load_counterpart()
        self._names = {"math": math} | vars(module)
        self._allowed = tuple(map(self._exception_class, job.contract.raises))
        contract = job.contract
        self._pre = list(map(self._compile, contract.pre))
        self._conditions = [
            (kind, text, self._compile(text))
            for kind, texts in (("postcondition", contract.post), ("relation", contract.relation))
            for text in texts
        ]

    @classmethod
    def symbolic(cls, job: Job, signature: Signature) -> "FunctionUnderTest":
        return cls(job, _load(job.file, job.text, symbolic=True), signature)

    def run(self, arguments: Arguments, take_marks: Callable[[], Any]) -> Outcome:
        """Call the function, and return the outcome.

        `take_marks` returns the marks that were recorded since its last call. The marks of a check
        count only if that check fails, since the written test then repeats it.
        """
        names = dict(zip(self.signature.kinds, arguments, strict=True))
        if not all(self._holds(condition, names) is True for condition in self._pre):
            return Outcome(valid=False)
        take_marks()  # What the preconditions have covered does not count.
        call = self._call(self._function, arguments)
        marks = take_marks()
        values = zip(names, peek(arguments), peek(call.arguments), strict=True)
        changed = [(name, _expects(new)) for name, old, new in values if repr(old) != repr(new)]
        outcome = Outcome(
            marks=marks,
            expects=self._expects(call),
            changed=tuple((name, text) for name, (check, text) in changed if check == "=="),
        )
        if self._job.mutant is not None:
            return replace(outcome, failure=self._compare_with_mutant(call, outcome, arguments))
        if call.error is not None and not isinstance(call.error, self._allowed):
            return replace(outcome, failure=self._exception_failure(call.error))
        for kind, text, code in () if call.error else self._conditions:
            if (verdict := self._holds(code, names | {"result": call.result})) is not True:
                failure = Failure(kind, text, None, f"{text} {verdict or 'does not hold'}")
                return replace(outcome, failure=failure, marks=marks | take_marks())
            take_marks()
        if self._counterpart is not None:
            reference = self._call(self._counterpart, arguments)
            if not _agree(call, reference):
                message = (
                    f"it {self._describe(call)}, but the reference {self._describe(reference)}"
                )
                failure = Failure("reference", "", None, message)
                return replace(outcome, failure=failure, marks=marks | take_marks())
        return outcome

    def hang(self, error: CallTimeout, seconds: float) -> Failure:
        """Return the failure of a call that ran out of time, named after the function it was in."""
        frames = traceback.extract_tb(error.__traceback__)
        names = [frame.name for frame in frames if frame.filename == self._job.file]
        message = f"it did not end within {seconds:g} s"
        return Failure("hang", names[-1] if names else "", None, message)

    def _call(self, function: Callable[..., Any], arguments: Arguments) -> _Call:
        copies = _copy(arguments)
        count, body = self.signature.positional, unwrap(function)
        named = dict(zip(list(self.signature.kinds)[count:], copies[count:], strict=True))
        try:
            result = function(*copies[:count], **named)
            if iscoroutinefunction(body):
                import asyncio

                result = asyncio.run(result)
            return _Call(copies, list(result) if isgeneratorfunction(body) else result)
        except (CallTimeout, PathTooLong):
            raise
        except BaseException as error:
            return _Call(copies, error=error)

    def _holds(self, code: CodeType, names: dict[str, Any]) -> bool | str:
        """Return a condition's truth, or a text that says which exception it raises."""
        try:
            return bool(
                eval(code, self._names | {key: _copy(value) for key, value in names.items()})
            )
        except (Exception, SystemExit) as error:
            return f"raises {type(error).__name__}"

    def _exception_failure(self, error: BaseException) -> Failure:
        lines = [
            number
            for frame, number in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == self._job.file
        ]
        kinds = {AssertionError: "assertion", SystemExit: "exit"}
        name, text = type(error).__name__, "" if self._symbolic else _error_detail(error)
        # The line in which the stack runs out differs from run to run.
        line = None if isinstance(error, RecursionError) or not lines else lines[-1]
        return Failure(kinds.get(type(error), "exception"), name, line, f"it raises {name}{text}")

    def _compare_with_mutant(
        self, call: _Call, outcome: Outcome, arguments: Arguments
    ) -> Failure | None:
        """Return a failure if the test that is written for this call would fail on the mutant."""
        assert self._counterpart is not None
        try:
            mutant = self._call(self._counterpart, arguments)
        except CallTimeout:
            return Failure("hang", "mutant", None, "the mutant does not end")
        check = outcome.expects[0]
        if call.error is not None or mutant.error is not None:
            # `pytest.raises` also accepts a subclass.
            accepted = [("raises", base.__name__) for base in type(mutant.error).__mro__]
            same = self._expects(mutant) == outcome.expects or outcome.expects in accepted
        else:
            same = _agree(call, mutant) and (check != "is" or mutant.result is call.result)
            if not same and check != "==" and self._expects(mutant) == outcome.expects:
                # No written test could tell them apart, but they are not known to be equal.
                gap("its results can be compared only by their text or type")
                same = True
        if same and _equal(call.arguments, mutant.arguments):
            return None
        return Failure("reference", "", None, f"the mutant {self._describe(mutant)}")

    def _expects(self, call: _Call) -> tuple[str, str]:
        """Return what a test can assert of a call: a check, and the source of its operand."""
        if call.error is None:
            return _expects(peek(call.result))
        importable = (
            base
            for base in type(call.error).__mro__
            if base.__module__ == "builtins"
            or getattr(self._names.get(base.__name__), "__module__", None) == base.__module__
        )
        return "raises", next(importable).__name__

    def _describe(self, call: _Call) -> str:
        check, text = self._expects(call)
        if check == "raises":
            return f"raises {text}"
        return f"returns a {text}" if check == "type" else f"returns {text}"

    def _compile(self, text: str) -> CodeType:
        tree = ast.parse(text, mode="eval")
        return compile(
            rewriter.rewrite_expression(tree) if self._symbolic else tree, "<condition>", "eval"
        )

    def _exception_class(self, name: str) -> type[BaseException]:
        try:
            kind = eval(name, self._names)
        except Exception:
            kind = None
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise InputError(
                f"--raises takes exceptions as the module names them, and {name!r} is none."
            )
        return kind

    def _load_counterpart(self) -> Callable[..., Any] | None:
        """Return the function to compare with: the mutant, or else the user's reference."""
        job = self._job
        if job.mutant is not None:
            return function_in(_load(job.file, job.mutant, self._symbolic), job.function)
        if job.contract.reference is None:
            return None
        file, _, name = job.contract.reference.rpartition(":")
        if file == job.file:
            return function_in(self._module, name)
        return function_in(_load(file, Path(file).read_bytes(), self._symbolic), name)


def _load(file: str, text: str | bytes, symbolic: bool) -> ModuleType:
    tree = ast.parse(text, file)
    code = compile(rewriter.rewrite(tree) if symbolic else tree, file, "exec", dont_inherit=True)
    return load(file, code, rewriter.HELPERS if symbolic else {})


def _copy(value: Any) -> Any:
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _expects(value: Any) -> tuple[str, str]:
    """Return the strongest check that a test can make of a value, and the source of its operand."""
    with suppress(Exception):  # It may be too deep, have too many digits, or have a broken repr.
        try:
            text = literals.source(value)
            check = "is" if value is None or type(value) is bool else "=="
            if any(scalar != scalar for scalar in literals.scalars(value)):
                raise TypeError  # NaN is not equal to itself.
        except TypeError:
            check, text = "repr", literals.source(repr(value))
        if len(text) <= LONGEST_LITERAL and " at 0x" not in text:
            return check, text
    return "type", literals.source(type(value).__name__)


def _error_detail(error: BaseException) -> str:
    try:
        return f" ({first_line(error)})" if str(error) else ""
    except Exception:
        return ""


def _equal(left: Any, right: Any) -> bool:
    """Return whether two results are equal. NaN is equal to itself here."""
    if type(left) in (list, tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_equal, left, right))
    try:
        return left is right or bool(left == right) or bool(left != left and right != right)
    except ValueError:  # Arrays compare element by element.
        are_arrays = hasattr(right, "tolist") and hasattr(left, "tolist")
        return are_arrays and _equal(left.tolist(), right.tolist())


def _agree(call: _Call, other: _Call) -> bool:
    """Return whether two calls give equal results, or raise exceptions of the same name."""
    if call.error is not None or other.error is not None:
        return type(call.error).__name__ == type(other.error).__name__
    return _equal(call.result, other.result)
