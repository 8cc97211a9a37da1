"""Checks on a user's own method, so that a mistake in it is named where it is made.

Without them, a result of the wrong type or shape would fail much later, or count the wrong thing.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Shape
from deepwitness.core.criterion import Criterion, Hits
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.goals import Goals
from deepwitness.core.oracle import Oracle, Verdicts
from deepwitness.core.task import Task
from deepwitness.core.trace import Trace

GUIDE = "docs/how-to/extending.md shows what each kind of method must provide."


class _BrokenRuleError(Exception):
    """A method breaks a rule. The message completes "NAME ..."."""


def build_checked(
    kind: str,
    name: str,
    factory: Callable[..., Any],
    context: tuple[Any, ...],
    parameters: dict[str, Any],
) -> Any:
    """Build a user's method of this kind. What it returns from then on is checked too."""
    built = _CheckedCall(name, factory)(*context, **parameters)
    if kind not in _KINDS:
        return built
    check_object, result_checks = _KINDS[kind]
    try:
        check_object(built)
        for method, check in result_checks.items():
            _require(callable(getattr(built, method, None)), f"must have the method {method}")
            if hasattr(built, "__dict__"):
                checked = _CheckedCall(f"{name}.{method}", getattr(built, method), check, built)
                vars(built)[method] = checked
    except _BrokenRuleError as error:
        raise InputError(f"the {kind} {name} {error}.\n{GUIDE}") from None
    return built


@dataclass(frozen=True, eq=False, repr=False)
class _CheckedCall:
    """Stands in for a user's function. `check` takes its result, its owner and its arguments."""

    name: str
    function: Callable[..., Any]
    check: Callable[..., None] | None = None
    owner: Any = None

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        try:
            result = self.function(*arguments, **named)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # The call itself was accepted.
                raise
            raise InputError(
                f"{self.name} does not take the arguments that it is handed "
                f"({first_line(error)}).\n{GUIDE}"
            ) from None
        except NotImplementedError as error:
            if error.args:  # The base classes raise it without a message.
                raise
            raise InputError(f"{self.name} is not implemented.\n{GUIDE}") from None
        if self.check is None:
            return result
        if named:
            arguments = inspect.signature(self.function).bind(*arguments, **named).args
        try:
            self.check(result, self.owner, *arguments)
        except _BrokenRuleError as error:
            raise InputError(f"{self.name} {error}.\n{GUIDE}") from None
        return result


def _check_criterion(criterion: Any) -> None:
    _require(isinstance(criterion, Criterion), "must be a subclass of Criterion")
    _require(hasattr(criterion, "notes"), "must call super().__init__()")
    groups: Any = getattr(criterion, "groups", ())
    if groups is not None:
        _require(
            isinstance(groups, dict) and all(isinstance(n, Integral) for n in groups.values()),
            "must set self.groups to a dict from each group's name to its number of requirements",
        )
        criterion.groups = {str(group): int(size) for group, size in groups.items()}


def _check_hits(hits: Any, criterion: Criterion, trace: Trace, *_: Any) -> None:
    _require_type(hits, Hits, "Hits, such as those of Hits.among_open(met, covered)")
    _require_indices(hits.rows, len(trace), "rows")
    _require_indices(hits.requirements, criterion.total, "requirements")
    _require(len(hits.rows) == len(hits.requirements), "must return a row for each requirement")


def _check_goals(goals: Any, criterion: Criterion, *_: Any) -> None:
    _require_type(goals, Goals, "Goals")
    _require_indices(goals.requirement, criterion.total, "requirements")
    for field, values in vars(goals).items():
        _require_shape(values, np.ndarray, (len(goals),), field)


def _check_proposal(proposal: Any, _generator: Any, search: Search, *_: Any) -> None:
    if proposal is None:
        return
    _require_type(proposal, Proposal, "a Proposal or None")
    _require_indices(proposal.parents, len(search.corpus), "parents")
    if len(proposal.parents):
        points, centres = proposal.points, search.region.centres
        shape = len(proposal.parents), *centres.shape[1:]
        _require_shape(points, Tensor, shape, "a point for each parent")
        _require(
            points.dtype == centres.dtype and not points.requires_grad,
            f"must return detached points of {centres.dtype}, but it gave {_describe(points)}",
        )


def _check_oracle(oracle: Any) -> None:
    _require(isinstance(oracle, Oracle), "must be a subclass of Oracle")
    _require(hasattr(oracle, "ties"), "must call super().__init__(context)")


def _check_margin(margin: Any, _oracle: Oracle, trace: Trace, *_: Any) -> None:
    _require_shape(margin, Tensor, (len(trace),), "the margins")
    _require(margin.is_floating_point(), f"must return floats, but it gave {_describe(margin)}")


def _check_verdicts(verdicts: Any, _oracle: Oracle, inputs: Tensor, *_: Any) -> None:
    _require_type(verdicts, Verdicts, "Verdicts(failed, answers)")
    failed, answers = verdicts.failed, verdicts.answers
    _require_shape(failed, np.ndarray, (len(inputs),), "failed")
    _require(failed.dtype == bool, f"must return booleans, but failed is {_describe(failed)}")
    _require(
        isinstance(answers, np.ndarray) and answers.shape[:1] == failed.shape,
        f"must return the model's original_answers, but it gave {_describe(answers)}",
    )


def _check_task(task: Any) -> None:
    missing = [name for name in vars(Task) if name[0] != "_" and not hasattr(task, name)]
    _require(not missing, f"must be a subclass of OutputTask, or have {', '.join(missing)}")


def _check_outcome_scores(pair: Any, _task: Task, scores: Tensor, *_: Any) -> None:
    _require(
        isinstance(pair, tuple) and len(pair) == 2,
        f"must return the scores and the expected outcomes, but it gave {_describe(pair)}",
    )
    _require_shape(pair[1], Tensor, (len(scores),), "the expected outcomes")
    _require(pair[1].dtype == torch.int64, "must return the expected outcomes as torch.int64")
    _require(
        isinstance(pair[0], Tensor) and pair[0].dim() == 2 and len(pair[0]) == len(scores),
        f"must return a tensor of shape (inputs, outcomes), but it gave {_describe(pair[0])}",
    )


def _check_words(words: Any, *_: Any) -> None:
    _require_type(words, str, "a str")


_KINDS: dict[str, tuple[Callable[[Any], None], dict[str, Callable[..., None] | None]]] = {
    "criterion": (
        _check_criterion,
        {"hits": _check_hits, "goals": _check_goals, "describe": _check_words, "fit": None},
    ),
    "generator": (lambda _generator: None, {"propose": _check_proposal}),
    "oracle": (
        _check_oracle,
        {"margin": _check_margin, "confirm": _check_verdicts, "statement": _check_words},
    ),
    "task": (
        _check_task,
        {
            "outcome_scores": _check_outcome_scores,
            "outcome_count": None,
            "describe_difference": _check_words,
        },
    ),
}
"""For each kind of method, the check of a built one, and the checks of its methods' results."""


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise _BrokenRuleError(rule)


def _require_type(value: Any, expected: type, words: str) -> None:
    if not isinstance(value, expected):
        raise _BrokenRuleError(f"must return {words}, but it gave {_describe(value)}")


def _require_shape(value: Any, expected: type[Any], shape: Shape, what: str) -> None:
    if not isinstance(value, expected) or value.shape != shape:
        container = "a tensor" if expected is Tensor else "a NumPy array"
        raise _BrokenRuleError(
            f"must return {what} as {container} of shape {shape}, but it gave {_describe(value)}"
        )


def _require_indices(values: Any, count: int | None, what: str) -> None:
    """Require integers from 0 up. They must be below `count`, unless that is None."""
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "iu":
        raise _BrokenRuleError(
            f"must return {what} as a flat NumPy array of integers, but it gave {_describe(values)}"
        )
    outside = values[(values < 0) | (values >= (np.inf if count is None else count))]
    if len(outside):
        end = "up" if count is None else f"to {count - 1}"
        raise _BrokenRuleError(f"must return {what} from 0 {end}, but it gave {outside[0]}")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        gradient = " that requires a gradient" if value.requires_grad else ""
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}{gradient}"
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype} and shape {value.shape}"
    return "None" if value is None else f"an object of type {type(value).__name__}"
