"""In the child process: one call of the function, and the oracles' word on it."""

import ast
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction, isgeneratorfunction, unwrap
from types import CodeType, ModuleType
from typing import Any

from deepwitness.core.errors import InputError, first_line
from deepwitness.programs.generation import literals
from deepwitness.programs.generation.loader import function_in, load, signature_of
from deepwitness.programs.generation.messages import Arguments, Failure, Job, Outcome, Signature
from deepwitness.programs.symbolic import rewriter
from deepwitness.programs.symbolic.path import TooLong, gap
from deepwitness.programs.symbolic.values import peek

LONGEST_LITERAL = 400


class Late(BaseException):
    """The call has run out of time."""


@dataclass(frozen=True)
class _Call:
    arguments: Arguments
    """As it has left them."""
    result: Any = None
    error: BaseException | None = None


class Subject:
    def __init__(self, job: Job, module: ModuleType, signature: Signature | None = None) -> None:
        """It is symbolic if it is given the `signature` of one that is not."""
        self._job, self._module, self._symbolic = job, module, signature is not None
        self.signature = signature or signature_of(module, job.function, job.contract)
        self._function, self._other = function_in(module, job.function), self._load_other()
        self._names = {"math": math} | vars(module)
        self._allowed = tuple(map(self._exception, job.contract.raises))
        contract = job.contract
        self._pre = list(map(self._compile, contract.pre))
        self._conditions = [
            (kind, text, self._compile(text))
            for kind, texts in (("postcondition", contract.post), ("relation", contract.relation))
            for text in texts
        ]

    @classmethod
    def symbolic(cls, job: Job, signature: Signature) -> "Subject":
        return cls(job, _load(job.file, job.text, symbolic=True), signature)

    def run(self, arguments: Arguments, marks: Callable[[], Any]) -> Outcome:
        """`marks` gives those since it was last asked. An oracle's count if it fails, since the
        written test then repeats it."""
        names = dict(zip(self.signature.kinds, arguments, strict=True))
        if not all(self._holds(own, names) is True for own in self._pre):
            return Outcome(valid=False)
        marks()
        call = self._call(self._function, arguments)
        seen, after = marks(), zip(names, peek(arguments), peek(call.arguments), strict=True)
        changed = [(name, _expects(new)) for name, old, new in after if repr(old) != repr(new)]
        outcome = Outcome(
            marks=seen,
            expects=self._expects(call),
            changed=tuple((name, text) for name, (how, text) in changed if how == "=="),
        )
        if self._job.mutant is not None:
            return replace(outcome, failure=self._unlike_mutant(call, outcome, arguments))
        if call.error is not None and not isinstance(call.error, self._allowed):
            return replace(outcome, failure=self._raised(call.error))
        for kind, text, code in () if call.error else self._conditions:
            if (said := self._holds(code, names | {"result": call.result})) is not True:
                failure = Failure(kind, text, None, f"{text} {said or 'does not hold'}")
                return replace(outcome, failure=failure, marks=seen | marks())
            marks()
        if self._other is not None and not _agree(
            call, other := self._call(self._other, arguments)
        ):
            message = f"it {self._words(call)}, but the reference {self._words(other)}"
            return replace(
                outcome, failure=Failure("reference", "", None, message), marks=seen | marks()
            )
        return outcome

    def hang(self, error: Late, seconds: float) -> Failure:
        frames = [
            own
            for own in traceback.extract_tb(error.__traceback__)
            if own.filename == self._job.file
        ]
        return Failure(
            "hang", frames[-1].name if frames else "", None, f"it did not end within {seconds:g} s"
        )

    def _call(self, function: Callable[..., Any], arguments: Arguments) -> _Call:
        own, count, body = _copy(arguments), self.signature.positional, unwrap(function)
        named = dict(zip(list(self.signature.kinds)[count:], own[count:], strict=True))
        try:
            result = function(*own[:count], **named)
            if iscoroutinefunction(body):
                import asyncio

                result = asyncio.run(result)
            return _Call(own, list(result) if isgeneratorfunction(body) else result)
        except (Late, TooLong):
            raise
        except BaseException as error:
            return _Call(own, error=error)

    def _holds(self, code: CodeType, names: dict[str, Any]) -> bool | str:
        try:
            return bool(eval(code, self._names | {key: _copy(own) for key, own in names.items()}))
        except (Exception, SystemExit) as error:
            return f"raises {type(error).__name__}"

    def _raised(self, error: BaseException) -> Failure:
        lines = [
            n
            for f, n in traceback.walk_tb(error.__traceback__)
            if f.f_code.co_filename == self._job.file
        ]
        kinds = {AssertionError: "assertion", SystemExit: "exit"}
        name, text = type(error).__name__, "" if self._symbolic else _said(error)
        # Where the stack runs out is chance.
        line = None if isinstance(error, RecursionError) or not lines else lines[-1]
        return Failure(kinds.get(type(error), "exception"), name, line, f"it raises {name}{text}")

    def _unlike_mutant(self, call: _Call, outcome: Outcome, arguments: Arguments) -> Failure | None:
        """By what the written test will assert."""
        assert self._other is not None
        try:
            other = self._call(self._other, arguments)
        except Late:
            return Failure("hang", "mutant", None, "the mutant does not end")
        if call.error is not None or other.error is not None:
            same = self._expects(other) == outcome.expects or outcome.expects in [
                ("raises", own.__name__) for own in type(other.error).__mro__
            ]
        else:
            same = _agree(call, other) and (
                outcome.expects[0] != "is" or other.result is call.result
            )
            if not same and outcome.expects[0] != "==" and self._expects(other) == outcome.expects:
                # No written test could tell them apart, but they are not known to be equal.
                gap("its results can be compared only by their text or type")
                same = True
        if same and _equal(call.arguments, other.arguments):
            return None
        return Failure("reference", "", None, f"the mutant {self._words(other)}")

    def _expects(self, call: _Call) -> tuple[str, str]:
        if call.error is None:
            return _expects(peek(call.result))
        own = self._names
        known = (
            kind
            for kind in type(call.error).__mro__
            if kind.__module__ == "builtins"
            or getattr(own.get(kind.__name__), "__module__", None) == kind.__module__
        )
        return "raises", next(known).__name__

    def _words(self, call: _Call) -> str:
        how, text = self._expects(call)
        return f"raises {text}" if how == "raises" else f"returns {'a ' * (how == 'type')}{text}"

    def _compile(self, text: str) -> CodeType:
        tree = ast.parse(text, mode="eval")
        return compile(
            rewriter.rewrite_expression(tree) if self._symbolic else tree, "<condition>", "eval"
        )

    def _exception(self, name: str) -> type[BaseException]:
        try:
            kind = eval(name, self._names)
        except Exception:
            kind = None
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise InputError(
                f"--raises takes exceptions as the module names them, and {name!r} is none."
            )
        return kind

    def _load_other(self) -> Callable[..., Any] | None:
        job = self._job
        if job.mutant is not None:
            return function_in(_load(job.file, job.mutant, self._symbolic), job.function)
        if job.contract.reference is None:
            return None
        file, _, name = job.contract.reference.rpartition(":")
        with open(file, "rb") as stream:  # noqa: PTH123
            return function_in(
                self._module if file == job.file else _load(file, stream.read(), self._symbolic),
                name,
            )


def _load(file: str, text: str | bytes, symbolic: bool) -> ModuleType:
    tree = ast.parse(text, file)
    code = compile(rewriter.rewrite(tree) if symbolic else tree, file, "exec", dont_inherit=True)
    return load(file, code, rewriter.HELPERS if symbolic else {})


def _copy(value: Any) -> Any:
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _expects(value: Any) -> tuple[str, str]:
    try:
        try:
            text, how = (
                literals.source(value),
                "is" if value is None or type(value) is bool else "==",
            )
            if any(own != own for own in literals.scalars(value)):
                raise TypeError
        except TypeError:
            text, how = literals.source(repr(value)), "repr"
        if len(text) <= LONGEST_LITERAL and " at 0x" not in text:
            return how, text
    except Exception:  # It is too deep, has too many digits, or its own repr fails.
        pass
    return "type", literals.source(type(value).__name__)


def _said(error: BaseException) -> str:
    try:
        return f" ({first_line(error)})" * bool(str(error))
    except Exception:
        return ""


def _equal(left: Any, right: Any) -> bool:
    """NaN is equal to itself here."""
    if type(left) in (list, tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_equal, left, right))
    try:
        return left is right or bool(left == right) or bool(left != left and right != right)
    except ValueError:  # Arrays.
        return (
            _equal(left.tolist(), right.tolist())
            if hasattr(right, "tolist") and hasattr(left, "tolist")
            else False
        )


def _agree(call: _Call, other: _Call) -> bool:
    if call.error is not None or other.error is not None:
        return type(call.error).__name__ == type(other.error).__name__
    return _equal(call.result, other.result)
